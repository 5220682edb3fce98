//! Whether a container's exit speaks against its spec.

use std::time::{Duration, SystemTime};

use crate::host::cri::Run;
use crate::k8s::pods::OUT_OF_MEMORY;

/// A wrong flag or file ends a program this soon. It waits longer for etcd or for the API.
const AT_ONCE: Duration = Duration::from_secs(8);
/// How long a program may go on failing for an outage that is over.
const AFTERMATH: Duration = Duration::from_secs(30);
/// The statuses of a process that something else has signalled.
const SIGNALLED: [i32; 2] = [128 + 9, 128 + 15];

/// `steady` is since when that which the program depends on has been well.
pub fn is_its_fault(run: &Run, steady: Option<SystemTime>) -> bool {
    let had_ground = |since| since <= run.started() || since + AFTERMATH <= run.finished();
    run.reason == OUT_OF_MEMORY || (has_given_up(run) && steady.is_some_and(had_ground))
}

pub fn gave_up_at_once(run: &Run) -> bool {
    has_given_up(run) && run.finished() < run.started() + AT_ONCE
}

/// A controller that a slow API has cost its lease exits too, and says so only in words.
pub fn is_loss_of_lease(last_line: &str) -> bool {
    last_line.to_lowercase().contains("leaderelection lost")
}

/// A reboot has the reason `Unknown`.
fn has_given_up(run: &Run) -> bool {
    ["Error", "StartError"].contains(&&*run.reason) && !SIGNALLED.contains(&run.exit_code)
}

//! Whether a container's exit speaks against its spec.

use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::host::cri::Run;
use crate::host::logs;
use crate::k8s::pods::OUT_OF_MEMORY;

/// A wrong flag or file ends a program this soon. It waits longer for etcd or for the API.
const AT_ONCE: Duration = Duration::from_secs(8);
/// How long a program may go on failing for an outage that is over.
const AFTERMATH: Duration = Duration::from_secs(30);
/// A controller's workers are stopped before it logs the loss of its lease, and may log after that.
const FAREWELL_LINES: usize = 50;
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
pub fn is_loss_of_lease(log: &Path) -> bool {
    logs::tail(log, FAREWELL_LINES)
        .is_ok_and(|end| end.to_lowercase().contains("leaderelection lost"))
}

/// A reboot has the reason `Unknown`.
fn has_given_up(run: &Run) -> bool {
    ["Error", "StartError"].contains(&&*run.reason) && !SIGNALLED.contains(&run.exit_code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_lease_is_known_although_other_lines_follow_it() {
        let is_known_before = |lines: usize| {
            let log = tempfile::NamedTempFile::new().unwrap();
            let lost = "t stderr F E0102 15:04:05.000000 1 server.go:1] \"Leaderelection lost\"\n";
            std::fs::write(&log, lost.to_owned() + &"t stderr F Shutting down\n".repeat(lines))
                .unwrap();
            is_loss_of_lease(log.path())
        };
        assert_eq!([0, 49, 50].map(is_known_before), [true, true, false]);
    }
}

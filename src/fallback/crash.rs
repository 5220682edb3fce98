//! Whether a container's spec is to blame for its exit.

use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::host::cri::Run;
use crate::host::logs;
use crate::k8s::pods::OUT_OF_MEMORY;

/// A wrong flag or file ends a program within this time. A wait for etcd or the API takes longer.
const EARLY_EXIT_TIME: Duration = Duration::from_secs(8);
/// How long a program may go on failing for an outage that is over.
const OUTAGE_RECOVERY_TIME: Duration = Duration::from_secs(30);
/// A controller's workers are stopped before it logs the loss of its lease, and may log after that.
const LAST_LINES: usize = 50;
/// The exit codes after SIGKILL and SIGTERM, which something else has sent.
const SIGNALLED: [i32; 2] = [128 + 9, 128 + 15];

/// `healthy_since` is when the program's dependency, etcd or the API, last became healthy.
pub fn is_its_fault(run: &Run, healthy_since: Option<SystemTime>) -> bool {
    let no_outage =
        |since| since <= run.started() || since + OUTAGE_RECOVERY_TIME <= run.finished();
    run.reason == OUT_OF_MEMORY || (has_given_up(run) && healthy_since.is_some_and(no_outage))
}

pub fn gave_up_at_once(run: &Run) -> bool {
    has_given_up(run) && run.finished() < run.started() + EARLY_EXIT_TIME
}

/// A controller also exits when a slow API costs it its lease. Only its log tells that from a crash.
pub fn is_loss_of_lease(log: &Path) -> bool {
    logs::tail(log, LAST_LINES).is_ok_and(|end| end.to_lowercase().contains("leaderelection lost"))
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

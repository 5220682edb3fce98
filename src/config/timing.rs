//! The durations of a handover, which depend on each other.

use std::time::Duration;

/// How long an API server keeps serving after SIGTERM, so that a load balancer can notice.
pub const SHUTDOWN_DELAY: Duration = Duration::from_secs(3);
/// How long a connection waits at the door for a server.
pub const HOLD: Duration = Duration::from_secs(8);
/// How long a probe waits for its answer.
pub const PROBE: Duration = Duration::from_secs(3);
/// The longest pause between two probes.
pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a component must stay healthy before its copy goes, in case it is about to crash.
pub const PROBATION: Duration = Duration::from_secs(5);
/// How long a component may give no answer before its copy starts. A copy would load a busy host further.
pub const SILENCE: Duration = Duration::from_secs(20);
/// A controller exits if it cannot renew its lease for this long. With the usual 10 s, a busy API
/// server restarts both controllers, which keeps it busy.
pub const RENEWAL: Duration = Duration::from_secs(35);
/// How long the controllers of a host that has lost power keep the others waiting.
pub const LEASE: Duration = Duration::from_secs(40);
/// How long the controller manager waits for a silent kubelet. A new leader counts from its own start.
const NODE_GRACE: Duration = Duration::from_secs(50);
/// By then the Node of a host that lost power is NotReady, even if that host led the controllers.
pub const NOT_READY_AFTER: Duration =
    Duration::from_secs(LEASE.as_secs() + NODE_GRACE.as_secs() + 20);

/// How soon a flush of the packet rules is noticed.
pub const RULES_POLL: Duration = Duration::from_millis(400);

const _: () = {
    let look = PROBE.as_secs() + PROBE_INTERVAL.as_secs();
    assert!(HOLD.as_secs() < 10, "Go gives up on a TLS handshake after ten seconds");
    assert!(PROBATION.as_secs() > look, "a probation spans two looks");
    assert!(SILENCE.as_secs() >= 4 * look, "one slow probe is no silence");
};

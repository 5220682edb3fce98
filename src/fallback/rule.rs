//! The one rule, as a pure function: while a self-hosted component is not healthy, a copy runs.

use std::time::Duration;

use super::Health::{self, Absent, Barred, Doubled, Ready, Slow, Stopping, Unproved, Unready};
use crate::config::timing::{HOLD, PROBATION, SILENCE};

/// A copy that was made from the same spec only has to finish its requests.
const SHORT_PROBATION: Duration = Duration::from_millis(300);

/// Where the door sends new connections to the API.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// The door is closed, so clients reach the self-hosted server.
    SelfHosted,
    Copy,
    /// Clients wait for a server. Refused, a kubelet would back off for up to half a minute.
    Hold,
    /// Like `Hold`, except for the kubelet: it must start a server, and does not while its call waits.
    HoldAllButKubelet,
    /// The door is closed, as no server is starting. After a reboot a kubelet starts no pod until its
    /// first call has ended, so holding that call would keep the very server from starting.
    Nowhere,
    /// Local clients go to another host.
    Peer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stance {
    pub needs_copy: bool,
    pub route: Route,
}

pub struct Observation {
    pub own: Health,
    /// How long `own` has been in that state.
    pub lasted: Duration,
    pub copy: Health,
    /// The copy's and etcd's processes are running, so the copy needs nothing more from the kubelet.
    pub copy_is_starting: bool,
    /// The component is a controller whose copy would be of no use yet: no API server is running or starting
    /// on this host, or the host has just booted and the self-hosted one is on its way.
    pub copy_may_wait: bool,
    /// The host is booting, and the self-hosted component has the very spec that its copy has.
    pub is_like_copy: bool,
    /// This host was taken out of the control plane, and another carries on.
    pub retired: bool,
}

pub fn next_stance(last: Stance, seen: &Observation) -> Stance {
    let probation = if seen.is_like_copy { SHORT_PROBATION } else { PROBATION };
    let route = match (&seen.own, &seen.copy, last.route) {
        (Ready, ..) => {
            return Stance {
                needs_copy: last.needs_copy && seen.lasted < probation,
                route: Route::SelfHosted,
            };
        }
        _ if seen.retired => return Stance { needs_copy: false, route: Route::Peer },
        (Slow, ..) if !last.needs_copy && seen.lasted < SILENCE => {
            return Stance { needs_copy: false, route: Route::SelfHosted };
        }
        // One slow answer is no reason to leave a server when there is no better one.
        (_, Ready, _) | (_, Unready(_) | Slow, Route::Copy) => Route::Copy,
        (Unready(_) | Slow | Unproved | Barred, _, Route::SelfHosted) => Route::SelfHosted,
        // A server that is still starting answers 403, while one that is stopping serves well.
        (Stopping, ..) => Route::SelfHosted,
        (Unproved, ..) if seen.lasted >= SILENCE => Route::SelfHosted,
        (Doubled, ..) => Route::Hold,
        _ if seen.copy_is_starting => Route::Hold,
        (Absent, _, Route::SelfHosted | Route::Copy) => Route::HoldAllButKubelet,
        (_, _, Route::HoldAllButKubelet) if seen.lasted < HOLD => Route::HoldAllButKubelet,
        _ => Route::Nowhere,
    };
    Stance { needs_copy: last.needs_copy || !seen.copy_may_wait, route }
}

#[cfg(test)]
mod tests {
    use Route::{Copy, Hold, HoldAllButKubelet, Nowhere, Peer, SelfHosted};

    use super::*;

    const IDLE: Stance = Stance { needs_copy: false, route: SelfHosted };

    fn ill() -> Health {
        Unready(String::new())
    }

    /// Each row is what is seen, with the seconds that it has lasted, and the stance that must follow.
    fn follow(retired: bool, rows: &[(Health, u64, Health, bool, Route)]) {
        rows.iter().enumerate().fold(
            IDLE,
            |last, (row, (own, seconds, copy, needs_copy, route))| {
                let lasted = Duration::from_secs(*seconds);
                let seen = Observation {
                    own: own.clone(),
                    lasted,
                    copy: copy.clone(),
                    copy_is_starting: *copy != Absent,
                    copy_may_wait: false,
                    is_like_copy: false,
                    retired,
                };
                let stance = next_stance(last, &seen);
                assert_eq!(stance, Stance { needs_copy: *needs_copy, route: *route }, "row {row}");
                stance
            },
        );
    }

    #[test]
    #[rustfmt::skip]
    fn a_rollout_never_leads_to_a_server_that_is_starting() {
        follow(false, &[
            (Ready,    99, Absent, false, SelfHosted),
            (Stopping, 0,  ill(),  true,  SelfHosted),
            (Stopping, 0,  Ready,  true,  Copy),
            (Absent,   0,  Ready,  true,  Copy),
            (ill(),    0,  ill(),  true,  Copy),
            (Ready,    1,  Ready,  true,  SelfHosted),
            (Ready,    5,  Ready,  false, SelfHosted),
        ]);
    }

    #[test]
    #[rustfmt::skip]
    fn after_a_crash_clients_wait_for_whichever_server_is_ready_first() {
        follow(false, &[
            (Absent, 0, Absent, true, HoldAllButKubelet),
            (ill(),  0, ill(),  true, Hold),
            (Ready,  0, ill(),  true, SelfHosted),
            (Absent, 0, Ready,  true, Copy),
            (Absent, 7, Absent, true, HoldAllButKubelet),
            (Absent, 8, Absent, true, Nowhere),
        ]);
    }

    #[test]
    #[rustfmt::skip]
    fn a_server_gets_no_client_until_it_has_proved_itself_unless_there_is_no_other() {
        follow(false, &[
            (Stopping, 0,  Ready, true, Copy),
            (Unproved, 99, Ready, true, Copy),
            (Barred,   99, Slow,  true, Copy),
            (Absent,   0,  Absent, true, HoldAllButKubelet),
            (Barred,   99, ill(), true, Hold),
            (Unproved, 19, ill(), true, Hold),
            (Unproved, 20, ill(), true, SelfHosted),
        ]);
    }

    #[test]
    #[rustfmt::skip]
    fn a_slow_server_is_covered_only_once_it_has_been_silent_for_long() {
        follow(false, &[
            (Slow,  3,  Absent, false, SelfHosted),
            (Ready, 0,  Absent, false, SelfHosted),
            (Slow,  19, Absent, false, SelfHosted),
            (Slow,  20, Absent, true,  SelfHosted),
            (Slow,  25, Ready,  true,  Copy),
            (Slow,  28, Slow,   true,  Copy),
        ]);
    }

    #[test]
    #[rustfmt::skip]
    fn clients_wait_for_the_copy_while_two_pods_share_the_port() {
        follow(false, &[
            (Stopping, 0, Absent, true, SelfHosted),
            (Doubled,  0, Absent, true, Hold),
            (Doubled,  0, Ready,  true, Copy),
        ]);
    }

    #[test]
    fn the_copy_of_a_controller_waits_for_an_api_server_and_then_outlasts_it() {
        let seen = |copy_may_wait| Observation {
            own: Absent,
            lasted: Duration::ZERO,
            copy: Absent,
            copy_is_starting: false,
            copy_may_wait,
            is_like_copy: false,
            retired: false,
        };
        let mut stance = IDLE;
        let covers = [true, false, true].map(|copy_may_wait| {
            stance = next_stance(stance, &seen(copy_may_wait));
            stance.needs_copy
        });
        assert_eq!(covers, [false, true, true]);
    }

    #[test]
    fn a_retired_host_runs_no_copy() {
        follow(true, &[(Ready, 99, Absent, false, SelfHosted), (Stopping, 0, Ready, false, Peer)]);
    }
}

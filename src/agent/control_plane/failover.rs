//! The failover loop of one component: observe, apply the rule, act, and repeat.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::Instant;

use super::view::View;
use crate::agent::control::{self, Failures};
use crate::config::Component;
use crate::config::timing::PROBE_INTERVAL;
use crate::fallback::Health;
use crate::fallback::report::Mode;
use crate::fallback::rule::{Observation, Route, Stance, next_stance};

/// The shortest pause during a handover, which any observation may end.
const HANDOVER_POLL: Duration = Duration::from_millis(100);
/// A kubelet that is still cleaning up after one copy delays the next by ten seconds.
const KUBELET_CLEANUP_TIME: Duration = Duration::from_millis(1500);
/// After a boot, a kubelet starts its pods within this time of having an API.
const POD_START_TIME: Duration = Duration::from_secs(12);
/// The loop pauses this many times as long as it has worked, which leaves a slow host its cores.
const IDLE_SHARE: u32 = 4;

/// All that a failover loop sees of its host, and does to it.
pub trait ComponentHost {
    fn is_first_boot(&self) -> bool;
    fn is_retired(&self) -> bool;
    /// Whether the kubelet has a pod of the component to start, or another host can make one.
    fn expects_pod(&self) -> bool;
    /// Whether that pod is of the revision that this host has kept.
    fn has_kept_revision(&self) -> bool;
    /// Asks the self-hosted component. `judge` then weighs the answer against its process and its proof.
    async fn probe(&self, is_covered: bool) -> Health;
    async fn judge(&mut self, probed: Health, is_covered: bool) -> Health;
    /// Returns the moment that the self-hosted process exits or, in a handover, is about to share its
    /// port with a second one. Until that has been judged, it returns at once.
    fn alarm(&self, is_handing_over: bool) -> impl Future<Output = ()> + use<Self>;
    /// The health of the API server's copy. A controller's copy is not probed.
    async fn copy(&self) -> Health;
    /// Whether the copy's process is there. Unless `is_expected`, a new one is not looked for.
    async fn copy_runs(&mut self, is_expected: bool) -> bool;
    async fn has_etcd(&self) -> bool;
    fn is_started(&self) -> bool;
    async fn start_copy(&mut self) -> Result<()>;
    fn stop_copy(&mut self) -> Result<()>;
    async fn steer(&mut self, route: Route) -> Result<()>;
}

struct Failover<S> {
    host: S,
    is_api_server: bool,
    stance: Stance,
    /// The first handover since the agent started has not ended.
    is_booting: bool,
    /// The self-hosted component has been ready since the agent started.
    has_served: bool,
    /// The self-hosted component's last health, and since when it has had that.
    own: (Health, Instant),
    copy_runs: bool,
    /// When the copy was last started, and last found ready. Neither is repeated within [`PROBE_INTERVAL`].
    started_at: Option<Instant>,
    copy_ready: Option<Instant>,
    /// When a stopped copy's process was last seen running.
    lingered: Option<Instant>,
    cover_failures: Failures,
    door_failures: Failures,
}

pub async fn run(host: impl ComponentHost, component: Component, view: &watch::Sender<View>) {
    let mut failover = Failover::new(host, component).await;
    let mut changes = view.subscribe();
    loop {
        let began = Instant::now();
        let standing = |view: &View| (view.leaving, view.standings.get(&component).cloned());
        let known = standing(&view.borrow());
        let seen = failover.look_with_alarm(view).await;
        let is_led = failover.act(next_stance(failover.stance, &seen)).await;
        let mode = failover.mode(&seen.own, is_led);
        control::update(view, |view| view.note(component, mode, failover.stance.route, seen.own));

        let is_alert = mode != Mode::SelfHosted && changes.borrow_and_update().is_changing();
        changes.mark_unchanged();
        if standing(&view.borrow()) != known {
            continue;
        }
        let pause = if is_alert {
            (IDLE_SHARE * began.elapsed()).clamp(HANDOVER_POLL, PROBE_INTERVAL)
        } else {
            PROBE_INTERVAL
        };
        tokio::select! {
            _ = tokio::time::timeout(pause, changes.changed()) => {}
            () = failover.alarm() => {}
        }
    }
}

impl<S: ComponentHost> Failover<S> {
    async fn new(mut host: S, component: Component) -> Self {
        let needs_copy = host.is_started();
        Self {
            is_api_server: component == Component::ApiServer,
            stance: Stance { needs_copy, route: Route::Nowhere },
            is_booting: true,
            has_served: false,
            own: (Health::Absent, Instant::now()),
            // After a restart of the agent the door may lead to the copy, and must not close on it.
            copy_runs: host.copy_runs(needs_copy).await,
            started_at: None,
            copy_ready: None,
            lingered: None,
            cover_failures: Failures::new(&format!("cover {component}"), Duration::ZERO),
            door_failures: Failures::new("steer the door", PROBE_INTERVAL),
            host,
        }
    }

    fn alarm(&self) -> impl Future<Output = ()> + use<S> {
        self.host.alarm(self.stance.needs_copy && self.door_is_closed())
    }

    fn is_first_boot(&self) -> bool {
        self.is_booting && self.host.is_first_boot()
    }

    fn door_is_closed(&self) -> bool {
        self.is_api_server && self.stance.route == Route::SelfHosted
    }

    /// On a busy host probing takes longer than clients should be refused, so an alarm interrupts it.
    async fn look_with_alarm(&mut self, view: &watch::Sender<View>) -> Observation {
        let alarm = self.alarm();
        tokio::select! {
            biased;
            () = alarm => {}
            seen = self.look(view) => return seen,
        }
        if self.door_is_closed() {
            self.stance.route = Route::HoldAllButKubelet;
            self.door_failures.note(self.host.steer(Route::HoldAllButKubelet).await);
        }
        self.look(view).await
    }

    async fn look(&mut self, view: &watch::Sender<View>) -> Observation {
        let is_fresh = is_recent(self.copy_ready) && self.host.copy_runs(false).await;
        let copy = async {
            // A copy that was just stopped may still be ready, but is about to end.
            match self.is_api_server && self.stance.needs_copy && self.host.is_started() {
                true if is_fresh => Health::Ready,
                true => self.host.copy().await,
                false => Health::Absent,
            }
        };
        let (own, copy) = tokio::join!(self.host.probe(self.stance.needs_copy), copy);
        let own = match self.host.judge(own, self.stance.needs_copy).await {
            Health::Unproved if self.is_first_boot() => Health::Ready,
            own => own,
        };
        if !is_fresh {
            self.copy_ready = (copy == Health::Ready).then(Instant::now);
        }
        self.has_served |= !matches!(own, Health::Absent | Health::Unready(_) | Health::Slow);
        if own != self.own.0 {
            self.own = (own.clone(), Instant::now());
        }
        let needs_no_etcd = self.stance.route == Route::Hold || copy == Health::Ready;
        let copy_is_starting = self.is_api_server
            && self.copy_runs
            && self.host.is_started()
            && (needs_no_etcd || self.host.has_etcd().await);
        Observation {
            lasted: self.own.1.elapsed(),
            copy_may_wait: !self.is_api_server && self.copy_may_wait(&view.borrow()),
            is_like_copy: self.is_first_boot()
                || (self.is_booting && own == Health::Ready && self.host.has_kept_revision()),
            retired: self.host.is_retired(),
            copy_is_starting,
            own,
            copy,
        }
    }

    /// A controller that is refused by the API backs off, and would then lie idle for up to a minute.
    fn copy_may_wait(&self, view: &View) -> bool {
        let is_in_time = view.api_up_for().is_none_or(|time| time < POD_START_TIME);
        let is_on_its_way = !self.has_served && is_in_time && self.host.expects_pod();
        !view.api_is_expected() || is_on_its_way
    }

    /// Returns whether the door has accepted the stance's route.
    async fn act(&mut self, stance: Stance) -> bool {
        let last = std::mem::replace(&mut self.stance, stance);
        self.is_booting &= stance.needs_copy || stance.route != Route::SelfHosted;
        let steered = self.host.steer(stance.route).await;
        let is_led = steered.is_ok();
        self.door_failures.note(steered);
        self.copy_runs = self.host.copy_runs(stance.needs_copy || last.needs_copy).await;
        if self.copy_runs && !self.host.is_started() {
            self.lingered = Some(Instant::now());
        }
        if !stance.needs_copy {
            (self.started_at, self.copy_ready) = (None, None);
            if self.host.is_started() {
                self.cover_failures.note(self.host.stop_copy());
            }
        } else if !is_recent(self.started_at)
            && self.lingered.is_none_or(|at| at.elapsed() > KUBELET_CLEANUP_TIME)
        {
            self.started_at = Some(Instant::now());
            self.cover_failures.note(self.host.start_copy().await);
        }
        is_led
    }

    fn mode(&self, own: &Health, is_led: bool) -> Mode {
        let is_served = match self.stance.route {
            _ if !self.is_api_server => self.copy_runs,
            Route::Copy => is_led,
            route => route == Route::SelfHosted,
        };
        match (self.stance.route, own) {
            (Route::Peer, _) => Mode::Retired,
            (_, Health::Ready | Health::Slow) if !self.stance.needs_copy && !self.copy_runs => {
                Mode::SelfHosted
            }
            (_, Health::Ready) => Mode::Temporary,
            _ if is_served => Mode::Temporary,
            _ => Mode::Down,
        }
    }
}

fn is_recent(moment: Option<Instant>) -> bool {
    moment.is_some_and(|moment| moment.elapsed() < PROBE_INTERVAL)
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;
    use crate::config::timing::{PROBATION, PROBE};

    /// How long this host's copy takes from its start until it is ready.
    const COPY_START_TIME: Duration = Duration::from_secs(4);

    /// A host whose self-hosted API server follows a script: each health from that second on.
    struct Scripted {
        began: Instant,
        script: Vec<(u64, Health)>,
        started_at: Cell<Option<Instant>>,
        exit: Cell<Option<Instant>>,
        door_works: bool,
        is_kept: bool,
        log: RefCell<Vec<(String, Duration)>>,
    }

    impl Scripted {
        fn new(script: &[(u64, Health)]) -> Self {
            let began = Instant::now();
            let (started_at, exit, log) = Default::default();
            Self {
                began,
                script: script.into(),
                door_works: true,
                is_kept: true,
                started_at,
                exit,
                log,
            }
        }

        /// Returns the last mode.
        async fn watch_for(&self, seconds: u64) -> Mode {
            let view = watch::Sender::default();
            let failover = run(self, Component::ApiServer, &view);
            let _ = tokio::time::timeout(Duration::from_secs(seconds), failover).await;
            view.borrow().components[&Component::ApiServer].mode
        }

        fn note(&self, event: &str) {
            let is_route = |it: &&(String, Duration)| it.0.starts_with(char::is_uppercase);
            if self.log.borrow().iter().rfind(is_route).is_none_or(|last| last.0 != event) {
                self.log.borrow_mut().push((event.into(), self.began.elapsed()));
            }
        }

        fn events(&self) -> Vec<String> {
            self.log.borrow().iter().map(|(event, _)| event.clone()).collect()
        }

        fn last(&self, event: &str) -> Duration {
            self.log.borrow().iter().rfind(|it| it.0 == event).unwrap().1
        }
    }

    impl<'a> ComponentHost for &'a Scripted {
        fn is_first_boot(&self) -> bool {
            false
        }
        fn is_retired(&self) -> bool {
            false
        }
        fn expects_pod(&self) -> bool {
            true
        }
        fn has_kept_revision(&self) -> bool {
            self.is_kept
        }
        async fn probe(&self, _: bool) -> Health {
            let now = self.began.elapsed().as_secs();
            let health = self.script.iter().rfind(|(from, _)| *from <= now).unwrap().1.clone();
            tokio::time::sleep(if health == Health::Slow { PROBE } else { Duration::ZERO }).await;
            health
        }
        async fn judge(&mut self, probed: Health, _: bool) -> Health {
            self.exit.set(self.exit.get().filter(|&it| it > Instant::now()));
            probed
        }
        fn alarm(&self, _: bool) -> impl Future<Output = ()> + use<'a> {
            tokio::time::sleep_until(
                self.exit.get().unwrap_or(self.began + Duration::from_hours(1)),
            )
        }
        async fn copy(&self) -> Health {
            match self.started_at.get() {
                Some(started_at) if started_at.elapsed() >= COPY_START_TIME => Health::Ready,
                Some(_) => Health::Unready("starting".into()),
                None => Health::Absent,
            }
        }
        async fn copy_runs(&mut self, _: bool) -> bool {
            self.is_started()
        }
        async fn has_etcd(&self) -> bool {
            true
        }
        fn is_started(&self) -> bool {
            self.started_at.get().is_some()
        }
        async fn start_copy(&mut self) -> Result<()> {
            if !self.is_started() {
                self.started_at.set(Some(Instant::now()));
                self.note("start");
            }
            Ok(())
        }
        fn stop_copy(&mut self) -> Result<()> {
            self.started_at.set(None);
            self.note("stop");
            Ok(())
        }
        async fn steer(&mut self, route: Route) -> Result<()> {
            self.note(&format!("{route:?}"));
            anyhow::ensure!(self.door_works, "no door");
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn in_a_rollout_the_copy_serves_before_the_server_ends_and_outlasts_the_probation() {
        let end = 72;
        let host = Scripted::new(&[
            (0, Health::Ready),
            (60, Health::Stopping),
            (end, Health::Absent),
            (80, Health::Ready),
        ]);
        assert_eq!(host.watch_for(100).await, Mode::SelfHosted);
        assert_eq!(host.events(), ["SelfHosted", "start", "Copy", "SelfHosted", "stop"]);
        assert!(host.last("Copy").as_secs() < end);
        assert!(host.last("stop") >= host.last("SelfHosted") + PROBATION);
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_boot_only_a_revision_that_was_not_kept_has_a_probation() {
        for is_kept in [true, false] {
            let host =
                Scripted { is_kept, ..Scripted::new(&[(0, Health::Absent), (9, Health::Ready)]) };
            assert_eq!(host.watch_for(20).await, Mode::SelfHosted);
            assert_eq!(host.last("stop") < host.last("SelfHosted") + PROBATION, is_kept);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_is_often_slow_gets_no_copy_but_a_silent_one_does() {
        let fits = (0..10).flat_map(|n| [(30 * n, Health::Slow), (30 * n + 15, Health::Ready)]);
        let busy = Scripted::new(&fits.collect::<Vec<_>>());
        assert_eq!(busy.watch_for(300).await, Mode::SelfHosted);
        assert_eq!(busy.events(), ["SelfHosted"]);

        let hung = Scripted::new(&[(0, Health::Ready), (10, Health::Slow)]);
        assert_eq!(hung.watch_for(60).await, Mode::Temporary);
        assert_eq!(hung.events(), ["SelfHosted", "start", "Copy"]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_door_holds_clients_from_an_exit_on_though_a_probe_is_under_way() {
        let host = Scripted::new(&[(0, Health::Ready), (10, Health::Slow), (11, Health::Absent)]);
        host.exit.set(Some(host.began + Duration::from_secs(11)));
        assert_eq!(host.watch_for(30).await, Mode::Temporary);
        assert_eq!(host.last("HoldAllButKubelet"), Duration::from_secs(11));
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_boot_a_controller_gets_a_copy_only_if_its_own_pod_is_late() {
        let first_copy = async |script: &[(u64, Health)]| {
            let (host, view) = (Scripted::new(script), watch::Sender::<View>::default());
            view.send_modify(|view| {
                view.note(Component::ApiServer, Mode::Temporary, Route::Copy, Health::Absent)
            });
            let _ = tokio::time::timeout(
                Duration::from_secs(60),
                run(&host, Component::Scheduler, &view),
            )
            .await;
            host.events().contains(&"start".into()).then(|| host.last("start").as_secs())
        };
        assert_eq!(first_copy(&[(0, Health::Absent), (8, Health::Ready)]).await, None);
        assert_eq!(first_copy(&[(0, Health::Absent)]).await, Some(POD_START_TIME.as_secs()));
        assert_eq!(first_copy(&[(0, Health::Ready), (3, Health::Absent)]).await, Some(3));
    }

    #[tokio::test(start_paused = true)]
    async fn a_restarted_agent_never_closes_the_door_on_a_copy() {
        let host = Scripted::new(&[(0, Health::Absent)]);
        host.started_at.set(Some(Instant::now()));
        assert_eq!(host.watch_for(10).await, Mode::Temporary);
        assert_eq!(host.events(), ["Hold", "Copy"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_copy_that_no_door_leads_to_does_not_count_as_serving() {
        let host = Scripted { door_works: false, ..Scripted::new(&[(0, Health::Absent)]) };
        assert_eq!(host.watch_for(10).await, Mode::Down);
    }
}

//! What the failover loops see, for the other controllers to act on.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::config::Component;
use crate::fallback::report::Mode;
use crate::fallback::rule::Route;
use crate::fallback::{Bar, Health};
use crate::host::process::Process;

/// For this long after a change the agent polls faster, as more changes tend to follow.
const FAST_POLL_WINDOW: Duration = Duration::from_secs(30);

#[derive(Clone, Default, PartialEq)]
pub struct View {
    /// Written by the failover loops.
    pub components: BTreeMap<Component, ComponentState>,
    api_up_since: Option<SystemTime>,
    /// Written by the verifiers.
    pub standings: BTreeMap<Component, Standing>,
    /// When the API server's preStop hook called. `leaving` expires, and `last_pre_stop` does not.
    pub leaving: Option<SystemTime>,
    pub last_pre_stop: Option<SystemTime>,
    /// Written by the shutdown, while this host is about to go down.
    pub shutdown: Option<Shutdown>,
    /// This field and the rest are written by etcd's controllers.
    pub etcd: Option<Health>,
    etcd_ready_since: Option<SystemTime>,
    /// This host's member is not well, and the door leads to another.
    pub borrows_etcd: bool,
    pub etcd_is_full: bool,
    /// The member's process, and the time, when it was about to be restarted.
    pub etcd_leaves: Option<(Process, Instant)>,
    /// Set while the member is being defragmented.
    pub etcd_pauses_until: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shutdown {
    Begun,
    /// The API server has stopped.
    Done,
}

/// Whether a self-hosted component may serve.
#[derive(Clone, PartialEq)]
pub enum Standing {
    /// Not yet, for the reason given.
    OnProof(String),
    Cleared(Process),
    Barred(Bar),
}

#[derive(Clone, PartialEq)]
pub struct ComponentState {
    pub mode: Mode,
    /// When the component entered that mode.
    pub since: Instant,
    pub route: Route,
    pub own: Health,
}

impl View {
    /// Whether every failover loop has run once.
    pub fn is_whole(&self) -> bool {
        self.components.len() == Component::ALL.len()
    }

    pub fn note(&mut self, component: Component, mode: Mode, route: Route, own: Health) {
        let unchanged = self.components.get(&component).filter(|state| state.mode == mode);
        let since = unchanged.map_or_else(Instant::now, |state| state.since);
        self.components.insert(component, ComponentState { mode, since, route, own });
        self.api_up_since = lasting(self.api_up_since, self.api_is_up());
    }

    pub fn note_etcd(&mut self, health: Health, is_borrowed: bool) {
        self.etcd_ready_since = lasting(self.etcd_ready_since, health == Health::Ready);
        (self.etcd, self.borrows_etcd) = (Some(health), is_borrowed);
    }

    /// Weighs a probe's answer against the proof. A missing standing alone never starts a copy.
    pub fn judge(
        &self,
        component: Component,
        process: Option<Process>,
        probed: Health,
        is_covered: bool,
    ) -> Health {
        let asked = self.leaving.filter(|_| component == Component::ApiServer);
        let is_leaving = asked.is_some() && asked > process.and_then(Process::started);
        match (self.standings.get(&component), probed) {
            (Some(Standing::Barred(_)), Health::Ready | Health::Stopping) => Health::Barred,
            (Some(Standing::OnProof(_)), Health::Ready) => Health::Unproved,
            (standing, Health::Ready)
                if is_covered
                    && process.is_some()
                    && standing != process.map(Standing::Cleared).as_ref() =>
            {
                Health::Unproved
            }
            (_, Health::Ready) if is_leaving => Health::Stopping,
            (_, probed) => probed,
        }
    }

    /// Since when all that a component depends on has been healthy. An external etcd's health is unknown.
    pub fn steady_since(&self, component: Component) -> Option<SystemTime> {
        let etcd = self.etcd_ready_since.filter(|_| !self.etcd_is_full);
        match component {
            Component::ApiServer => etcd,
            _ if self.etcd.is_none() => self.api_up_since,
            _ => Some(etcd?.max(self.api_up_since?)),
        }
    }

    pub fn api_route(&self) -> Option<Route> {
        self.components.get(&Component::ApiServer).map(|state| state.route)
    }

    pub fn api_is_up(&self) -> bool {
        self.components.get(&Component::ApiServer).is_some_and(|state| state.mode != Mode::Down)
    }

    /// For how long the API server has been served as it is now, by its copy or by itself.
    pub fn api_up_for(&self) -> Option<Duration> {
        let state = self.components.get(&Component::ApiServer).filter(|_| self.api_is_up());
        state.map(|state| state.since.elapsed())
    }

    /// Whether a call to this host's API would be answered, if only after a wait at the door.
    pub fn api_is_expected(&self) -> bool {
        self.api_route().is_some_and(|route| route != Route::Nowhere)
    }

    /// For how long the self-hosted component has served with no copy beside it.
    pub fn alone_for(&self, component: Component) -> Option<Duration> {
        let state = self.components.get(&component).filter(|state| state.mode == Mode::SelfHosted);
        state.map(|state| state.since.elapsed())
    }

    pub fn is_changing(&self) -> bool {
        self.components.values().any(|state| state.since.elapsed() < FAST_POLL_WINDOW)
    }
}

fn lasting(since: Option<SystemTime>, holds: bool) -> Option<SystemTime> {
    holds.then(|| since.unwrap_or_else(SystemTime::now))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ready_server_counts_as_ready_only_once_that_very_process_is_cleared() {
        let api = Component::ApiServer;
        let this = Process::of(std::process::id().cast_signed());
        let mut view = View::default();
        let judge = |view: &View| [true, false].map(|it| view.judge(api, this, Health::Ready, it));
        assert_eq!(judge(&view), [Health::Unproved, Health::Ready]);
        view.standings.insert(api, Standing::Cleared(Process::of(1).unwrap()));
        assert_eq!(judge(&view), [Health::Unproved, Health::Ready]);
        view.standings.insert(api, Standing::OnProof(String::new()));
        assert_eq!(judge(&view), [Health::Unproved, Health::Unproved]);

        view.standings.insert(api, Standing::Cleared(this.unwrap()));
        view.leaving = Some(SystemTime::UNIX_EPOCH);
        assert_eq!(judge(&view), [Health::Ready, Health::Ready], "an earlier server's hook");
        view.leaving = Some(SystemTime::now() + Duration::from_secs(1));
        assert_eq!(judge(&view), [Health::Stopping, Health::Stopping]);
    }
}

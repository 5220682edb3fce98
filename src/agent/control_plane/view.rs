//! What the guards see, for the other controllers to act on.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::Component;
use crate::fallback::Health;
use crate::fallback::report::Mode;
use crate::fallback::rule::Route;

/// For this long after a change the agent looks often, as more changes tend to follow.
const ALERT: Duration = Duration::from_secs(30);

#[derive(Clone, Default, PartialEq)]
pub struct View {
    pub components: BTreeMap<Component, State>,
    pub etcd: Option<Health>,
    /// This host's member is down, and the door leads to another.
    pub borrows_etcd: bool,
}

#[derive(Clone, PartialEq)]
pub struct State {
    pub mode: Mode,
    /// When it came into that mode.
    pub since: Instant,
    pub route: Route,
    pub own: Health,
}

impl View {
    /// Whether every guard has had its first look.
    pub fn is_whole(&self) -> bool {
        self.components.len() == Component::ALL.len()
    }

    pub fn note(&mut self, component: Component, mode: Mode, route: Route, own: Health) {
        let unchanged = self.components.get(&component).filter(|state| state.mode == mode);
        let since = unchanged.map_or_else(Instant::now, |state| state.since);
        self.components.insert(component, State { mode, since, route, own });
    }

    pub fn api_is_up(&self) -> bool {
        self.components.get(&Component::ApiServer).is_some_and(|state| state.mode != Mode::Down)
    }

    /// Whether a call to this host's API would be answered, if only after a wait at the door.
    pub fn api_is_expected(&self) -> bool {
        self.components.get(&Component::ApiServer).is_some_and(|it| it.route != Route::Nowhere)
    }

    /// For how long the self-hosted component has served with no copy beside it.
    pub fn alone_for(&self, component: Component) -> Option<Duration> {
        let state = self.components.get(&component).filter(|state| state.mode == Mode::SelfHosted);
        state.map(|state| state.since.elapsed())
    }

    pub fn is_changing(&self) -> bool {
        self.components.values().any(|state| state.since.elapsed() < ALERT)
    }
}

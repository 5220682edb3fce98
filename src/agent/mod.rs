//! The agent of a control-plane host.
//!
//! Its [`guard`]s hold the rule, and depend on nothing but this host. Its other duties use the API,
//! each in a loop of its own, so that none can delay a guard or another duty.

mod approve;
pub mod bridge;
mod diagnose;
mod endpoints;
mod etcd;
mod guard;
mod keep;
mod lease;
mod log;
mod membership;
mod renew;
mod reporter;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use kube::Client;
use tokio::sync::watch;

use self::log::Log;
use crate::config::Component;
use crate::fallback::report::Mode;
use crate::fallback::rule::Route;
use crate::fallback::{Health, Prober};
use crate::host::containers::Containers;
use crate::host::membership::Membership;
use crate::host::process::Process;
use crate::host::{ControlPlane, Host};
use crate::k8s;
use crate::pki::https::Renewing;
use crate::pki::table::AGENT;
use crate::util::wait::within;

/// For this long after a change the agent looks often, as more changes tend to follow.
const ALERT: Duration = Duration::from_secs(30);
/// The longest that one round of a duty may take.
const ROUND: Duration = Duration::from_secs(10);

struct Agent {
    host: Host,
    plane: ControlPlane,
    prober: Prober,
    containers: Containers,
    client: Renewing<Client>,
    view: watch::Sender<View>,
    changed: Cell<Instant>,
    membership: RefCell<Membership>,
    /// Self-hosted controllers that say they are healthy, but leave the lease to nobody.
    idlers: RefCell<BTreeMap<Component, Vec<Process>>>,
}

/// What the guards see.
#[derive(Clone, Default, PartialEq)]
struct View {
    components: BTreeMap<Component, State>,
    etcd: Option<Health>,
}

#[derive(Clone, PartialEq)]
struct State {
    mode: Mode,
    since: Instant,
    route: Route,
    own: Health,
}

pub async fn run(host: Host, plane: ControlPlane) -> Result<()> {
    let agent = &Agent {
        host,
        plane,
        prober: Prober::new(),
        containers: Containers::default(),
        client: Renewing::new(AGENT),
        view: watch::Sender::default(),
        changed: Cell::new(Instant::now()),
        membership: RefCell::new(Membership::load()),
        idlers: RefCell::default(),
    };
    // Certificates may have expired while the host was off, and nothing works until they are renewed.
    Log::new("renew certificates").outcome(renew::round(agent).await.map(drop));
    let leases =
        [Component::ControllerManager, Component::Scheduler].map(|it| lease::run(agent, it));
    tokio::join!(
        join_all(Component::ALL.map(|component| guard::run(agent, component))),
        etcd::run(agent),
        announce_ready(agent),
        join_all(leases),
        approve::run(agent),
        endpoints::run(agent),
        keep::run(agent),
        membership::run(agent),
        renew::run(agent),
        reporter::run(agent),
    );
    Ok(())
}

/// Lets systemd start the kubelet, once the door is there for its first connection.
async fn announce_ready(agent: &Agent) {
    let _ =
        agent.view.subscribe().wait_for(|view| view.components.len() == Component::ALL.len()).await;
    Log::new("tell systemd that the agent is ready")
        .outcome(sd_notify::notify(&[sd_notify::NotifyState::Ready]).map_err(Into::into));
}

/// How long to pause between rounds: while things change, and while they do not.
struct Pace {
    alert: Duration,
    calm: Duration,
}

impl Pace {
    const fn millis(alert: u64, calm: u64) -> Self {
        Self { alert: Duration::from_millis(alert), calm: Duration::from_millis(calm) }
    }
}

impl Agent {
    async fn client(&self) -> Result<Client> {
        self.client.get(k8s::local).await
    }

    fn state(&self, component: Component) -> Option<State> {
        self.view.borrow().components.get(&component).cloned()
    }

    fn note(&self, component: Component, mode: Mode, route: Route, own: Health) {
        let unchanged = self.state(component).filter(|state| state.mode == mode);
        let since = unchanged.map_or_else(Instant::now, |state| state.since);
        let state = State { mode, since, route, own };
        self.update(|view| drop(view.components.insert(component, state)));
    }

    fn api_is_up(&self) -> bool {
        self.state(Component::ApiServer).is_some_and(|state| state.mode != Mode::Down)
    }

    /// Whether a call to this host's API would be answered, if only after a wait at the door.
    fn api_is_expected(&self) -> bool {
        self.state(Component::ApiServer).is_some_and(|state| state.route != Route::Nowhere)
    }

    fn update(&self, change: impl FnOnce(&mut View)) {
        let modified = self.view.send_if_modified(|view| {
            let before = view.clone();
            change(view);
            *view != before
        });
        if modified {
            self.changed.set(Instant::now());
        }
    }

    /// The first other control-plane host that answers as ready on `port`.
    async fn healthy_peer(
        &self,
        port: u16,
        probe: impl AsyncFn(SocketAddr) -> Health,
    ) -> Option<SocketAddr> {
        let peers = self.membership.borrow().peers.clone();
        let ask = async |peer| (peer, probe(peer).await);
        let mut answers: FuturesUnordered<_> =
            peers.into_iter().map(|peer| ask(SocketAddr::new(peer, port))).collect();
        while let Some((peer, health)) = answers.next().await {
            if health == Health::Ready {
                return Some(peer);
            }
        }
        None
    }

    /// Sleeps until the next round is due, or the view changes.
    async fn pause(&self, pace: &Pace, view: &mut watch::Receiver<View>) {
        let length = if self.changed.get().elapsed() < ALERT { pace.alert } else { pace.calm };
        let _ = tokio::time::timeout(length, view.changed()).await;
    }

    /// Does a duty round after round, whenever the API is up.
    async fn repeat(
        &self,
        duty: &str,
        pace: Pace,
        mut round: impl AsyncFnMut(Client) -> Result<()>,
    ) {
        let (mut log, mut view) = (Log::patient(duty), self.view.subscribe());
        loop {
            if self.api_is_up() {
                log.outcome(within(ROUND, async { round(self.client().await?).await }).await);
            }
            self.pause(&pace, &mut view).await;
        }
    }
}

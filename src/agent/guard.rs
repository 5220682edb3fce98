//! Holds the rule for one component: look, decide, act, again.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Agent, Log, Pace};
use crate::config::{Component, LOCAL, SELF_HOSTED, TEMPORARY};
use crate::door::Door;
use crate::fallback::report::Mode;
use crate::fallback::rule::{Route, Seen, Step, next_step};
use crate::fallback::{Cover, Health, copy};
use crate::host::addresses;
use crate::host::process::Process;
use crate::k8s::pod::find_flag;

/// While a handover is under way, each look may be the one that ends it.
const HANDOVER: Duration = Duration::from_millis(100);
const STEADY: Duration = Duration::from_secs(1);
/// A guard rests this many times as long as it has looked, which leaves a slow host its cores.
const IDLE_SHARE: u32 = 4;
/// A copy that is raised and ready is checked this rarely, which leaves the cores to what is starting.
const RECHECK: Duration = Duration::from_secs(1);
/// Debian gives the host's own name the second of these.
const LOOPBACK: [IpAddr; 3] =
    [LOCAL, IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1)), IpAddr::V6(Ipv6Addr::LOCALHOST)];

struct Guard<'a> {
    agent: &'a Agent,
    cover: Cover<'a>,
    /// Only the API server has one.
    door: Option<Door>,
    step: Step,
    first_boot: bool,
    /// What the last look saw of the self-hosted one, and since when each has seen that.
    own: (Health, Instant),
    copy_process: Option<Process>,
    /// When the copy was last raised, and last found ready.
    raised: Option<Instant>,
    copy_ready: Option<Instant>,
}

pub async fn run(agent: &Agent, component: Component) {
    let (mut guard, duty) = (Guard::new(agent, component), format!("cover {component}"));
    let (mut log, mut view) = (Log::new(&duty), agent.view.subscribe());
    loop {
        let began = Instant::now();
        let seen = guard.look().await;
        if let Some(outcome) = guard.act(next_step(guard.step, &seen)).await {
            log.outcome(outcome);
        }
        let mode = guard.mode(&seen.own);
        agent.note(component, mode, guard.step.route, seen.own);
        view.mark_unchanged();
        let alert = (IDLE_SHARE * began.elapsed()).clamp(HANDOVER, STEADY);
        let alert = if mode == Mode::SelfHosted { STEADY } else { alert };
        agent.pause(&Pace { alert, calm: STEADY }, &mut view).await;
    }
}

impl<'a> Guard<'a> {
    fn new(agent: &'a Agent, component: Component) -> Self {
        let cover = Cover { host: &agent.host, component };
        Self {
            agent,
            door: (component == Component::ApiServer)
                .then(|| Door::new((SELF_HOSTED, agent.plane.port).into())),
            step: Step { cover: cover.is_raised(), route: Route::Nowhere },
            cover,
            first_boot: !agent.host.finished,
            own: (Health::Absent, Instant::now()),
            copy_process: None,
            raised: None,
            copy_ready: None,
        }
    }

    async fn look(&mut self) -> Seen {
        let agent = self.agent;
        let (own, copy) = tokio::join!(
            probe_own(agent, self.cover.component, self.step.cover),
            self.probe_copy()
        );
        if own != self.own.0 {
            self.own = (own.clone(), Instant::now());
        }
        let has_etcd = async || !agent.plane.runs_etcd || !running(agent, "etcd").await.is_empty();
        Seen {
            lasted: self.own.1.elapsed(),
            copy_is_starting: self.door.is_some()
                && self.copy_process.is_some()
                && (self.step.route == Route::Hold || copy == Health::Ready || has_etcd().await),
            lacks_api: self.door.is_none() && !agent.api_is_expected(),
            first_boot: self.first_boot,
            retired: agent.membership.borrow().retired,
            own,
            copy,
        }
    }

    async fn probe_copy(&mut self) -> Health {
        if self.door.is_none() || !self.step.cover {
            return Health::Absent;
        }
        if is_recent(self.copy_ready) && self.copy_process.is_some_and(Process::is_running) {
            return Health::Ready;
        }
        let health = self.agent.prober.api_server((TEMPORARY, self.agent.plane.port).into()).await;
        self.copy_ready = (health == Health::Ready).then(Instant::now);
        health
    }

    /// Returns how raising or lowering the copy went, if either was due.
    async fn act(&mut self, step: Step) -> Option<Result<()>> {
        let last = std::mem::replace(&mut self.step, step);
        self.first_boot &= step.cover || step.route != Route::SelfHosted;
        if let Some(door) = &mut self.door {
            steer(self.agent, door, step.route).await;
        }
        self.copy_process = self.copy_process.filter(|it| it.is_running());
        if self.copy_process.is_none() && (step.cover || last.cover) {
            self.copy_process = self.cover.process(&self.agent.containers).await;
        }
        if !step.cover {
            (self.raised, self.copy_ready) = (None, None);
            return self.cover.is_raised().then(|| self.cover.lower());
        }
        if is_recent(self.raised) {
            return None;
        }
        self.raised = Some(Instant::now());
        Some(self.cover.raise(self.copy_process))
    }

    fn mode(&self, own: &Health) -> Mode {
        let copy_serves = match self.door {
            Some(_) => !matches!(self.step.route, Route::Hold | Route::Nowhere),
            None => self.copy_process.is_some(),
        };
        match (self.step.route, own) {
            (Route::Peer, _) => Mode::Retired,
            (_, Health::Ready | Health::Slow)
                if !self.step.cover && self.copy_process.is_none() =>
            {
                Mode::SelfHosted
            }
            (_, Health::Ready) => Mode::Temporary,
            _ if copy_serves => Mode::Temporary,
            _ => Mode::Down,
        }
    }
}

fn is_recent(moment: Option<Instant>) -> bool {
    moment.is_some_and(|moment| moment.elapsed() < RECHECK)
}

async fn probe_own(agent: &Agent, component: Component, is_covered: bool) -> Health {
    if component == Component::ApiServer {
        let address = (SELF_HOSTED, agent.plane.port).into();
        if !is_covered {
            return agent.prober.api_server_alone(address).await;
        }
        let all = running(agent, component.name()).await;
        if all.into_iter().filter(|it| !it.has_variable(copy::VARIABLE)).count() > 1 {
            return Health::Doubled;
        }
        return agent.prober.api_server(address).await;
    }
    if agent
        .idlers
        .borrow()
        .get(&component)
        .is_some_and(|all| all.iter().any(|process| process.is_running()))
    {
        return Health::Unready("it runs, but does not take the lease".into());
    }
    let usual = component.default_port();
    match agent.prober.controller((LOCAL, usual).into()).await {
        Health::Absent => match moved_port(agent, component).await.filter(|&port| port != usual) {
            Some(port) => agent.prober.controller((LOCAL, port).into()).await,
            None => Health::Absent,
        },
        health => health,
    }
}

/// The `--secure-port` of the self-hosted controller, if one runs with that flag.
async fn moved_port(agent: &Agent, component: Component) -> Option<u16> {
    let running = running(agent, component.name()).await;
    let ports =
        running.iter().filter_map(|it| find_flag(&it.arguments(), "--secure-port")?.parse().ok());
    ports.into_iter().find(|&port| port != 0)
}

/// A guard goes on by its probes alone while the runtime does not answer.
async fn running(agent: &Agent, name: &str) -> Vec<Process> {
    agent.containers.named(name).await.unwrap_or_default()
}

async fn steer(agent: &Agent, door: &mut Door, route: Route) {
    let (port, is_alone) = (agent.plane.port, agent.membership.borrow().peers.is_empty());
    // Listed anew each time, as an address may move to this host while the door is open.
    let everywhere = || -> Vec<IpAddr> {
        addresses::all().into_iter().flatten().map(|link| link.ip()).chain(LOOPBACK).collect()
    };
    match route {
        Route::SelfHosted | Route::Nowhere => door.close(),
        Route::Copy => door.open(&everywhere(), Some((TEMPORARY, port).into())),
        Route::Hold if is_alone => door.open(&everywhere(), None),
        // Clients from elsewhere are better refused, so that they try another host.
        Route::Hold => door.open(&LOOPBACK, None),
        Route::Peer => {
            let probe = async |peer| agent.prober.api_server(peer).await;
            door.open(&LOOPBACK, agent.healthy_peer(port, probe).await);
        }
    }
}

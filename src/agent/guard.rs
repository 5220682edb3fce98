//! Holds the rule for one component: look, decide, act, again.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use super::{Agent, Log, Pace};
use crate::cluster::{Component, LOCAL, SELF_HOSTED, TEMPORARY};
use crate::host::addresses;
use crate::host::process::Process;
use crate::plane::report::Mode;
use crate::plane::rule::{Route, Seen, Step, next_step};
use crate::plane::{Cover, Door, Health, copy};
use crate::pod::find_flag;

const PACE: Pace = Pace::millis(100, 1000);
/// Debian gives the host's own name the second of these.
const LOOPBACK: [IpAddr; 3] =
    [LOCAL, IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1)), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub async fn run(agent: &Agent, component: Component) {
    let (cover, duty) = (Cover { host: &agent.host, component }, format!("cover {component}"));
    let (mut log, mut view) = (Log::new(&duty), agent.view.subscribe());
    let mut door = (component == Component::ApiServer)
        .then(|| Door::new((SELF_HOSTED, agent.plane.port).into()));
    let mut step = Step { cover: cover.is_raised(), route: Route::Nowhere };
    let (mut healthy_since, mut copy_process) = (None, None);
    let mut first_boot = !agent.host.finished;
    loop {
        let (own, copy) = tokio::join!(probe_own(agent, component, step.cover), async {
            match door.is_some() && step.cover {
                true => agent.prober.api_server((TEMPORARY, agent.plane.port).into()).await,
                false => Health::Absent,
            }
        });
        healthy_since = (own == Health::Ready).then(|| healthy_since.unwrap_or_else(Instant::now));
        let healthy_for = healthy_since.map(|since| since.elapsed()).unwrap_or_default();
        let has_etcd = || !agent.plane.runs_etcd || !Process::named("etcd").is_empty();
        let copy_is_starting = door.is_some()
            && copy_process.is_some()
            && (step.route == Route::Hold || copy == Health::Ready || has_etcd());
        let seen = Seen {
            own,
            healthy_for,
            copy,
            copy_is_starting,
            first_boot,
            retired: agent.membership.borrow().retired,
        };
        let was_covering = step.cover;
        step = next_step(step, &seen);
        first_boot &= step.cover;

        if let Some(door) = &mut door {
            steer(agent, door, step.route).await;
        }
        if step.cover {
            log.outcome(cover.raise());
        } else if cover.is_raised() {
            log.outcome(cover.lower());
        }

        copy_process = copy_process.filter(|it: &Process| it.is_running());
        if copy_process.is_none() && (step.cover || was_covering) {
            copy_process = cover.process();
        }
        let copy_serves = match door {
            Some(_) => !matches!(step.route, Route::Hold | Route::Nowhere),
            None => copy_process.is_some(),
        };
        let mode = match (step.route, &seen.own) {
            (Route::Peer, _) => Mode::Retired,
            (_, Health::Ready) if !step.cover && copy_process.is_none() => Mode::SelfHosted,
            (_, own) if *own == Health::Ready || copy_serves => Mode::Temporary,
            _ => Mode::Down,
        };
        agent.note(component, mode, seen.own);
        view.mark_unchanged();
        agent.pause(&PACE, &mut view).await;
    }
}

async fn probe_own(agent: &Agent, component: Component, is_covered: bool) -> Health {
    if component == Component::ApiServer {
        let own = || {
            Process::named(component.name())
                .into_iter()
                .filter(|it| !it.has_variable(copy::VARIABLE))
        };
        if is_covered && own().filter(|it| it.is_running()).count() > 1 {
            return Health::Doubled;
        }
        return agent.prober.api_server((SELF_HOSTED, agent.plane.port).into()).await;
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
        Health::Absent => match moved_port(component).filter(|&port| port != usual) {
            Some(port) => agent.prober.controller((LOCAL, port).into()).await,
            None => Health::Absent,
        },
        health => health,
    }
}

/// The `--secure-port` of the self-hosted controller, if one runs with that flag.
fn moved_port(component: Component) -> Option<u16> {
    let running = Process::named(component.name());
    let ports =
        running.iter().filter_map(|it| find_flag(&it.arguments(), "--secure-port")?.parse().ok());
    ports.into_iter().find(|&port| port != 0)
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

//! Renews this host's certificates at two thirds of their life.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::{Agent, Log};
use crate::cluster::Component;
use crate::files::{self, PUBLIC, Tree};
use crate::host::process::Process;
use crate::host::{self, Host, systemd};
use crate::layout::host::TLS;
use crate::pki::{self, Plan, Renew};
use crate::say;

/// The clock may jump, so the agent never sleeps through to the day.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// Kubernetes' clients look for a new certificate every five minutes.
const RELOAD: Duration = Duration::from_secs(6 * 60);

pub(super) async fn run(agent: &Agent) {
    let mut log = Log::new("renew certificates");
    loop {
        let due = round(agent);
        let sleep = due
            .as_ref()
            .map_or(LONGEST_SLEEP, |due| due.duration_since(SystemTime::now()).unwrap_or_default());
        log.outcome(due.map(drop));
        tokio::time::sleep(sleep.clamp(Duration::from_secs(1), LONGEST_SLEEP)).await;
    }
}

/// Returns when the next one is due.
pub(super) fn round(agent: &Agent) -> Result<SystemTime> {
    let (mut tls, now) = (host::read_tls()?, SystemTime::now());
    let issued = on_host(&agent.host, &Plan::of(&tls)?, &mut tls, Renew::Due)?;
    if !issued.is_empty() {
        say::note(format_args!("renewed {}", issued.join(", ")));
    }
    let dues = pki::certificates(&tls)?.into_iter().map(|(_, certificate)| certificate.due());
    Ok(dues.filter(|&due| due > now).min().unwrap_or(now + LONGEST_SLEEP))
}

/// Reissues this host's certificates. The keys stay, so a reader never sees half of a pair.
pub fn on_host(
    host: &Host,
    plan: &Plan,
    tls: &mut Tree,
    renew: Renew,
) -> Result<Vec<&'static str>> {
    let (before, now) = (tls.clone(), SystemTime::now());
    let issued = plan.issue(tls, renew, now)?;
    // In reverse, a key that had to be made comes before its certificate.
    for (path, bytes) in tls.iter().rev().filter(|(path, bytes)| before.get(*path) != Some(bytes)) {
        let mode = if path.ends_with(".key") { files::PRIVATE } else { PUBLIC };
        files::write(format!("{TLS}/{path}"), bytes, mode)?;
    }
    // Servers reload at once. A client's open connections would outlive its old certificate.
    let ends_soon = |name| {
        issued.contains(&name)
            && !pki::certificate(&before, name).is_ok_and(|old| old.not_after > now + RELOAD)
    };
    for (name, component) in [
        (pki::table::CONTROLLER_MANAGER, Component::ControllerManager),
        (pki::table::SCHEDULER, Component::Scheduler),
    ] {
        if ends_soon(name) {
            Process::named(component.name()).into_iter().for_each(Process::terminate);
        }
    }
    if ends_soon(pki::table::KUBELET) && host.own_kubelet {
        systemd::run("systemctl", &["try-restart", "--no-block", systemd::KUBELET])?;
    }
    Ok(issued)
}

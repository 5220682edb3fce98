//! Watches a controller's lease: frees it when its holder has exited, and notices when nobody takes it.
//!
//! The controller manager never releases its lease, and a successor would wait 15 s for it.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::api::PostParams;
use kube::{Api, Client};

use super::{Agent, Pace};
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::report::Mode;
use crate::host;
use crate::host::process::Process;
use crate::k8s::pod::find_flag;
use crate::util::say;

/// A healthy standby takes a lease within about 20 s of its last renewal.
const VACANCY: Duration = Duration::from_secs(45);

struct Watch<'a> {
    agent: &'a Agent,
    component: Component,
    /// A holder on this host, and the processes that could be it.
    suspects: Option<(String, Vec<Process>)>,
    /// The lease, and since when we have seen it like this without a break.
    unchanged: Option<(LeaseSpec, Instant)>,
}

pub async fn run(agent: &Agent, component: Component) {
    let mut watch = Watch { agent, component, suspects: None, unchanged: None };
    let duty = format!("watch the lease of {component}");
    agent.repeat(&duty, Pace::millis(200, 5000), async |client| watch.round(client).await).await;
}

/// Whether a controller with these flags uses the lease that we know of.
pub fn is_used_with<'a>(flag: impl Fn(&str) -> Option<&'a str>) -> bool {
    let moved = ["--leader-elect-resource-name", "--leader-elect-resource-namespace", "--config"];
    flag("--leader-elect") != Some("false") && moved.iter().all(|name| flag(name).is_none())
}

/// Whether a holder, which calls itself `HOSTNAME_UUID`, ran on this host.
pub fn is_here(agent: &Agent, holder: &str) -> bool {
    let hostname = host::hostname();
    // Two hosts may share a host name, but not a node name.
    let is_unique = hostname.eq_ignore_ascii_case(&agent.host.node.name)
        || agent.membership.borrow().peers.is_empty();
    is_unique && holder.rsplit_once('_').is_some_and(|(name, _)| name == hostname)
}

impl Watch<'_> {
    async fn round(&mut self, client: Client) -> Result<()> {
        let (leases, name) = (Api::<Lease>::namespaced(client, KUBE_SYSTEM), self.component.name());
        let unchanged = self.unchanged.take();
        let Some(mut lease) = leases.get_opt(name).await? else { return Ok(()) };
        let spec = lease.spec.get_or_insert_default();
        self.note_vacancy(unchanged, spec).await?;
        if self.holder_has_exited(spec).await? {
            spec.holder_identity = Some(String::new());
            // It carries its resource version, so this fails if anyone has renewed it meanwhile.
            leases.replace(name, &PostParams::default(), &lease).await?;
            say::note(format_args!("freed the lease of {name}, whose holder has exited"));
        }
        Ok(())
    }

    /// Nothing says which process holds a lease. But it is one of those that had started by the
    /// time of its last renewal, so once all of them have exited, the holder has.
    async fn holder_has_exited(&mut self, lease: &LeaseSpec) -> Result<bool> {
        let holder = lease.holder_identity.as_ref().filter(|holder| is_here(self.agent, holder));
        let Some((holder, renewed)) = holder.zip(lease.renew_time.as_ref()) else {
            return Ok(false);
        };
        if self.suspects.as_ref().is_none_or(|(known, _)| known != holder) {
            let mut processes = self.agent.containers.named(self.component.name()).await?;
            let renewed = SystemTime::from(renewed.0) + Duration::from_millis(100);
            processes.retain(|process| process.started().is_none_or(|started| started <= renewed));
            self.suspects = Some((holder.clone(), processes));
        }
        let mut suspects = self.suspects.iter().flat_map(|(_, processes)| processes);
        Ok(!suspects.any(|process| process.is_running()))
    }

    /// A controller that cannot reach the API, say for a wrong kubeconfig, still says it is healthy.
    async fn note_vacancy(
        &mut self,
        before: Option<(LeaseSpec, Instant)>,
        lease: &LeaseSpec,
    ) -> Result<()> {
        let since = before
            .filter(|(before, _)| before == lease)
            .map_or_else(Instant::now, |(_, since)| since);
        self.unchanged = Some((lease.clone(), since));
        let was_steady = |component| {
            self.agent
                .state(component)
                .is_some_and(|state| state.since.elapsed() > VACANCY && state.mode != Mode::Down)
        };
        let is_uncovered =
            self.agent.state(self.component).is_some_and(|state| state.mode == Mode::SelfHosted);
        if since.elapsed() > VACANCY
            && is_uncovered
            && was_steady(self.component)
            && was_steady(Component::ApiServer)
        {
            let mut idlers = self.agent.containers.named(self.component.name()).await?;
            idlers.retain(|process| {
                let arguments = process.arguments();
                is_used_with(|name| find_flag(&arguments, name))
            });
            self.agent.idlers.borrow_mut().insert(self.component, idlers);
        }
        Ok(())
    }
}

//! Watches a controller's lease: frees it when its holder has exited, and notices when nobody takes it.
//!
//! The controller manager never releases its lease, and a successor would wait for it to run out.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::coordination::v1::{self as api, LeaseSpec};
use kube::Api;
use tokio::time::Instant;

use super::Plane;
use super::view::View;
use crate::agent::control::{Again, Controller};
use crate::config::timing::LEASE;
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::report::Mode;
use crate::host;
use crate::host::process::Process;
use crate::k8s;
use crate::k8s::cache::{self, Cache, Watch};
use crate::k8s::pod::find_flag;

/// By the time a lease has gone unrenewed for this long, any healthy standby has taken it.
const VACANT_AFTER: Duration = LEASE.saturating_add(Duration::from_secs(15));
const FAST_POLL: Duration = Duration::from_millis(200);
const SLOW_POLL: Duration = Duration::from_secs(5);

pub struct Lease {
    pub component: Component,
    api: Api<api::Lease>,
    cache: Cache<api::Lease>,
    /// Self-hosted controllers that say they are healthy, but leave the lease to nobody.
    idlers: RefCell<Vec<Process>>,
}

#[derive(Default)]
struct Memory {
    /// A holder's identity on this host, and the processes that could be that holder.
    suspects: Option<(String, Vec<Process>)>,
    /// The lease, and since when we have seen it like this without a break.
    unchanged: Option<(LeaseSpec, Instant)>,
}

/// Whether a controller with these flags uses the default lease.
pub fn is_used_with<'a>(flag: impl Fn(&str) -> Option<&'a str>) -> bool {
    let moved = ["--leader-elect-resource-name", "--leader-elect-resource-namespace", "--config"];
    flag("--leader-elect") != Some("false") && moved.iter().all(|name| flag(name).is_none())
}

/// Whether a lease's holder ran on this host.
pub fn is_here(plane: &Plane, holder: &str) -> bool {
    is_of_host(holder, &host::hostname(), plane.agent.name(), plane.is_alone())
}

/// Whether [`is_here`] can recognise a holder on this host.
pub fn is_traceable(plane: &Plane) -> bool {
    is_here(plane, &format!("{}_any", host::hostname()))
}

/// A holder calls itself `HOSTNAME_UUID`. Two hosts may share a host name, but not a node name.
fn is_of_host(holder: &str, hostname: &str, node: &str, is_alone: bool) -> bool {
    (is_alone || hostname.eq_ignore_ascii_case(node))
        && holder.rsplit_once('_').is_some_and(|(name, _)| name == hostname)
}

/// A lease does not name its holder's process, but that process had started by the last renewal.
fn could_hold(started: Option<SystemTime>, renewed: SystemTime) -> bool {
    started.is_none_or(|started| started <= renewed + Duration::from_millis(100))
}

/// Whether the self-hosted controller has had all that it needs, and the time, to take the lease.
fn is_to_blame(view: &View, component: Component, unchanged: Duration) -> bool {
    let api_server = view.components.get(&Component::ApiServer);
    unchanged > VACANT_AFTER
        && view.alone_for(component).is_some_and(|alone| alone > VACANT_AFTER)
        && api_server
            .is_some_and(|api| api.mode != Mode::Down && api.since.elapsed() > VACANT_AFTER)
}

impl Lease {
    pub fn watch(plane: &Plane, component: Component) -> Self {
        let api = Api::namespaced(plane.agent.client.clone(), KUBE_SYSTEM);
        let cache = Watch::of(api.clone()).named(component.name()).start();
        Self { component, api, cache, idlers: RefCell::default() }
    }

    pub fn spec(&self) -> Option<LeaseSpec> {
        cache::only(&self.cache)??.spec
    }

    /// Whether a running controller ignores the vacant lease. One that is cut off from the API looks healthy.
    pub fn is_ignored(&self) -> bool {
        self.idlers.borrow().iter().any(|process| process.is_running())
    }

    pub async fn run(&self, plane: &Plane<'_>) {
        let mut memory = Memory::default();
        let duty = format!("watch the lease of {}", self.component);
        let controller = Controller::new(duty).on(&self.cache).on(&plane.view.subscribe());
        controller.run(async || self.round(plane, &mut memory).await).await;
    }

    async fn round(&self, plane: &Plane<'_>, memory: &mut Memory) -> Result<Again> {
        let name = self.component.name();
        let before = memory.unchanged.take();
        // A watch also falls silent when the API is in trouble, so ask before blaming the controller.
        let lease = match &before {
            Some((_, since)) if since.elapsed() >= SLOW_POLL => self.api.get_opt(name).await?,
            _ => cache::only(&self.cache).flatten(),
        };
        let Some(mut lease) = lease.filter(|_| plane.view.borrow().api_is_up()) else {
            return Ok(None);
        };
        let spec = lease.spec.get_or_insert_default();
        let since =
            before.filter(|(before, _)| before == spec).map_or_else(Instant::now, |(_, at)| at);
        memory.unchanged = Some((spec.clone(), since));

        if is_to_blame(&plane.view.borrow(), self.component, since.elapsed()) {
            let mut idlers = plane.containers.named(name).await?;
            idlers.retain(|process| {
                let arguments = process.arguments();
                is_used_with(|name| find_flag(&arguments, name))
            });
            self.idlers.replace(idlers);
        }
        if self.holder_has_exited(plane, memory, spec).await? {
            k8s::lease::free(&self.api, lease).await?;
            tracing::info!("freed the lease of {name}, whose holder has exited");
        }
        let is_alert = plane.view.borrow().is_changing() && since.elapsed() < SLOW_POLL;
        Ok(Some(if is_alert { FAST_POLL } else { SLOW_POLL }))
    }

    async fn holder_has_exited(
        &self,
        plane: &Plane<'_>,
        memory: &mut Memory,
        lease: &LeaseSpec,
    ) -> Result<bool> {
        let holder = lease.holder_identity.as_ref().filter(|holder| is_here(plane, holder));
        let Some((holder, renewed)) = holder.zip(lease.renew_time.as_ref()) else {
            return Ok(false);
        };
        if memory.suspects.as_ref().is_none_or(|(known, _)| known != holder) {
            let mut processes = plane.containers.named(self.component.name()).await?;
            processes.retain(|process| could_hold(process.started(), renewed.0.into()));
            memory.suspects = Some((holder.clone(), processes));
        }
        let mut suspects = memory.suspects.iter().flat_map(|(_, processes)| processes);
        Ok(!suspects.any(|process| process.is_running()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fallback::Health;
    use crate::fallback::rule::Route;

    #[test]
    fn a_holder_is_ours_only_if_no_other_host_can_have_that_name() {
        assert!(is_of_host("Node_2_abc", "Node_2", "node_2", false));
        assert!(is_of_host("debian_abc", "debian", "node2", true));
        assert!(!is_of_host("debian_abc", "debian", "node2", false));
        assert!(!is_of_host("node20_abc", "node2", "node2", true));
    }

    #[test]
    fn a_process_that_started_after_the_last_renewal_is_not_the_holder() {
        let renewed = SystemTime::now();
        let second = Duration::from_secs(1);
        assert!(could_hold(Some(renewed - second), renewed) && could_hold(None, renewed));
        assert!(!could_hold(Some(renewed + second), renewed));
    }

    #[tokio::test(start_paused = true)]
    async fn a_controller_is_blamed_for_a_vacant_lease_only_after_a_steady_time_alone() {
        let scheduler = Component::Scheduler;
        let long = 2 * VACANT_AFTER;
        let mut view = View::default();
        let mut note = |component, mode| {
            view.note(component, mode, Route::SelfHosted, Health::Ready);
            view.clone()
        };
        note(Component::ApiServer, Mode::SelfHosted);
        let steady = note(scheduler, Mode::SelfHosted);
        assert!(!is_to_blame(&steady, scheduler, long));
        tokio::time::advance(long).await;
        assert!(is_to_blame(&steady, scheduler, long));
        assert!(!is_to_blame(&steady, scheduler, SLOW_POLL));
        assert!(!is_to_blame(&note(Component::ApiServer, Mode::Temporary), scheduler, long));
    }
}

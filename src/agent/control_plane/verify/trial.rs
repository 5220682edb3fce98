//! A controller on standby has used few of its flags, so its proof ends only once it leads.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::LeaseSpec;
use kube::Api;

use super::{Candidate, CandidateStage, Verifier};
use crate::agent::control_plane::lease;
use crate::config::KUBE_SYSTEM;
use crate::fallback::proof::{self, NotProved};
use crate::k8s;
use crate::k8s::pod::{Flags, main_container};

/// Many bad flags end a controller only in its first moments as the leader.
const MIN_LEAD_TIME: Duration = Duration::from_secs(3);

impl Verifier<'_> {
    /// One host's trial counts for all.
    pub(super) async fn try_as_leader(&self, candidate: &mut Candidate) -> Result<(), NotProved> {
        let admin = &self.plane.admin;
        let component = self.component;
        if !self.is_approved(candidate.revision()).await? {
            let waits = || NotProved::Pending("it has not led yet".into());
            let term = self.term(candidate).await?.ok_or_else(waits)?;
            let node = self.plane.agent.name();
            let outcome = proof::controller::prove(admin, component, &candidate.spec, node).await;
            if self.term(candidate).await? != Some(term) {
                return Err(waits());
            }
            outcome?;
            proof::approve(admin, component, candidate.revision()).await?;
        }
        candidate.stage = CandidateStage::Proved;
        Ok(())
    }

    /// Identifies the candidate's term: constant while it leads, with no copy beside it and a steady API.
    async fn term(&self, candidate: &Candidate) -> anyhow::Result<Option<(String, SystemTime)>> {
        let name = self.component.name();
        let steady = {
            let view = self.plane.view.borrow();
            view.alone_for(self.component).and(view.steady_since(self.component))
        };
        let Some(steady) = steady else { return Ok(None) };
        let main = main_container(&candidate.spec.pod, name);
        let uses_lease = main.is_some_and(|main| lease::is_used_with(|name| main.flag(name)));
        let lease = self.lease.filter(|_| uses_lease);
        let holder = match lease {
            Some(lease) => lease.spec().and_then(|spec| steady_holder(spec, SystemTime::now())),
            None => Some(String::new()),
        };
        let Some(holder) = holder else { return Ok(None) };
        let leads = if lease.is_some() && lease::is_traceable(self.plane) {
            lease::is_here(self.plane, &holder)
        } else {
            // The leader cannot be traced, but once the DaemonSet is rolled out, any leader runs this spec.
            let daemon_sets = Api::<DaemonSet>::namespaced(self.plane.admin.clone(), KUBE_SYSTEM);
            self.plane.is_alone() || k8s::is_rolled_out(&daemon_sets.get(name).await?)
        };
        Ok(leads.then_some((holder, steady)))
    }
}

/// Whoever has held the lease for a while, and still does.
fn steady_holder(lease: LeaseSpec, now: SystemTime) -> Option<String> {
    let renewed = SystemTime::from(lease.renew_time?.0);
    let held = renewed.duration_since(lease.acquire_time?.0.into()).ok()?;
    let is_steady = held >= MIN_LEAD_TIME && now < renewed + 2 * MIN_LEAD_TIME;
    lease.holder_identity.filter(|holder| !holder.is_empty() && is_steady)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_holder_that_has_led_for_a_while_and_still_leads_is_tried() {
        let at = |second: u8| format!("2026-01-01T00:00:{second:02}.000000Z");
        let holder = |name: &str, acquired, renewed, now| {
            let lease = json!({"holderIdentity": name, "acquireTime": at(acquired), "renewTime": at(renewed)});
            steady_holder(from_value(lease).unwrap(), humantime::parse_rfc3339(&at(now)).unwrap())
        };
        assert_eq!(holder("a", 0, 10, 11).unwrap(), "a");
        assert_eq!(
            [holder("a", 8, 10, 11), holder("a", 0, 10, 20), holder("", 0, 10, 11)],
            [None, None, None]
        );
    }
}

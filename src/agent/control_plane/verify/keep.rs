//! Keeps a spec on disk, once it has proved itself and serves with no copy beside it.

use std::time::SystemTime;

use anyhow::Result;
use kube::api::ObjectMeta;

use super::{Candidate, CandidateStage, Verifier};
use crate::agent::control::Again;
use crate::config::Component;
use crate::fallback::{Spec, copy};
use crate::k8s;
use crate::pki::table::KUBELET;
use crate::util::error::describe;

impl Verifier<'_> {
    pub(super) async fn keep_once_alone(&self, candidate: &mut Candidate) -> Result<Again> {
        let component = self.component;
        if self.plane.view.borrow().alone_for(component).is_none() {
            return Ok(None);
        }
        let mut spec = candidate.spec.clone();
        // Read as the kubelet, which may get only what this node's pods use.
        let used = spec.fetch_references(&k8s::local(KUBELET).await?).await?;
        let kept = self.history.current()?;
        let obstacle = obstacle(component, &spec, kept.as_ref(), &used, candidate.started);
        let warning = obstacle
            .as_ref()
            .map(|why| format!("its copy of {component} uses an older spec: {why}"));
        self.plane.agent.warn(component.name(), warning);
        if obstacle.is_none() && self.history.change(move |history| history.keep(&spec)).await? {
            tracing::info!("kept revision {} of {component}", candidate.revision());
            // A rollout waits for the report to say so.
            self.plane.view.send_modify(|_| {});
        }
        candidate.stage = CandidateStage::Kept;
        self.stage_copy().map(|()| None)
    }
}

/// Why a spec that serves cannot be kept. `used` are its Secrets and ConfigMaps.
fn obstacle(
    component: Component,
    spec: &Spec,
    kept: Option<&Spec>,
    used: &[ObjectMeta],
    started: SystemTime,
) -> Option<String> {
    let is_known = kept
        .is_some_and(|kept| kept.secrets == spec.secrets && kept.config_maps == spec.config_maps);
    // The container has not started with what such an object holds now, which may well be wrong.
    if let Some(edited) = used.iter().find(|object| !is_known && has_new_data(object, started)) {
        let name = edited.name.as_deref().unwrap_or_default();
        return Some(format!("{name} has changed since the pod started, so restart the DaemonSet"));
    }
    copy::derive(component, spec, None).err().as_ref().map(describe)
}

fn has_new_data(object: &ObjectMeta, since: SystemTime) -> bool {
    object.managed_fields.iter().flatten().any(|write| {
        let has = |key| write.fields_v1.as_ref().is_some_and(|fields| fields.0.get(key).is_some());
        ["f:data", "f:binaryData", "f:stringData"].into_iter().any(has)
            && write.time.as_ref().is_some_and(|time| SystemTime::from(time.0) > since)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn at(second: u8) -> String {
        format!("2026-01-01T00:00:{second:02}.000000Z")
    }

    fn time(second: u8) -> SystemTime {
        humantime::parse_rfc3339(&at(second)).unwrap()
    }

    #[test]
    fn a_spec_is_held_back_by_data_that_its_container_has_not_started_with() {
        let mut spec = Spec::default();
        spec.config_maps.insert("policy".into(), Default::default());
        let obstacle = |field: &str, edited, kept| {
            let write = json!({"time": at(edited), "fieldsV1": {field: {}}});
            let used = from_value(json!({"name": "policy", "managedFields": [write]})).unwrap();
            obstacle(Component::Scheduler, &spec, kept, &[used], time(10))
        };
        assert!(obstacle("f:data", 20, None).unwrap().starts_with("policy has changed"));
        assert_eq!(obstacle("f:data", 5, None), None);
        assert_eq!(obstacle("f:metadata", 20, None), None, "a label is no data");
        assert_eq!(obstacle("f:data", 20, Some(&spec)), None, "that data has been started with");
    }
}

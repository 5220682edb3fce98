//! Opens and closes the readiness gate of this host's self-hosted pods.
//!
//! A rollout thus leaves a host only once its proof has passed there. A kubelet's probe would know
//! nothing of that, and would raise a Warning at each start and stop.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::Plane;
use super::view::Standing;
use crate::agent::control::{Again, Controller};
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::Health;
use crate::k8s::pod;

const GATE: &str = "bootkube.io/serving";

pub async fn run(plane: &Plane<'_>, component: Component) {
    let controller = Controller::new(format!("say whether {component} is ready"));
    let controller = controller.on(&plane.pods).on(&plane.view.subscribe());
    controller.run(async || round(plane, component).await).await;
}

async fn round(plane: &Plane<'_>, component: Component) -> Result<Again> {
    let pod = plane.pod(component).filter(is_gated);
    let view = plane.view.borrow().clone();
    let Some((pod, state)) = pod.as_ref().zip(view.components.get(&component)) else {
        return Ok(None);
    };
    let is_cleared = match view.standings.get(&component) {
        Some(&Standing::Cleared(process)) => plane.containers.pod_of(process).await == pod.uid(),
        _ => false,
    };
    let is_open = is_open(pod);
    if is_open != should_be_open(is_open, &state.own, is_cleared) {
        let status = if is_open { "False" } else { "True" };
        let patch = json!({"status": {"conditions": [{"type": GATE, "status": status}]}});
        Api::<Pod>::namespaced(plane.admin.clone(), KUBE_SYSTEM)
            .patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch))
            .await?;
    }
    Ok(None)
}

pub fn is_open(pod: &Pod) -> bool {
    pod::has_condition(pod, GATE)
}

fn is_gated(pod: &Pod) -> bool {
    let mut gates = pod.spec.iter().flat_map(|spec| spec.readiness_gates.iter().flatten());
    gates.any(|gate| gate.condition_type == GATE)
}

/// A rollout ends every unready pod at once, so a busy host or a restarted agent closes no gate.
fn should_be_open(is_open: bool, own: &Health, is_cleared: bool) -> bool {
    match own {
        Health::Ready => is_open || is_cleared,
        Health::Slow | Health::Stopping => is_open,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gate_opens_only_for_the_process_that_was_cleared() {
        assert!(should_be_open(false, &Health::Ready, true));
        assert!(!should_be_open(false, &Health::Ready, false));
        assert!(!should_be_open(false, &Health::Slow, true));
    }

    #[test]
    fn a_gate_closes_for_what_does_not_serve_but_not_for_what_is_slow() {
        let stays_open = |own| should_be_open(true, &own, false);
        assert_eq!([Health::Ready, Health::Slow].map(stays_open), [true; 2]);
        assert_eq!([Health::Absent, Health::Unproved, Health::Barred].map(stays_open), [false; 3]);
    }
}

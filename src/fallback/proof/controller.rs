//! Whether the controller that leads does its part of a rollout, on which an undo depends.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetSpec};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, PodTemplateSpec, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{NotProved, metadata};
use crate::config::{CONTROL_PLANE, Component, KUBE_SYSTEM};
use crate::fallback::Spec;
use crate::k8s;
use crate::util::span::Span;

/// How long the leader has to act on the proof's object.
pub const PROOF_TIMEOUT: Duration = Duration::from_secs(30);
const PROOF_POLL: Duration = Duration::from_millis(250);

pub async fn prove(
    admin: &Client,
    component: Component,
    spec: &Spec,
    node: &str,
) -> Result<(), NotProved> {
    let metadata = metadata(component, node);
    let pod = idle_pod(component, spec);
    let (has_acted, failure) = if component == Component::Scheduler {
        let pod = Pod { metadata, spec: Some(pod), status: None };
        // A kubelet warns of a pod that is deleted while it starts.
        let pod = try_out(admin, pod, k8s::pod::has_ended).await?;
        (k8s::pods::node(&pod).is_some(), "bound no pod")
    } else {
        let is_seen =
            |set: &DaemonSet| set.status.iter().any(|status| status.observed_generation.is_some());
        let daemon_set = try_out(admin, for_no_node(metadata, pod), is_seen).await?;
        (is_seen(&daemon_set), "acted on no DaemonSet")
    };
    if !has_acted {
        let cause = format!("as the leader, it {failure} within {}", Span(PROOF_TIMEOUT));
        return Err(NotProved::Failed(cause));
    }
    Ok(())
}

/// A pod that needs no pod network and no image pull, and exits at once.
fn idle_pod(component: Component, spec: &Spec) -> PodSpec {
    let container = Container {
        name: "proof".into(),
        image: spec.image(component).map(String::from),
        command: Some(vec![component.to_string(), "--version".into()]),
        ..Container::default()
    };
    PodSpec {
        containers: vec![container],
        automount_service_account_token: Some(false),
        host_network: Some(true),
        node_selector: Some([(CONTROL_PLANE.into(), String::new())].into()),
        priority_class_name: spec.pod.priority_class_name.clone(),
        restart_policy: (component == Component::Scheduler).then(|| "Never".into()),
        tolerations: Some(vec![Toleration {
            operator: Some("Exists".into()),
            ..Default::default()
        }]),
        ..PodSpec::default()
    }
}

fn for_no_node(metadata: ObjectMeta, pod: PodSpec) -> DaemonSet {
    let labels = metadata.labels.clone();
    let spec = DaemonSetSpec {
        selector: LabelSelector { match_labels: labels.clone(), match_expressions: None },
        template: PodTemplateSpec {
            spec: Some(PodSpec { node_selector: labels.clone(), ..pod }),
            metadata: Some(ObjectMeta { labels, ..ObjectMeta::default() }),
        },
        ..DaemonSetSpec::default()
    };
    DaemonSet { metadata, spec: Some(spec), status: None }
}

/// Creates `object`, waits up to [`PROOF_TIMEOUT`] for `is_done`, deletes it, and returns its last state.
async fn try_out<K>(admin: &Client, mut object: K, is_done: impl Fn(&K) -> bool) -> Result<K>
where
    K: k8s::Namespaced + Clone + Debug + Serialize + DeserializeOwned,
{
    let api = Api::<K>::namespaced(admin.clone(), KUBE_SYSTEM);
    let name = object.name_any();
    let delete =
        async || k8s::gone(api.delete(&name, &DeleteParams::background().grace_period(0)).await);
    delete().await?;
    api.create(&PostParams::default(), &object).await.context("the proof cannot be set up")?;
    // Counting polls rather than time gives a slow API longer.
    for _ in 0..PROOF_TIMEOUT.div_duration_f32(PROOF_POLL) as u32 {
        tokio::time::sleep(PROOF_POLL).await;
        object = api.get(&name).await?;
        if is_done(&object) {
            break;
        }
    }
    delete().await.map(|()| object)
}

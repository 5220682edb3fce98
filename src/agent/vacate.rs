//! Takes this host's pods out of their Services as soon as it begins to shut down.
//!
//! The kubelet only stops them, and they would get calls until the controllers next look at the Node. A pod
//! that is deleted leaves its Services at once, as in a rolling update, and its successor starts elsewhere.

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::DeleteParams;
use kube::{Api, Client, ResourceExt};

use super::Agent;
use super::control::Controller;
use crate::host::power;
use crate::k8s::{cache, gone, node, pods};

/// The kubelet stops the pods of this priority, and higher ones, after all others.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// `deleter` may delete this host's pods.
pub async fn run(agent: &Agent, deleter: &Client) {
    let delete = async |pod: Pod| {
        let api = Api::<Pod>::namespaced(deleter.clone(), &pod.namespace().unwrap_or_default());
        gone(api.delete(&pod.name_any(), &DeleteParams::default()).await)
    };
    let round = async || {
        // The kubelet's first step in a shutdown is to report that its Node is not ready.
        let is_unready =
            cache::only(&agent.node).flatten().is_some_and(|own| !node::is_ready(&own));
        if is_unready && power::is_about_to_shut_down().await {
            let here = pods::unended_on_node(deleter, agent.name()).await?;
            try_join_all(here.into_iter().filter(is_deleted).map(delete)).await?;
        }
        Ok(None)
    };
    Controller::new("take this host's pods out of their Services").on(&agent.node).run(round).await;
}

/// Only a pod whose controller would replace it in any case. The control plane and the network keep their turn.
fn is_deleted(pod: &Pod) -> bool {
    let priority = pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or_default();
    let is_replaced = pods::owner(pod).is_some_and(|owner| match &*owner.kind {
        "ReplicaSet" | "StatefulSet" => true,
        "DaemonSet" => priority < CRITICAL_PRIORITY,
        _ => false,
    });
    is_replaced && pod.metadata.deletion_timestamp.is_none()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_job_a_static_pod_a_bare_pod_and_the_network_are_left_to_the_kubelet() {
        let goes = |kind: &str, priority: i32| {
            let owner = json!({"apiVersion": "v1", "kind": kind, "name": "a", "uid": "1", "controller": true});
            let pod = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"containers": [], "priority": priority}});
            is_deleted(&from_value(pod).unwrap())
        };
        assert!(goes("ReplicaSet", 0) && goes("StatefulSet", 0) && goes("DaemonSet", 0));
        assert!(goes("ReplicaSet", CRITICAL_PRIORITY) && !goes("DaemonSet", CRITICAL_PRIORITY));
        assert!(!goes("Job", 0) && !goes("Node", 0) && !is_deleted(&Pod::default()));
    }
}

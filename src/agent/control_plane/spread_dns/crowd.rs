//! CoreDNS's pods while they are all on one node, and what has been tried about that.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::k8s::pods;

/// Holds an [`Eviction`]. Set on the pod that stays, so that all agents share it and it ends with that pod.
pub const ANNOTATION: &str = "bootkube.io/spread";

pub struct Crowd {
    pub node: String,
    /// The oldest pod. Every agent picks the same two, so several agents cannot evict all pods between them.
    pub stays: Pod,
    /// The newest pod.
    pub leaves: Pod,
}

/// The last eviction. If its replacement came back to the same node, those nodes are not tried again.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Eviction {
    pub evicted: String,
    pub nodes: BTreeSet<String>,
}

impl Crowd {
    /// `None` also while a pod is starting, ending or being replaced, when DNS can spare none.
    pub fn of(pods: &[Pod]) -> Option<Self> {
        let age = |pod: &&Pod| (pod.creation_timestamp(), pod.name_any());
        let stays = pods.iter().min_by_key(age)?;
        let leaves = pods.iter().max_by_key(age)?;
        let node = pods::node(stays)?;
        let owner = stays.owner_references().iter().find(|owner| owner.kind == "ReplicaSet")?;
        let is_alike = |pod: &Pod| {
            pods::node(pod) == Some(node) && pod.owner_references().contains(owner) && serves(pod)
        };
        (pods.len() > 1 && pods.iter().all(is_alike)).then(|| Self {
            node: node.into(),
            stays: stays.clone(),
            leaves: leaves.clone(),
        })
    }

    /// The nodes that an earlier eviction failed to reach. An eviction that never happened does not count.
    pub fn tried(&self) -> BTreeSet<String> {
        let note = self.stays.annotations().get(ANNOTATION);
        let attempt = note.and_then(|note| serde_json::from_str::<Eviction>(note).ok());
        let made = attempt.filter(|attempt| attempt.evicted != self.leaves.name_any());
        made.unwrap_or_default().nodes
    }
}

/// Whether pods on two nodes serve.
pub fn is_spread(pods: &[Pod]) -> bool {
    let nodes = pods.iter().filter(|pod| serves(pod)).filter_map(pods::node);
    nodes.collect::<BTreeSet<_>>().len() > 1
}

fn serves(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// A later name is a younger pod.
    fn pod(name: &str, node: &str, replica_set: &str, ready: &str) -> Pod {
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set, "uid": ""});
        from_value(json!({
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {"containers": [], "nodeName": node},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        }))
        .unwrap()
    }

    #[test]
    fn a_pod_leaves_only_while_all_serve_on_one_node_and_none_is_being_replaced() {
        let first = pod("a", "one", "x", "True");
        let beside = |other: Pod| Crowd::of(&[other, first.clone()]);
        let crowd = beside(pod("b", "one", "x", "True")).unwrap();
        assert_eq!([crowd.stays.name_any(), crowd.leaves.name_any()], ["a", "b"]);

        let mut ending = crowd.leaves;
        ending.metadata.deletion_timestamp = from_value(json!("2027-01-01T00:00:00Z")).unwrap();
        assert!(beside(ending).is_none());
        assert!(beside(pod("b", "two", "x", "True")).is_none());
        assert!(beside(pod("b", "one", "y", "True")).is_none());
        assert!(beside(pod("b", "one", "x", "False")).is_none());
        assert!(Crowd::of(&[first]).is_none());
    }

    #[test]
    fn a_node_counts_as_tried_once_the_evicted_pods_replacement_has_come_back() {
        let mut stays = pod("a", "one", "x", "True");
        let note = json!({"evicted": "b", "nodes": ["two"]}).to_string();
        stays.annotations_mut().insert(ANNOTATION.into(), note);
        let tried =
            |other| Crowd::of(&[stays.clone(), pod(other, "one", "x", "True")]).unwrap().tried();
        assert!(tried("b").is_empty());
        assert_eq!(tried("c"), ["two".to_owned()].into());
    }
}

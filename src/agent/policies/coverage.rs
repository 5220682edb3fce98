//! Which of this host's pods the add-on has had the time to put in its rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use tokio::time::Instant;

use crate::config::{KUBE_SYSTEM, POLICY_ADD_ON};
use crate::k8s::{pod, pods};

/// The add-on writes its rules once a second, and its watch may lag.
const MARGIN: Duration = Duration::from_secs(10);

/// Since when each address has been in the status of the pod with that uid. `None` once it is covered.
#[derive(Default)]
pub struct Coverage(BTreeMap<(String, IpAddr), Option<Instant>>);

impl Coverage {
    /// Time counts only while the add-on `is_enforcing`.
    pub fn follow(&mut self, pods: &[Pod], is_enforcing: bool, now: Instant) {
        let running = pods.iter().filter(|it| !pod::has_ended(it));
        let keys =
            running.flat_map(|it| addresses(it).map(|ip| (it.uid().unwrap_or_default(), ip)));
        let age = |key| {
            let since = match self.0.get(&key) {
                Some(None) => None,
                Some(Some(since)) if is_enforcing => {
                    Some(*since).filter(|&since| now - since < MARGIN)
                }
                _ => Some(now),
            };
            (key, since)
        };
        self.0 = keys.map(age).collect();
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.0.iter().filter(|(_, since)| since.is_none()).map(|((_, ip), _)| *ip).collect()
    }

    pub fn is_growing(&self) -> bool {
        self.0.values().any(Option::is_some)
    }
}

pub fn is_running_add_on(it: &Pod) -> bool {
    it.metadata.namespace.as_deref() == Some(KUBE_SYSTEM)
        && pods::is_of(it, POLICY_ADD_ON)
        && pod::is_ready(it)
        && it.metadata.deletion_timestamp.is_none()
}

fn addresses(pod: &Pod) -> impl Iterator<Item = IpAddr> {
    let listed = pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten());
    listed.filter_map(|entry| entry.ip.parse().ok())
}

/// Keeps what this file reads.
pub fn trim(pod: &mut Pod) {
    let ObjectMeta { name, namespace, uid, owner_references, deletion_timestamp, .. } =
        std::mem::take(&mut pod.metadata);
    let PodStatus { phase, pod_ips, conditions, .. } = pod.status.take().unwrap_or_default();
    *pod = Pod {
        metadata: ObjectMeta {
            name,
            namespace,
            uid,
            owner_references,
            deletion_timestamp,
            ..ObjectMeta::default()
        },
        spec: None,
        status: Some(PodStatus { phase, pod_ips, conditions, ..PodStatus::default() }),
    };
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_address_is_covered_once_the_add_on_has_seen_it_for_long_and_only_for_that_pod() {
        let (mut coverage, began) = (Coverage::default(), Instant::now());
        let mut is_covered = |second, uid: &str, phase: &str, is_enforcing| {
            let status = json!({"phase": phase, "podIPs": [{"ip": "10.2.0.5"}]});
            let mut pod = from_value(json!({"metadata": {"uid": uid}, "status": status})).unwrap();
            trim(&mut pod);
            coverage.follow(&[pod], is_enforcing, began + Duration::from_secs(second));
            !coverage.addresses().is_empty()
        };
        assert!(!is_covered(0, "a", "Running", false) && !is_covered(60, "a", "Running", false));
        assert!(!is_covered(69, "a", "Running", true) && is_covered(70, "a", "Running", true));
        assert!(is_covered(80, "a", "Running", false));
        assert!(!is_covered(81, "b", "Pending", true) && is_covered(91, "b", "Running", true));
        assert!(!is_covered(92, "b", "Succeeded", true));
    }
}

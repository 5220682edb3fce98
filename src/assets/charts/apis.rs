//! What a chart sees in `.Capabilities.APIVersions`.
//!
//! A live cluster answers for `policy/v1/PodDisruptionBudget` and for CRDs. `helm template` knows
//! only built-in groups, so a chart that asks would leave objects out, or pick a retired version.

use std::collections::BTreeSet;

use crate::k8s::manifest::Manifest;

/// The kinds that charts ask about, as every supported Kubernetes version serves them.
const BUILT_IN: [(&str, &str); 15] = [
    ("v1", "ConfigMap Endpoints Namespace PersistentVolumeClaim Pod Secret Service ServiceAccount"),
    (
        "admissionregistration.k8s.io/v1",
        "MutatingWebhookConfiguration ValidatingWebhookConfiguration ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding",
    ),
    ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
    ("apiregistration.k8s.io/v1", "APIService"),
    ("apps/v1", "DaemonSet Deployment ReplicaSet StatefulSet"),
    ("autoscaling/v2", "HorizontalPodAutoscaler"),
    ("batch/v1", "CronJob Job"),
    ("discovery.k8s.io/v1", "EndpointSlice"),
    ("flowcontrol.apiserver.k8s.io/v1", "FlowSchema PriorityLevelConfiguration"),
    ("networking.k8s.io/v1", "Ingress IngressClass NetworkPolicy"),
    ("node.k8s.io/v1", "RuntimeClass"),
    ("policy/v1", "PodDisruptionBudget"),
    ("rbac.authorization.k8s.io/v1", "ClusterRole ClusterRoleBinding Role RoleBinding"),
    ("scheduling.k8s.io/v1", "PriorityClass"),
    ("storage.k8s.io/v1", "CSIDriver CSIStorageCapacity StorageClass"),
];

pub struct Apis(BTreeSet<String>);

impl Apis {
    pub fn built_in() -> Self {
        let mut apis = Self(BTreeSet::new());
        for (version, kinds) in BUILT_IN {
            kinds.split(' ').for_each(|kind| apis.add(version, kind));
        }
        apis
    }

    /// Adds the kinds that any CRDs among `manifests` define.
    pub fn define<'a>(&mut self, manifests: impl IntoIterator<Item = &'a Manifest>) {
        for crd in manifests {
            let (Some(group), Some(kind)) = (crd.defined_group(), crd.text("/spec/names/kind"))
            else {
                continue;
            };
            let versions = crd.object["spec"]["versions"].as_array().into_iter().flatten();
            for version in versions.filter(|version| version["served"] == true) {
                if let Some(name) = version["name"].as_str() {
                    self.add(&format!("{group}/{name}"), kind);
                }
            }
        }
    }

    pub fn flags(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|api| format!("--api-versions={api}"))
    }

    fn add(&mut self, version: &str, kind: &str) {
        self.0.extend([version.to_owned(), format!("{version}/{kind}")]);
    }
}

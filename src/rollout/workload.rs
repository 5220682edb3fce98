//! A DaemonSet, Deployment or StatefulSet, and what a rollout writes to one.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{Component, KUBE_SYSTEM, POLICY_ADD_ON};
use crate::k8s::manifest::Manifest;

pub struct AddOn {
    pub what: &'static str,
    pub kind: &'static str,
    pub namespace: &'static str,
    pub name: &'static str,
}

pub const PROXY: &str = "the Service proxy";
pub const NETWORK: &str = "the pod network";

/// `start` waits for these, and `apply` proves a change of each and undoes a bad one.
/// They come up in this order, so the first that fails is the cause.
#[rustfmt::skip]
pub const ADD_ONS: [AddOn; 5] = [
    AddOn { what: PROXY,   kind: "DaemonSet",  namespace: KUBE_SYSTEM,    name: "kube-proxy" },
    AddOn { what: NETWORK, kind: "DaemonSet",  namespace: KUBE_SYSTEM,    name: "bridge" },
    AddOn { what: NETWORK, kind: "DaemonSet",  namespace: "kube-flannel", name: "flannel" },
    AddOn { what: "the enforcement of NetworkPolicies",
                           kind: "DaemonSet",  namespace: KUBE_SYSTEM,    name: POLICY_ADD_ON },
    AddOn { what: "DNS",   kind: "Deployment", namespace: KUBE_SYSTEM,    name: "coredns" },
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    DaemonSet,
    Deployment,
    StatefulSet,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Write {
    /// The manifests to apply: the ConfigMaps and Secrets, and last the workload.
    Objects(Vec<Manifest>),
    /// A strategic merge into the pod template, which keeps every other edit.
    Template(Value),
}

/// What counts as rolled out.
#[derive(Clone, Copy)]
pub struct Expectation<'a> {
    /// An unschedulable pod counts as ready, as it must before a network's chart is installed.
    pub may_wait_for_room: bool,
    /// Nodes whose pods do not count. Dead nodes never count.
    pub left_out: &'a BTreeSet<String>,
}

impl Workload {
    /// The workloads that the cluster itself depends on, in the order of an upgrade.
    pub fn own() -> impl Iterator<Item = Self> {
        let components =
            Component::ALL.map(|component| ("DaemonSet", KUBE_SYSTEM, component.name()));
        let add_ons = ADD_ONS.map(|add_on| (add_on.kind, add_on.namespace, add_on.name));
        let all = components.into_iter().chain(add_ons);
        all.filter_map(|(kind, namespace, name)| Self::new(kind, namespace, name))
    }

    fn new(kind: &str, namespace: &str, name: &str) -> Option<Self> {
        let kind = match kind {
            "DaemonSet" => Kind::DaemonSet,
            "Deployment" => Kind::Deployment,
            "StatefulSet" => Kind::StatefulSet,
            _ => return None,
        };
        Some(Self { kind, namespace: namespace.into(), name: name.into() })
    }

    pub fn of(manifest: &Manifest) -> Option<Self> {
        Self::new(manifest.kind(), manifest.namespace(), manifest.name())
            .filter(|_| manifest.group() == "apps")
    }

    pub fn component(&self) -> Option<Component> {
        let is_ours = self.kind == Kind::DaemonSet && self.namespace == KUBE_SYSTEM;
        Component::ALL.into_iter().find(|component| is_ours && component.name() == self.name)
    }
}

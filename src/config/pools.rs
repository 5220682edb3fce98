//! Pools: groups of hosts that share labels, taints and kubelet settings.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Taint;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::additions::or_empty;
use super::{CONTROL_PLANE, dns_name, node};
use crate::util::error::refuse;
use crate::util::text::likely_meant;

/// These two pools exist whether or not the config names them.
pub const CONTROL_PLANE_POOL: &str = "control-plane";
pub const WORKER_POOL: &str = "worker";

/// The label that names a Node's pool.
pub const POOL_LABEL: &str = "bootkube.io/pool";

/// The labels that bootkube or the kubelet sets.
const RESERVED_LABELS: [&str; 7] = [
    CONTROL_PLANE,
    POOL_LABEL,
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
];

/// The kubelet's settings that cannot differ by pool, each with what to do instead.
const SHARED_SETTINGS: [(&str, &str); 5] = [
    ("registerWithTaints", "use the pool's `taints`"),
    ("clusterDomain", "use `cluster-domain`, for all hosts"),
    ("staticPodPath", "patch the KubeletConfiguration, for all hosts"),
    ("rotateCertificates", "patch the KubeletConfiguration, for all hosts"),
    ("serverTLSBootstrap", "patch the KubeletConfiguration, for all hosts"),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PoolSetting {
    /// Labels for each Node of the pool
    #[serde(deserialize_with = "values_or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Option<String>>")]
    pub labels: BTreeMap<String, String>,
    /// Taints, each as KEY[=VALUE]:EFFECT; for `control-plane` they replace the usual one
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taints: Option<Vec<String>>,
    /// A patch of the kubelet's configuration, after the one for all hosts
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Map::is_empty")]
    pub kubelet: Map<String, Value>,
}

impl PoolSetting {
    pub fn check(&self, name: &str) -> Result<()> {
        if !dns_name("", name).is_ok_and(|plain| plain == name) || name.contains('.') {
            refuse!("{name:?} is not a pool's name"; "use up to 63 lower-case letters, digits and inner hyphens");
        }
        for (key, value) in &self.labels {
            node::check_label("the label", key, value)?;
            if RESERVED_LABELS.contains(&key.as_str()) {
                refuse!("pool {name} has the label {key}, which is set for you"; "leave it out");
            }
        }
        if let Some((key, cure)) =
            SHARED_SETTINGS.iter().find(|(key, _)| self.kubelet.contains_key(*key))
        {
            refuse!("pool {name} sets the kubelet's {key}, which cannot differ by pool"; "{cure}");
        }
        let taints = self.parsed_taints()?;
        for (place, taint) in taints.iter().enumerate() {
            if taints[..place].iter().any(|other| node::taint_id(other) == node::taint_id(taint)) {
                refuse!("pool {name} has the taint {} twice", node::taint_id(taint); "keep one");
            }
        }
        Ok(())
    }

    pub fn parsed_taints(&self) -> Result<Vec<Taint>> {
        self.taints.iter().flatten().map(|text| node::taint("the taint", text.trim())).collect()
    }
}

pub fn of_role(on_control_plane: bool) -> &'static str {
    if on_control_plane { CONTROL_PLANE_POOL } else { WORKER_POOL }
}

/// Refuses a pool that is neither built in nor one of `pools`.
pub fn check_exists<T>(name: &str, pools: &BTreeMap<String, T>) -> Result<()> {
    let known = || pools.keys().map(String::as_str).chain([CONTROL_PLANE_POOL, WORKER_POOL]);
    match likely_meant(name, known()) {
        _ if known().any(|pool| pool == name) => Ok(()),
        Some(meant) => refuse!("there is no pool {name:?}"; "did you mean `{meant}`?"),
        None => {
            refuse!("there is no pool {name:?}"; "add it to `pools` in the config, and apply that")
        }
    }
}

/// Like [`check_exists`], for a pool that is joined with a token.
pub fn check_takes_workers<T>(name: &str, pools: &BTreeMap<String, T>) -> Result<()> {
    if name == CONTROL_PLANE_POOL {
        refuse!("no token can join the pool {name}"; "such a host joins with the assets, by `bootkube join --control-plane`");
    }
    check_exists(name, pools)
}

/// A mapping in which a key with nothing after it has the empty value, as in `node-role.kubernetes.io/gpu:`.
pub(super) fn values_or_empty<'de, D, T>(deserializer: D) -> Result<BTreeMap<String, T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    let given: BTreeMap<String, Option<T>> = or_empty(deserializer)?;
    Ok(given.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect())
}

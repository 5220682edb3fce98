//! What an upgrade changes. It is kept in the cluster, so that any machine can resume or undo it.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Container};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::config::{KUBE_SYSTEM, Version, split_image};
use crate::k8s::{self, MANAGER};
use crate::ops::change::workload::Workload;
use crate::util::error::problem;
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// In `kube-system`, as whoever writes a plan chooses what the control plane runs.
const NAME: &str = "bootkube-upgrade";
const KEY: &str = "plan.json";
/// The API may be changing hands just then.
const PATIENCE: Span = Span(Duration::from_secs(60));

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub target: String,
    pub steps: Vec<Rollout>,
    /// Why it is being rolled back.
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Rollout {
    pub daemon_set: String,
    pub changes: Vec<Change>,
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    /// `containers` or `initContainers`.
    list: String,
    container: String,
    pub from: String,
    pub to: String,
}

impl Plan {
    pub async fn load(client: &Client) -> Result<Option<Self>> {
        let text = config_maps(client).get_opt(NAME).await?.and_then(|map| map.data?.remove(KEY));
        Ok(text.map(|text| serde_json::from_str(&text)).transpose()?)
    }

    pub fn unfinished(&self) -> anyhow::Error {
        problem!("an upgrade to {} is unfinished", self.target; "finish it: bootkube upgrade --kubernetes-version {}", self.target)
    }

    pub async fn save(&self, client: &Client) -> Result<()> {
        let map = Patch::Apply(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": {KEY: serde_json::to_string(self)?}}),
        );
        let save = async || {
            Ok(config_maps(client).patch(NAME, &PatchParams::apply(MANAGER).force(), &map).await?)
        };
        Deadline::after(PATIENCE).until("saving the plan", save).await.map(drop)
    }

    pub async fn clear(client: &Client) -> Result<()> {
        let clear =
            async || k8s::gone(config_maps(client).delete(NAME, &DeleteParams::default()).await);
        Deadline::after(PATIENCE).until("clearing the plan", clear).await
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |step: &Rollout| {
            step.changes.first().map(|it| [step.daemon_set.clone(), it.from.clone(), it.to.clone()])
        };
        match self.steps.iter().filter_map(row).collect::<Vec<_>>() {
            rows if rows.is_empty() => writeln!(f, "Every image is at {} already.", self.target),
            rows => f.write_str(&say::table(["DAEMONSET", "FROM", "TO"], rows)),
        }
    }
}

impl Rollout {
    /// `None` if nothing in it needs to change. The operator's sidecars are left alone.
    pub fn new(daemon_set: &DaemonSet, target: &Version) -> Option<Self> {
        let name = daemon_set.name_any();
        let change = |(list, container): (&str, &Container)| {
            let from = container.image.clone()?;
            let repository = split_image(&from).0;
            let is_ours = container.name == name
                || super::DAEMON_SETS.iter().any(|it| repository.ends_with(&format!("/{it}")));
            let to = format!("{repository}:{}", target.tag());
            (is_ours && Version::of_image(&from)? != *target).then(|| Change {
                list: list.into(),
                container: container.name.clone(),
                from,
                to,
            })
        };
        let changes: Vec<_> = containers(daemon_set).filter_map(change).collect();
        (!changes.is_empty()).then_some(Self { daemon_set: name, changes })
    }

    pub fn is_of_control_plane(&self) -> bool {
        Workload::daemon_set(&self.daemon_set).component().is_some()
    }

    /// A strategic-merge patch that sets each image, and so keeps every other edit.
    pub fn patch(&self, image: fn(&Change) -> &String) -> Value {
        let mut pod = Map::new();
        for change in &self.changes {
            if let Value::Array(list) = pod.entry(&change.list).or_insert(json!([])) {
                list.push(json!({"name": change.container, "image": image(change)}));
            }
        }
        json!({"spec": {"template": {"spec": pod}}})
    }
}

/// The first that any of its images names.
pub fn version_of(daemon_set: &DaemonSet) -> Option<Version> {
    containers(daemon_set).find_map(|(_, container)| Version::of_image(container.image.as_ref()?))
}

fn containers(daemon_set: &DaemonSet) -> impl Iterator<Item = (&'static str, &Container)> {
    daemon_set.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| {
        let init =
            pod.init_containers.iter().flatten().map(|container| ("initContainers", container));
        pod.containers.iter().map(|container| ("containers", container)).chain(init)
    })
}

fn config_maps(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

//! Reads and writes the cluster's workloads.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, PodTemplateSpec};
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;

use super::pods::Pods;
use crate::k8s::apply::Applier;
use crate::k8s::{self, MANAGER};
use crate::rollout::workload::{Kind, Workload, Write};
use crate::util::error::Hint;
use crate::util::wait::{Deadline, failed, within};

/// A webhook may take 30 s to time out.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(40);

/// A workload as it is now.
pub struct RunningWorkload {
    pub workload: Workload,
    pub pod: PodSpec,
    /// The annotations of its pod template.
    pub annotations: BTreeMap<String, String>,
    /// The live nodes that have one of its pods.
    pub nodes: Vec<String>,
    /// Whether all of its pods are ready.
    pub is_well: bool,
}

impl RunningWorkload {
    /// Each container, with the name of the pod's field that lists it.
    pub fn containers(&self) -> impl Iterator<Item = (&'static str, &Container)> {
        let init = self
            .pod
            .init_containers
            .iter()
            .flatten()
            .map(|container| ("initContainers", container));
        self.pod.containers.iter().map(|container| ("containers", container)).chain(init)
    }

    pub fn images(&self) -> impl Iterator<Item = &String> {
        self.containers().filter_map(|(_, container)| container.image.as_ref())
    }
}

/// The workloads of [`Workload::own`] that the cluster has.
pub async fn own(client: &Client) -> Result<Vec<RunningWorkload>> {
    let running = async |workload: Workload| {
        let Some(template) = template(client, &workload).await? else { return anyhow::Ok(None) };
        // Until its controller has acted on an edit, nothing is known of its pods.
        let pods = Pods::of(client, &workload, &BTreeSet::new()).await.ok();
        Ok(Some(RunningWorkload {
            pod: template.spec.unwrap_or_default(),
            annotations: template
                .metadata
                .and_then(|metadata| metadata.annotations)
                .unwrap_or_default(),
            nodes: pods.iter().flat_map(Pods::nodes).collect(),
            is_well: pods.is_some_and(|pods| pods.are_all_ready()),
            workload,
        }))
    };
    Ok(try_join_all(Workload::own().map(running)).await?.into_iter().flatten().collect())
}

/// Creates a pod of each workload as a dry run, so that a webhook that would refuse the real pod does so
/// while the old one still runs.
pub async fn check_admission(client: &Client, workloads: &BTreeSet<Workload>) -> Result<()> {
    let check = async |workload: &Workload| {
        let Some(PodTemplateSpec { metadata, spec }) = template(client, workload).await? else {
            return Ok(());
        };
        let mut pod = Pod { metadata: metadata.unwrap_or_default(), spec, status: None };
        pod.metadata.generate_name = Some(format!("{}-", workload.name));
        let pods = Api::namespaced(client.clone(), &workload.namespace);
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        match within(ADMISSION_TIMEOUT, pods.create(&dry_run, &pod)).await {
            // Any other refusal may be of the very template that is about to be corrected.
            Err(error) if format!("{error:#}").contains("webhook") => Err(error)
                .with_context(|| format!("a pod of {} could not be replaced", workload.name))
                .hint("fix that webhook, or have it leave out the namespaces of the control plane and its add-ons"),
            _ => Ok(()),
        }
    };
    try_join_all(workloads.iter().map(check)).await.map(drop)
}

pub async fn version_of(client: &Client, workload: &Workload) -> Result<Option<String>> {
    let found = api(client, workload).get_metadata_opt(&workload.name).await?;
    Ok(found.and_then(|found| found.metadata.resource_version))
}

/// Fails if the workload no longer has `version`. A refusal that a retry cannot fix is marked `Failed`.
pub async fn write(
    client: &Client,
    workload: &Workload,
    write: &Write,
    version: Option<&str>,
    deadline: Deadline,
) -> Result<()> {
    let written = match write {
        Write::Objects(manifests) => {
            let mut manifests = manifests.clone();
            if let Some((last, version)) = manifests.last_mut().zip(version) {
                last.object["metadata"]["resourceVersion"] = version.into();
            }
            Applier::new(client.clone(), deadline, true).apply(&manifests, MANAGER).await.map(drop)
        }
        Write::Template(template) => {
            let patch =
                json!({"metadata": {"resourceVersion": version}, "spec": {"template": template}});
            let as_us =
                PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
            let patched =
                api(client, workload).patch(&workload.name, &as_us, &Patch::Strategic(patch)).await;
            patched.map(drop).map_err(Into::into)
        }
    };
    written.map_err(|error| match k8s::status_of(&error) {
        Some(400 | 404 | 422) => failed(error),
        // The applier has tried again for as long as that could help.
        Some(403 | 500) if matches!(write, Write::Objects(_)) => failed(error),
        _ => error,
    })
}

async fn template(client: &Client, workload: &Workload) -> Result<Option<PodTemplateSpec>> {
    let found = api(client, workload).get_opt(&workload.name).await?;
    Ok(found
        .map(|mut found| serde_json::from_value(found.data["spec"]["template"].take()))
        .transpose()?)
}

fn api(client: &Client, workload: &Workload) -> Api<DynamicObject> {
    let resource = match workload.kind {
        Kind::DaemonSet => ApiResource::erase::<DaemonSet>(&()),
        Kind::Deployment => ApiResource::erase::<Deployment>(&()),
        Kind::StatefulSet => ApiResource::erase::<StatefulSet>(&()),
    };
    Api::namespaced_with(client.clone(), &workload.namespace, &resource)
}

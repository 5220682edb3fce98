//! What the API tells of the control plane, on every host.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{Event, Node, Pod, Secret};
use kube::api::{ListParams, LogParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::{LOG_LINES, SupportBundle};
use crate::cluster::published::Revision;
use crate::cluster::record;
use crate::config::KUBE_SYSTEM;
use crate::k8s::{Access, Namespaced, pods};
use crate::util::wait::within;

const API_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const CONTROL_PLANE: &str = "tier=control-plane";

pub async fn collect(bundle: &mut SupportBundle, access: &Access) -> Result<()> {
    let client = &access.client().await?;
    let version = within(API_CALL_TIMEOUT, client.apiserver_version()).await;
    bundle.add_yaml("cluster/version", Ok(version.context("the API does not answer")?));

    let secrets =
        bundle.or_missing("the Secrets to hide", list::<Secret>(system(client), "").await);
    for data in secrets.into_iter().flatten().filter_map(|secret| secret.data) {
        bundle.scrubber.learn_secret(&data);
    }
    let hosts = within(API_CALL_TIMEOUT, record::all(client)).await;
    bundle.add_yaml("cluster/hosts", hosts.map(|(hosts, _)| hosts));
    let published = within(API_CALL_TIMEOUT, Revision::fetch(client)).await;
    let revision = published.map(|found| found.map(|current| current.spec.revision));
    bundle.add_yaml("cluster/revision", revision);
    bundle.add_yaml("cluster/nodes", list::<Node>(Api::all(client.clone()), "").await);
    bundle.add_yaml("cluster/daemonsets", list::<DaemonSet>(system(client), "").await);
    bundle.add_yaml("cluster/deployments", list::<Deployment>(system(client), "").await);
    bundle.add_yaml("cluster/events", list::<Event>(system(client), "").await);

    let pods = list::<Pod>(system(client), CONTROL_PLANE).await;
    for pod in pods.iter().flatten() {
        add_logs(bundle, client, pod).await;
    }
    bundle.add_yaml("cluster/pods", pods);
    Ok(())
}

async fn add_logs(bundle: &mut SupportBundle, client: &Client, pod: &Pod) {
    for status in pods::containers(pod) {
        let pod = pod.name_any();
        let container = &status.name;
        let runs = [(false, "log"), (true, "previous.log")].into_iter();
        for (previous, suffix) in runs.filter(|(previous, _)| !previous || status.restart_count > 0)
        {
            let container = Some(container.clone());
            let tail_lines = Some(LOG_LINES.into());
            let last = LogParams { container, previous, tail_lines, ..LogParams::default() };
            let log = within(API_CALL_TIMEOUT, system::<Pod>(client).logs(&pod, &last)).await;
            bundle.add(&format!("cluster/logs/{pod}/{}.{suffix}", status.name), log);
        }
    }
}

fn system<K: Namespaced>(client: &Client) -> Api<K> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

async fn list<K>(api: Api<K>, labels: &str) -> Result<Vec<K>>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    Ok(within(API_CALL_TIMEOUT, api.list(&ListParams::default().labels(labels))).await?.items)
}

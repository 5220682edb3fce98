//! Finds out whether the API accepts writes, by making one.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::{ConfigMap, Container, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};

use crate::config::{BOOTKUBE, KUBE_SYSTEM};
use crate::etcd::quota;
use crate::k8s::{self, MANAGER};
use crate::util::error::describe;
use crate::util::wait::within;

const NAME: &str = "bootkube-status";
/// A webhook has ten seconds by default.
const WRITE_TIMEOUT: Duration = Duration::from_secs(12);

/// Why writes fail, if they do. A 4xx is about this caller or this object, and does not count.
pub async fn failure(client: &Client) -> Option<String> {
    let outcomes =
        tokio::join!(within(WRITE_TIMEOUT, store(client)), within(WRITE_TIMEOUT, admit(client)));
    let mut errors = [outcomes.0, outcomes.1].into_iter().filter_map(Result::err);
    let error = errors.find(|error| k8s::status_of(error).is_none_or(|status| status >= 500))?;
    let cause = describe(&error);
    Some(format!("A write fails: {cause}{}", cure(&cause).unwrap_or_default()))
}

async fn store(client: &Client) -> Result<()> {
    let spec = LeaseSpec { renew_time: Some(MicroTime(Timestamp::now())), ..LeaseSpec::default() };
    let lease = Patch::Apply(Lease { metadata: metadata(), spec: Some(spec) });
    let leases = Api::<Lease>::namespaced(client.clone(), BOOTKUBE);
    Ok(leases.patch(NAME, &PatchParams::apply(MANAGER), &lease).await.map(drop)?)
}

/// A dry run goes through the webhooks, and stores nothing.
async fn admit(client: &Client) -> Result<()> {
    let dry = PostParams { dry_run: true, field_manager: None };
    let map = ConfigMap { metadata: metadata(), ..ConfigMap::default() };
    Api::namespaced(client.clone(), "default").create(&dry, &map).await?;
    let main = Container { name: NAME.into(), image: Some(NAME.into()), ..Container::default() };
    let spec = Some(PodSpec { containers: vec![main], ..PodSpec::default() });
    let pod = Pod { metadata: metadata(), spec, status: None };
    for namespace in [KUBE_SYSTEM, "default"] {
        Api::namespaced(client.clone(), namespace).create(&dry, &pod).await?;
    }
    Ok(())
}

fn metadata() -> ObjectMeta {
    ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() }
}

/// The API server reports both causes as a plain 500, so only the message tells them apart.
fn cure(cause: &str) -> Option<String> {
    let cure = if cause.contains("database space exceeded") {
        quota::CURE
    } else if cause.contains("failed calling webhook") {
        "bring its service back, or delete it from `kubectl get validatingwebhookconfigurations,mutatingwebhookconfigurations`"
    } else {
        return None;
    };
    Some(format!("\n  to cure: {cure}"))
}

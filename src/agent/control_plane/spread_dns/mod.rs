//! Evicts one of CoreDNS's pods while all are on one node and another node can take it.
//!
//! The scheduler keeps new pods apart, but never moves one, and the first two start on the only node.
//!
//! A required anti-affinity would leave one of them Pending on a single host.

mod crowd;
mod eligible;

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{EvictParams, ListParams, Patch, PatchParams, WatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use self::crowd::{ANNOTATION, Crowd, Eviction};
use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::cluster::lock::{self, Held, Lock};
use crate::config::KUBE_SYSTEM;
use crate::k8s::cache::{self, Cache, Watch};
use crate::k8s::pod::has_ended;
use crate::k8s::{gone, pods};

const DNS_PODS: &str = "k8s-app=kube-dns";
/// Room on a node can come free with no change to the Node, so the watch is bounded.
const NODE_WATCH_SECONDS: u32 = 60;
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);
/// Nodes are read a few at a time, and the less often the more there are.
const PAGE_SIZE: u32 = 20;
const PAUSE_PER_NODE: Duration = Duration::from_millis(200);
const LOCK_POLL: Duration = Duration::from_secs(5);

/// The result of one pass over all nodes.
#[derive(Default)]
struct Search {
    /// The nodes that have not been tried, and that admit the pod.
    candidates: BTreeSet<String>,
    /// Whoever has cordoned the crowded node may be evicting the other pod.
    is_draining: bool,
    seen: u32,
    resource_version: String,
}

pub async fn run(plane: &Plane<'_>) {
    let api = Api::namespaced(plane.agent.client.clone(), KUBE_SYSTEM);
    let pods = Watch::of(api).labels(DNS_PODS).keeping(|it| !has_ended(it)).start();
    let controller = Controller::new("spread CoreDNS").taking_at_most(ROUND_TIMEOUT);
    let controller = controller.on(&pods).on(&plane.claim.subscribe());
    controller.run(async || round(plane, &pods).await).await;
}

async fn round(plane: &Plane<'_>, watched: &Cache<Pod>) -> Result<Again> {
    let mut watched = watched.clone();
    watched.mark_unchanged();
    let Some(pods) = cache::all(&watched).filter(|_| plane.is_member()) else { return Ok(None) };
    let api = Api::<Pod>::namespaced(plane.admin.clone(), KUBE_SYSTEM);
    if crowd::is_spread(&pods) {
        for pod in pods.iter().filter(|pod| pod.annotations().contains_key(ANNOTATION)) {
            annotate(&api, pod, None).await?;
        }
    }
    let Some(crowd) = Crowd::of(&pods) else { return Ok(None) };
    let search = search(plane, &crowd).await?;
    if search.candidates.is_empty() || search.is_draining {
        tokio::select! {
            changed = a_node_changes(plane, &search.resource_version) => changed?,
            _ = watched.changed() => {}
        }
        return Ok(Some(PAUSE_PER_NODE * search.seen));
    }
    // An upgrade drains one node after another, and would take the pod that stays.
    match lock::check_is_free(&Lock::on_changes(&plane.admin)).await {
        Err(error) if error.is::<Held>() => return Ok(Some(LOCK_POLL)),
        free => drop(free?),
    }
    evict(&api, &crowd, search.candidates).await.map(|()| None)
}

async fn search(plane: &Plane<'_>, crowd: &Crowd) -> Result<Search> {
    let nodes = Api::<Node>::all(plane.agent.client.clone());
    let pod = crowd.leaves.spec.clone().unwrap_or_default();
    let tried = crowd.tried();
    let mut search = Search::default();
    let mut params = ListParams::default().limit(PAGE_SIZE);
    loop {
        let page = nodes.list(&params).await?;
        for node in &page.items {
            let name = node.name_any();
            search.seen += 1;
            if name == crowd.node {
                search.is_draining = node.spec.iter().any(|spec| spec.unschedulable == Some(true));
            } else if eligible::admits(node, &pod) && !tried.contains(&name) {
                // One node with room is reason enough, so the others' pods are not read.
                let is_settled = !search.candidates.is_empty();
                let its_pods = || pods::unended_on_node(&plane.admin, &name);
                if is_settled || eligible::has_room(node, &its_pods().await?, &pod) {
                    search.candidates.insert(name);
                }
            }
        }
        search.resource_version = page.metadata.resource_version.unwrap_or_default();
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(search);
        }
    }
}

/// Also returns when the watch times out.
async fn a_node_changes(plane: &Plane<'_>, since: &str) -> Result<()> {
    let nodes = Api::<Node>::all(plane.agent.client.clone());
    let params = WatchParams::default().timeout(NODE_WATCH_SECONDS).disable_bookmarks();
    pin!(nodes.watch(&params, since).await?).next().await;
    Ok(())
}

/// The annotation is written first, so that no failure can lead to one eviction after another.
async fn evict(api: &Api<Pod>, crowd: &Crowd, candidates: BTreeSet<String>) -> Result<()> {
    let evicted = crowd.leaves.name_any();
    let nodes = crowd.tried().into_iter().chain(candidates).collect();
    let attempt = serde_json::to_string(&Eviction { evicted: evicted.clone(), nodes })?;
    annotate(api, &crowd.stays, Some(attempt)).await?;
    gone(api.evict(&evicted, &EvictParams::default()).await)?;
    tracing::info!("evicted {evicted}, as all of CoreDNS's pods were on {}", crowd.node);
    Ok(())
}

/// Fails if the pod has changed since it was seen, as it has if it no longer serves.
async fn annotate(api: &Api<Pod>, pod: &Pod, note: Option<String>) -> Result<()> {
    let metadata =
        json!({"resourceVersion": pod.resource_version(), "annotations": {ANNOTATION: note}});
    let patch = Patch::Merge(json!({"metadata": metadata}));
    Ok(api.patch(&pod.name_any(), &PatchParams::default(), &patch).await.map(drop)?)
}

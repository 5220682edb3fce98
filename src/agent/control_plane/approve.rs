//! Approves kubelets' CSRs: the first client certificate, requested with a join token, and serving ones.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Request;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::Instant;

use super::Plane;
use super::review::{self, KnownHosts, NotYet};
use crate::agent::control::{Again, Controller};
use crate::cluster::pools;
use crate::config::Name;
use crate::host;
use crate::k8s;
use crate::k8s::cache::{self, Cache, Watch};
use crate::k8s::csr::{self, CLIENT, Parsed, REFUSED, SERVING};
use crate::pki::{self, table::API_SERVER};
use crate::util::error::describe;

/// A kubelet may ask before its Node shows its addresses.
const NODE_ADDRESS_WAIT: Duration = Duration::from_secs(20);
/// A refused request is reviewed again after half its age, within these bounds.
const MIN_REVIEW_DELAY: Duration = Duration::from_millis(500);
const MAX_REVIEW_DELAY: Duration = Duration::from_secs(60);

pub async fn run(plane: &Plane<'_>) {
    let watch = |signer| {
        let requests = Watch::of(Api::all(plane.agent.client.clone()));
        requests
            .fields(&format!("spec.signerName={signer}"))
            .keeping(csr::is_ours_to_decide)
            .start()
    };
    let caches = [CLIENT, SERVING].map(watch);
    let controller = Controller::new("approve kubelet certificates").on(&plane.claim.subscribe());
    let mut due = HashMap::new();
    let controller = caches.iter().fold(controller, Controller::on);
    controller.run(async || round(plane, &caches, &mut due).await).await;
}

/// `due` holds each refused request's next review, so that old requests do not starve new ones.
async fn round(
    plane: &Plane<'_>,
    caches: &[Cache<Request>],
    due: &mut HashMap<String, Instant>,
) -> Result<Again> {
    if !plane.is_member() {
        return Ok(None);
    }
    let mut pending: Vec<_> = caches.iter().filter_map(cache::all).flatten().collect();
    let names: BTreeSet<_> = pending.iter().map(ResourceExt::name_any).collect();
    due.retain(|name, _| names.contains(name));
    pending.retain(|request| due.get(&request.name_any()).is_none_or(|&at| at <= Instant::now()));
    pending.sort_by_key(|request| due.get(&request.name_any()).copied());
    if !pending.is_empty() {
        let known = known(plane)?;
        for request in pending {
            let age = request.creation_timestamp().as_ref().map(k8s::age).unwrap_or_default();
            let delay = (age / 2).clamp(MIN_REVIEW_DELAY, MAX_REVIEW_DELAY);
            due.insert(request.name_any(), Instant::now() + delay);
            decide(plane, &request, &known, age).await?;
        }
    }
    Ok(due.values().min().map(|at| at.duration_since(Instant::now())))
}

async fn decide(
    plane: &Plane<'_>,
    request: &Request,
    known: &KnownHosts,
    age: Duration,
) -> Result<()> {
    let client = &plane.agent.client;
    let verdict = match Parsed::of(&request.spec) {
        Ok(parsed) => {
            let node = Api::<Node>::all(client.clone()).get_opt(&parsed.node).await?;
            review::review(&request.spec, &parsed, node.as_ref(), known).map(|()| parsed.node)
        }
        Err(error) => Err(error),
    };
    let requests = Api::<Request>::all(client.clone());
    let name = request.name_any();
    match verdict {
        Ok(node) => {
            if request.spec.signer_name == CLIENT {
                // The pool is on record before the kubelet can register.
                pools::record(&plane.admin, &node, review::pool_asked(&request.spec)).await?;
            }
            let condition =
                json!({"type": "Approved", "status": "True", "reason": "BootkubeAgent"});
            let version = json!({"resourceVersion": request.resource_version()});
            let patch =
                Patch::Merge(json!({"metadata": version, "status": {"conditions": [condition]}}));
            requests.patch_subresource("approval", &name, &PatchParams::default(), &patch).await?;
            tracing::info!("approved the certificate {name} of {node}");
        }
        Err(reason) if reason.is::<NotYet>() && age < NODE_ADDRESS_WAIT => {}
        // The request is left pending rather than denied, so that an operator can still approve it.
        Err(reason) => {
            let reason = describe(&reason);
            if request.annotations().get(REFUSED) != Some(&reason) {
                let marks = json!({"annotations": {REFUSED: reason}, "labels": {REFUSED: ""}});
                let patch = Patch::Merge(json!({"metadata": marks}));
                requests.patch(&name, &PatchParams::default(), &patch).await?;
                tracing::warn!("not approving {name}: {reason}");
            }
        }
    }
    Ok(())
}

fn known(plane: &Plane) -> Result<KnownHosts> {
    let agent = plane.agent;
    let roster =
        plane.roster.borrow().clone().context("the control-plane hosts are not known yet")?;
    let labelled = cache::all(&plane.labelled).context("the Nodes are not listed yet")?;
    let mut api_names = pki::certificate(&host::read_tls()?, API_SERVER)?.names;
    api_names.extend(
        roster.iter().flat_map(|host| [Name::Dns(host.name.clone()), Name::Ip(host.address)]),
    );
    let is_host = |node: &&Node| roster.iter().any(|host| host.name == node.name_any());
    api_names.extend(labelled.iter().filter(is_host).flat_map(review::names_of));
    // A host that is joining is no voter yet, but its name is spoken for.
    let claims =
        cache::all(&plane.members).into_iter().flatten().filter_map(|host| host.spec.claim);
    let hosts: BTreeSet<_> = roster.into_iter().map(|host| host.name).collect();
    let awaits_kubelet = !agent.host.own_kubelet && !agent.is_set_up()?;
    Ok(KnownHosts {
        taken: claims.map(|claim| claim.name).chain(hosts.iter().cloned()).collect(),
        awaited: awaits_kubelet.then(|| agent.name().to_owned()),
        hosts,
        api_names,
    })
}

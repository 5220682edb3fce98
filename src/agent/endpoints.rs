//! Keeps this host behind the `kubernetes` Service for as long as it serves, and no longer.
//!
//! A stopping API server takes its address out of that Service, although the copy serves on at the
//! same address. So each host has an EndpointSlice of its own, and the others remove a dead host's.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::{Agent, Pace};
use crate::config::ranges::family;
use crate::fallback::Health;
use crate::k8s::{self, MANAGER, node};
use crate::util::say;

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
/// How long another host must fail to answer. Its own agent puts the slice back once it serves.
const GRACE: Duration = Duration::from_secs(5);

pub(super) async fn run(agent: &Agent) {
    let mut failing = HashMap::new();
    agent
        .repeat("keep the kubernetes Service right", Pace::millis(1000, 3000), async |client| {
            round(agent, client, &mut failing).await
        })
        .await;
}

async fn round(
    agent: &Agent,
    client: Client,
    failing: &mut HashMap<String, Instant>,
) -> Result<()> {
    let slices = Api::<EndpointSlice>::namespaced(client, "default");
    let (name, own) = (
        node::slice_name(&agent.host.node.name),
        SocketAddr::new(agent.host.node.address, agent.plane.port),
    );
    let listed =
        slices.list(&ListParams::default().labels(&format!("{MANAGED_BY}={MANAGER}"))).await?;
    let (ours, others): (Vec<_>, Vec<_>) =
        listed.into_iter().partition(|slice| slice.name_any() == name);
    if agent.membership.borrow().retired {
        return if ours.is_empty() {
            Ok(())
        } else {
            k8s::gone(slices.delete(&name, &DeleteParams::default()).await)
        };
    }
    if !ours.iter().any(|slice| address(slice) == Some(own)) {
        slices
            .patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(slice(&name, own)))
            .await?;
    }

    let probe = async |slice: &EndpointSlice| {
        let health = agent.prober.api_server(address(slice)?).await;
        (!matches!(health, Health::Ready | Health::Stopping)).then(|| slice.name_any())
    };
    let silent: Vec<String> =
        join_all(others.iter().map(probe)).await.into_iter().flatten().collect();
    failing.retain(|name, _| silent.contains(name));
    for name in silent {
        if failing.entry(name.clone()).or_insert_with(Instant::now).elapsed() >= GRACE {
            k8s::gone(slices.delete(&name, &DeleteParams::default()).await)?;
            say::note(format_args!(
                "removed the EndpointSlice {name}, as that host does not answer"
            ));
        }
    }
    Ok(())
}

fn address(slice: &EndpointSlice) -> Option<SocketAddr> {
    let slice = json!(slice);
    let port = slice["ports"][0]["port"].as_u64()?.try_into().ok()?;
    Some(SocketAddr::new(slice["endpoints"][0]["addresses"][0].as_str()?.parse().ok()?, port))
}

fn slice(name: &str, address: SocketAddr) -> serde_json::Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "kubernetes", MANAGED_BY: MANAGER}},
        "addressType": family(address.is_ipv4()),
        "endpoints": [{"addresses": [address.ip()], "conditions": {"ready": true}}],
        "ports": [{"name": "https", "protocol": "TCP", "port": address.port()}],
    })
}

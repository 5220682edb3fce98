//! Keeps this host behind the `kubernetes` Service for as long as it serves, and no longer.
//!
//! A stopping API server takes its address out of that Service, although the copy serves on at the
//! same address. So each host has an EndpointSlice of its own, and the others remove a dead host's.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt};

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::config::ranges::family;
use crate::fallback::Health;
use crate::k8s::cache::{self, Cache, Watch};
use crate::k8s::{self, MANAGER, node};

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
/// How long another host must fail before its slice is removed. Its agent puts that back once it serves.
const REMOVAL_DELAY: Duration = Duration::from_secs(5);
const PEERS_POLL: Duration = Duration::from_secs(3);

pub async fn run(plane: &Plane<'_>) {
    let slices = Api::namespaced(plane.agent.client.clone(), "default");
    let all = Watch::of(slices.clone()).labels(&format!("{MANAGED_BY}={MANAGER}")).start();
    let controller = Controller::new("update the kubernetes Service's endpoints").on(&all);
    let controller = controller.on(&plane.view.subscribe()).on(&plane.claim.subscribe());
    let mut failing = HashMap::new();
    let round = async || round(plane, &slices, &all, &mut failing).await;
    controller.on(&plane.membership.subscribe()).run(round).await;
}

async fn round(
    plane: &Plane<'_>,
    slices: &Api<EndpointSlice>,
    all: &Cache<EndpointSlice>,
    failing: &mut HashMap<String, Instant>,
) -> Result<Again> {
    let may_write = plane.is_member() && plane.view.borrow().api_is_up();
    let Some(all) = cache::all(all).filter(|_| may_write) else { return Ok(None) };
    let name = node::slice_name(plane.agent.name());
    let own = SocketAddr::new(plane.agent.host.node.address, plane.settings.port);
    let (ours, others): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|slice| slice.name_any() == name);
    if plane.is_out_of_service() {
        if !ours.is_empty() {
            k8s::gone(slices.delete(&name, &DeleteParams::default()).await)?;
        }
        return Ok(None);
    }
    if !ours.iter().any(|slice| address(slice) == Some(own)) {
        let options = PatchParams::apply(MANAGER).force();
        slices.patch(&name, &options, &Patch::Apply(slice(&name, own))).await?;
    }

    let probe = async |slice: &EndpointSlice| {
        let health = plane.prober.api_server(address(slice)?).await;
        (!matches!(health, Health::Ready | Health::Stopping)).then(|| slice.name_any())
    };
    let silent: Vec<String> =
        join_all(others.iter().map(probe)).await.into_iter().flatten().collect();
    failing.retain(|name, _| silent.contains(name));
    for name in silent {
        if failing.entry(name.clone()).or_insert_with(Instant::now).elapsed() >= REMOVAL_DELAY {
            k8s::gone(slices.delete(&name, &DeleteParams::default()).await)?;
            tracing::info!("removed the EndpointSlice {name}, as that host does not answer");
        }
    }
    let pause = if failing.is_empty() { PEERS_POLL } else { PEERS_POLL / 3 };
    Ok((!others.is_empty()).then_some(pause))
}

fn address(slice: &EndpointSlice) -> Option<SocketAddr> {
    let port = slice.ports.as_ref()?.first()?.port?.try_into().ok()?;
    let endpoint = slice.endpoints.first()?;
    Some(SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port))
}

fn slice(name: &str, address: SocketAddr) -> EndpointSlice {
    let labels = [("kubernetes.io/service-name", "kubernetes"), (MANAGED_BY, MANAGER)];
    EndpointSlice {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
            ..ObjectMeta::default()
        },
        address_type: family(address.is_ipv4()).into(),
        endpoints: vec![Endpoint {
            addresses: vec![address.ip().to_string()],
            conditions: Some(EndpointConditions { ready: Some(true), ..Default::default() }),
            ..Endpoint::default()
        }],
        ports: Some(vec![EndpointPort {
            name: Some("https".into()),
            protocol: Some("TCP".into()),
            port: Some(address.port().into()),
            app_protocol: None,
        }]),
    }
}

//! Nodes.

use std::net::IpAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, NodeAddress, Taint};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use crate::config::{CONTROL_PLANE, Version};

/// Gives a node the control-plane label, which a kubelet may not give itself, and the taint.
pub async fn make_control_plane(client: &Client, name: &str, taint: bool) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let node = nodes.get_opt(name).await?.context("its kubelet has not registered it")?;
    let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    taints.retain(|taint| taint.key != CONTROL_PLANE);
    taints.extend(taint.then(usual_taint));
    // The patch replaces all taints, so `resourceVersion` protects any that others have just set.
    let metadata =
        json!({"resourceVersion": node.metadata.resource_version, "labels": {CONTROL_PLANE: ""}});
    let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"taints": taints}}));
    nodes.patch(name, &PatchParams::default(), &patch).await?;
    Ok(())
}

/// The taint that keeps ordinary pods off the control plane.
pub fn usual_taint() -> Taint {
    Taint { key: CONTROL_PLANE.into(), effect: "NoSchedule".into(), ..Taint::default() }
}

/// Whether the node has the control-plane taint.
pub fn is_tainted(node: &Node) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    taints.any(|taint| taint.key == CONTROL_PLANE)
}

pub async fn control_plane(client: &Client) -> Result<Vec<Node>> {
    Ok(Api::all(client.clone()).list(&ListParams::default().labels(CONTROL_PLANE)).await?.items)
}

/// Succeeds once the API server trusts the node's kubelet, so that `logs` and `exec` work.
pub async fn reach_kubelet(client: &Client, name: &str) -> Result<()> {
    let request = http::Request::get(format!("/api/v1/nodes/{name}/proxy/healthz"));
    client.request_text(request.body(Vec::new())?).await?;
    Ok(())
}

/// Whether the node's kubelet reports. The node may still be NotReady, as it is without a pod network.
pub fn is_alive(node: &Node) -> bool {
    matches!(readiness(node), Some("True" | "False"))
}

pub fn is_ready(node: &Node) -> bool {
    readiness(node) == Some("True")
}

fn readiness(node: &Node) -> Option<&str> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    Some(&conditions.iter().find(|condition| condition.type_ == "Ready")?.status)
}

pub fn addresses(node: &Node) -> impl Iterator<Item = &NodeAddress> {
    node.status.iter().flat_map(|status| status.addresses.iter().flatten())
}

pub fn internal_address(node: &Node, ipv4: bool) -> Option<IpAddr> {
    let internal = addresses(node).filter(|entry| entry.type_ == "InternalIP");
    internal
        .filter_map(|entry| entry.address.parse::<IpAddr>().ok())
        .find(|address| address.is_ipv4() == ipv4)
}

pub async fn all(client: &Client) -> Result<Vec<Node>> {
    Ok(Api::all(client.clone()).list(&ListParams::default()).await?.items)
}

pub fn kubelet_version(node: &Node) -> Option<Version> {
    node.status.as_ref()?.node_info.as_ref()?.kubelet_version.parse().ok()
}

/// The name of the EndpointSlice that keeps a control-plane node behind the `kubernetes` Service.
pub fn slice_name(node: &str) -> String {
    format!("kubernetes.{node}")
}

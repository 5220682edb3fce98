//! Reads the hosts from their Nodes and Host objects, and writes their orders.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::drain::CORDONED;
use crate::cluster::record::{self, Host, Order, PROTOCOL, Role};
use crate::config::CONTROL_PLANE;
use crate::config::timing::NOT_READY_AFTER;
use crate::k8s::{gone, node};
use crate::rollout::fleet::FleetHost;
use crate::util::error::refuse;
use crate::util::span::Span;
use crate::util::wait::{Deadline, failed};

pub async fn list(client: &Client) -> Result<Vec<FleetHost>> {
    let (nodes, (hosts, now)) = tokio::try_join!(node::all(client), record::all(client))?;
    let mut hosts: BTreeMap<_, _> = hosts.into_iter().map(|host| (host.name_any(), host)).collect();
    let fleet_host = |node: &Node| {
        let name = node.name_any();
        let host = hosts.remove(&name);
        let status = host.as_ref().and_then(|host| host.status.clone()).unwrap_or_default();
        FleetHost {
            version: host.as_ref().and_then(ResourceExt::resource_version),
            on_control_plane: match &host {
                Some(host) => host.role() == Some(Role::ControlPlane),
                None => node.labels().contains_key(CONTROL_PLANE),
            },
            addresses: node::addresses(node).map(|entry| entry.address.clone()).collect(),
            agent_reports: host.as_ref().is_some_and(|host| host.is_alive(now)),
            kubelet_reports: node::is_alive(node),
            kubelet: node::kubelet_version(node),
            leads_etcd: status.leads_etcd,
            is_cordoned_by_us: node.labels().contains_key(CORDONED),
            trouble: status.trouble(node::is_ready(node) && !status.is_of_other_boot(node)),
            needs_reboot: status.needs_reboot,
            boot: status.boot,
            settings: status.settings,
            agent: host.as_ref().and_then(|host| Some(host.status.as_ref()?.agent.clone())),
            is_outdated: status.protocol < PROTOCOL,
            is_on_trial: status.on_trial,
            failed_update: status.failed_update,
            orders: host.map(|host| host.spec).unwrap_or_default(),
            name,
        }
    };
    Ok(nodes.iter().map(fleet_host).collect())
}

/// Each control-plane host must either be off, or have a current agent that can cover it and change it.
pub async fn check_agents(client: &Client) -> Result<()> {
    let is_clear = async || {
        let mut hosts = list(client).await?;
        hosts.retain(|host| host.on_control_plane);
        check_none_outdated(&hosts).map_err(failed)?;
        if let Some(silent) = hosts.iter().find(|host| host.kubelet_reports && !host.agent_reports)
        {
            refuse!("{} does not report, but its kubelet does", silent.name; "start its bootkube-agent, and run the command again");
        }
        Ok(())
    };
    Deadline::after(Span(NOT_READY_AFTER)).gently("the control plane's agents", is_clear).await
}

/// A host that is off takes part in nothing, so its agent does not count.
pub fn check_none_outdated(hosts: &[FleetHost]) -> Result<()> {
    let counts =
        |host: &&FleetHost| host.on_control_plane && host.kubelet_reports && host.is_outdated;
    if let Some(host) = hosts.iter().find(counts) {
        refuse!(
            "the agent of {} is older than this bootkube", host.name;
            "run `bootkube upgrade --agents`, or on that host `bootkube agent --install`"
        );
    }
    Ok(())
}

pub async fn order(client: &Client, host: &FleetHost, order: &Order) -> Result<()> {
    let (field, value) = match order {
        Order::Turn(turn) => ("turn", json!(turn)),
        Order::Fetch(fetch) => ("fetch", json!(fetch)),
        Order::Update(update) => ("update", json!(update)),
        Order::Reboot(boot) => ("reboot", json!(boot)),
    };
    let whole = json!([
        {"op": "replace", "path": "/metadata/resourceVersion", "value": host.version},
        {"op": "add", "path": format!("/spec/{field}"), "value": value},
    ]);
    patch(client, host, Patch::Json(serde_json::from_value(whole)?)).await
}

pub async fn withdraw_orders(client: &Client, host: &FleetHost) -> Result<()> {
    let spec = json!({"turn": null, "fetch": null, "update": null, "reboot": null});
    let merge = json!({"metadata": {"resourceVersion": host.version}, "spec": spec});
    patch(client, host, Patch::Merge(merge)).await
}

async fn patch(client: &Client, host: &FleetHost, patch: Patch<serde_json::Value>) -> Result<()> {
    gone(Api::<Host>::all(client.clone()).patch(&host.name, &PatchParams::default(), &patch).await)
}

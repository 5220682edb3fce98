//! The bridge network of one node: its CNI configuration, and a route to each other node's pods.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use kube::ResourceExt;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol};
use rtnetlink::{Handle, RouteMessageBuilder};
use serde_json::json;

use crate::api::node;
use crate::error::{Hint, Problems};
use crate::files::{self, PUBLIC};
use crate::host::addresses;
use crate::say;

pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-bootkube.conflist";
pub const LINK: &str = "bootkube0";
/// Under /run, so that a reboot frees every address.
pub const LEASES: &str = "/run/bootkube/ipam";
/// Marks a route as ours: `ip route show proto 98`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(98);

/// A pod range, and the address of its node.
type Route = (IpNetwork, IpAddr);

#[derive(Debug, PartialEq)]
pub struct Plan {
    own_ranges: Vec<IpNetwork>,
    own_address: Option<IpAddr>,
    routes: BTreeSet<Route>,
}

/// Drops the bulk of a Node, which we never read.
pub fn trim(node: &mut Node) {
    (node.metadata.managed_fields, node.metadata.annotations, node.metadata.labels) =
        (None, None, None);
    node.status = node
        .status
        .take()
        .map(|status| NodeStatus { addresses: status.addresses, ..NodeStatus::default() });
}

impl Plan {
    /// `None` until this node has been given its pod range.
    pub fn of(name: &str, nodes: &[Arc<Node>]) -> Option<Self> {
        let ranges = |node: &Node| -> Vec<IpNetwork> {
            node.spec
                .iter()
                .flat_map(|spec| spec.pod_cidrs.iter().flatten())
                .filter_map(|it| it.parse().ok())
                .collect()
        };
        let routes_to = |node: &Arc<Node>| -> Vec<Route> {
            ranges(node)
                .into_iter()
                .filter_map(|range| Some((range, node::internal_address(node, range.is_ipv4())?)))
                .collect()
        };
        let own = nodes.iter().find(|node| node.name_any() == name)?;
        let own_ranges = ranges(own);
        Some(Self {
            own_address: node::internal_address(own, own_ranges.first()?.is_ipv4()),
            routes: nodes
                .iter()
                .filter(|node| node.name_any() != name)
                .flat_map(routes_to)
                .collect(),
            own_ranges,
        })
    }

    pub async fn apply(&self) -> Result<()> {
        if files::write(CNI_CONFIG, serde_json::to_vec_pretty(&self.cni_config())?, PUBLIC)? {
            say::note(format_args!(
                "pods on this node get addresses in {}",
                crate::text::join(&self.own_ranges, ", ")
            ));
        }
        set_routes(&self.routes).await
    }

    fn cni_config(&self) -> serde_json::Value {
        let ranges: Vec<_> =
            self.own_ranges.iter().map(|range| json!([{"subnet": range}])).collect();
        let bridge = json!({
            "type": "bridge",
            "bridge": LINK,
            "mtu": self.mtu().unwrap_or(1500),
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {"type": "host-local", "dataDir": LEASES, "ranges": ranges},
        });
        let ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        json!({"cniVersion": "0.4.0", "name": "bootkube", "plugins": [bridge, ports]})
    }

    fn mtu(&self) -> Option<u32> {
        let link =
            addresses::all().ok()?.into_iter().find(|link| Some(link.ip()) == self.own_address)?;
        std::fs::read_to_string(format!("/sys/class/net/{}/mtu", link.name))
            .ok()?
            .trim()
            .parse()
            .ok()
    }
}

/// Makes `wanted` the only routes of ours.
pub async fn set_routes(wanted: &BTreeSet<Route>) -> Result<()> {
    let (netlink, mut missing, mut problems) = (connect()?, wanted.clone(), Problems::default());
    for family in [
        RouteMessageBuilder::<Ipv4Addr>::new().build(),
        RouteMessageBuilder::<Ipv6Addr>::new().build(),
    ] {
        let present: Vec<RouteMessage> =
            netlink.route().get(family).execute().try_collect().await?;
        for message in present.into_iter().filter(|message| message.header.protocol == PROTOCOL) {
            if !route_of(&message).is_some_and(|route| missing.remove(&route)) {
                problems.check(
                    netlink.route().del(message).execute().await.context("cannot remove a route"),
                );
            }
        }
    }
    for (range, via) in missing {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(range.ip(), range.prefix())?
            .gateway(via)?;
        let added = netlink.route().add(route.protocol(PROTOCOL).build()).replace().execute().await;
        let hint = "the bridge network needs all nodes on one link; use flannel across routers";
        problems.check(added.with_context(|| format!("cannot route {range} via {via}")).hint(hint));
    }
    problems.finish()
}

pub fn connect() -> Result<Handle> {
    let (connection, handle, _) =
        rtnetlink::new_connection().context("cannot open a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}

fn route_of(message: &RouteMessage) -> Option<Route> {
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    };
    let (mut destination, mut gateway) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address),
            RouteAttribute::Gateway(address) => gateway = ip(address),
            _ => {}
        }
    }
    Some((IpNetwork::new(destination?, message.header.destination_prefix_length).ok()?, gateway?))
}

//! The kernel's routes to other nodes' pods.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol};

use crate::host;
use crate::util::error::{Hint, Problems};

/// Marks a route as ours: `ip route show proto 98`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(98);

/// A pod range, and the address of its node.
pub type PodRoute = (IpNetwork, IpAddr);

/// Adds the `wanted` routes, and removes all others that are marked as ours.
pub async fn set(wanted: &BTreeSet<PodRoute>) -> Result<()> {
    let netlink = host::netlink()?;
    let mut missing = wanted.clone();
    let mut problems = Problems::default();
    for message in host::routes::marked(&netlink, PROTOCOL).await? {
        if !route_of(&message).is_some_and(|route| missing.remove(&route)) {
            problems.check(
                netlink.route().del(message).execute().await.context("cannot remove a route"),
            );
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

fn route_of(message: &RouteMessage) -> Option<PodRoute> {
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    };
    let mut destination = None;
    let mut gateway = None;
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address),
            RouteAttribute::Gateway(address) => gateway = ip(address),
            _ => {}
        }
    }
    Some((IpNetwork::new(destination?, message.header.destination_prefix_length).ok()?, gateway?))
}

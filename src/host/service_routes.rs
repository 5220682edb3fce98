//! Routes to the cluster's own ranges, for a host with no default route.
//!
//! The kernel looks for a route before kube-proxy's rules translate a Service's address.

use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::{Context, Result};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::RouteProtocol;

use super::{LocalHost, addresses, netlink, routes};

/// Marks a route as ours: `ip route show proto 97`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(97);
/// Any other route to these ranges wins.
const LAST_RESORT: u32 = 1 << 30;

pub async fn add_missing(host: &LocalHost) -> Result<()> {
    for range in
        host.network.ranges.iter().filter(|range| !addresses::has_default_route(range.is_ipv4()))
    {
        let links = addresses::all()?;
        let own = links.iter().find(|link| {
            link.ip().is_ipv4() == range.is_ipv4() && host.node.addresses().contains(&link.ip())
        });
        let link = own.and_then(|link| link.index).context("this host lacks its node's address")?;
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(range.network(), range.prefix())?;
        let route = route.output_interface(link).priority(LAST_RESORT).protocol(PROTOCOL).build();
        // Replacing a route would count as a change, and so wake the caller again.
        match netlink()?.route().add(route).execute().await {
            Err(rtnetlink::Error::NetlinkError(error))
                if error.to_io().kind() == ErrorKind::AlreadyExists => {}
            added => added.with_context(|| format!("cannot route {range}"))?,
        }
    }
    Ok(())
}

pub async fn remove() -> Result<()> {
    let netlink = netlink()?;
    for route in routes::marked(&netlink, PROTOCOL).await? {
        netlink.route().del(route).execute().await.context("cannot remove a route")?;
    }
    Ok(())
}

//! Routes to the cluster's own ranges.

use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::RouteProtocol;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{IpVersion, RouteMessageBuilder};

use super::{LocalHost, addresses, netlink, routes};

/// Marks a route as ours: `ip route show proto 97`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(97);
/// Any other route to these ranges wins.
const LAST_RESORT: u32 = 1 << 30;
/// Those of the bridge network and of flannel.
pub const POD_BRIDGES: [&str; 2] = ["bootkube0", "cni0"];
/// Just before the rule of the main table.
const RULE_PRIORITY: u32 = 32_765;

/// For a host with no default route: the kernel looks for a route before kube-proxy's rules translate a Service's address.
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
        unless_there(netlink()?.route().add(route).execute().await)
            .with_context(|| format!("cannot route {range}"))?;
    }
    Ok(())
}

/// Fails a pod's call to a Service at once while kube-proxy has no rule for it, as after each boot.
///
/// Sent on untranslated, the call would stay so for all of its tries, and CoreDNS would wait 30 s for the API.
pub async fn refuse_untranslated(host: &LocalHost) -> Result<()> {
    let Some(services) = host.network.ranges.first().filter(|_| host.network.cni_plugins) else {
        return Ok(());
    };
    let netlink = netlink()?;
    for bridge in POD_BRIDGES {
        let mut rule = netlink
            .rule()
            .add()
            .input_interface(bridge)
            .action(RuleAction::Unreachable)
            .priority(RULE_PRIORITY);
        let RuleMessage { header, attributes, .. } = rule.message_mut();
        header.family = if services.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        header.dst_len = services.prefix();
        attributes.extend([
            RuleAttribute::Destination(services.network()),
            RuleAttribute::Protocol(PROTOCOL),
        ]);
        unless_there(rule.execute().await).context("cannot add a routing rule")?;
    }
    Ok(())
}

fn unless_there(added: Result<(), rtnetlink::Error>) -> Result<(), rtnetlink::Error> {
    match added {
        Err(rtnetlink::Error::NetlinkError(error))
            if error.to_io().kind() == ErrorKind::AlreadyExists =>
        {
            Ok(())
        }
        added => added,
    }
}

pub async fn remove() -> Result<()> {
    let netlink = netlink()?;
    for route in routes::marked(&netlink, PROTOCOL).await? {
        netlink.route().del(route).execute().await.context("cannot remove a route")?;
    }
    for family in [IpVersion::V4, IpVersion::V6] {
        // A kernel may lack rules of one family.
        let rules: Vec<_> =
            netlink.rule().get(family).execute().try_collect().await.unwrap_or_default();
        for rule in rules
            .into_iter()
            .filter(|rule| rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL)))
        {
            netlink.rule().del(rule).execute().await.context("cannot remove a routing rule")?;
        }
    }
    Ok(())
}

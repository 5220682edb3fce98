//! This host's network addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use anyhow::{Context, Result};
use if_addrs::Interface;

use crate::assets::NetworkNeeds;
use crate::config::ranges::family;
use crate::util::error::{problem, refuse};
use crate::util::text::join;

/// Every address that another host could use, with its interface.
pub fn all() -> Result<Vec<Interface>> {
    let mut interfaces = if_addrs::get_if_addrs().context("cannot list this host's addresses")?;
    interfaces.retain(|interface| !interface.is_loopback() && !interface.is_link_local());
    Ok(interfaces)
}

pub fn is_own(address: IpAddr) -> bool {
    all().is_ok_and(|own| own.iter().any(|link| link.ip() == address))
}

/// The node's address in the primary family, and in the other if the cluster uses both.
pub fn choose(given: &[IpAddr], network: &NetworkNeeds) -> Result<(IpAddr, Option<IpAddr>)> {
    let own: Vec<IpAddr> = all()?.iter().map(Interface::ip).collect();
    let is_used = |ipv4: bool| network.ranges.iter().any(|range| range.is_ipv4() == ipv4);
    for &address in given {
        if !own.contains(&address) {
            refuse!("--node-ip {address} is not an address of this host"; "use one of {}", join(&own, ", "));
        }
        let same_family = given.iter().filter(|other| other.is_ipv4() == address.is_ipv4());
        if !is_used(address.is_ipv4()) || same_family.count() > 1 {
            refuse!("--node-ip {address} is one address too many"; "give at most one for each family that the cluster uses");
        }
    }
    let pick = |ipv4: bool| {
        let found = given.iter().copied().chain(default_source(ipv4)).chain(own.iter().copied());
        found.into_iter().find(|address| address.is_ipv4() == ipv4 && own.contains(address)).ok_or_else(|| {
            problem!("the cluster uses {0}, and this host has no {0} address", family(ipv4); "give the host one")
        })
    };
    let primary = network.ranges.first().is_none_or(|range| range.is_ipv4());
    Ok((pick(primary)?, is_used(!primary).then(|| pick(!primary)).transpose()?))
}

pub fn has_default_route(ipv4: bool) -> bool {
    default_source(ipv4).is_some()
}

/// The source address of the default route. Connecting a UDP socket finds it and sends nothing.
pub fn default_source(ipv4: bool) -> Option<IpAddr> {
    let (any, documentation): (IpAddr, IpAddr) = match ipv4 {
        true => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::new(203, 0, 113, 1).into()),
        false => {
            (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into())
        }
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((documentation, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

//! The virtual address, on this host's link.

mod neighbours;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use if_addrs::{IfAddr, Interface};
use ipnetwork::IpNetwork;
use rtnetlink::Handle;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, CacheInfo};
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourState};

pub use self::neighbours::{Heard, Mac, Neighbours};
use super::{addresses, netlink};
use crate::util::error::{problem, refuse};
use crate::util::text::join;

pub struct Link {
    pub address: IpAddr,
    pub neighbours: Neighbours,
    index: u32,
    netlink: Handle,
}

impl Link {
    pub fn of(address: IpAddr) -> Result<Self> {
        let link = &find(address)?;
        let neighbours = Neighbours::on(link, address)
            .with_context(|| format!("cannot announce {address} on {}", link.name))?;
        let index = link.index.context("its link has no index")?;
        Ok(Self { address, neighbours, index, netlink: netlink()? })
    }

    /// False once the link was made anew, or has other addresses.
    pub fn is_as_opened(&self) -> Result<bool> {
        Ok(self.neighbours.are_on(&find(self.address)?))
    }

    /// Fails if this host has the address, or another machine answers for it.
    pub async fn check_is_free(&self) -> Result<()> {
        let address = self.address;
        let cure = "choose another, or stop what holds it";
        if addresses::is_own(address) {
            refuse!("the virtual address {address} is in use, by this host"; "{cure}");
        }
        for _ in 0..3 {
            self.neighbours.ask(address, None)?;
            tokio::time::sleep(Duration::from_millis(100)).await;
            if let Some(holder) = self.neighbours.listen().holder {
                refuse!("the virtual address {address} is in use, by {holder}"; "{cure}");
            }
        }
        Ok(())
    }

    /// Adds the address. With `seconds`, the kernel removes it after that time, even if the agent hangs.
    pub async fn hold(&self, seconds: Option<u32>) -> Result<()> {
        let mut request = self.request().replace();
        // The address is never preferred, so this host's own connections do not use it as their source.
        let mut lifetime = CacheInfo::default();
        lifetime.ifa_valid = seconds.unwrap_or(u32::MAX);
        request.message_mut().attributes.extend([
            AddressAttribute::CacheInfo(lifetime),
            AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
        ]);
        request.execute().await.with_context(|| format!("cannot add {}", self.address))
    }

    pub async fn release(&self) -> Result<()> {
        if addresses::is_own(self.address) {
            let message = self.request().message_mut().clone();
            let removed = self.netlink.address().del(message).execute().await;
            removed.with_context(|| format!("cannot remove {}", self.address))?;
        }
        Ok(())
    }

    /// Asks a known neighbour for an answer, which shows that the link works. The likeliest come first.
    pub async fn call_witness(&self, number: usize) -> Result<()> {
        let mut known: Vec<_> = self.netlink.neighbours().get().execute().try_collect().await?;
        known.retain(|entry| entry.header.ifindex == self.index);
        known.sort_by_key(|entry| {
            [NeighbourState::Stale, NeighbourState::Reachable]
                .iter()
                .position(|&it| it == entry.header.state)
        });
        let address = |attribute| match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(IpAddr::V4(ip)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(IpAddr::V6(ip)),
            _ => None,
        };
        let witnesses: Vec<_> = known
            .into_iter()
            .rev()
            .flat_map(|entry| entry.attributes)
            .filter_map(address)
            .filter(|ip| ip.is_ipv4() == self.address.is_ipv4())
            .filter(|ip| !ip.is_multicast() && !ip.is_unspecified() && *ip != self.address)
            .collect();
        let witness = number.checked_rem(witnesses.len()).map(|at| witnesses[at]);
        witness.map_or(Ok(()), |witness| Ok(self.neighbours.ask(witness, None)?))
    }

    fn request(&self) -> rtnetlink::AddressAddRequest {
        let whole = IpNetwork::from(self.address).prefix();
        self.netlink.address().add(self.index, self.address, whole)
    }
}

/// The link whose network holds `address`.
fn find(address: IpAddr) -> Result<Interface> {
    let mut own = addresses::all()?;
    own.retain(|link| link.ip() != address);
    let link = own.iter().find(|link| network(link).is_some_and(|net| net.contains(address)));
    link.cloned().ok_or_else(|| {
        problem!(
            "the virtual address {address} is on no link of this host";
            "choose a free address in one of {}", join(own.iter().filter_map(network), ", ")
        )
    })
}

fn network(interface: &Interface) -> Option<IpNetwork> {
    let (IfAddr::V4(if_addrs::Ifv4Addr { prefixlen, .. })
    | IfAddr::V6(if_addrs::Ifv6Addr { prefixlen, .. })) = interface.addr;
    let own = IpNetwork::new(interface.ip(), prefixlen).ok()?;
    IpNetwork::new(own.network(), prefixlen).ok()
}

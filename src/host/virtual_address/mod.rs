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
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute};

pub use self::neighbours::{Heard, Mac, Neighbours};
use super::{addresses, netlink};
use crate::util::error::{problem, refuse};
use crate::util::text::join;

/// Enough for one of them to be up.
const WITNESSES: usize = 16;

pub struct Link {
    pub address: IpAddr,
    pub neighbours: Neighbours,
    index: u32,
    netlink: Handle,
}

impl Link {
    pub fn of(address: IpAddr) -> Result<Self> {
        let mut own = addresses::all()?;
        own.retain(|it| it.ip() != address);
        let link = own.iter().find(|it| network(it).is_some_and(|it| it.contains(address)));
        let link = link.ok_or_else(|| {
            problem!(
                "the virtual address {address} is on no link of this host";
                "choose a free address in one of {}", join(own.iter().filter_map(network), ", ")
            )
        })?;
        let neighbours = Neighbours::on(link, address)
            .with_context(|| format!("cannot announce {address} on {}", link.name))?;
        let index = link.index.context("its link has no index")?;
        Ok(Self { address, neighbours, index, netlink: netlink()? })
    }

    /// Refuses it if it is this host's, or another machine answers for it.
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

    /// The kernel takes it away after `seconds`, if there are any, whatever has become of the agent.
    pub async fn hold(&self, seconds: Option<u32>) -> Result<()> {
        let mut request = self.request().replace();
        // Never preferred, so that no call of this host's own comes from it.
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

    /// Has the machines that this host has talked to say something.
    pub async fn call_witnesses(&self) -> Result<()> {
        let known: Vec<_> = self.netlink.neighbours().get().execute().try_collect().await?;
        let here = known.into_iter().filter(|it| it.header.ifindex == self.index);
        let address = |attribute| match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(it)) => Some(IpAddr::V4(it)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(it)) => Some(IpAddr::V6(it)),
            _ => None,
        };
        here.flat_map(|it| it.attributes)
            .filter_map(address)
            .filter(|it| it.is_ipv4() == self.address.is_ipv4())
            .filter(|it| !it.is_multicast() && !it.is_unspecified() && *it != self.address)
            .take(WITNESSES)
            .try_for_each(|witness| Ok(self.neighbours.ask(witness, None)?))
    }

    fn request(&self) -> rtnetlink::AddressAddRequest {
        let whole = IpNetwork::from(self.address).prefix();
        self.netlink.address().add(self.index, self.address, whole)
    }
}

fn network(interface: &Interface) -> Option<IpNetwork> {
    let (IfAddr::V4(if_addrs::Ifv4Addr { prefixlen, .. })
    | IfAddr::V6(if_addrs::Ifv6Addr { prefixlen, .. })) = interface.addr;
    let own = IpNetwork::new(interface.ip(), prefixlen).ok()?;
    IpNetwork::new(own.network(), prefixlen).ok()
}

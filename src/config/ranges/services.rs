//! Service ranges, and the addresses derived from them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use ipnetwork::IpNetwork;

use super::{Ranges, host_bits, with_host_bits};
use crate::config::Version;
use crate::util::error::refuse;

const API: u128 = 1;
const DNS: u128 = 10;
const ETCD: u128 = 15;

/// Service ranges that Kubernetes accepts, and that hold every address we derive.
#[derive(Clone, Debug)]
pub struct ServiceRanges {
    pub ranges: Ranges,
    with_etcd: bool,
}

impl ServiceRanges {
    pub fn new(flag: &str, ranges: Ranges, version: &Version, with_etcd: bool) -> Result<Self> {
        let primary = ranges.primary;
        let (user, offset) = if with_etcd { ("etcd", ETCD) } else { ("DNS", DNS) };
        let last = u128::MAX.checked_shr(128 - u32::from(host_bits(primary))).unwrap_or(0);
        let is_broadcast = primary.is_ipv4() && offset == last;
        if offset > last || is_broadcast {
            let place =
                if is_broadcast { "its broadcast address" } else { "which lies outside it" };
            refuse!(
                "{flag} {primary} is too small: {user} needs {}, {place}", nth(primary, offset);
                "use {} or wider", with_host_bits(primary, 5)
            );
        }
        for range in ranges.iter() {
            let most = match (version.minor, range) {
                (..34, _) => 20,
                (_, IpNetwork::V4(_)) => 32,
                (_, IpNetwork::V6(_)) => 64,
            };
            if host_bits(range) > most {
                refuse!(
                    "{flag} {range} is too large for Kubernetes 1.{}", version.minor;
                    "use {} or narrower", with_host_bits(range, most)
                );
            }
            if host_bits(range) < 3 {
                refuse!(
                    "{flag} {range} is too small: a service range needs eight addresses";
                    "use {} or wider", with_host_bits(range, 3)
                );
            }
        }
        Ok(Self { ranges, with_etcd })
    }

    /// Before 1.34.8, the API server treats its random 64-bit offset into a range as signed.
    pub fn check_allocator(&self, version: &Version) -> Result<()> {
        let widest = self.ranges.iter().find(|&range| host_bits(range) == 64);
        if let Some(range) = widest.filter(|_| (version.minor, version.patch) < (34, 8)) {
            refuse!(
                "Kubernetes {version} gives half of the Services an address outside --service-cidr {range}";
                "use {} or narrower, or Kubernetes 1.34.8 or newer", with_host_bits(range, 63)
            );
        }
        Ok(())
    }

    pub fn api(&self) -> IpAddr {
        nth(self.ranges.primary, API)
    }

    pub fn dns(&self) -> IpAddr {
        nth(self.ranges.primary, DNS)
    }

    pub fn etcd(&self) -> Option<IpAddr> {
        self.with_etcd.then(|| nth(self.ranges.primary, ETCD))
    }
}

fn nth(range: IpNetwork, offset: u128) -> IpAddr {
    match range.network() {
        IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits().wrapping_add(offset as u32)).into(),
        IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits().wrapping_add(offset)).into(),
    }
}

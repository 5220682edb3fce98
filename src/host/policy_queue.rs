//! The packet rules that send a pod's new connections to the policy add-on, until the add-on's own rules cover that pod.
//!
//! ```text
//! table inet bootkube-policies {
//!     chain from-pods { hook prerouting; iifname BRIDGE ct state new ip saddr != @covered queue to 100 }
//!     chain to-pods   { hook forward;    oifname BRIDGE ct state new ip daddr != @covered queue to 100 }
//! }
//! ```
//!
//! While nothing reads the queue, the kernel drops those packets. A client then sends its SYN again, and is only late.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use netlink_packet_netfilter::nftables::{InetHookNumber, MetaKey, TableFlags};
use nix::libc;

use super::nftables::rule::{IpVersion, PacketRule, equals, is_not_in, mask, meta, other, read};
use super::nftables::table::{AddressSet, Chain, Table};
use super::nftables::{Family, Nftables, Rules};
use super::service_routes::POD_BRIDGES;
use crate::config::POLICY_QUEUE;

pub const RULES: Rules = Rules(Family::Inet, TABLE.name, None);
const TABLE: Table = Table { name: "bootkube-policies", flags: TableFlags::empty() };
const COVERED: [(IpVersion, &str); 2] =
    [(IpVersion::V4, "covered-v4"), (IpVersion::V6, "covered-v6")];
/// A Service's address is translated by then. Queued in a later hook, one of two lookups that are sent
/// together is lost on older kernels (netfilter's bug 1766).
const AFTER_TRANSLATION: i32 = libc::NF_IP_PRI_NAT_DST + 10;

const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const NFTA_QUEUE_NUM: u16 = 1;
const STATE_NEW: [u8; 4] = 8u32.to_ne_bytes();

pub fn write(covered: &BTreeSet<IpAddr>) -> Result<()> {
    let sets = COVERED.map(|(version, name)| AddressSet(name, version, covered));
    let rules = |link| {
        let on = |bridge| COVERED.map(|set| queue_new(link, bridge, set));
        POD_BRIDGES.map(on).concat()
    };
    let chains = vec![
        Chain("from-pods", InetHookNumber::PreRouting, AFTER_TRANSLATION, rules(MetaKey::Iifname)),
        Chain("to-pods", InetHookNumber::Forward, 0, rules(MetaKey::Oifname)),
    ];
    TABLE.replace(Nftables::open()?.socket(), &sets, chains)
}

pub fn remove() -> Result<()> {
    TABLE.delete(Nftables::open()?.socket())
}

fn queue_new(link: MetaKey, bridge: &str, (version, covered): (IpVersion, &str)) -> PacketRule {
    let (register, state) = (libc::NFT_REG_1.to_be_bytes(), libc::NFT_CT_STATE.to_be_bytes());
    vec![
        meta(link),
        equals(format!("{bridge}\0")),
        other("ct", &[(NFTA_CT_DREG, &register), (NFTA_CT_KEY, &state)]),
        mask(STATE_NEW),
        equals(STATE_NEW),
        meta(MetaKey::Nfproto),
        equals([version as u8]),
        read(if link == MetaKey::Iifname { version.source() } else { version.destination() }),
        is_not_in(covered),
        other("queue", &[(NFTA_QUEUE_NUM, &POLICY_QUEUE.to_be_bytes())]),
    ]
}

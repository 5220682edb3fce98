//! The packet rules that hold pods' new connections while nothing enforces NetworkPolicies.
//!
//! ```text
//! table inet bootkube-policy-hold {
//!     chain pods { hook forward; iifname BRIDGE ct state new drop; oifname BRIDGE ct state new drop }
//!     chain host { hook input; iifname BRIDGE ct state new drop }
//! }
//! ```
//!
//! They drop and do not refuse, so a client sends its SYN again and is only late.

use anyhow::Result;
use netlink_packet_netfilter::nftables::{InetHookNumber, MetaKey, TableFlags};
use nix::libc;

use super::nft_queue;
use super::nftables::Nftables;
use super::nftables::rule::{Rule, equals, mask, meta, other, verdict};
use super::nftables::table::{Chain, Table};
use super::service_routes::POD_BRIDGES;

const TABLE: Table = Table { name: "bootkube-policy-hold", flags: TableFlags::empty() };
const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const STATE_NEW: [u8; 4] = 8u32.to_ne_bytes();

/// Without the kernel's `queue` the add-on never writes its rules, and a hold would never end.
pub fn can_end() -> bool {
    nft_queue::probe().is_ok()
}

pub fn set(holds: bool) -> Result<()> {
    let by = |link| POD_BRIDGES.map(|bridge| drop_new(link, bridge));
    let chains = vec![
        Chain(
            "pods",
            InetHookNumber::Forward,
            [by(MetaKey::Iifname), by(MetaKey::Oifname)].concat(),
        ),
        Chain("host", InetHookNumber::LocalIn, by(MetaKey::Iifname).into()),
    ];
    TABLE.replace(Nftables::open()?.socket(), if holds { chains } else { Vec::new() })
}

fn drop_new(link: MetaKey, bridge: &str) -> Rule {
    vec![
        meta(link),
        equals(format!("{bridge}\0")),
        other("ct", &[(NFTA_CT_DREG, libc::NFT_REG_1), (NFTA_CT_KEY, libc::NFT_CT_STATE)]),
        mask(STATE_NEW),
        equals(STATE_NEW),
        verdict(libc::NF_DROP),
    ]
}

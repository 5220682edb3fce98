//! The metadata guard's table, written over netlink: an owned table made by `nft` would end when `nft` exits.
//!
//! ```text
//! table inet bootkube-metadata-guard {
//!     flags owner
//!     chain pods  { hook forward; REFUSE }
//!     chain users { hook output; meta skuid 0 accept; REFUSE }
//! }
//! ```
//!
//! `REFUSE` resets a new connection to TCP port 80 of each address. Both chains come after the
//! translation of Services, so a Service cannot lead there either.

use std::net::IpAddr;
use std::os::fd::RawFd;

use anyhow::Result;
use netlink_packet_netfilter::nftables::{InetHookNumber, MetaKey, TableFlags};
use nix::libc;

use crate::host::nftables::rule::{
    Field, IpVersion, PacketRule, equals, mask, meta, octets, other, read, verdict,
};
use crate::host::nftables::table::{Chain, Table};

const TABLE: Table = Table { name: "bootkube-metadata-guard", flags: TableFlags::Owner };
const HTTP: u16 = 80;

const DESTINATION_PORT: Field = Field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2);
const TCP_FLAGS: Field = Field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
const SYN: u8 = 0x02;
const NFTA_REJECT_TYPE: u16 = 1;

/// Recreates the table in one transaction. It belongs to `socket`, and is deleted when that closes.
pub fn replace(socket: RawFd, addresses: &[IpAddr]) -> Result<()> {
    let refusals = || addresses.iter().map(|&address| refuse(address));
    let accept_root =
        vec![meta(MetaKey::SocketUserId), equals(0u32.to_ne_bytes()), verdict(libc::NF_ACCEPT)];
    let chains = vec![
        Chain("pods", InetHookNumber::Forward, 0, refusals().collect()),
        Chain(
            "users",
            InetHookNumber::LocalOut,
            0,
            [accept_root].into_iter().chain(refusals()).collect(),
        ),
    ];
    TABLE.replace(socket, &[], chains)
}

/// Only SYN packets are refused: the closing packets of root's own connections no longer carry a user id.
fn refuse(address: IpAddr) -> PacketRule {
    let version = IpVersion::of(address);
    let reject = other("reject", &[(NFTA_REJECT_TYPE, &libc::NFT_REJECT_TCP_RST.to_be_bytes())]);
    vec![
        meta(MetaKey::Nfproto),
        equals([version as u8]),
        read(version.destination()),
        equals(octets(address)),
        meta(MetaKey::L4Proto),
        equals([libc::IPPROTO_TCP as u8]),
        read(DESTINATION_PORT),
        equals(HTTP.to_be_bytes()),
        read(TCP_FLAGS),
        mask([SYN]),
        equals([SYN]),
        reject,
    ]
}

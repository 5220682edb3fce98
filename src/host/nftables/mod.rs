//! The kernel's packet filter, over netlink: a blank host has no `nft`, and running it is slow.
//!
//! The numbers are those of linux/netfilter/*.h.

pub mod rule;
pub mod table;

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use rtnetlink::packet_core::{
    DefaultNla, Emitable, ErrorBuffer, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

pub(super) const NFNL_SUBSYS_NFTABLES: u16 = 10;
const NFT_MSG_GETTABLE: u16 = NFNL_SUBSYS_NFTABLES << 8 | 1;
const NFT_MSG_GETCHAIN: u16 = NFNL_SUBSYS_NFTABLES << 8 | 4;
/// The first attribute of a table, a chain and a rule alike.
pub(super) const NFTA_TABLE: u16 = 1;
pub(super) const NFTA_CHAIN_NAME: u16 = 3;

#[derive(Clone, Copy)]
pub enum Family {
    Inet = 1,
    Ip = 2,
    Ip6 = 10,
}

/// A table, or a chain in it.
pub struct Rules(pub Family, pub &'static str, pub Option<&'static str>);

pub struct Nftables(Socket);

impl Nftables {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_NETFILTER)?;
        // The kernel has answered by the time that `send` returns.
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    pub fn socket(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn has(&self, Rules(family, table, chain): &Rules) -> io::Result<bool> {
        let name = |kind, name| attribute(kind, format!("{name}\0").as_bytes());
        let (kind, chain) = match chain {
            Some(chain) => (NFT_MSG_GETCHAIN, name(NFTA_CHAIN_NAME, chain)),
            None => (NFT_MSG_GETTABLE, Vec::new()),
        };
        match self.ask(&message(*family, kind, 0, 0, &[&name(NFTA_TABLE, table), &chain])) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            answer => answer.map(|()| true),
        }
    }

    /// Only the last message may ask for an answer, so that the first one is that or a failure.
    pub(super) fn ask(&self, messages: &[u8]) -> io::Result<()> {
        self.0.send(messages, 0)?;
        let (answer, _) = self.0.recv_from_full()?;
        let answer = NetlinkBuffer::new_checked(&answer).map_err(io::Error::other)?;
        if answer.message_type() != NLMSG_ERROR {
            return Ok(());
        }
        match ErrorBuffer::new_checked(answer.payload()).map_err(io::Error::other)?.code() {
            Some(code) => Err(io::Error::from_raw_os_error(-code.get())),
            None => Ok(()),
        }
    }
}

pub(super) fn message(
    family: Family,
    kind: u16,
    flags: u16,
    resource: u16,
    attributes: &[&[u8]],
) -> Vec<u8> {
    let body = [&[family as u8, 0][..], &resource.to_be_bytes(), &attributes.concat()].concat();
    let mut header = NetlinkHeader::default();
    header.length = (header.buffer_len() + body.len()) as u32;
    header.message_type = kind;
    header.flags = NLM_F_REQUEST | flags;
    [bytes_of(&header), body].concat()
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    bytes_of(&DefaultNla::new(kind, value.into()))
}

fn bytes_of(item: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; item.buffer_len()];
    item.emit(&mut bytes);
    bytes
}

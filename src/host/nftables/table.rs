//! Writes a whole table of the family `inet` in one transaction.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::RawFd;

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, DataAttribute, Hook, HookNumber, InetHookNumber, ListAttribute,
    NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute, SetElementList,
    SetElementMessage, SetMessage, TableAttribute, TableFlags, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{MsgFlags, recv, send};
use rtnetlink::packet_core::{
    NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};

use super::rule::{IpVersion, PacketRule, octets};

pub struct Table {
    pub name: &'static str,
    pub flags: TableFlags,
}

/// A filter chain: its name, its hook, its priority there, and its rules.
pub struct Chain(pub &'static str, pub InetHookNumber, pub i32, pub Vec<PacketRule>);

/// A set's name, and the version of IP that it takes from these addresses.
pub struct AddressSet<'a>(pub &'static str, pub IpVersion, pub &'a BTreeSet<IpAddr>);

impl Table {
    pub fn replace(&self, socket: RawFd, sets: &[AddressSet], chains: Vec<Chain>) -> Result<()> {
        let mut changes = self.deletion();
        changes.push(NfTablesMessage::NewTable(self.message()));
        changes.extend(sets.iter().flat_map(|set| self.add_set(set)));
        changes.extend(chains.into_iter().flat_map(|chain| self.add_chain(chain)));
        commit(socket, changes).context("the kernel refuses the packet rules")
    }

    pub fn delete(&self, socket: RawFd) -> Result<()> {
        commit(socket, self.deletion())
            .with_context(|| format!("cannot delete the table {}", self.name))
    }

    /// Creating the table first lets the deletion succeed whether or not it existed.
    fn deletion(&self) -> Vec<NfTablesMessage> {
        vec![
            NfTablesMessage::NewTable(self.message()),
            NfTablesMessage::DeleteTable(self.message()),
        ]
    }

    fn message(&self) -> TableMessage {
        let attributes =
            vec![TableAttribute::Name(self.name.into()), TableAttribute::Flags(self.flags)];
        TableMessage { attributes }
    }

    fn add_set(&self, &AddressSet(name, version, addresses): &AddressSet) -> [NfTablesMessage; 2] {
        // Only `nft list` reads the type.
        let (key_type, length) = if version == IpVersion::V4 { (7, 4) } else { (8, 16) };
        let set = vec![
            SetAttribute::Table(self.name.into()),
            SetAttribute::Name(name.into()),
            SetAttribute::Id(version as u32),
            SetAttribute::KeyType(key_type),
            SetAttribute::KeyLen(length),
        ];
        let members = addresses.iter().filter(|&&address| IpVersion::of(address) == version);
        let key = |&address| SetElementAttribute::Key(DataAttribute::Value(octets(address)));
        let elements = vec![
            SetElementList::Table(self.name.into()),
            SetElementList::Set(name.into()),
            SetElementList::Elements(
                members.map(|it| ListAttribute::Element(vec![key(it)])).collect(),
            ),
        ];
        [
            NfTablesMessage::NewSet(SetMessage { attributes: set }),
            NfTablesMessage::NewSetElement(SetElementMessage { attributes: elements }),
        ]
    }

    fn add_chain(&self, Chain(name, hook, priority, rules): Chain) -> Vec<NfTablesMessage> {
        let attributes = vec![
            ChainAttribute::Table(self.name.into()),
            ChainAttribute::Name(name.into()),
            ChainAttribute::Type("filter".into()),
            ChainAttribute::Hook(vec![
                Hook::Number(HookNumber::Inet(hook)),
                Hook::Priority(priority as u32),
            ]),
        ];
        let rules = rules.into_iter().map(|steps| {
            let attributes = vec![
                RuleAttribute::Table(self.name.into()),
                RuleAttribute::Chain(name.into()),
                RuleAttribute::Expressions(steps.into_iter().map(Into::into).collect()),
            ];
            NfTablesMessage::NewRule(RuleMessage { attributes })
        });
        [NfTablesMessage::NewChain(ChainMessage { attributes })].into_iter().chain(rules).collect()
    }
}

/// The kernel works through a batch before `send` returns, and answers only with errors.
fn commit(socket: RawFd, changes: Vec<NfTablesMessage>) -> Result<()> {
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let bracket = |end: ControlMessage| {
        let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem);
        encode(NetfilterMessage::new(header, end), 0)
    };
    let mut batch = bracket(ControlMessage::BatchBegin);
    for change in changes {
        let header = NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0);
        let flags = match change {
            NfTablesMessage::DeleteTable(_) => 0,
            _ => NLM_F_CREATE | NLM_F_APPEND,
        };
        batch.extend(encode(NetfilterMessage::new(header, change), flags));
    }
    batch.extend(bracket(ControlMessage::BatchEnd));
    send(socket, &batch, MsgFlags::empty())?;

    let mut first_error = None;
    let mut answer = [0; 8192];
    loop {
        let length = match recv(socket, &mut answer, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN) => return first_error.map_or(Ok(()), Err),
            received => received?,
        };
        let message = NetlinkMessage::<NetfilterMessage>::deserialize(&answer[..length])?;
        if let NetlinkPayload::Error(error) = message.payload {
            first_error.get_or_insert(error.to_io().into());
        }
    }
}

fn encode(message: NetfilterMessage, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::from(message);
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

//! Writes a whole table of the family `inet` in one transaction.

use std::os::fd::RawFd;

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, InetHookNumber, NfTablesMessage, RuleAttribute,
    RuleMessage, TableAttribute, TableFlags, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{MsgFlags, recv, send};
use rtnetlink::packet_core::{
    NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};

use super::rule::Rule;

pub struct Table {
    pub name: &'static str,
    pub flags: TableFlags,
}

/// A filter chain: its name, its hook and its rules.
pub struct Chain(pub &'static str, pub InetHookNumber, pub Vec<Rule>);

impl Table {
    /// With no chains, the table is deleted.
    pub fn replace(&self, socket: RawFd, chains: Vec<Chain>) -> Result<()> {
        let attributes =
            vec![TableAttribute::Name(self.name.into()), TableAttribute::Flags(self.flags)];
        let table = TableMessage { attributes };
        // Creating the table first lets the deletion succeed whether or not it existed.
        let mut changes = vec![
            NfTablesMessage::NewTable(table.clone()),
            NfTablesMessage::DeleteTable(table.clone()),
        ];
        changes.extend((!chains.is_empty()).then_some(NfTablesMessage::NewTable(table)));
        changes.extend(chains.into_iter().flat_map(|chain| self.add(chain)));
        commit(socket, changes).context("the kernel refuses the packet rules")
    }

    fn add(&self, Chain(name, hook, rules): Chain) -> Vec<NfTablesMessage> {
        let attributes = vec![
            ChainAttribute::Table(self.name.into()),
            ChainAttribute::Name(name.into()),
            ChainAttribute::Type("filter".into()),
            ChainAttribute::Hook(vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(0)]),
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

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

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::{
    Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, Expressions, Hook, HookNumber,
    Immediate, InetHookNumber, Meta, MetaKey, NfTablesMessage, Operator, Payload, Register,
    RuleAttribute, RuleMessage, TableAttribute, TableFlags, TableMessage, Verdict,
    VerdictAttribute,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{MsgFlags, recv, send};
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};

const TABLE: &str = "bootkube-metadata-guard";
const HTTP: u16 = 80;

/// A part of a packet: the header that it is in, its offset there, and its length.
struct Field(i32, u32, u32);

const IPV4_DESTINATION: Field = Field(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, 4);
const IPV6_DESTINATION: Field = Field(libc::NFT_PAYLOAD_NETWORK_HEADER, 24, 16);
const DESTINATION_PORT: Field = Field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2);
const TCP_FLAGS: Field = Field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
const SYN: u8 = 0x02;
const NFTA_REJECT_TYPE: u16 = 1;

/// Recreates the table in one transaction. It belongs to `socket`, and is deleted when that closes.
pub fn replace(socket: RawFd, addresses: &[IpAddr]) -> Result<()> {
    let refusals = || addresses.iter().map(|&address| refuse(address));
    let table = TableMessage {
        attributes: vec![
            TableAttribute::Name(TABLE.into()),
            TableAttribute::Flags(TableFlags::Owner),
        ],
    };
    // Creating the table first lets the deletion succeed whether or not it existed.
    let mut changes = vec![
        NfTablesMessage::NewTable(table.clone()),
        NfTablesMessage::DeleteTable(table.clone()),
        NfTablesMessage::NewTable(table),
    ];
    changes.extend(chain("pods", InetHookNumber::Forward, refusals()));
    let user_rules = [accept_root()].into_iter().chain(refusals());
    changes.extend(chain("users", InetHookNumber::LocalOut, user_rules));
    commit(socket, changes).context("the kernel refuses the packet rules")
}

fn chain(
    name: &str,
    hook: InetHookNumber,
    rules: impl Iterator<Item = Vec<Expressions>>,
) -> Vec<NfTablesMessage> {
    let attributes = vec![
        ChainAttribute::Table(TABLE.into()),
        ChainAttribute::Name(name.into()),
        ChainAttribute::Type("filter".into()),
        ChainAttribute::Hook(vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(0)]),
    ];
    let rules = rules.map(|steps| {
        let attributes = vec![
            RuleAttribute::Table(TABLE.into()),
            RuleAttribute::Chain(name.into()),
            RuleAttribute::Expressions(steps.into_iter().map(Into::into).collect()),
        ];
        NfTablesMessage::NewRule(RuleMessage { attributes })
    });
    [NfTablesMessage::NewChain(ChainMessage { attributes })].into_iter().chain(rules).collect()
}

fn accept_root() -> Vec<Expressions> {
    let code = VerdictAttribute::Code(Verdict::Other(libc::NF_ACCEPT as u32));
    let accept = Expressions::Immediate(vec![
        Immediate::DestinationRegister(Register::Verdict),
        Immediate::Data(DataAttribute::Verdict(vec![code])),
    ]);
    vec![meta(MetaKey::SocketUserId), equals(0u32.to_ne_bytes()), accept]
}

/// Only SYN packets are refused: the closing packets of root's own connections no longer carry a user id.
fn refuse(address: IpAddr) -> Vec<Expressions> {
    let (family, destination, octets) = match address {
        IpAddr::V4(ip) => (libc::NFPROTO_IPV4, IPV4_DESTINATION, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::NFPROTO_IPV6, IPV6_DESTINATION, ip.octets().to_vec()),
    };
    let with_reset = (libc::NFT_REJECT_TCP_RST as u32).to_be_bytes();
    let reject = Expressions::Other {
        expression_type: "reject".into(),
        attributes: vec![DefaultNla::new(NFTA_REJECT_TYPE, with_reset.into())],
    };
    vec![
        meta(MetaKey::Nfproto),
        equals([family as u8]),
        read(destination),
        equals(octets),
        meta(MetaKey::L4Proto),
        equals([libc::IPPROTO_TCP as u8]),
        read(DESTINATION_PORT),
        equals(HTTP.to_be_bytes()),
        read(TCP_FLAGS),
        mask(SYN),
        equals([SYN]),
        reject,
    ]
}

fn meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

fn read(Field(header, offset, length): Field) -> Expressions {
    Expressions::Payload(vec![
        Payload::DestinationRegister(Register::Reg1),
        Payload::Base(header as u32),
        Payload::Offset(offset),
        Payload::Len(length),
    ])
}

fn mask(bits: u8) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(1),
        Bitwise::Mask(DataAttribute::Value(vec![bits])),
        Bitwise::Xor(DataAttribute::Value(vec![0])),
    ])
}

/// Ends the rule unless what was last read is `value`.
fn equals(value: impl Into<Vec<u8>>) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(Operator::Equal),
        Cmp::Data(DataAttribute::Value(value.into())),
    ])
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

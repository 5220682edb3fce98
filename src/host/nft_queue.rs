//! Asks the kernel whether nftables can queue packets to a program.
//!
//! Only the kernel knows what is built in and what it can load, in a container too. It is asked over
//! netlink, as a blank host has no `nft`. The numbers are those of linux/netfilter/*.h.

use std::io;

use rtnetlink::packet_core::{
    DefaultNla, Emitable, ErrorBuffer, NLA_F_NESTED, NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST,
    NetlinkBuffer, NetlinkHeader,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

pub const MODULES: [&str; 2] = ["nft_queue", "nfnetlink_queue"];

const NFNL_SUBSYS_QUEUE: u16 = 3;
const NFNL_SUBSYS_NFTABLES: u16 = 10;
const NFNL_MSG_BATCH_BEGIN: u16 = 0x10;
const NFT_MSG_NEWTABLE: u16 = NFNL_SUBSYS_NFTABLES << 8;
const NFT_MSG_NEWCHAIN: u16 = NFNL_SUBSYS_NFTABLES << 8 | 3;
const NFT_MSG_NEWRULE: u16 = NFNL_SUBSYS_NFTABLES << 8 | 6;
const NFQNL_MSG_CONFIG: u16 = NFNL_SUBSYS_QUEUE << 8 | 2;

const NFPROTO_INET: u8 = 1;
/// The first attribute of a table, a chain and a rule alike.
const NFTA_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_QUEUE_NUM: u16 = 1;
const NFQA_CFG_CMD: u16 = 1;
const NFQNL_CFG_CMD_PF_BIND: u8 = 3;

/// The probe may make the kernel load the [`MODULES`], and changes nothing else.
pub fn probe() -> io::Result<()> {
    // This command has done nothing since Linux 3.8, but only nfnetlink_queue takes it.
    let command = attribute(NFQA_CFG_CMD, &[NFQNL_CFG_CMD_PF_BIND, 0, 0, 0]);
    ask(&message(NFQNL_MSG_CONFIG, NLM_F_ACK, 0, &[&command]))?;
    ask(&dry_run_batch())
}

/// A batch with no end message is checked and then discarded, as by `nft --check`.
fn dry_run_batch() -> Vec<u8> {
    const CHAIN: &[u8] = b"trial\0";
    let table = attribute(NFTA_TABLE, b"bootkube-preflight\0");
    let nested = |kind, content: &[u8]| attribute(kind | NLA_F_NESTED, content);
    let number = nested(NFTA_EXPR_DATA, &attribute(NFTA_QUEUE_NUM, &[0, 0]));
    let queue = [attribute(NFTA_EXPR_NAME, b"queue\0"), number].concat();
    let expressions = nested(NFTA_RULE_EXPRESSIONS, &nested(NFTA_LIST_ELEM, &queue));
    let rule = [&table[..], &attribute(NFTA_RULE_CHAIN, CHAIN), &expressions];
    [
        message(NFNL_MSG_BATCH_BEGIN, 0, NFNL_SUBSYS_NFTABLES, &[]),
        message(NFT_MSG_NEWTABLE, NLM_F_CREATE, 0, &[&table]),
        message(NFT_MSG_NEWCHAIN, NLM_F_CREATE, 0, &[&table, &attribute(NFTA_CHAIN_NAME, CHAIN)]),
        message(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_ACK, 0, &rule),
    ]
    .concat()
}

/// Only the last message asks for an acknowledgement, so the first answer is that or a failure.
fn ask(messages: &[u8]) -> io::Result<()> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    // The kernel has answered by the time that `send` returns.
    socket.set_non_blocking(true)?;
    socket.send(messages, 0)?;
    let (answer, _) = socket.recv_from_full()?;
    let answer = NetlinkBuffer::new_checked(&answer).map_err(io::Error::other)?;
    match ErrorBuffer::new_checked(answer.payload()).map_err(io::Error::other)?.code() {
        Some(code) => Err(io::Error::from_raw_os_error(-code.get())),
        None => Ok(()),
    }
}

fn message(kind: u16, flags: u16, resource: u16, attributes: &[&[u8]]) -> Vec<u8> {
    let body = [&[NFPROTO_INET, 0][..], &resource.to_be_bytes(), &attributes.concat()].concat();
    let mut header = NetlinkHeader::default();
    header.length = (header.buffer_len() + body.len()) as u32;
    header.message_type = kind;
    header.flags = NLM_F_REQUEST | flags;
    [bytes_of(&header), body].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    bytes_of(&DefaultNla::new(kind, value.into()))
}

fn bytes_of(item: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; item.buffer_len()];
    item.emit(&mut bytes);
    bytes
}

//! Asks the kernel whether nftables can queue packets to a program.
//!
//! Only the kernel knows what is built in and what it can load, in a container too.

use std::io;

use rtnetlink::packet_core::{NLA_F_NESTED, NLM_F_ACK, NLM_F_CREATE};

use super::nftables::Family::Inet;
use super::nftables::{
    NFNL_SUBSYS_NFTABLES, NFTA_CHAIN_NAME, NFTA_TABLE, Nftables, attribute, message,
};

pub const MODULES: [&str; 2] = ["nft_queue", "nfnetlink_queue"];

const NFNL_SUBSYS_QUEUE: u16 = 3;
const NFNL_MSG_BATCH_BEGIN: u16 = 0x10;
const NFT_MSG_NEWTABLE: u16 = NFNL_SUBSYS_NFTABLES << 8;
const NFT_MSG_NEWCHAIN: u16 = NFNL_SUBSYS_NFTABLES << 8 | 3;
const NFT_MSG_NEWRULE: u16 = NFNL_SUBSYS_NFTABLES << 8 | 6;
const NFQNL_MSG_CONFIG: u16 = NFNL_SUBSYS_QUEUE << 8 | 2;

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
    Nftables::open()?.ask(&message(Inet, NFQNL_MSG_CONFIG, NLM_F_ACK, 0, &[&command]))?;
    Nftables::open()?.ask(&dry_run_batch())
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
        message(Inet, NFNL_MSG_BATCH_BEGIN, 0, NFNL_SUBSYS_NFTABLES, &[]),
        message(Inet, NFT_MSG_NEWTABLE, NLM_F_CREATE, 0, &[&table]),
        message(
            Inet,
            NFT_MSG_NEWCHAIN,
            NLM_F_CREATE,
            0,
            &[&table, &attribute(NFTA_CHAIN_NAME, CHAIN)],
        ),
        message(Inet, NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_ACK, 0, &rule),
    ]
    .concat()
}

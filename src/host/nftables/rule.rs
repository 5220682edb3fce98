//! The steps that a packet rule is made of.

use std::net::IpAddr;

use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload,
    Register, Verdict, VerdictAttribute,
};
use nix::libc;
use rtnetlink::packet_core::DefaultNla;

pub type PacketRule = Vec<Expressions>;

/// A part of a packet: the header that it is in, its offset there, and its length.
pub struct Field(pub i32, pub u32, pub u32);

/// A version of IP, as `MetaKey::Nfproto` gives it.
#[derive(Clone, Copy, PartialEq)]
pub enum IpVersion {
    V4 = 2,
    V6 = 10,
}

impl IpVersion {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn source(self) -> Field {
        match self {
            Self::V4 => Field(libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4),
            Self::V6 => Field(libc::NFT_PAYLOAD_NETWORK_HEADER, 8, 16),
        }
    }

    /// It follows the source.
    pub fn destination(self) -> Field {
        let Field(header, offset, length) = self.source();
        Field(header, offset + length, length)
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub fn meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

pub fn read(Field(header, offset, length): Field) -> Expressions {
    Expressions::Payload(vec![
        Payload::DestinationRegister(Register::Reg1),
        Payload::Base(header as u32),
        Payload::Offset(offset),
        Payload::Len(length),
    ])
}

pub fn mask<const LENGTH: usize>(bits: [u8; LENGTH]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(LENGTH as u32),
        Bitwise::Mask(DataAttribute::Value(bits.into())),
        Bitwise::Xor(DataAttribute::Value(vec![0; LENGTH])),
    ])
}

/// Ends the rule unless what was last read is `value`.
pub fn equals(value: impl Into<Vec<u8>>) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(Operator::Equal),
        Cmp::Data(DataAttribute::Value(value.into())),
    ])
}

/// `code` is one such as `NF_ACCEPT`.
pub fn verdict(code: i32) -> Expressions {
    let code = VerdictAttribute::Code(Verdict::Other(code as u32));
    Expressions::Immediate(vec![
        Immediate::DestinationRegister(Register::Verdict),
        Immediate::Data(DataAttribute::Verdict(vec![code])),
    ])
}

/// Ends the rule if what was last read is in that set.
pub fn is_not_in(set: &str) -> Expressions {
    Expressions::Lookup(vec![
        Lookup::Set(set.into()),
        Lookup::SourceRegister(Register::Reg1),
        Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32),
    ])
}

/// A step that the crate has no type for, with the number and the value of each attribute.
pub fn other(kind: &str, attributes: &[(u16, &[u8])]) -> Expressions {
    let attributes =
        attributes.iter().map(|&(number, value)| DefaultNla::new(number, value.into()));
    Expressions::Other { expression_type: kind.into(), attributes: attributes.collect() }
}

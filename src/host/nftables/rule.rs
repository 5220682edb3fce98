//! The steps that a packet rule is made of.

use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Meta, MetaKey, Operator, Payload,
    Register, Verdict, VerdictAttribute,
};
use rtnetlink::packet_core::DefaultNla;

pub type Rule = Vec<Expressions>;

/// A part of a packet: the header that it is in, its offset there, and its length.
pub struct Field(pub i32, pub u32, pub u32);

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

/// A step that the crate has no type for, with the number and the value of each attribute.
pub fn other(kind: &str, attributes: &[(u16, i32)]) -> Expressions {
    let encode =
        |&(number, value): &(u16, i32)| DefaultNla::new(number, value.to_be_bytes().into());
    Expressions::Other {
        expression_type: kind.into(),
        attributes: attributes.iter().map(encode).collect(),
    }
}

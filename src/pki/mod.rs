//! Keys and certificates, as the files of a `tls` folder.

mod certificate;
mod constraints;
pub mod https;
mod key;
mod plan;
mod sign;
pub mod table;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

pub use self::certificate::{Certificate, name};
pub use self::key::Key;
pub use self::plan::{Plan, Renew};
pub use self::table::Subjects;
use crate::util::error::{Hint, problem, refuse};
use crate::util::files::Tree;
use crate::util::text;

/// Certificates start this long before they are issued, as clocks differ.
const BACKDATE: Duration = Duration::from_secs(5 * 60);
/// What verifies etcd, be it ours or an external one.
pub const ETCD_TRUST: &str = "etcd-client-ca";

/// A certificate and the key that belongs to it.
pub struct Pair {
    pub certificate: Certificate,
    pub key: Key,
}

impl Pair {
    pub fn new(certificate: Certificate, key: Key) -> Result<Self> {
        if !certificate.belongs_to(&key) {
            refuse!("the key does not match the certificate"; "give the key that the certificate was issued for");
        }
        Ok(Self { certificate, key })
    }

    pub fn into_authority(self, now: SystemTime) -> Result<Self> {
        if !self.certificate.is_ca {
            refuse!("the certificate is not a CA"; "give one with basicConstraints CA:TRUE and the keyCertSign usage");
        }
        self.certificate.check_valid(now)?;
        Ok(self)
    }
}

pub fn certificate(tls: &Tree, name: &str) -> Result<Certificate> {
    parse_file(tls, &format!("{name}.crt"), Certificate::parse)
}

pub fn chain(tls: &Tree, name: &str) -> Result<Vec<Certificate>> {
    parse_file(tls, &format!("{name}.crt"), Certificate::parse_all)
}

pub fn key(tls: &Tree, name: &str) -> Result<Key> {
    parse_file(tls, &format!("{name}.key"), Key::parse)
}

/// Every certificate by name, the one that expires first at the top.
pub fn certificates(tls: &Tree) -> Result<Vec<(String, Certificate)>> {
    let names = tls.keys().filter_map(|path| path.strip_suffix(".crt"));
    let mut all = names
        .map(|name| Ok((name.to_owned(), certificate(tls, name)?)))
        .collect::<Result<Vec<_>>>()?;
    all.sort_by_key(|(_, certificate)| certificate.not_after);
    Ok(all)
}

/// What tells one cluster from another: a hash of its CA's certificate.
pub fn cluster_id(tls: &Tree) -> Result<String> {
    Ok(text::sha256(certificate(tls, table::CA)?.der))
}

fn parse_file<T>(tls: &Tree, file: &str, parse: fn(&[u8]) -> Result<T>) -> Result<T> {
    let bytes = tls.get(file).ok_or_else(
        || problem!("tls/{file} is missing"; "put it back, or run `bootkube render` again"),
    )?;
    parse(bytes).with_context(|| format!("tls/{file}"))
}

fn blocks(bytes: &[u8]) -> Result<Vec<pem::Pem>> {
    let blocks = text::decode(bytes).ok().and_then(|text| pem::parse_many(text.as_bytes()).ok());
    blocks
        .context("it is not a PEM file")
        .hint("convert a DER file with `openssl x509 -inform der` or `openssl pkey -inform der`")
}

fn encode(block: &pem::Pem) -> String {
    pem::encode_config(block, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

//! Keys and certificates, as the files of a `tls` folder.

mod certificate;
mod constraints;
mod encryption;
pub mod https;
mod identity;
mod key;
mod policy;
pub mod readers;
pub mod renewing;
pub mod rotation;
mod sign;
pub mod table;
mod user;

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

pub use self::certificate::{Certificate, name};
pub use self::encryption::Encryption;
pub use self::identity::{CLUSTER_ID, cluster_id, is_cluster, new_cluster_id};
pub use self::key::Key;
pub use self::policy::{Policy, Renew};
pub use self::table::Subjects;
pub use self::user::User;
use crate::util::error::{Hint, problem, refuse};
use crate::util::files::Tree;
use crate::util::text;

/// Certificates start this long before they are issued, as clocks differ.
const BACKDATE: Duration = Duration::from_secs(5 * 60);
/// The CA bundle that verifies etcd, whether ours or an external one.
pub const ETCD_TRUST: &str = "etcd-client-ca";
/// The signer of `ca.crt` alone, for the controller manager, which takes no bundle.
pub const CA_SIGNER: &str = "ca-signer.pem";
/// A marker file: in this cluster, each component gets only its own keys.
pub const KEYS_APART: &str = "keys-apart";
/// The new CA, cross-signed by the old one. API servers send it for clients that trust only the old one.
pub const CA_CROSS: &str = "ca-cross.pem";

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

/// Reads `NAME.crt`. Of several certificates, takes the longest-lasting that matches the key, or the first.
pub fn certificate(tls: &Tree, name: &str) -> Result<Certificate> {
    let mut all = chain(tls, name)?;
    if all.len() > 1
        && let Ok(key) = key(tls, name)
    {
        all.sort_by_key(|cert| Reverse(cert.belongs_to(&key).then_some(cert.not_after)));
    }
    Ok(all.swap_remove(0))
}

/// The CA that signs, wherever in its bundle it stands.
pub fn signer(tls: &Tree, name: &str) -> Result<Pair> {
    Pair::new(certificate(tls, name)?, key(tls, name)?)
        .with_context(|| format!("tls/{name}.key and tls/{name}.crt"))
}

/// Every CA of a bundle, as PEM.
pub fn trust(tls: &Tree, name: &str) -> Result<String> {
    Ok(bundle(&chain(tls, name)?))
}

pub fn bundle(certificates: &[Certificate]) -> String {
    certificates.iter().map(Certificate::pem).collect()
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

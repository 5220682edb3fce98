//! What a certificate says.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use x509_parser::prelude::{
    AttributeTypeAndValue, FromDer, GeneralName, ParsedExtension, X509Certificate,
};
use x509_parser::public_key::PublicKey;

use super::{BACKDATE, Key, blocks};
use crate::config::{KeyAlgorithm, Name};
use crate::util::error::{problem, refuse};
use crate::util::text::date;

#[derive(Clone, PartialEq)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub common_name: String,
    /// The subject's first organization, which Kubernetes takes for a group.
    pub organization: String,
    pub names: BTreeSet<Name>,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    pub is_ca: bool,
    pub may_sign_cas: bool,
    /// The nearest of the algorithms that we generate.
    pub algorithm: KeyAlgorithm,
    pub(super) subject: Vec<u8>,
    pub(super) issuer: Vec<u8>,
    pub(super) key_id: Option<Vec<u8>>,
    public_key: Vec<u8>,
}

fn first<'a, 'b: 'a>(mut values: impl Iterator<Item = &'a AttributeTypeAndValue<'b>>) -> String {
    values.find_map(|value| value.as_str().ok()).unwrap_or_default().into()
}

impl Certificate {
    /// Reads all the certificates of a PEM file, of which there is at least one.
    pub fn parse_all(bytes: &[u8]) -> Result<Vec<Self>> {
        let mut blocks = blocks(bytes)?;
        blocks.retain(|block| block.tag() == "CERTIFICATE");
        if blocks.is_empty() {
            refuse!("it holds no certificate"; "give a PEM file with a CERTIFICATE block");
        }
        blocks.iter().map(|block| Self::from_der(block.contents())).collect()
    }

    pub fn from_der(der: &[u8]) -> Result<Self> {
        let (_, x509) = X509Certificate::from_der(der)
            .map_err(|_| problem!("the certificate is damaged"; "check it: openssl x509 -in FILE -noout -text"))?;
        let time = |at: x509_parser::time::ASN1Time| {
            SystemTime::UNIX_EPOCH
                + Duration::from_secs(at.timestamp().clamp(0, 253_402_300_799).unsigned_abs())
        };
        let alternatives = x509.subject_alternative_name().ok().flatten();
        let may_sign =
            x509.key_usage().ok().flatten().is_none_or(|usage| usage.value.key_cert_sign());
        Ok(Self {
            der: der.to_vec(),
            common_name: first(x509.subject().iter_common_name()),
            organization: first(x509.subject().iter_organization()),
            names: alternatives
                .iter()
                .flat_map(|found| &found.value.general_names)
                .filter_map(name)
                .collect(),
            not_before: time(x509.validity().not_before),
            not_after: time(x509.validity().not_after),
            is_ca: x509.is_ca() && may_sign,
            may_sign_cas: matches!(x509.basic_constraints(), Ok(Some(found)) if found.value.path_len_constraint != Some(0)),
            algorithm: match x509.public_key().parsed() {
                Ok(PublicKey::RSA(key)) if key.key_size() > 3072 => KeyAlgorithm::Rsa4096,
                Ok(PublicKey::RSA(_)) => KeyAlgorithm::Rsa2048,
                _ => KeyAlgorithm::EcdsaP256,
            },
            subject: x509.subject().as_raw().to_vec(),
            issuer: x509.issuer().as_raw().to_vec(),
            key_id: x509.extensions().iter().find_map(|extension| {
                match extension.parsed_extension() {
                    ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
                    _ => None,
                }
            }),
            public_key: x509.public_key().subject_public_key.data.to_vec(),
        })
    }

    pub fn pem(&self) -> String {
        super::encode(&pem::Pem::new("CERTIFICATE", self.der.clone()))
    }

    pub fn belongs_to(&self, key: &Key) -> bool {
        self.public_key == key.public_bytes()
    }

    pub fn is_signed_by(&self, ca: &Self) -> bool {
        match (X509Certificate::from_der(&self.der), X509Certificate::from_der(&ca.der)) {
            (Ok((_, leaf)), Ok((_, signer))) => {
                self.issuer == ca.subject
                    && leaf.verify_signature(Some(signer.public_key())).is_ok()
            }
            _ => false,
        }
    }

    /// The lifetime that was asked for, without the backdating.
    pub fn lifetime(&self) -> Duration {
        self.not_after.duration_since(self.not_before + BACKDATE).unwrap_or_default()
    }

    /// When renewal is due: after two thirds of the lifetime.
    pub fn due(&self) -> SystemTime {
        self.not_after - self.lifetime() / 3
    }

    pub fn check_valid(&self, now: SystemTime) -> Result<()> {
        if now > self.not_after {
            refuse!(
                "it expired on {}, and this machine's clock says {}", date(self.not_after), date(now);
                "correct the clock, or use a certificate that is still valid"
            );
        }
        if now < self.not_before {
            refuse!(
                "it is not valid before {}, and this machine's clock says {}", date(self.not_before), date(now);
                "correct the clock of this machine, or of the one that issued it"
            );
        }
        Ok(())
    }
}

/// The name or address in a subject alternative name, if it is one.
pub fn name(general: &GeneralName) -> Option<Name> {
    match *general {
        GeneralName::DNSName(name) => Some(Name::Dns(name.to_ascii_lowercase())),
        GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
            .ok()
            .map(Name::Ip),
        _ => None,
    }
}

//! Signing one certificate.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose as Extended, IsCa, Issuer, KeyIdMethod, KeyUsagePurpose as Usage,
    SanType, SigningKey,
};

use super::table::{Purpose, Row};
use super::{BACKDATE, Certificate, Key, Pair};
use crate::config::Name;
use crate::util::random;

/// The positions of the names among the fields of a certificate, and of a request.
const ISSUER: usize = 3;
pub const SUBJECT: usize = 5;
pub const REQUESTER: usize = 1;

pub fn authority(row: &Row, key: &Key, now: SystemTime, lifetime: Duration) -> Result<Certificate> {
    Certificate::from_der(parameters(row, now, lifetime)?.self_signed(&key.pair)?.der())
}

pub fn leaf(
    row: &Row,
    key: &Key,
    ca: &Pair,
    now: SystemTime,
    lifetime: Duration,
) -> Result<Certificate> {
    signed(parameters(row, now, lifetime)?, key, ca)
}

/// Cross-signs the CA `new` with `old`, so that a client that trusts `old` can verify what `new` signs.
pub fn cross(new: &Pair, old: &Pair, now: SystemTime) -> Result<Certificate> {
    let Certificate { subject, key_id, not_after, .. } = new.certificate.clone();
    let purpose = Purpose::Authority;
    let user = String::new();
    let names = Default::default();
    let row = Row { name: "", issuer: "", purpose, user, group: None, names };
    let mut parameters = parameters(&row, now, not_after.duration_since(now)?)?;
    if let Some(id) = key_id {
        parameters.key_identifier_method = KeyIdMethod::PreSpecified(id);
    }
    let nameless = signed(parameters, &new.key, old)?;
    Certificate::from_der(&again(&nameless.der, SUBJECT, subject, &old.key)?)
}

fn signed(mut parameters: CertificateParams, key: &Key, ca: &Pair) -> Result<Certificate> {
    let mut issuer = CertificateParams::default();
    issuer.distinguished_name = subject(&ca.certificate.common_name, None);
    if let Some(id) = &ca.certificate.key_id {
        issuer.key_identifier_method = KeyIdMethod::PreSpecified(id.clone());
        parameters.use_authority_key_identifier_extension = true;
    }
    let signed = parameters.signed_by(&key.pair, &Issuer::new(issuer, &ca.key.pair))?;
    let certificate = Certificate::from_der(signed.der())?;
    if certificate.issuer == ca.certificate.subject {
        return Ok(certificate);
    }
    // Verifiers compare the issuer with the CA's subject byte by byte.
    Certificate::from_der(&again(signed.der(), ISSUER, ca.certificate.subject.clone(), &ca.key)?)
}

fn parameters(row: &Row, now: SystemTime, lifetime: Duration) -> Result<CertificateParams> {
    let mut serial: [u8; 16] = random::bytes()?;
    serial[0] = serial[0] & 0x3f | 0x40;
    let mut parameters = CertificateParams::default();
    parameters.serial_number = Some(serial.to_vec().into());
    parameters.not_before = (now - BACKDATE).into();
    parameters.not_after = (now + lifetime).into();
    parameters.distinguished_name = subject(&row.user, row.group);
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.key_usages = vec![Usage::DigitalSignature];
    match row.purpose {
        Purpose::Authority => {
            parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            parameters.key_usages.extend([Usage::KeyCertSign, Usage::CrlSign]);
        }
        Purpose::Client => parameters.extended_key_usages = vec![Extended::ClientAuth],
        Purpose::Server => parameters.extended_key_usages = vec![Extended::ServerAuth],
        Purpose::Both => {
            parameters.extended_key_usages = vec![Extended::ServerAuth, Extended::ClientAuth]
        }
    }
    parameters.subject_alt_names = alternatives(&row.names)?;
    Ok(parameters)
}

pub fn alternatives(names: &BTreeSet<Name>) -> Result<Vec<SanType>> {
    let each = |name: &Name| match name {
        Name::Dns(name) => Ok(SanType::DnsName(name.as_str().try_into()?)),
        Name::Ip(address) => Ok(SanType::IpAddress(*address)),
    };
    names.iter().map(each).collect()
}

fn subject(user: &str, group: Option<&str>) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    if let Some(group) = group {
        name.push(DnType::OrganizationName, group);
    }
    name.push(DnType::CommonName, user);
    name
}

/// Signs a certificate or a request again, with `name` as its field at `place`. rcgen cannot write
/// a name that repeats an attribute, as `DC=corp,DC=example` does, or a user with two groups.
pub fn again(der: &[u8], place: usize, name: Vec<u8>, key: &Key) -> Result<Vec<u8>> {
    let split = |der: &[u8]| {
        yasna::parse_der(der, |reader| reader.collect_sequence_of(|item| item.read_der()))
    };
    let join = |items: &[Vec<u8>]| {
        yasna::construct_der(|der| {
            der.write_sequence(|out| items.iter().for_each(|item| out.next().write_der(item)))
        })
    };
    let [body, algorithm, _] =
        split(der)?.try_into().ok().context("a certificate has three parts")?;
    let mut fields = split(&body)?;
    *fields.get_mut(place).context("a certificate has its names")? = name;
    let body = join(&fields);
    let signature = key.pair.sign(&body)?;
    let signature =
        yasna::construct_der(|der| der.write_bitvec_bytes(&signature, signature.len() * 8));
    Ok(join(&[body, algorithm, signature]))
}

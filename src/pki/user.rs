//! A user's key, and the certificate or signing request that names the user.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rcgen::CertificateParams;
use yasna::models::ObjectIdentifier;

use super::table::{CA, MASTERS, Purpose, Row};
use super::{Certificate, Key, Pair, sign};
use crate::config::{KeyAlgorithm, Name};
use crate::util::error::refuse;

const LONGEST_NAME: usize = 253;

pub struct User {
    pub name: String,
    pub groups: Vec<String>,
    pub key: Key,
}

impl User {
    pub fn new(name: &str, groups: &[String]) -> Result<Self> {
        let groups: Vec<_> =
            groups.iter().map(|group| checked("--group", group)).collect::<Result<_>>()?;
        if groups.iter().any(|group| group == MASTERS) {
            refuse!("the rights of the group {MASTERS} can never be taken back"; "name another, and bind it to the role cluster-admin");
        }
        let name = checked("--user", name)?;
        let key = Key::generate(KeyAlgorithm::EcdsaP256)?;
        Ok(Self { name, groups, key })
    }

    /// A user in `system:masters`, for a command that holds the CA's key and must work without any binding.
    pub fn master(name: &str) -> Result<Self> {
        Ok(Self { groups: vec![MASTERS.into()], ..Self::new(name, &[])? })
    }

    /// The certificate expires no later than the CA.
    pub fn certify(&self, ca: &Pair, now: SystemTime, lifetime: Duration) -> Result<Certificate> {
        let lifetime = lifetime.min(ca.certificate.not_after.duration_since(now)?);
        let user = self.name.clone();
        let names = Default::default();
        let row = Row { name: "", issuer: CA, purpose: Purpose::Client, user, group: None, names };
        let plain = sign::leaf(&row, &self.key, ca, now, lifetime)?;
        Certificate::from_der(&sign::again(&plain.der, sign::SUBJECT, self.subject(), &ca.key)?)
    }

    /// A certificate signing request, as PEM.
    pub fn request(&self, names: &BTreeSet<Name>) -> Result<String> {
        let mut parameters = CertificateParams::default();
        parameters.subject_alt_names = sign::alternatives(names)?;
        let plain = parameters.serialize_request(&self.key.pair)?;
        let der = sign::again(plain.der(), sign::REQUESTER, self.subject(), &self.key)?;
        Ok(super::encode(&pem::Pem::new("CERTIFICATE REQUEST", der)))
    }

    /// Kubernetes takes each organisation for a group, and the common name for the user.
    fn subject(&self) -> Vec<u8> {
        let organisation = [2, 5, 4, 10];
        let common_name = [2, 5, 4, 3];
        let groups = self.groups.iter().map(|group| (organisation, group));
        yasna::construct_der(|name| {
            name.write_sequence_of(|parts| {
                for (kind, text) in groups.chain([(common_name, &self.name)]) {
                    parts.next().write_set_of(|part| {
                        part.next().write_sequence(|pair| {
                            pair.next().write_oid(&ObjectIdentifier::from_slice(&kind));
                            pair.next().write_utf8_string(text);
                        });
                    });
                }
            });
        })
    }
}

fn checked(flag: &str, text: &str) -> Result<String> {
    let name = text.trim();
    if name.is_empty() || name.len() > LONGEST_NAME || name.contains(char::is_control) {
        refuse!("{flag} is empty, over {LONGEST_NAME} bytes, or not one line"; "give a name such as ada@example.com");
    }
    Ok(name.to_owned())
}

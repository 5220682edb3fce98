//! What a CA may sign, as Kubernetes' verifier reads its extensions.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use x509_parser::extensions::{GeneralSubtree, ParsedExtension, X509Extension};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::Certificate;
use super::table::{Purpose, Row};
use crate::config::Name;
use crate::util::error::refuse;
use crate::util::text::join;

pub fn check(ca: &Certificate, leaves: &[&Row]) -> Result<()> {
    let (_, x509) = X509Certificate::from_der(&ca.der)?;
    if let Some(extension) =
        x509.extensions().iter().find(|extension| extension.critical && !is_understood(extension))
    {
        refuse!(
            "the CA has the critical extension {}, which Kubernetes cannot read in full, and so it would trust nothing that the CA signs", extension.oid;
            "use a CA in which that extension is not critical; `openssl x509 -in FILE -noout -text` shows them"
        );
    }
    check_purposes(&x509, leaves)?;
    check_names(&x509, leaves.iter().flat_map(|leaf| &leaf.names))
}

fn is_understood(extension: &X509Extension) -> bool {
    use GeneralName::{DNSName, IPAddress, RFC822Name, URI};
    match extension.parsed_extension() {
        ParsedExtension::NameConstraints(constraints) => {
            let subtrees =
                constraints.permitted_subtrees.iter().chain(&constraints.excluded_subtrees);
            subtrees.flatten().all(|subtree| {
                matches!(subtree.base, DNSName(_) | IPAddress(_) | RFC822Name(_) | URI(_))
            })
        }
        ParsedExtension::UnsupportedExtension { .. } => false,
        _ => true,
    }
}

/// A CA that lists purposes limits all that it signs to those.
fn check_purposes(x509: &X509Certificate, leaves: &[&Row]) -> Result<()> {
    let Ok(Some(usage)) = x509.extended_key_usage() else { return Ok(()) };
    for (purpose, name, is_listed) in [
        (Purpose::Client, "clientAuth", usage.value.client_auth),
        (Purpose::Server, "serverAuth", usage.value.server_auth),
    ] {
        let is_needed = leaves.iter().any(|leaf| [purpose, Purpose::Both].contains(&leaf.purpose));
        if is_needed && !is_listed && !usage.value.any {
            refuse!(
                "the CA's extendedKeyUsage lacks {name}, which the cluster's certificates need";
                "use a CA with no extendedKeyUsage, or with both serverAuth and clientAuth"
            );
        }
    }
    Ok(())
}

/// One name that the CA may not sign makes clients refuse the whole certificate.
fn check_names<'a>(x509: &X509Certificate, names: impl Iterator<Item = &'a Name>) -> Result<()> {
    let Ok(Some(constraints)) = x509.name_constraints() else { return Ok(()) };
    let is_forbidden = |name: &&Name| {
        let verdicts = |subtrees: &Option<Vec<GeneralSubtree>>| -> Vec<bool> {
            subtrees.iter().flatten().filter_map(|subtree| covers(&subtree.base, name)).collect()
        };
        let permitted = verdicts(&constraints.value.permitted_subtrees);
        verdicts(&constraints.value.excluded_subtrees).contains(&true)
            || !(permitted.is_empty() || permitted.contains(&true))
    };
    let forbidden: BTreeSet<_> = names.filter(is_forbidden).collect();
    if !forbidden.is_empty() {
        refuse!(
            "the CA's nameConstraints do not let it sign {}", join(forbidden, ", ");
            "use a CA that permits these names, and each host's name and addresses"
        );
    }
    Ok(())
}

/// `None` if the constraint is on another kind of name.
fn covers(constraint: &GeneralName, name: &Name) -> Option<bool> {
    match (constraint, name) {
        (GeneralName::DNSName(domain), Name::Dns(name)) => {
            let is_boundary = |rest: &str| {
                rest.is_empty()
                    || rest.ends_with('.')
                    || domain.is_empty()
                    || domain.starts_with('.')
            };
            Some(name.strip_suffix(&domain.to_ascii_lowercase()).is_some_and(is_boundary))
        }
        (GeneralName::IPAddress(range), Name::Ip(address)) => {
            let address = match address {
                IpAddr::V4(address) => address.octets().to_vec(),
                IpAddr::V6(address) => address.octets().to_vec(),
            };
            let (network, mask) = range.split_at(range.len() / 2);
            let mut bytes = address.iter().zip(network).zip(mask);
            Some(address.len() == network.len() && bytes.all(|((a, b), mask)| (a ^ b) & mask == 0))
        }
        _ => None,
    }
}

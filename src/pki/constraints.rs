//! The names that a CA may sign, as Kubernetes' verifier reads its `nameConstraints`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use x509_parser::extensions::GeneralSubtree;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::Certificate;
use crate::config::Name;
use crate::util::error::refuse;
use crate::util::text::join;

/// One name that the CA may not sign makes clients refuse the whole certificate.
pub fn check<'a>(ca: &Certificate, names: impl Iterator<Item = &'a Name>) -> Result<()> {
    let (_, x509) = X509Certificate::from_der(&ca.der)?;
    let Ok(Some(constraints)) = x509.name_constraints() else { return Ok(()) };
    let is_barred = |name: &&Name| {
        let verdicts = |subtrees: &Option<Vec<GeneralSubtree>>| -> Vec<bool> {
            subtrees.iter().flatten().filter_map(|it| covers(&it.base, name)).collect()
        };
        let permitted = verdicts(&constraints.value.permitted_subtrees);
        verdicts(&constraints.value.excluded_subtrees).contains(&true)
            || !(permitted.is_empty() || permitted.contains(&true))
    };
    let barred: BTreeSet<_> = names.filter(is_barred).collect();
    if !barred.is_empty() {
        refuse!(
            "the CA's nameConstraints do not let it sign {}", join(barred, ", ");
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

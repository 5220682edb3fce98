//! What is derived from the CA's key: the key that opens the revision, and each host's claim.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::IpAddr;

use age::pq::{Identity, Recipient};
use anyhow::{Result, anyhow};
use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use crate::host::LocalNode;
use crate::pki::{self, rotation, table::CA};
use crate::util::files::Tree;

/// Derived from the CA's key, so that every control-plane host, and the assets, can open the revision.
pub struct ClusterKey(Identity);

/// "This host holds the CA's key", in a form that only another holder can make or check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// The public half of the [`ClusterKey`] that the host has.
    recipient: String,
    proof: String,
}

impl ClusterKey {
    pub fn of(tls: &Tree) -> Result<Self> {
        Self::derived(&proving_key(tls, CA)?)
    }

    /// The public key for each CA: one, or two during a rotation.
    pub fn recipients(tls: &Tree) -> Result<BTreeSet<String>> {
        proving_keys(tls).map(|key| Ok(Self::derived(&key)?.recipient())).collect()
    }

    fn derived(from: &hmac::Key) -> Result<Self> {
        let seed = hmac::sign(from, b"bootkube revision");
        let prefix = bech32::Hrp::parse("AGE-SECRET-KEY-PQ-")?;
        let text = bech32::encode_upper::<bech32::Bech32>(prefix, seed.as_ref())?;
        text.parse().map(Self).map_err(|why| anyhow!("{why}"))
    }

    pub fn recipient(&self) -> String {
        self.0.to_public().to_string()
    }

    pub fn open(&self, sealed: &[u8]) -> Result<Vec<u8>> {
        let mut plain = Vec::new();
        let keys = [&self.0 as &dyn age::Identity];
        age::Decryptor::new_buffered(sealed)?.decrypt(keys.into_iter())?.read_to_end(&mut plain)?;
        Ok(plain)
    }
}

impl Claim {
    pub fn new(node: &LocalNode, tls: &Tree) -> Result<Self> {
        let mut claim = Self {
            name: node.name.clone(),
            addresses: node.addresses(),
            recipient: ClusterKey::of(tls)?.recipient(),
            proof: String::new(),
        };
        claim.proof = hex::encode(hmac::sign(&proving_key(tls, CA)?, &claim.statement()?));
        Ok(claim)
    }

    pub fn is_proved(&self, tls: &Tree) -> bool {
        let check = || {
            let proof = hex::decode(&self.proof)?;
            let statement = self.statement()?;
            anyhow::Ok(proving_keys(tls).any(|key| hmac::verify(&key, &statement, &proof).is_ok()))
        };
        check().unwrap_or(false)
    }

    fn statement(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&("bootkube host", &self.name, &self.addresses, &self.recipient))?)
    }
}

fn proving_key(tls: &Tree, ca: &str) -> Result<hmac::Key> {
    Ok(hmac::Key::new(hmac::HMAC_SHA256, pki::key(tls, ca)?.der()?.secret_der()))
}

fn proving_keys(tls: &Tree) -> impl Iterator<Item = hmac::Key> {
    [proving_key(tls, CA), proving_key(tls, &rotation::spare(CA))].into_iter().flatten()
}

pub fn seal<'a>(plain: &[u8], recipients: impl IntoIterator<Item = &'a String>) -> Result<Vec<u8>> {
    let parsed = recipients.into_iter().map(|text| text.parse().map_err(|why| anyhow!("{why}")));
    let recipients: Vec<Recipient> = parsed.collect::<Result<_>>()?;
    let sealer = age::Encryptor::with_recipients(recipients.iter().map(|key| key as _))?;
    let mut sealed = sealer.wrap_output(Vec::new())?;
    sealed.write_all(plain)?;
    Ok(sealed.finish()?)
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::config::KeyAlgorithm;

    fn tls() -> Tree {
        [("ca.key".into(), pki::Key::generate(KeyAlgorithm::EcdsaP256).unwrap().pem.into())].into()
    }

    pub fn any_key() -> ClusterKey {
        ClusterKey::of(&tls()).unwrap()
    }

    #[test]
    fn a_claim_holds_only_as_it_was_made_and_only_under_its_cas_key() {
        let node = LocalNode::new("a".into(), [192, 0, 2, 1].into());
        let ours = tls();
        let claim = Claim::new(&node, &ours).unwrap();
        assert!(claim.is_proved(&ours) && !claim.is_proved(&tls()));
        for changed in [
            Claim { recipient: any_key().recipient(), ..claim.clone() },
            Claim { addresses: vec![[192, 0, 2, 9].into()], ..claim.clone() },
            Claim { name: "b".into(), ..claim.clone() },
        ] {
            assert!(!changed.is_proved(&ours));
        }
    }

    #[test]
    fn only_a_recipient_opens_what_is_sealed() {
        let [first, second, other] = [(); 3].map(|()| any_key());
        let sealed = seal(b"keys", &[first.recipient(), second.recipient()]).unwrap();
        assert_eq!([first, second].map(|key| key.open(&sealed).unwrap()), [b"keys"; 2]);
        assert!(other.open(&sealed).is_err());
    }
}

//! What each phase of a rotation does to the keys that hosts share.
//!
//! A host in one phase works with hosts and clients in the next. So hosts take a phase one by one,
//! and one that fails it can go back.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::encryption::Encryption;
use super::policy::CA_LIFETIME;
use super::table::{self, API_SERVER, CA, ETCD_CA, FRONT_PROXY_CA, Purpose, SERVICE_ACCOUNT};
use super::{CA_CROSS, CLUSTER_ID, Key, Pair, Policy, Renew, sign};
use crate::util::files::Tree;
use crate::util::layout::ENCRYPTION;
use crate::util::{random, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Ca,
    EtcdCa,
    FrontProxyCa,
    ServiceAccount,
    Encryption,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    Begin,
    Trust,
    Spread,
    Use,
    Renew,
    Revoke,
    End,
}

#[rustfmt::skip]
pub const PHASES: [(Phase, &str); 7] = [
    (Phase::Begin,  "see that every host has the cluster's keys"),
    (Phase::Trust,  "trust the new keys beside the old"),
    (Phase::Spread, "see that pods and extensions are told"),
    (Phase::Use,    "sign and encrypt with the new keys"),
    (Phase::Renew,  "have kubelets get certificates and tokens anew"),
    (Phase::Revoke, "refuse the old keys"),
    (Phase::End,    "clear away what is left of them"),
];

/// What a rotation makes its new keys from.
pub struct Maker<'a> {
    pub policy: &'a Policy,
    /// The user's own CA, to use instead of a generated cluster CA.
    pub own_ca: Option<&'a Pair>,
    pub now: SystemTime,
}

impl Subject {
    /// The name of its files in `tls`, without the extension.
    fn stem(self) -> Option<&'static str> {
        match self {
            Self::Ca => Some(CA),
            Self::EtcdCa => Some(ETCD_CA),
            Self::FrontProxyCa => Some(FRONT_PROXY_CA),
            Self::ServiceAccount => Some(SERVICE_ACCOUNT),
            Self::Encryption => None,
        }
    }

    /// Its files in `tls` while no rotation is under way.
    pub fn files(self) -> Vec<String> {
        let Some(stem) = self.stem() else { return vec![ENCRYPTION.into()] };
        let public = if self == Self::ServiceAccount { "pub" } else { "crt" };
        vec![format!("{stem}.key"), format!("{stem}.{public}")]
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Phase {
    pub fn next(self) -> Option<Self> {
        PHASES.iter().map(|&(phase, _)| phase).find(|&phase| phase > self)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = *self as usize;
        write!(f, "phase {} of {}: {}", place + 1, PHASES.len(), PHASES[place].1)
    }
}

/// The name of the key that is trusted and does not sign: first the new one, and then the old.
pub fn spare(name: &str) -> String {
    format!("{name}-spare")
}

/// The files of the rotatable keys that differ between two `tls` folders, whitespace aside.
pub fn differences(one: &Tree, other: &Tree) -> Vec<String> {
    let words = |tls: &Tree, file: &str| {
        let text = text::decode(tls.get(file)?).ok()?;
        Some(text.split_whitespace().collect::<String>())
    };
    let files = Subject::value_variants().iter().copied().flat_map(Subject::files);
    files.filter(|file| words(one, file) != words(other, file)).collect()
}

impl Maker<'_> {
    pub fn advance(&self, tls: &mut Tree, subjects: &BTreeSet<Subject>, to: Phase) -> Result<()> {
        if to == Phase::Begin {
            // A cluster with no id is known by its CA's hash, which may be about to change.
            let id = format!("{}\n", super::cluster_id(tls)?);
            tls.entry(CLUSTER_ID.into()).or_insert(id.into());
        }
        for &subject in subjects {
            match subject.stem() {
                Some(name) => self.advance_key(tls, name, to)?,
                None => advance_encryption(tls, to)?,
            }
        }
        Ok(())
    }

    fn advance_key(&self, tls: &mut Tree, name: &'static str, to: Phase) -> Result<()> {
        let [key, spare_key] = [name, &spare(name)].map(|stem| format!("{stem}.key"));
        let [bundle, public] = ["crt", "pub"].map(|kind| format!("{name}.{kind}"));
        match (to, name) {
            (Phase::Trust, SERVICE_ACCOUNT) => {
                let new = Key::generate(self.policy.algorithm)?;
                tls.entry(public).or_default().extend(format!("\n{}", new.public_pem()).bytes());
                tls.insert(spare_key, new.pem.into());
            }
            (Phase::Trust, _) => {
                let made = self.authority(name)?;
                let new = self.own_ca.filter(|_| name == CA).unwrap_or(&made);
                let old = super::signer(tls, name)?;
                if name == CA && old.certificate.may_sign_cas {
                    tls.insert(CA_CROSS.into(), sign::cross(new, &old, self.now)?.pem().into());
                }
                tls.insert(bundle, (super::trust(tls, name)? + &new.certificate.pem()).into());
                tls.insert(spare_key, new.key.pem.clone().into());
            }
            (Phase::Use, _) => {
                let old = super::key(tls, name)?;
                let new = super::key(tls, &spare(name))?;
                tls.extend([(key, new.pem.into()), (spare_key, old.pem.into())]);
            }
            (Phase::Revoke, SERVICE_ACCOUNT) => {
                tls.insert(public, super::key(tls, name)?.public_pem().into());
                tls.remove(&spare_key);
            }
            (Phase::Revoke, _) => {
                let old = super::key(tls, &spare(name))?;
                let mut trusted = super::chain(tls, name)?;
                trusted.retain(|ca| !ca.belongs_to(&old));
                tls.insert(bundle, super::bundle(&trusted).into());
                tls.remove(&spare_key);
            }
            (Phase::End, CA) => drop(tls.remove(CA_CROSS)),
            _ => {}
        }
        Ok(())
    }

    /// Makes a new CA, with a new name too: some verifiers try only the first CA of a name.
    fn authority(&self, name: &str) -> Result<Pair> {
        let row = table::rows(&self.policy.subjects).into_iter().find(|row| row.name == name);
        let mut row = row.with_context(|| format!("the cluster has no {name}"))?;
        row.user += &format!("-{}", random::hex::<4>()?);
        let key = Key::generate(self.policy.algorithm)?;
        let lifetime = CA_LIFETIME.max(self.policy.lifetime);
        Pair::new(sign::authority(&row, &key, self.now, lifetime)?, key)
    }
}

fn advance_encryption(tls: &mut Tree, to: Phase) -> Result<()> {
    let mut encryption = Encryption::of(tls)?;
    let keys = encryption.keys()?;
    match to {
        Phase::Trust => {
            keys.push(Encryption::key(&format!("key-{}", random::hex::<4>()?))?);
        }
        Phase::Use => keys.rotate_right(1),
        Phase::Revoke => keys.truncate(1),
        _ => return Ok(()),
    }
    tls.insert(ENCRYPTION.into(), encryption.text()?.into());
    Ok(())
}

impl Policy {
    /// `tls` with the keys of `shared`. A leaf whose CA has changed gets a new key as well.
    pub fn adopt(&self, tls: &Tree, shared: &Tree, now: SystemTime) -> Result<Tree> {
        let mut tls = tls.clone();
        if tls.contains_key(CA_CROSS) {
            // Drop the cross certificate from this file. `issue` appends it again if it still exists.
            let alone = super::certificate(&tls, API_SERVER)?.pem();
            tls.insert(format!("{API_SERVER}.crt"), alone.into());
        }
        let subjects = Subject::value_variants().iter().copied();
        let spares = subjects.clone().filter_map(Subject::stem).map(|stem| spare(stem) + ".key");
        for file in subjects.flat_map(Subject::files).chain(spares).chain([CA_CROSS.into()]) {
            match shared.get(&file) {
                Some(content) => tls.insert(file, content.clone()),
                None => tls.remove(&file),
            };
        }
        tls.extend(shared.get(CLUSTER_ID).map(|id| (CLUSTER_ID.into(), id.clone())));
        let rows = table::rows(&self.subjects);
        for row in rows.iter().filter(|row| row.purpose != Purpose::Authority) {
            let ca = super::certificate(&tls, row.issuer)?;
            if !super::certificate(&tls, row.name).is_ok_and(|leaf| leaf.is_signed_by(&ca)) {
                tls.remove(&format!("{}.key", row.name));
            }
        }
        self.issue(&mut tls, Renew::Expired, now)?;
        Ok(tls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki;
    use crate::util::files;
    use crate::util::testing::format_1;

    /// One host's `tls` before a rotation, and after each phase.
    fn phases(subjects: &[Subject]) -> Vec<Tree> {
        let mut shared = files::read_tree(format_1("assets/tls"), |_| true).unwrap();
        let policy = &Policy::of(&shared).unwrap();
        let now = SystemTime::now();
        let mut all = vec![policy.adopt(&shared, &shared, now).unwrap()];
        for (phase, _) in PHASES {
            let subjects = subjects.iter().copied().collect();
            Maker { policy, own_ca: None, now }.advance(&mut shared, &subjects, phase).unwrap();
            all.push(policy.adopt(all.last().unwrap(), &shared, now).unwrap());
        }
        all
    }

    /// For each kind of credential of `client`, whether `server` accepts it.
    fn accepted(server: &Tree, client: &Tree) -> [bool; 5] {
        let verifies = |leaf, ca| {
            let leaf = pki::certificate(client, leaf).unwrap();
            pki::chain(server, ca).unwrap().iter().any(|ca| leaf.is_signed_by(ca))
        };
        let signer = pki::key(client, SERVICE_ACCOUNT).unwrap().public_pem();
        let keys = |tls| Encryption::of(tls).unwrap().keys().unwrap().clone();
        [
            verifies(table::ADMIN, CA),
            verifies(table::ETCD_CLIENT, ETCD_CA) && verifies("etcd/peer", pki::ETCD_TRUST),
            verifies("front-proxy-client", FRONT_PROXY_CA),
            String::from_utf8_lossy(&server["service-account.pub"]).contains(&signer),
            keys(server).contains(&keys(client)[0]),
        ]
    }

    #[test]
    fn each_phase_works_with_the_next_and_in_the_end_no_key_is_left_or_taken() {
        let all = phases(Subject::value_variants());
        for pair in all.windows(2) {
            assert_eq!(
                [accepted(&pair[0], &pair[1]), accepted(&pair[1], &pair[0])],
                [[true; 5]; 2]
            );
        }
        let before = &all[0];
        let after = &all[PHASES.len()];
        assert_eq!(accepted(after, before), [false; 5]);
        assert!(after.iter().all(|(file, it)| before.get(file) != Some(it)));
        let added: Vec<_> = after.keys().filter(|it| !before.contains_key(*it)).collect();
        assert_eq!(added, [CLUSTER_ID]);
        assert_eq!(pki::cluster_id(after).unwrap(), pki::cluster_id(before).unwrap());
    }

    #[test]
    fn a_rotation_of_one_key_leaves_the_others_alone() {
        for (place, &subject) in Subject::value_variants().iter().enumerate() {
            let all = phases(&[subject]);
            let before = &all[0];
            let after = &all[PHASES.len()];
            assert_eq!(accepted(after, before), std::array::from_fn(|it| it != place));
            assert_eq!(differences(before, after), subject.files());
        }
    }

    #[test]
    fn until_the_end_a_client_that_trusts_only_the_old_ca_can_verify_the_api_server() {
        let all = phases(&[Subject::Ca]);
        let old = pki::certificate(&all[0], CA).unwrap();
        let verifies = |tls: &Tree| {
            let served = [pki::chain(tls, API_SERVER).unwrap(), vec![old.clone()]].concat();
            served.windows(2).all(|pair| pair[0].is_signed_by(&pair[1]))
        };
        assert_eq!(all.iter().position(|tls| !verifies(tls)), Some(PHASES.len()));
        assert_eq!(pki::chain(&all[PHASES.len()], API_SERVER).unwrap().len(), 1);
    }
}

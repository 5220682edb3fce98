//! Brings a `tls` folder into line with the table of certificates.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

use super::table::{self, Purpose, Row, SERVICE_ACCOUNT, Subjects};
use super::{
    CA_CROSS, CA_SIGNER, Certificate, ETCD_TRUST, Key, Pair, certificate, constraints, key, sign,
    signer, trust,
};
use crate::config::KeyAlgorithm;
use crate::util::error::refuse;
use crate::util::files::Tree;
use crate::util::text;

pub(super) const CA_LIFETIME: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

/// Which certificates to replace although nothing else about them is wrong.
#[derive(Clone, Copy, PartialEq)]
pub enum Renew {
    Expired,
    Due,
    All,
}

/// What a `tls` folder should hold.
#[derive(Clone)]
pub struct Policy {
    pub subjects: Subjects,
    pub algorithm: KeyAlgorithm,
    pub lifetime: Duration,
}

impl Policy {
    /// Infers the policy that made `tls` from its certificates, as nothing else records it.
    pub fn of(tls: &Tree) -> Result<Self> {
        let api = certificate(tls, table::API_SERVER)?;
        let optional = |name: &str| {
            tls.contains_key(&format!("{name}.crt")).then(|| certificate(tls, name)).transpose()
        };
        let node = optional(table::KUBELET)?
            .map(|kubelet| kubelet.common_name.replacen("system:node:", "", 1));
        let etcd = optional(table::ETCD_SERVER)?.map(|server| server.names);
        Ok(Self {
            algorithm: api.algorithm,
            lifetime: api.lifetime(),
            subjects: Subjects { api: api.names, etcd, node },
        })
    }

    /// Issues what `tls` lacks, and returns the names of the new leaves. Keys and valid certificates are kept.
    pub fn issue(
        &self,
        tls: &mut Tree,
        renew: Renew,
        now: SystemTime,
    ) -> Result<Vec<&'static str>> {
        self.check_names(tls)?;
        let mut rows = table::rows(&self.subjects);
        for row in rows.iter_mut().filter(|row| row.name == table::ADMIN) {
            fix_up_administrator(tls, row);
        }
        let mut keys = self.keys(tls, &rows)?;
        let mut authorities = BTreeMap::new();
        let mut issued = Vec::new();
        for row in &rows {
            let key = keys.remove(row.name).context("every row has a key")?;
            let file = format!("{}.crt", row.name);
            if row.purpose == Purpose::Authority {
                if !tls.contains_key(&file) {
                    let lifetime = CA_LIFETIME.max(self.lifetime);
                    tls.insert(
                        file.clone(),
                        sign::authority(row, &key, now, lifetime)?.pem().into(),
                    );
                }
                let ca = signer(tls, row.name)?.into_authority(now);
                authorities.insert(row.name, ca.with_context(|| format!("tls/{file}"))?);
                continue;
            }
            let ca = authorities.get(row.issuer).context("an issuer comes before its leaves")?;
            if !certificate(tls, row.name)
                .is_ok_and(|leaf| self.fits(&leaf, row, &key, ca) && !is_old(&leaf, renew, now))
            {
                tls.insert(file, sign::leaf(row, &key, ca, now, self.lifetime)?.pem().into());
                issued.push(row.name);
            }
        }
        if authorities.contains_key(table::ETCD_CA) {
            tls.insert(format!("{ETCD_TRUST}.crt"), trust(tls, table::ETCD_CA)?.into());
        }
        tls.insert(CA_SIGNER.into(), certificate(tls, table::CA)?.pem().into());
        add_cross(tls)?;
        let accounts = keys.get(SERVICE_ACCOUNT).context("service accounts have a key")?;
        // During a key rotation the file lists the old public key too.
        let public = tls.entry(format!("{SERVICE_ACCOUNT}.pub")).or_default();
        if !text::decode(public)?.contains(accounts.public_pem().trim()) {
            *public = accounts.public_pem().into();
        }
        Ok(issued)
    }

    /// Refuses a signer in `tls` that may not sign its leaves, for their names or their purposes.
    pub fn check_names(&self, tls: &Tree) -> Result<()> {
        let rows = table::rows(&self.subjects);
        for Row { name, .. } in rows.iter().filter(|row| row.purpose == Purpose::Authority) {
            let Ok(ca) = certificate(tls, name) else { continue };
            let leaves: Vec<_> = rows.iter().filter(|row| row.issuer == *name).collect();
            constraints::check(&ca, &leaves).with_context(|| format!("tls/{name}.crt"))?;
        }
        Ok(())
    }

    /// Whether `path` is the certificate or key of a leaf, which `issue` can make anew.
    pub fn is_leaf(&self, path: &str) -> bool {
        let name = path.rsplit_once('.').map(|(name, _)| name);
        table::rows(&self.subjects)
            .iter()
            .any(|row| row.purpose != Purpose::Authority && Some(row.name) == name)
    }

    fn fits(&self, leaf: &Certificate, row: &Row, key: &Key, ca: &Pair) -> bool {
        leaf.belongs_to(key)
            && leaf.common_name == row.user
            && leaf.names == row.names
            && leaf.lifetime() == self.lifetime
            && leaf.is_signed_by(&ca.certificate)
    }

    fn keys(&self, tls: &mut Tree, rows: &[Row]) -> Result<BTreeMap<&'static str, Key>> {
        let has = |name: &str, suffix| tls.contains_key(&format!("{name}.{suffix}"));
        let is_orphan = |row: &&Row| {
            row.purpose == Purpose::Authority && has(row.name, "crt") && !has(row.name, "key")
        };
        if let Some(Row { name, .. }) = rows.iter().find(is_orphan) {
            refuse!("tls/{name}.crt is there, but tls/{name}.key is not"; "put the key back: nothing can be signed without it");
        }
        let names = rows.iter().map(|row| row.name).chain([SERVICE_ACCOUNT]);
        let (present, missing): (Vec<_>, Vec<_>) = names.partition(|name| has(name, "key"));
        let mut keys = generate(missing, self.algorithm)?;
        tls.extend(keys.iter().map(|(name, key)| (format!("{name}.key"), key.pem.clone().into())));
        for name in present {
            keys.insert(name, key(tls, name)?);
        }
        Ok(keys)
    }
}

/// A renewal keeps an administrator in `system:masters`, and never reuses the key for another user name.
fn fix_up_administrator(tls: &mut Tree, row: &mut Row) {
    let Ok(present) = certificate(tls, row.name) else { return };
    if present.common_name != row.user {
        tls.remove(&format!("{}.key", row.name));
    } else if present.organization == table::MASTERS
        && certificate(tls, row.issuer).is_ok_and(|ca| present.is_signed_by(&ca))
    {
        row.group = Some(table::MASTERS);
    }
}

/// Appends the cross certificate to the API server's own, once the new CA has signed that.
fn add_cross(tls: &mut Tree) -> Result<()> {
    let Some(cross) = tls.get(CA_CROSS) else { return Ok(()) };
    let cross = Certificate::parse_all(cross)?.swap_remove(0);
    let leaf = certificate(tls, table::API_SERVER)?;
    if leaf.is_signed_by(&cross) {
        tls.insert(format!("{}.crt", table::API_SERVER), super::bundle(&[leaf, cross]).into());
    }
    Ok(())
}

fn is_old(leaf: &Certificate, renew: Renew, now: SystemTime) -> bool {
    leaf.check_valid(now).is_err()
        || renew == Renew::All
        || (renew == Renew::Due && now >= leaf.due())
}

/// Uses every core, as an RSA key takes about a tenth of a second.
fn generate(
    names: Vec<&'static str>,
    algorithm: KeyAlgorithm,
) -> Result<BTreeMap<&'static str, Key>> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let helpers = if algorithm == KeyAlgorithm::EcdsaP256 {
        0
    } else {
        cores.min(names.len()).saturating_sub(1)
    };
    let queue = Mutex::new(names);
    let work = || -> Result<Vec<_>> {
        std::iter::from_fn(|| queue.lock().ok()?.pop())
            .map(|name| Ok((name, Key::generate(algorithm)?)))
            .collect()
    };
    std::thread::scope(|scope| {
        let helpers: Vec<_> = (0..helpers).map(|_| scope.spawn(work)).collect();
        let mut keys = BTreeMap::from_iter(work()?);
        for helper in helpers {
            keys.extend(helper.join().map_err(|_| anyhow!("key generation failed"))??);
        }
        Ok(keys)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pki::{BACKDATE, encode};
    use crate::util::testing::format_1;

    const HOUR: Duration = Duration::from_secs(3600);

    fn issued(now: SystemTime) -> Tree {
        let mut subjects = Subjects::default();
        subjects.add_services("cluster.local", [10, 3, 0, 1].into(), Some([10, 3, 0, 15].into()));
        subjects.add_host("node2", &[[192, 0, 2, 2].into()]);
        let mut tls = Tree::new();
        let policy = Policy { subjects, algorithm: KeyAlgorithm::EcdsaP256, lifetime: 3 * HOUR };
        policy.issue(&mut tls, Renew::Expired, now).unwrap();
        tls
    }

    #[test]
    fn leaves_are_renewed_at_two_thirds_with_the_same_keys_and_names() {
        let now = SystemTime::now();
        let before = issued(now);
        let policy = Policy::of(&before).unwrap();
        let mut tls = before.clone();
        assert!(policy.issue(&mut tls, Renew::Due, now + 2 * HOUR - BACKDATE).unwrap().is_empty());
        assert_eq!(tls, before);

        assert_eq!(policy.issue(&mut tls, Renew::Due, now + 2 * HOUR).unwrap().len(), 11);
        assert!(tls.iter().all(|(path, bytes)| !path.ends_with(".key") || before[path] == *bytes));
        assert_eq!(tls["ca.crt"], before["ca.crt"]);
        assert_eq!(Policy::of(&tls).unwrap().subjects.api, policy.subjects.api);
    }

    #[test]
    fn the_signers_own_file_follows_the_key() {
        let now = SystemTime::now();
        let mut tls = issued(now);
        let policy = Policy::of(&tls).unwrap();
        let next = issued(now);

        let first = tls["ca.crt"].clone();
        tls.insert("ca.crt".into(), [&next["ca.crt"][..], &first].concat());
        assert!(policy.issue(&mut tls, Renew::Due, now).unwrap().is_empty());
        assert_eq!(tls[CA_SIGNER], first);

        tls.extend(["ca.crt", "ca.key"].map(|file| (file.into(), next[file].clone())));
        assert_eq!(policy.issue(&mut tls, Renew::Due, now).unwrap().len(), 7);
        assert_eq!(tls[CA_SIGNER], next["ca.crt"]);
    }

    fn of_format_1() -> Tree {
        crate::util::files::read_tree(format_1("assets/tls"), |_| true).unwrap()
    }

    #[test]
    fn a_hosts_root_has_a_name_and_a_key_of_its_own() {
        let (mut tls, now) = (of_format_1(), SystemTime::now());
        let mut policy = Policy::of(&tls).unwrap();
        policy.subjects.add_host("node2", &[]);
        policy.issue(&mut tls, Renew::Due, now).unwrap();
        assert_eq!(certificate(&tls, "admin").unwrap().common_name, "bootkube:root:node2");
        assert_ne!(tls["admin.key"], of_format_1()["admin.key"]);
        assert!(policy.issue(&mut tls, Renew::Due, now).unwrap().is_empty());
    }

    #[test]
    fn an_administrator_needs_no_binding_until_the_ca_changes() {
        let (mut tls, now) = (of_format_1(), SystemTime::now());
        let policy = Policy::of(&tls).unwrap();
        let group = |tls: &Tree| certificate(tls, "admin").unwrap().organization;
        assert!(policy.issue(&mut tls, Renew::All, now).unwrap().contains(&"admin"));
        assert_eq!(group(&tls), "system:masters");
        assert_eq!(group(&policy.adopt(&tls, &issued(now), now).unwrap()), "bootkube:admins");
    }

    /// Flips bits in one byte of what a PEM file encodes.
    fn damage(tls: &mut Tree, file: &str, at: impl FnOnce(&[u8]) -> usize, flip: u8) {
        let block = pem::parse(&tls[file]).unwrap();
        let mut der = block.contents().to_vec();
        der[at(block.contents())] ^= flip;
        tls.insert(file.into(), encode(&pem::Pem::new(block.tag(), der)).into());
    }

    proptest! {
        #![proptest_config(crate::util::testing::seeded(200))]

        #[test]
        fn a_leaf_that_is_damaged_in_what_it_says_is_reissued(at: prop::sample::Index, flip in 1..=255u8) {
            const HEADER: usize = 4;
            let now = SystemTime::now();
            let mut tls = issued(now);
            let policy = Policy::of(&tls).unwrap();
            let in_signed_part = |der: &[u8]| {
                let (_, x509) = x509_parser::parse_x509_certificate(der).unwrap();
                HEADER + at.index(x509.tbs_certificate.as_ref().len())
            };
            damage(&mut tls, "apiserver.crt", in_signed_part, flip);
            prop_assert_eq!(policy.issue(&mut tls, Renew::Expired, now).unwrap(), ["apiserver"]);
        }

        #[test]
        fn a_damaged_ca_key_is_refused_or_still_signs_for_its_ca(at: prop::sample::Index, flip in 1..=255u8) {
            let now = SystemTime::now();
            let mut tls = issued(now);
            let ca = certificate(&tls, "ca").unwrap();
            damage(&mut tls, "ca.key", |der| at.index(der.len()), flip);
            match Policy::of(&tls).unwrap().issue(&mut tls, Renew::All, now) {
                Ok(_) => prop_assert!(certificate(&tls, "admin").unwrap().is_signed_by(&ca)),
                Err(error) => prop_assert!(crate::util::error::hint_of(&error).is_some()),
            }
        }
    }
}

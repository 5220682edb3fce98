//! The revision: all that makes a machine a host of one cluster, except what is specific to that machine.
//!
//! It is made from assets, kept in the cluster and on each host, and carried by a backup. A host's
//! name, addresses and certificates follow from it and from that host.

mod install;
mod keys;
pub mod parts;
mod pools;
mod private;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::install::BOOTSTRAP;
pub use self::keys::{Keys, Rotation};
use self::parts::{Given, Part};
pub use self::private::{Leaves, Private};
use crate::assets::pools::Pools;
use crate::assets::{Assets, KubeletFiles, NetworkNeeds};
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::config::programs::Supply;
use crate::config::registries::{Logins, Registries};
use crate::config::{Endpoint, Version};
use crate::etcd;
use crate::fallback::Specs;
use crate::host::preflight::Needs;
use crate::host::prepare::KubeletRelease;
use crate::host::store::Store;
use crate::host::{ControlPlane, LocalHost};
use crate::pki::{self, table::CA};
use crate::util::text;

pub const RECORD: &str = "revision";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RevisionData {
    /// 0 until the revision is published.
    pub number: u64,
    pub cluster: String,
    pub endpoint: String,
    /// The address that one control-plane host at a time holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub virtual_address: Option<IpAddr>,
    /// The certificates of the CAs that a host trusts.
    pub trust: String,
    #[serde(default, skip_serializing_if = "Keys::are_the_first")]
    pub keys: Keys,
    pub kubelet: KubeletFiles,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: Pools,
    /// The workers that are moving to another pool, until their Hosts name it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub moved: BTreeMap<String, String>,
    /// A host whose kubelet is older takes this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet_release: Option<KubeletRelease>,
    #[serde(default, skip_serializing_if = "Supply::is_empty")]
    pub supply: Supply,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub registries: Registries,
    /// Overrides the image in etcd's pod, so that an upgrade need not open the private part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd_image: Option<String>,
    /// The parts that are not from assets, but as they were found on a host.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub adopted: BTreeSet<String>,
    pub network: NetworkNeeds,
    /// The registry of the control plane's images.
    pub registry: Option<String>,
    pub control_plane: ControlPlane,
    /// The checksum of what hosts share of [`Private`].
    pub private_digest: String,
    /// Only on a control-plane host and in a backup. The cluster has it sealed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub private: Option<Private>,
}

impl RevisionData {
    pub fn from_assets(assets: &Assets, specs: &Specs) -> Result<Self> {
        let private = Private::from_assets(assets)?;
        let public = Self {
            number: 0,
            cluster: pki::cluster_id(&assets.tls)?,
            endpoint: assets.facts.endpoint.to_string(),
            virtual_address: assets.facts.virtual_address,
            trust: pki::trust(&assets.tls, CA)?,
            keys: Keys::default(),
            kubelet: assets.kubelet.clone(),
            pools: assets.pools.clone(),
            moved: BTreeMap::new(),
            kubelet_release: None,
            supply: assets.downloads.supply.clone(),
            registries: assets.downloads.registries.clone(),
            etcd_image: None,
            adopted: BTreeSet::new(),
            network: assets.facts.network(),
            registry: specs.registry(),
            control_plane: ControlPlane {
                port: assets.facts.port,
                runs_etcd: private.etcd.is_some(),
            },
            private_digest: String::new(),
            private: None,
        };
        public.with(private)
    }

    /// Replaces the private part, and the public fields that follow from it.
    pub fn with(self, private: Private) -> Result<Self> {
        Ok(Self {
            etcd_image: private.etcd.as_ref().and_then(etcd::pod::image).cloned(),
            private_digest: private.digest()?,
            private: Some(private),
            ..self
        })
    }

    /// Loads the revision that this host was given.
    pub fn load(store: &Store) -> Result<Option<Self>> {
        store.load(RECORD)
    }

    /// Keys and `files/` are left out, as the host has them where they are used.
    pub fn save(&self, store: &Store) -> Result<()> {
        store.save(RECORD, &self.without_files()).map(drop)
    }

    pub fn without_files(&self) -> Self {
        Self { private: self.private.as_ref().map(Private::without_files), ..self.public() }
    }

    /// The revision as it is on this control-plane host now, hand edits included.
    pub fn installed(store: &Store, host: &LocalHost) -> Result<Self> {
        let given = Self::load(store)?.context("this host's setup was never completed")?;
        let private = given.private()?.as_installed(host, &given.endpoint)?;
        let mut installed = Self { trust: pki::trust(&private.tls, CA)?, ..given }.with(private)?;
        let written = Given::load(store)?.unwrap_or_default().parts;
        for (name, content) in installed.parts()? {
            if !Part::of(&name).is_of_kubelet()
                && written.get(&name) != Some(&text::sha256(content))
            {
                installed.adopted.insert(name);
            }
        }
        Ok(installed)
    }

    pub fn private(&self) -> Result<&Private> {
        self.private.as_ref().context("the revision lacks the control plane's part")
    }

    /// Empty without the private part.
    pub fn own_logins(&self) -> Logins {
        self.private.as_ref().and_then(|private| private.logins.clone()).unwrap_or_default()
    }

    /// What any node and any join token may read.
    pub fn public(&self) -> Self {
        Self { private: None, ..self.clone() }
    }

    /// Writes `etcd_image` into etcd's pod: an upgrade changes it without opening the private part.
    pub fn with_its_etcd_image(mut self) -> Self {
        let pod = self.private.as_mut().and_then(|private| private.etcd.as_mut());
        if let Some((pod, image)) = pod.zip(self.etcd_image.as_ref()) {
            etcd::pod::set_image(pod, image);
        }
        self
    }

    /// The number that this revision gets as the successor of `before`.
    pub fn number_after(&self, before: &Self) -> u64 {
        if before.is_alike(self) { before.number } else { before.number.max(self.number) + 1 }
    }

    /// Whether both ask the same of hosts, and so may share a number.
    pub fn is_alike(&self, other: &Self) -> bool {
        let asked = |data: &Self| Self { number: 0, adopted: BTreeSet::new(), ..data.public() };
        asked(self) == asked(other)
    }

    /// A checksum of all that the revision asks of a host in that pool.
    pub fn fingerprint(&self, pool: &str) -> String {
        let on_control_plane = pool == CONTROL_PLANE_POOL;
        let kubelet = self.kubelet_release.as_ref().map(|release| &release.version);
        let of_role = match on_control_plane {
            true => json!([self.private_digest, self.etcd_image, self.virtual_address]),
            false => json!(self.door().is_none().then_some(&self.endpoint)),
        };
        let keys = match on_control_plane {
            true => Some(json!(self.keys)).filter(|_| !self.keys.are_the_first()),
            false => self.keys.kubelets.as_ref().map(|mark| json!(mark)),
        };
        // Included so that each host gets a turn, and checks its kernel, before the add-on is added.
        let queue = self.network.nftables_queue.then(|| json!("queue"));
        let programs =
            (!self.supply.upgraded_to.is_empty()).then(|| json!(self.supply.upgraded_to));
        let registries = (!self.registries.is_empty()).then(|| json!(self.registries));
        let asked = [json!(self.kubelet_of(pool)), json!(kubelet), of_role]
            .into_iter()
            .chain([keys, queue, programs, registries].into_iter().flatten());
        text::sha256(asked.collect::<Value>().to_string())
    }

    /// The port of a worker's door. On 443 that would be in the way of an ingress, so there is none.
    pub fn door(&self) -> Option<u16> {
        let is_needed = Endpoint::parse("", &self.endpoint).is_ok_and(|url| url.host.is_loopback());
        Some(self.control_plane.port).filter(|&port| port != 443 || is_needed)
    }

    /// The release that replaces a kubelet of `version`, if any does.
    pub fn kubelet_after(&self, version: &Version) -> Option<&KubeletRelease> {
        self.kubelet_release.as_ref().filter(|release| version.is_behind(&release.version))
    }

    /// `version` is the API server's, which an upgrade changes without a new revision.
    pub fn needs<'a>(&'a self, version: &'a Version, pool: &str) -> Needs<'a> {
        let on_control_plane = pool == CONTROL_PLANE_POOL;
        Needs {
            cluster: &self.cluster,
            trust: &self.trust,
            version,
            kubelet: &self.kubelet_of(pool).parsed,
            network: &self.network,
            control_plane: on_control_plane.then_some(self.control_plane),
            virtual_address: self.virtual_address.filter(|_| on_control_plane),
            registry: self.registry.as_deref(),
            supply: &self.supply,
            offline_images: BTreeSet::new(),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::util::testing::format_1;

    pub fn sample() -> RevisionData {
        let assets = Assets::read(&format_1("assets")).unwrap();
        RevisionData::from_assets(&assets, &Specs::from_assets(&assets).unwrap()).unwrap()
    }

    #[test]
    fn neither_the_public_part_nor_a_hosts_record_holds_a_key_or_a_file() {
        let revision = sample();
        let dir = tempfile::tempdir().unwrap();
        revision.save(&Store(dir.path().into())).unwrap();
        let saved = std::fs::read_to_string(dir.path().join("revision.json")).unwrap();
        let whole = serde_json::to_string(&revision).unwrap();
        let public = serde_json::to_string(&revision.public()).unwrap();
        for name in ["\"ca.key\"", "\"encryption.yaml\"", "\"audit-policy.yaml\""] {
            assert!(whole.contains(name) && !public.contains(name) && !saved.contains(name));
        }
        assert_eq!(serde_json::from_str::<RevisionData>(&whole).unwrap(), revision);
    }

    #[test]
    fn a_change_of_files_is_no_change_to_a_worker() {
        let first = sample();
        let second = RevisionData { number: 2, private_digest: "other".into(), ..sample() };
        assert_eq!(first.fingerprint("worker"), second.fingerprint("worker"));
        assert_ne!(first.fingerprint(CONTROL_PLANE_POOL), second.fingerprint(CONTROL_PLANE_POOL));
        assert!(
            !first.is_alike(&second) && first.is_alike(&RevisionData { number: 2, ..sample() })
        );
    }
}

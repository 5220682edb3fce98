//! The parts of a revision that can change, each by its name in the assets and in a form to compare.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::RevisionData;
use crate::assets::KubeletFiles;
use crate::config::Version;
use crate::config::programs;
use crate::etcd;
use crate::host::prepare;
use crate::host::store::Store;
use crate::host::{LocalHost, kubelet, systemd};
use crate::util::files::{self, Tree};
use crate::util::layout::{asset, host as paths};
use crate::util::{text, yaml};

pub const ETCD: &str = "static-manifests/etcd.yaml";
pub const GIVEN: &str = "given";
/// A kubelet reads its taints only when it registers, and a worker has its own.
const TAINTS: &str = "registerWithTaints";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part<'a> {
    File(&'a str),
    StaticPod(&'a str),
    Etcd,
    KubeletConfig,
    KubeletUnit,
}

/// What revisions have written on this host. Whatever differs from it is a hand edit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Given {
    /// The fingerprint of the revision that the host runs. `None` while it is between two.
    pub fingerprint: Option<String>,
    /// The SHA-256 of each part, by name.
    pub parts: BTreeMap<String, String>,
}

impl<'a> Part<'a> {
    pub fn of(name: &'a str) -> Self {
        match (name, name.split_once('/')) {
            (ETCD, _) => Self::Etcd,
            (asset::KUBELET_CONFIG, _) => Self::KubeletConfig,
            (asset::KUBELET_UNIT, _) => Self::KubeletUnit,
            (_, Some((asset::STATIC_MANIFESTS, file))) => Self::StaticPod(file),
            (_, file) => Self::File(file.map_or(name, |(_, file)| file)),
        }
    }

    pub fn is_of_kubelet(self) -> bool {
        matches!(self, Self::KubeletConfig | Self::KubeletUnit)
    }

    pub fn path(self, host: &LocalHost) -> PathBuf {
        match self {
            Self::File(file) => Path::new(paths::FILES).join(file),
            Self::StaticPod(file) => host.static_pod_dir.join(file),
            Self::Etcd => etcd::pod::manifest_path(host),
            Self::KubeletConfig => paths::KUBELET_CONFIG.into(),
            Self::KubeletUnit => Path::new(paths::UNITS).join(systemd::KUBELET),
        }
    }

    /// Reads the part from this host, in its normal form.
    pub fn read(self, host: &LocalHost) -> Result<Option<Vec<u8>>> {
        let found = files::read_if_present(self.path(host))?;
        Ok(found.map(|bytes| self.normal(&bytes).unwrap_or(bytes)))
    }

    /// The file to write so that [`Self::read`] gives `content`. It keeps this host's own settings.
    pub fn file(self, host: &LocalHost, content: &[u8]) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Etcd => yaml::to_string(&etcd::pod::successor(host, &yaml::parse(content)?)?)?,
            Self::KubeletConfig => {
                let mut config: Map<String, Value> = yaml::parse(content)?;
                let present = files::read(self.path(host)).and_then(|bytes| yaml::parse(&bytes));
                let mut present: Map<String, Value> = present.unwrap_or_default();
                config.extend(present.remove_entry(TAINTS));
                yaml::to_string(&config)?
            }
            _ => return Ok(content.into()),
        }
        .into())
    }

    /// The form in which parts are compared: with no comments, sorted keys, and nothing that a host adds.
    fn normal(self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Etcd => yaml::to_string(&etcd::pod::portable(yaml::parse(bytes)?))?,
            Self::KubeletConfig => {
                let mut config: Map<String, Value> = yaml::parse(bytes)?;
                config.remove(TAINTS);
                let mut config = Value::Object(config);
                config.sort_all_objects();
                yaml::to_string(&config)?
            }
            _ => return Ok(bytes.into()),
        }
        .into())
    }
}

impl RevisionData {
    /// Every part, by name. A revision without its private part has only the kubelet's.
    pub fn parts(&self) -> Result<Tree> {
        self.parts_with(&self.kubelet)
    }

    /// Like [`Self::parts`], with the pool's patch of the kubelet.
    pub fn parts_of(&self, pool: &str) -> Result<Tree> {
        self.parts_with(self.kubelet_of(pool))
    }

    fn parts_with(&self, kubelet: &KubeletFiles) -> Result<Tree> {
        let config = Part::KubeletConfig.normal(kubelet.config.as_bytes())?;
        let mut parts = Tree::from([
            (asset::KUBELET_CONFIG.into(), config),
            (asset::KUBELET_UNIT.into(), kubelet.unit.clone().into()),
        ]);
        if let Some(private) = &self.private {
            parts.extend(files::nested(asset::FILES, private.files.clone()));
            let pods =
                private.static_pods.iter().map(|(file, pod)| (file.clone(), pod.clone().into()));
            parts.extend(files::nested(asset::STATIC_MANIFESTS, pods.collect()));
            if let Some(pod) = &private.etcd {
                parts.insert(ETCD.into(), yaml::to_string(pod)?.into());
            }
        }
        Ok(parts)
    }

    /// What can change beside the parts, as text to compare.
    pub fn summary(&self) -> Result<String> {
        let held = self.virtual_address.map(|ip| format!("virtual-address: {ip}\n"));
        let leaves = &self.private()?.leaves;
        Ok(format!("api-servers: {}\n{}{leaves}", self.endpoint, held.unwrap_or_default()))
    }

    /// The parts as [`Part::read`] would find them on `host`. `kubelet` is `None` if the operator runs it.
    pub fn parts_on(
        &self,
        host: &LocalHost,
        pool: &str,
        kubelet: Option<&Version>,
    ) -> Result<Tree> {
        let mut parts = self.parts()?;
        match kubelet {
            Some(version) => {
                let config =
                    yaml::to_string(&kubelet::config_for(host, self.kubelet_of(pool), version)?)?;
                let config = Part::KubeletConfig.normal(config.as_bytes())?;
                parts.insert(asset::KUBELET_CONFIG.into(), config);
            }
            None => parts.retain(|name, _| !Part::of(name).is_of_kubelet()),
        }
        Ok(parts)
    }
}

impl Given {
    /// The record of a host that is assumed to have been given all of `revision`.
    pub fn all_of(revision: &RevisionData, host: &LocalHost, pool: &str) -> Result<Self> {
        let kubelet = kubelet::own_version(host)?;
        let is_behind = kubelet.as_ref().is_some_and(|old| revision.kubelet_after(old).is_some());
        let is_behind = is_behind
            || !programs::due(&prepare::programs::installed()?, &revision.supply.upgraded_to)
                .is_empty();
        let parts = revision.parts_on(host, pool, kubelet.as_ref())?;
        Ok(Self {
            fingerprint: (!is_behind).then(|| revision.fingerprint(pool)),
            parts: parts.into_iter().map(|(name, bytes)| (name, text::sha256(bytes))).collect(),
        })
    }

    pub fn load(store: &Store) -> Result<Option<Self>> {
        store.load(GIVEN)
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.save(GIVEN, self).map(drop)
    }

    /// The parts that were edited by hand, each with its current content, or `None` if it was deleted.
    pub fn edits(&self, host: &LocalHost) -> Result<BTreeMap<String, Option<Vec<u8>>>> {
        let mut edits = BTreeMap::new();
        for (name, digest) in &self.parts {
            let found = Part::of(name).read(host)?;
            if found.as_ref().map(text::sha256).as_ref() != Some(digest) {
                edits.insert(name.clone(), found);
            }
        }
        Ok(edits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::revision::tests::sample;

    #[test]
    fn a_comment_or_another_order_of_keys_is_no_change() {
        let mut edited = sample();
        let mut lines: Vec<_> = edited.kubelet.config.lines().collect();
        lines.swap(0, 1);
        edited.kubelet.config = format!("# why\r\n{}\r\n", lines.join("\r\n"));
        assert_eq!(edited.parts().unwrap(), sample().parts().unwrap());
        edited.kubelet.config += "maxPods: 7";
        assert_ne!(edited.parts().unwrap(), sample().parts().unwrap());
    }

    #[test]
    fn a_worker_has_only_the_kubelets_parts() {
        let names =
            |revision: RevisionData| revision.parts().unwrap().into_keys().collect::<Vec<_>>();
        assert_eq!(names(sample().public()), [asset::KUBELET_CONFIG, asset::KUBELET_UNIT]);
        let all = names(sample());
        assert_eq!(Part::of(&all[0]), Part::File("audit-policy.yaml"));
        assert_eq!(all.last().map(|name| Part::of(name)), Some(Part::Etcd));
    }
}

//! The part of a revision that only control-plane hosts get.
//!
//! Keys become files, not Secrets: many can read those, and a certificate inside a dead cluster could
//! not be renewed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use crate::assets::{Assets, is_etcd};
use crate::config::registries::Logins;
use crate::config::{Endpoint, KeyAlgorithm, Name};
use crate::etcd;
use crate::host::{self, LocalHost};
use crate::pki::{Policy, Renew, Subjects};
use crate::util::files::{self, Tree};
use crate::util::layout::host::FILES;
use crate::util::span::Span;
use crate::util::{text, yaml};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Private {
    /// The shared keys. Assets and backups also hold one host's leaf certificates, for their first host.
    #[serde(with = "base64_tree")]
    pub tls: Tree,
    #[serde(with = "base64_tree")]
    pub files: Tree,
    pub leaves: Leaves,
    /// `None` if etcd is external.
    pub etcd: Option<Pod>,
    /// The user's own static pods, by file name in the kubelet's folder.
    pub static_pods: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logins: Option<Logins>,
}

/// How each host issues its certificates, to which it adds its own names.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Leaves {
    api_names: BTreeSet<String>,
    etcd_names: Option<BTreeSet<String>>,
    algorithm: KeyAlgorithm,
    lifetime: Duration,
}

impl Private {
    pub fn from_assets(assets: &Assets) -> Result<Self> {
        let mut static_pods = BTreeMap::new();
        for pod in assets.static_pods.iter().filter(|pod| !is_etcd(pod)) {
            let file = format!("{}.{}.yaml", pod.name(), pod.namespace()).replace('/', "-");
            static_pods.insert(file, yaml::to_string(&pod.object)?);
        }
        Ok(Self {
            tls: assets.tls.clone(),
            files: assets.files.clone(),
            logins: assets.downloads.logins.clone(),
            leaves: Leaves::of(&assets.pki_policy()?),
            etcd: assets.etcd()?.map(etcd::pod::portable),
            static_pods,
        })
    }

    /// The private part as it is on `host`, without the names that the host added to its own certificates.
    pub(super) fn as_installed(&self, host: &LocalHost, endpoint: &str) -> Result<Self> {
        let tls = host::read_tls()?;
        let mut leaves = Leaves::of(&Policy::of(&tls)?);
        let endpoint = Endpoint::parse("the endpoint", endpoint)?.host.to_string();
        let own = host.node.addresses().into_iter().map(|address| address.to_string());
        for name in own.chain([host.node.name.clone()]) {
            if name != endpoint && !self.leaves.api_names.contains(&name) {
                leaves.api_names.remove(&name);
            }
            leaves.etcd_names.iter_mut().for_each(|names| _ = names.remove(&name));
        }
        let runs_etcd = host.control_plane.is_some_and(|plane| plane.runs_etcd);
        let mut static_pods = BTreeMap::new();
        for file in self.static_pods.keys() {
            if let Some(pod) = files::read_if_present(host.static_pod_dir.join(file))? {
                static_pods.insert(file.clone(), text::decode(&pod)?.into_owned());
            }
        }
        Ok(Self {
            files: files::read_tree(FILES, |_| true)?,
            etcd: runs_etcd
                .then(|| etcd::pod::installed(host).map(etcd::pod::portable))
                .transpose()?,
            tls,
            leaves,
            logins: self.logins.clone(),
            static_pods,
        })
    }

    pub fn policy(&self) -> Result<Policy> {
        let parse = |names: &BTreeSet<String>| -> Result<BTreeSet<Name>> {
            names.iter().map(|name| Name::parse("a certificate's name", name)).collect()
        };
        let Leaves { api_names, etcd_names, algorithm, lifetime } = &self.leaves;
        let etcd = etcd_names.as_ref().map(parse).transpose()?;
        let subjects = Subjects { api: parse(api_names)?, etcd, node: None };
        Ok(Policy { subjects, algorithm: *algorithm, lifetime: *lifetime })
    }

    /// `tls` with expired certificates reissued, as the revision may have been made long ago.
    pub fn current_tls(&self) -> Result<Tree> {
        let mut tls = self.tls.clone();
        self.policy()?.issue(&mut tls, Renew::Expired, SystemTime::now())?;
        Ok(tls)
    }

    /// Drops every host's leaf certificates and their keys, so that each further host makes its own.
    pub fn shared(&self) -> Result<Self> {
        let mut policy = self.policy()?;
        policy.subjects.add_host("any", &[]);
        let mut shared = self.clone();
        shared.tls.retain(|path, _| !policy.is_leaf(path));
        Ok(shared)
    }

    pub fn digest(&self) -> Result<String> {
        Ok(text::sha256(serde_json::to_vec(&self.shared()?)?))
    }

    pub fn without_files(&self) -> Self {
        Self {
            tls: Tree::new(),
            files: Tree::new(),
            leaves: self.leaves.clone(),
            logins: self.logins.clone(),
            etcd: self.etcd.clone(),
            static_pods: self.static_pods.clone(),
        }
    }
}

impl Leaves {
    pub fn of(policy: &Policy) -> Self {
        let texts = |names: &BTreeSet<Name>| names.iter().map(Name::to_string).collect();
        Self {
            api_names: texts(&policy.subjects.api),
            etcd_names: policy.subjects.etcd.as_ref().map(texts),
            algorithm: policy.algorithm,
            lifetime: policy.lifetime,
        }
    }

    /// Takes the lifetime of `next`, and adds its names. Old names stay, as a client may still use one.
    pub fn followed_by(&self, next: &Self) -> Self {
        let api_names = self.api_names.union(&next.api_names).cloned().collect();
        Self { api_names, lifetime: next.lifetime, ..self.clone() }
    }
}

impl fmt::Display for Leaves {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "cert-lifetime: {}\napi-server-alt-names:", Span(self.lifetime))?;
        self.api_names.iter().try_for_each(|name| writeln!(f, "- {name}"))
    }
}

impl fmt::Debug for Private {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(keys and files)")
    }
}

mod base64_tree {
    use k8s_openapi::ByteString;
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(tree: &Tree, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(tree.iter().map(|(path, bytes)| (path, ByteString(bytes.clone()))))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Tree, D::Error> {
        let tree = BTreeMap::<String, ByteString>::deserialize(from)?;
        Ok(tree.into_iter().map(|(path, bytes)| (path, bytes.0)).collect())
    }
}

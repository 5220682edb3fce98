//! Format 1 had no revision. This builds one from what that format kept on a host or in a backup.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;

use crate::assets::{KubeletFiles, NetworkNeeds};
use crate::config::Endpoint;
use crate::etcd;
use crate::fallback::Specs;
use crate::host::ControlPlane;
use crate::pki::table::CA;
use crate::pki::{self, Policy};
use crate::revision::{Leaves, Private, RevisionData};
use crate::util::files::Tree;

#[derive(Deserialize)]
pub struct StoredSettings {
    pub port: u16,
    pub network: NetworkNeeds,
    pub shared: Shared,
    pub etcd: Option<Pod>,
}

/// The record `shared` of a control-plane host.
#[derive(Deserialize)]
pub struct Shared {
    kubelet_config: String,
    kubelet_unit: String,
    static_pods: BTreeMap<String, String>,
}

impl StoredSettings {
    /// Only the cluster knows its endpoint, so loopback stands in while the revision's number is 0.
    pub fn into_revision(self, specs: &Specs, tls: Tree, files: Tree) -> Result<RevisionData> {
        let Self { port, network, shared, etcd } = self;
        let public = RevisionData {
            number: 0,
            cluster: pki::cluster_id(&tls)?,
            endpoint: Endpoint::local(port).to_string(),
            virtual_address: None,
            trust: pki::trust(&tls, CA)?,
            keys: Default::default(),
            kubelet: KubeletFiles::new(shared.kubelet_config, shared.kubelet_unit)?,
            pools: Default::default(),
            moved: Default::default(),
            supply: Default::default(),
            registries: Default::default(),
            kubelet_release: None,
            etcd_image: None,
            adopted: Default::default(),
            network,
            registry: specs.registry(),
            control_plane: ControlPlane { port, runs_etcd: etcd.is_some() },
            private_digest: String::new(),
            private: None,
        };
        public.with(Private {
            logins: None,
            leaves: Leaves::of(&Policy::of(&tls)?),
            etcd: etcd.map(etcd::pod::portable),
            static_pods: shared.static_pods,
            tls,
            files,
        })
    }
}

//! What the cluster publishes for hosts that join it. See [`KubeletFiles::config_map`].

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use crate::assets::{KubeletFiles, NetworkNeeds};
use crate::cluster::BOOTKUBE;
use crate::error::Hint;

pub struct Invitation {
    pub kubelet: KubeletFiles,
    pub network: NetworkNeeds,
    pub endpoint: String,
}

impl Invitation {
    pub async fn fetch(client: &Client) -> Result<Self> {
        let fetch = async {
            let data = Api::<ConfigMap>::namespaced(client.clone(), BOOTKUBE)
                .get("kubelet")
                .await?
                .data
                .unwrap_or_default();
            let value =
                |key: &str| data.get(key).cloned().with_context(|| format!("it has no {key}"));
            anyhow::Ok(Self {
                kubelet: KubeletFiles::new(value("config.yaml")?, value("kubelet.service")?)?,
                network: serde_json::from_str(&value("network.json")?)?,
                endpoint: value("endpoint")?,
            })
        };
        fetch
            .await
            .with_context(|| {
                format!("cannot read the ConfigMap kubelet in the namespace {BOOTKUBE}")
            })
            .hint("check that this is a bootkube cluster, and that `bootkube start` has finished")
    }
}

//! The ConfigMap from which a joining host learns all that it needs.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde_json::json;

use crate::assets::{Assets, KubeletFiles, NetworkNeeds};
use crate::config::BOOTKUBE;
use crate::k8s::manifest::Manifest;
use crate::util::error::Hint;

const NAME: &str = "kubelet";

pub struct Invitation {
    pub kubelet: KubeletFiles,
    pub network: NetworkNeeds,
    pub endpoint: String,
    pub registry: Option<String>,
}

impl Invitation {
    pub fn manifest(assets: &Assets, registry: Option<&str>) -> Manifest {
        let object = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": NAME, "namespace": BOOTKUBE},
            "data": {
                "endpoint": assets.facts.endpoint.to_string(),
                "config.yaml": assets.kubelet.config,
                "kubelet.service": assets.kubelet.unit,
                "network.json": json!(assets.facts.network()).to_string(),
                "registry": registry.unwrap_or_default(),
            },
        });
        Manifest { file: "kubelet/".into(), object }
    }

    pub async fn fetch(client: &Client) -> Result<Self> {
        let fetch = async {
            let data = Api::<ConfigMap>::namespaced(client.clone(), BOOTKUBE)
                .get(NAME)
                .await?
                .data
                .unwrap_or_default();
            let value =
                |key: &str| data.get(key).cloned().with_context(|| format!("it has no {key}"));
            anyhow::Ok(Self {
                kubelet: KubeletFiles::new(value("config.yaml")?, value("kubelet.service")?)?,
                network: serde_json::from_str(&value("network.json")?)?,
                endpoint: value("endpoint")?,
                registry: value("registry").ok().filter(|registry| !registry.is_empty()),
            })
        };
        fetch
            .await
            .with_context(|| {
                format!("cannot read the ConfigMap {NAME} in the namespace {BOOTKUBE}")
            })
            .hint("check that this is a bootkube cluster, and that `bootkube start` has finished")
    }
}

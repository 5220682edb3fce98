//! The kubelet's configuration and unit, which every node shares.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;

use crate::yaml;

#[derive(Clone)]
pub struct KubeletFiles {
    pub config: String,
    pub unit: String,
    pub parsed: KubeletConfig,
}

/// The part of a `KubeletConfiguration` that bootkube reads.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletConfig {
    #[serde(rename = "clusterDNS")]
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    container_runtime_endpoint: Option<String>,
    pub static_pod_path: Option<PathBuf>,
    pub fail_swap_on: Option<bool>,
    #[serde(rename = "serverTLSBootstrap")]
    pub server_tls_bootstrap: bool,
}

impl KubeletConfig {
    pub fn runtime_socket(&self) -> &str {
        let endpoint = self.container_runtime_endpoint.as_deref();
        endpoint.unwrap_or("/run/containerd/containerd.sock").trim_start_matches("unix://")
    }
}

impl KubeletFiles {
    pub fn new(config: String, unit: String) -> Result<Self> {
        Ok(Self { parsed: yaml::parse(config.as_bytes())?, config, unit })
    }
}

//! The kubelet's configuration and unit, which every node shares.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::k8s::pod::find_flag;
use crate::util::yaml;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unparsed")]
pub struct KubeletFiles {
    pub config: String,
    pub unit: String,
    #[serde(skip)]
    pub parsed: KubeletConfig,
}

#[derive(Deserialize)]
struct Unparsed {
    config: String,
    unit: String,
}

impl TryFrom<Unparsed> for KubeletFiles {
    type Error = anyhow::Error;

    fn try_from(Unparsed { config, unit }: Unparsed) -> Result<Self> {
        Self::new(config, unit)
    }
}

/// The part of a `KubeletConfiguration` that bootkube reads.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletConfig {
    #[serde(rename = "clusterDNS")]
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    container_runtime_endpoint: Option<String>,
    cgroup_driver: Option<String>,
    pub static_pod_path: Option<PathBuf>,
    pub resolv_conf: Option<String>,
    pub fail_swap_on: Option<bool>,
    pub fail_cgroup_v1: Option<bool>,
    #[serde(rename = "serverTLSBootstrap")]
    pub server_tls_bootstrap: bool,
}

impl KubeletConfig {
    /// A kubelet's flags win over its file.
    pub fn with_flags(self, words: &[String]) -> Self {
        let text = |name| find_flag(words, name).map(String::from);
        let switch = |name| find_flag(words, name)?.parse().ok();
        Self {
            container_runtime_endpoint: text("--container-runtime-endpoint")
                .or(self.container_runtime_endpoint),
            cgroup_driver: text("--cgroup-driver").or(self.cgroup_driver),
            static_pod_path: text("--pod-manifest-path").map(Into::into).or(self.static_pod_path),
            resolv_conf: text("--resolv-conf").or(self.resolv_conf),
            fail_swap_on: switch("--fail-swap-on").or(self.fail_swap_on),
            fail_cgroup_v1: switch("--fail-cgroupv1").or(self.fail_cgroup_v1),
            ..self
        }
    }

    pub fn runtime_socket(&self) -> &str {
        let endpoint = self.container_runtime_endpoint.as_deref();
        endpoint.unwrap_or("/run/containerd/containerd.sock").trim_start_matches("unix://")
    }

    pub fn uses_containerd(&self) -> bool {
        self.runtime_socket().contains("containerd")
    }

    pub fn uses_systemd_cgroups(&self) -> bool {
        self.cgroup_driver.as_deref() == Some("systemd")
    }
}

impl KubeletFiles {
    pub fn new(config: String, unit: String) -> Result<Self> {
        let parsed =
            yaml::parse::<KubeletConfig>(config.as_bytes())?.with_flags(&unit_words(&unit));
        Ok(Self { parsed, config, unit })
    }
}

/// The unquoted words of a unit, which include the kubelet's flags.
pub fn unit_words(unit: &str) -> Vec<String> {
    let settings = unit.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
    settings
        .flat_map(str::split_whitespace)
        .map(|word| word.replace(['"', '\'', '\\'], ""))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_in_the_unit_wins_over_the_file() {
        let config = "{cgroupDriver: systemd, failSwapOn: true, failCgroupV1: false}";
        let unit = "# --cgroup-driver=cgroupfs\nExecStart=kubelet --fail-swap-on=false \\\n  \
            \"--container-runtime-endpoint=unix:///run/crio/crio.sock\"";
        let parsed = KubeletFiles::new(config.into(), unit.into()).unwrap().parsed;
        assert_eq!((parsed.fail_swap_on, parsed.fail_cgroup_v1), (Some(false), Some(false)));
        assert!(parsed.uses_systemd_cgroups() && !parsed.uses_containerd());
    }
}

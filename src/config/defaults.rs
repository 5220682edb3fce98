//! The defaults that belong to a cluster, so that a newer bootkube does not change it by itself.

use serde::{Deserialize, Serialize};

use super::Settings;
use super::releases::DEFAULT_VERSION;

/// What a render takes for the settings that it is not given.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Defaults {
    pub kubernetes_version: String,
    pub network_provider: String,
    pub no_network_policies: bool,
    pub no_graceful_shutdown: bool,
    /// The CPU that etcd's pod requests. No setting gives it.
    pub etcd_cpu: String,
}

impl Defaults {
    pub const KEYS: [&str; 4] =
        ["kubernetes-version", "network-provider", "no-network-policies", "no-graceful-shutdown"];

    pub fn for_new_cluster() -> Self {
        Self {
            kubernetes_version: DEFAULT_VERSION.into(),
            network_provider: "flannel".into(),
            no_network_policies: false,
            no_graceful_shutdown: false,
            etcd_cpu: "150m".into(),
        }
    }

    /// Gives `settings` the values that it lacks, and returns those that it has then.
    pub fn fill_in(self, settings: &mut Settings) -> Self {
        let Settings {
            kubernetes_version,
            network_provider,
            no_network_policies,
            no_graceful_shutdown,
            ..
        } = settings;
        Self {
            kubernetes_version: kubernetes_version.get_or_insert(self.kubernetes_version).clone(),
            network_provider: network_provider.get_or_insert(self.network_provider).clone(),
            no_network_policies: *no_network_policies.get_or_insert(self.no_network_policies),
            no_graceful_shutdown: *no_graceful_shutdown.get_or_insert(self.no_graceful_shutdown),
            etcd_cpu: self.etcd_cpu,
        }
    }
}

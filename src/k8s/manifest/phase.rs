//! The order in which objects go into a cluster.

use super::Manifest;

/// Objects of one phase do not depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApplyPhase {
    Definitions,
    /// Services with fixed addresses are here, so that no other Service is handed one of those.
    Foundations,
    Workloads,
    Custom,
    /// Webhooks and aggregated APIs, which fail the requests that they intercept until their pods run.
    Interceptors,
}

impl ApplyPhase {
    pub fn of(manifest: &Manifest) -> Self {
        match (manifest.group(), manifest.kind()) {
            ("", "Namespace") | ("apiextensions.k8s.io", _) => Self::Definitions,
            ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => Self::Interceptors,
            ("", "Service") if manifest.cluster_ips().next().is_some() => Self::Foundations,
            // A token's Secret is deleted if its account does not exist yet.
            ("", "Secret")
                if manifest.text("/type") == Some("kubernetes.io/service-account-token") =>
            {
                Self::Workloads
            }
            ("", "Service" | "Pod" | "ReplicationController") | ("apps" | "batch", _) => {
                Self::Workloads
            }
            _ if manifest.is_built_in() => Self::Foundations,
            _ => Self::Custom,
        }
    }
}

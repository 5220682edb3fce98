//! Kubernetes' objects, and talking to a cluster's API.

mod access;
pub mod apply;
pub mod cache;
mod connect;
pub mod csr;
pub mod kubeconfig;
pub mod lease;
pub mod log;
pub mod managers;
pub mod manifest;
pub mod mask;
pub mod node;
pub mod pod;
pub mod pods;
pub mod redact;
mod resend;

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;

pub use self::access::{
    Access, as_admin, certificate_error, check_is_silent, check_same_cluster, configure, direct,
    greeted, local, local_config, read, renewing, trusted_ca,
};
pub use self::connect::client;

/// The field manager of what bootkube applies.
pub const MANAGER: &str = "bootkube";

/// A built-in kind whose objects are in a namespace.
pub trait Namespaced: Resource<Scope = NamespaceResourceScope, DynamicType = ()> {}

impl<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>> Namespaced for K {}

/// The HTTP status with which the API refused, if it answered at all.
pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref()? {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Turns "not found" into success, for deletions.
pub fn gone<T>(result: kube::Result<T>) -> Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => Ok(result.map(drop)?),
    }
}

/// Whether every pod of a DaemonSet is of its latest template, and ready.
pub fn is_rolled_out(daemon_set: &DaemonSet) -> bool {
    daemon_set.status.as_ref().is_some_and(|status| {
        let all = Some(status.desired_number_scheduled).filter(|&all| all > 0);
        let counts = [status.updated_number_scheduled, Some(status.number_ready)]
            .map(|count| count.filter(|&n| n > 0));
        status.observed_generation >= daemon_set.metadata.generation && counts == [all, all]
    })
}

/// Zero if clock skew puts `time` in the future.
pub fn age(time: &Time) -> Duration {
    SystemTime::from(time.0).elapsed().unwrap_or_default()
}

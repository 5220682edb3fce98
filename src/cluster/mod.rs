//! What bootkube keeps in the cluster: the revision, a record of each host, and the rules for both.

pub mod blob;
mod key;
pub mod published;
pub mod record;

use anyhow::Result;
use kube::Client;

pub use self::key::{Claim, HostKey};
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{Manifest, Phase};
use crate::util::wait::Deadline;

/// With this binding of format 1, Kubernetes itself gives a join token any node's certificate.
pub const BLANKET_APPROVAL: &str = "bootkube:approve-node-client";

pub fn own_objects() -> Result<Vec<Manifest>> {
    Manifest::parse("bootkube's own objects", include_bytes!("../../templates/host/cluster.yaml"))
}

/// Applies them, which changes nothing if they are there.
pub async fn install(admin: &Client, deadline: Deadline) -> Result<()> {
    let applier = Applier::new(admin.clone(), deadline, true);
    let objects = own_objects()?;
    // The policies narrow what the roles allow, so they go first.
    let (policies, others): (Vec<_>, Vec<_>) =
        objects.iter().partition(|object| Phase::of(object) == Phase::Interceptors);
    applier.apply(policies, MANAGER).await?;
    applier.apply(others, MANAGER).await.map(drop)
}

/// For one of our kinds: `None` also if the cluster lacks the kind, or its roles, as in format 1.
fn if_served<T>(result: kube::Result<T>) -> Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => Ok(None),
        result => Ok(Some(result?)),
    }
}

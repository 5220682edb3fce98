//! What bootkube keeps in the cluster: the revision, a Host object for each host, and the rules for both.

pub mod backups;
pub mod blob;
pub mod history;
pub mod invitation;
pub mod key;
pub mod lock;
pub mod logins;
pub mod pools;
pub mod published;
pub mod record;
pub mod roll_call;
pub mod turn;

use anyhow::Result;
use kube::Client;

pub use self::key::{Claim, ClusterKey};
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{ApplyPhase, Manifest};
use crate::util::wait::Deadline;

/// The hint for a user who may not read what bootkube keeps in the cluster.
pub const NEEDS_READER: &str =
    "have an administrator bind this user to the ClusterRole bootkube:reader";

pub fn own_objects() -> Result<Vec<Manifest>> {
    Manifest::parse("bootkube's own objects", include_bytes!("../../templates/host/cluster.yaml"))
}

/// Applies [`own_objects`], which changes nothing if they exist.
pub async fn install(admin: &Client, deadline: Deadline) -> Result<()> {
    let applier = Applier::new(admin.clone(), deadline, true);
    let objects = own_objects()?;
    // The policies narrow what the roles allow, so they go first.
    let (policies, others): (Vec<_>, Vec<_>) =
        objects.iter().partition(|object| ApplyPhase::of(object) == ApplyPhase::Interceptors);
    applier.apply(policies, MANAGER).await?;
    applier.apply(others, MANAGER).await.map(drop)
}

//! The Leases by which controllers elect their leader.

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;
use kube::{Api, ResourceExt};

/// Lets a standby take over at once. This fails if anyone has renewed the Lease since it was read.
pub async fn free(api: &Api<Lease>, mut lease: Lease) -> Result<()> {
    lease.spec.get_or_insert_default().holder_identity = Some(String::new());
    api.replace(&lease.name_any(), &PostParams::default(), &lease).await?;
    Ok(())
}

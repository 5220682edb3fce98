//! Has every agent report at once. What a host said earlier may be from before it rebooted.
//!
//! The call is an annotation of the revision, and an answer is a heartbeat that differs. That takes one
//! write however many hosts there are, and compares no clocks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::published::{self, Revision};
use super::record::{self, Host};
use crate::k8s;
use crate::util::random;

/// An annotation of the revision, which all agents watch.
pub const ANNOTATION: &str = "bootkube.io/roll-call";
/// Two heartbeats within this time may read the same.
const HEARTBEAT_PRECISION: Duration = Duration::from_secs(1);

/// Each host's last heartbeat before the call.
pub struct RollCall(BTreeMap<String, String>);

impl RollCall {
    /// For a user who may not write the revision, the answers are the agents' next regular heartbeats.
    pub async fn begin(client: &Client) -> Result<Self> {
        let before = record::all(client).await?.0.iter().filter_map(heartbeat).collect();
        tokio::time::sleep(HEARTBEAT_PRECISION).await;
        let call =
            Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION: random::hex::<8>()?}}}));
        let revisions = Api::<Revision>::all(client.clone());
        match revisions
            .patch(published::NAME, &PatchParams::default(), &call)
            .await
            .map_err(Into::into)
        {
            Err(error) if k8s::status_of(&error) != Some(403) => Err(error),
            _ => Ok(Self(before)),
        }
    }

    /// The hosts that have not reported since the call.
    pub async fn silent(&self, client: &Client) -> Result<BTreeSet<String>> {
        let (hosts, _) = record::all(client).await?;
        let heartbeats = hosts.iter().filter_map(heartbeat);
        Ok(heartbeats
            .filter(|(name, last)| self.0.get(name) == Some(last))
            .map(|(name, _)| name)
            .collect())
    }
}

fn heartbeat(host: &Host) -> Option<(String, String)> {
    Some((host.name_any(), host.status.as_ref()?.heartbeat.clone()))
}

//! Keeps each Node as its pool has it. Only the Nodes that are in no pool yet are watched.
//!
//! So the agent's memory does not grow with the cluster.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ObjectMeta};
use kube::{Api, ResourceExt};

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::cluster::pools;
use crate::cluster::record::{self, Host};
use crate::config::pools::POOL_LABEL;
use crate::k8s::cache::{self, Cache, Watch};
use crate::k8s::{self, gone};
use crate::revision::RevisionData;

/// How soon a label or a taint that was removed by hand comes back.
const RESYNC_INTERVAL: Duration = Duration::from_secs(600);
/// A new Node's agent makes its Host a moment later.
const HOST_POLL: Duration = Duration::from_secs(1);
/// A round may write to a thousand Nodes.
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);
/// A Host with no Node is deleted once its agent has been silent for this long.
const FORGET_AFTER: Duration = Duration::from_secs(24 * 3600);

pub async fn run(plane: &Plane<'_>) {
    let unmarked =
        Watch::of(Api::all(plane.agent.client.clone())).labels(&format!("!{POOL_LABEL}"));
    let unmarked = unmarked.trimmed(name_and_age).start();
    let controller = |duty| {
        let controller = Controller::new(duty).taking_at_most(ROUND_TIMEOUT);
        controller.on(&plane.agent.published).on(&plane.members).on(&plane.claim.subscribe())
    };
    tokio::join!(
        controller("keep Nodes in their pools").run(async || settle_all(plane).await),
        controller("put new Nodes in their pools")
            .on(&unmarked)
            .run(async || settle_new(plane, &unmarked).await),
    );
}

fn revision(plane: &Plane) -> Option<RevisionData> {
    Some(cache::only(&plane.agent.published)??.spec.revision).filter(|_| plane.is_member())
}

async fn settle_new(plane: &Plane<'_>, unmarked: &Cache<Node>) -> Result<Again> {
    let Some(revision) = revision(plane) else { return Ok(None) };
    let mut new = cache::all(unmarked).unwrap_or_default();
    new.retain(|node| {
        node.creation_timestamp().is_some_and(|time| k8s::age(&time) < RESYNC_INTERVAL)
    });
    for node in &new {
        pools::settle(&plane.admin, &node.name_any(), &revision).await?;
    }
    Ok((!new.is_empty()).then_some(HOST_POLL))
}

async fn settle_all(plane: &Plane<'_>) -> Result<Again> {
    let Some(revision) = revision(plane) else { return Ok(None) };
    pools::settle_all(&plane.admin, &revision).await?;
    forget_lost_workers(plane).await?;
    Ok(Some(RESYNC_INTERVAL))
}

/// No Node owns the Host of a worker that was given a pool, so Kubernetes does not delete it.
async fn forget_lost_workers(plane: &Plane<'_>) -> Result<()> {
    let (hosts, now) = record::all(&plane.admin).await?;
    let is_old = |time: SystemTime| time + FORGET_AFTER < now;
    let is_lost = |host: &&Host| {
        let created = host.creation_timestamp().map(|time| time.0.into());
        host.spec.claim.is_none() && host.last_heartbeat().or(created).is_some_and(is_old)
    };
    for name in hosts.iter().filter(is_lost).map(ResourceExt::name_any) {
        if Api::<Node>::all(plane.admin.clone()).get_opt(&name).await?.is_none() {
            gone(
                Api::<Host>::all(plane.admin.clone()).delete(&name, &DeleteParams::default()).await,
            )?;
        }
    }
    Ok(())
}

fn name_and_age(node: &mut Node) {
    let ObjectMeta { name, creation_timestamp, .. } = std::mem::take(node).metadata;
    node.metadata = ObjectMeta { name, creation_timestamp, ..ObjectMeta::default() };
}

//! The objects of the assets in the cluster: what they are now, and applying and pruning them.

mod difference;
mod inventory;
mod leftover;
mod object;

use std::collections::BTreeMap;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::Client;

pub use self::difference::{Difference, Origin};
pub use self::inventory::Inventory;
pub use self::leftover::Leftover;
pub use self::object::{Object, is_token};
use crate::k8s::MANAGER;
use crate::k8s::apply::{AT_ONCE, Applier};
use crate::k8s::manifest::{ApplyPhase, Manifest};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// `--timeout` bounds the pruning of this many objects.
const PRUNE_BATCH: usize = 500;

pub async fn apply(client: &Client, manifests: &[&Manifest], deadline: Deadline) -> Result<()> {
    let applier = Applier::new(client.clone(), deadline, false);
    let all = || manifests.iter().copied();
    applier
        .await_kinds(all().filter(|manifest| ApplyPhase::of(manifest) == ApplyPhase::Custom))
        .await?;
    let mut inventory = load_inventory(client, deadline).await?;
    let record = |manifest: &_, live: &_| inventory.record_applied(manifest, live);
    let rejected = applier.apply_and_tell(all(), MANAGER, record).await?;
    let saved = inventory.save(client).await;
    rejected.finish().and(saved)?;
    say::step(format_args!("applied {} objects", manifests.len()));
    Ok(())
}

pub async fn note_applied(
    client: &Client,
    objects: &[Object<'_>],
    deadline: Deadline,
) -> Result<()> {
    let mut inventory = load_inventory(client, deadline).await?;
    inventory.note(objects.iter().map(|object| &*object.given));
    inventory.save(client).await
}

/// Prunes in the reverse order of applying: webhooks first, and accounts last.
pub async fn prune(client: &Client, leftovers: &[Leftover], timeout: Span) -> Result<()> {
    let mut inventory = load_inventory(client, Deadline::after(timeout)).await?;
    let mut phases = BTreeMap::<_, Vec<_>>::new();
    for leftover in leftovers {
        phases.entry(ApplyPhase::of(&leftover.object.given)).or_default().push(leftover);
    }
    for batch in phases.values().rev().flat_map(|phase| phase.chunks(PRUNE_BATCH)) {
        let applier = &Applier::new(client.clone(), Deadline::after(timeout), true);
        let each = stream::iter(batch).map(|leftover| leftover.prune(applier));
        each.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        batch.iter().for_each(|leftover| inventory.forget(&leftover.object.given));
    }
    inventory.save(client).await
}

/// Retries, as the API server may be in a handover.
async fn load_inventory(client: &Client, deadline: Deadline) -> Result<Inventory> {
    deadline.until("the record of what is applied", async || Inventory::load(client).await).await
}

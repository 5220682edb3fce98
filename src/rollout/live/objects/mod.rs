//! The objects of the assets in the cluster: what they are now, and applying and pruning them.

mod difference;
mod inventory;
mod leftover;
mod object;

use std::cmp::Reverse;

use anyhow::Result;
use kube::Client;

pub use self::difference::{Difference, Origin};
pub use self::inventory::Inventory;
pub use self::leftover::Leftover;
pub use self::object::{Object, is_token};
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{ApplyPhase, Manifest};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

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

pub async fn note_applied(client: &Client, objects: &[Object], deadline: Deadline) -> Result<()> {
    let mut inventory = load_inventory(client, deadline).await?;
    inventory.note(objects.iter().map(|object| &object.given));
    inventory.save(client).await
}

/// Prunes in the reverse order of applying: webhooks first, and accounts last.
pub async fn prune(client: &Client, leftovers: &[Leftover], timeout: Span) -> Result<()> {
    let mut inventory = load_inventory(client, Deadline::after(timeout)).await?;
    let mut leftovers: Vec<_> = leftovers.iter().collect();
    leftovers.sort_by_key(|leftover| Reverse(ApplyPhase::of(&leftover.object.given)));
    for leftover in leftovers {
        leftover.prune(&Applier::new(client.clone(), Deadline::after(timeout), true)).await?;
        inventory.forget(&leftover.object.given);
    }
    inventory.save(client).await
}

/// Retries, as the API server may be in a handover.
async fn load_inventory(client: &Client, deadline: Deadline) -> Result<Inventory> {
    deadline.until("the record of what is applied", async || Inventory::load(client).await).await
}

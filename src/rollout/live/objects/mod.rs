//! The objects of the assets in the cluster: what they are now, and applying and pruning them.

mod difference;
mod ledger;
mod leftover;
mod object;

use std::cmp::Reverse;

use anyhow::Result;
use kube::Client;

pub use self::difference::{Difference, Origin};
pub use self::ledger::Ledger;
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
    let mut ledger = load_ledger(client, deadline).await?;
    let record = |manifest: &_, live: &_| ledger.record_applied(manifest, live);
    let rejected = applier.apply_and_tell(all(), MANAGER, record).await?;
    let saved = ledger.save(client).await;
    rejected.finish().and(saved)?;
    say::step(format_args!("applied {} objects", manifests.len()));
    Ok(())
}

pub async fn note_applied(client: &Client, objects: &[Object], deadline: Deadline) -> Result<()> {
    let mut ledger = load_ledger(client, deadline).await?;
    ledger.note(objects.iter().map(|object| &object.given));
    ledger.save(client).await
}

/// Webhooks first, and accounts last.
pub async fn prune(client: &Client, leftovers: &[Leftover], timeout: Span) -> Result<()> {
    let mut ledger = load_ledger(client, Deadline::after(timeout)).await?;
    let mut leftovers: Vec<_> = leftovers.iter().collect();
    leftovers.sort_by_key(|leftover| Reverse(ApplyPhase::of(&leftover.object.given)));
    for leftover in leftovers {
        leftover.prune(&Applier::new(client.clone(), Deadline::after(timeout), true)).await?;
        ledger.forget(&leftover.object.given);
    }
    ledger.save(client).await
}

/// The API may be changing hands just then.
async fn load_ledger(client: &Client, deadline: Deadline) -> Result<Ledger> {
    deadline.until("the record of what is applied", async || Ledger::load(client).await).await
}

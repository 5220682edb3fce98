//! A rollout that has begun and not ended.

use anyhow::Result;
use kube::Client;
use serde::Serialize;

use crate::cluster::lock::Lock;
use crate::cluster::record;
use crate::rollout::live::journal;

#[derive(Serialize)]
pub struct Unfinished {
    /// What follows `bootkube` on its command line.
    pub command: String,
    pub step: String,
    pub undoing: bool,
    /// False if that command has ended, or was killed.
    pub running: bool,
    #[serde(skip)]
    pub problem: Option<String>,
}

impl Unfinished {
    pub async fn in_cluster(client: &Client) -> Result<Option<Self>> {
        let journal = journal::load(client).await?;
        let Some(rollout) = &journal.unfinished else { return Ok(None) };
        let holder = Lock::on_changes(client).holder(record::all(client).await?.1).await?;
        // The rollout may have finished between reading the journal and the lock, so read the journal again.
        let running = holder.as_ref() == Some(&journal.holder)
            || journal::load(client).await?.version != journal.version;
        Ok(Some(Self {
            command: rollout.command.clone(),
            step: rollout.step.clone(),
            undoing: rollout.failure.is_some(),
            running,
            problem: (!running).then(|| format!("{rollout}.\n  {}", rollout.way_on())),
        }))
    }
}

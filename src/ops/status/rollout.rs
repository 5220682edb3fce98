//! A rollout that has begun and not ended.

use anyhow::Result;
use kube::Client;
use serde::Serialize;

use crate::cluster::history::{History, Outcome};
use crate::cluster::lock::Lock;
use crate::cluster::record;
use crate::k8s;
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
        let journal = match journal::load(client).await {
            Err(error) if k8s::status_of(&error) == Some(403) => {
                return Self::in_history(client).await;
            }
            journal => journal?,
        };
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

    /// For a user who may not read the journal, which is a Secret.
    async fn in_history(client: &Client) -> Result<Option<Self>> {
        let last = async || anyhow::Ok(History::fetch(client).await?.spec.entries.pop());
        let Some(entry) = last().await?.filter(|entry| entry.outcome == Outcome::Unfinished) else {
            return Ok(None);
        };
        let holder = Lock::on_changes(client).holder(record::all(client).await?.1).await?;
        let running = holder.is_some() || last().await?.as_ref() != Some(&entry);
        let command = entry.command;
        let problem = format!("`bootkube {command}` is unfinished.\n  to go on, run it again");
        let step = "a step that only an administrator can see".into();
        Ok(Some(Self {
            command,
            step,
            undoing: false,
            running,
            problem: (!running).then_some(problem),
        }))
    }
}

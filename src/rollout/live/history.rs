//! Puts a rollout in the cluster's history.

use std::time::SystemTime;

use anyhow::Result;

use super::Live;
use crate::assets::Checkout;
use crate::cluster::history::{Entry, History, Outcome};
use crate::rollout::step::Undo;
use crate::rollout::{Plan, Runner, Undone};
use crate::util::error::describe;
use crate::util::{say, text};

impl Runner<'_, Live<'_>> {
    /// Runs a plan that has no assets. Its entry names the steps, and the commit of the current folder.
    pub async fn run_in_history(&self, plan: &Plan<'_>) -> Result<()> {
        let changing = plan.steps.iter().filter(|step| !matches!(step.undo(), Undo::Needless));
        let mut steps: Vec<_> = changing.map(|step| step.subject()).collect();
        steps.dedup();
        if steps.is_empty() {
            return self.run(plan).await;
        }
        let client = self.cluster.client();
        let entry = Entry::new(&client, &plan.command, Checkout::here().as_ref(), steps).await?;
        self.run_as(entry, plan).await
    }

    /// The entry is written first, so that a command that is killed has one too.
    pub async fn run_as(&self, mut entry: Entry, plan: &Plan<'_>) -> Result<()> {
        self.journal().check_may_begin(&plan.command)?;
        History::change(&self.cluster.client(), |history| history.put(&entry)).await?;
        let outcome = self.run(plan).await;
        entry.outcome = match &outcome {
            Ok(()) => Outcome::Done,
            Err(_) if self.journal().unfinished.is_some() => return outcome,
            Err(error) if error.is::<Undone>() => Outcome::Undone,
            Err(_) => Outcome::Failed,
        };
        entry.ended = Some(text::date(SystemTime::now()));
        let put = History::change(&self.cluster.client(), |history| history.put(&entry)).await;
        put.unwrap_or_else(|error| say::warning(describe(&error)));
        outcome
    }
}

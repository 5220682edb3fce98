//! Carries out plans: each step is noted in the journal, taken, and checked.

use std::cell::RefCell;

use anyhow::{Context, Result, anyhow};
use tokio::sync::Notify;

use super::ClusterApi;
use super::journal::{Journal, Restore, Rollout};
use super::rule::{self, OnFailure};
use super::step::{Plan, Step, Task, Undo};
use super::workload::{Expectation, Workload, Write};
use crate::cluster::lock::{self, IfHeld};
use crate::util::error::{Problem, describe, hint_of, problem};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::{Deadline, Failed, telling};

const RETRY_HINT: &str = "correct that, and run the command again";

/// Marks the error of a step that has failed, and was undone.
#[derive(Debug, thiserror::Error)]
#[error("was undone")]
pub struct Undone;

impl Undone {
    pub fn because(what: &str, cause: &str) -> anyhow::Error {
        let cause = format!("{what} {}, because {cause}", Self);
        anyhow::Error::new(Self).context(Problem { cause, hint: RETRY_HINT.into() })
    }
}

/// Exists only while its command holds the lock.
pub struct Runner<'a, C> {
    pub(super) cluster: &'a C,
    /// Bounds the wait for each host, and for each pod.
    timeout: Span,
    journal: RefCell<Journal>,
    ousted: Notify,
}

/// Runs a command's `work` under the lock on changes. It stops early if `interrupted` yields an error.
pub async fn hold<C: ClusterApi, T>(
    cluster: &C,
    command: &str,
    timeout: Span,
    interrupted: impl Future<Output = anyhow::Error>,
    work: impl AsyncFnOnce(&Runner<C>) -> Result<T>,
) -> Result<T> {
    let runner = &Runner { cluster, timeout, journal: RefCell::default(), ousted: Notify::new() };
    let work = async |holder: &str| {
        tokio::select! {
            biased;
            () = runner.ousted.notified() => Err(anyhow!("another bootkube has taken the lock over")),
            error = interrupted => Err(runner.left_unfinished(error)),
            outcome = async { runner.sign(holder).await?; Box::pin(work(runner)).await } => outcome,
        }
    };
    lock::hold(cluster, command, IfHeld::Refuse, timeout, work).await
}

/// Ends whatever rollout a recovered cluster holds from its backup, with no undo and no lock.
pub async fn abandon(cluster: &impl ClusterApi, timeout: Span) -> Result<()> {
    let runner = Runner { cluster, timeout, journal: RefCell::default(), ousted: Notify::new() };
    let free_the_lock = async || match cluster.lease().await? {
        Some(lost) => cluster.delete_lease(&lost).await,
        None => Ok(()),
    };
    runner.deadline().until("the lock", free_the_lock).await?;
    tokio::select! {
        biased;
        () = runner.ousted.notified() => Ok(()),
        outcome = async { runner.sign("bootkube recover").await?; runner.end().await } => outcome,
    }
}

impl<C: ClusterApi> Runner<'_, C> {
    pub fn journal(&self) -> Journal {
        self.journal.borrow().clone()
    }

    /// Finishes an undo that an earlier command began, and returns that command's error.
    /// Call it before planning, so that the plan sees the state after the undo.
    pub async fn finish_undo(&self) -> Result<Option<anyhow::Error>> {
        let Some(Rollout { step, failure: Some(cause), .. }) = self.unfinished() else {
            return Ok(None);
        };
        say::step(format_args!("finishing the undo of {step}, which began because {cause}"));
        let outcome = self.undo(&step, &cause).await;
        if self.unfinished().is_some() { Err(outcome) } else { Ok(Some(outcome)) }
    }

    pub async fn run(&self, plan: &Plan<'_>) -> Result<()> {
        self.journal().check_may_begin(&plan.command)?;
        let goes_on_rebooting = plan.steps.iter().any(|step| matches!(step, Step::Reboot(_)));
        if self.unfinished().is_some_and(|earlier| !earlier.boots.is_empty() && !goes_on_rebooting)
        {
            self.await_ordered_reboots().await?;
        }
        while let Some(restore) = rule::abandoned(self.unfinished().as_ref(), plan) {
            self.put_back(restore).await?.into_iter().for_each(say::warning);
        }
        for (index, step) in plan.steps.iter().enumerate() {
            let entry = rule::begin(self.unfinished(), plan, step);
            self.note(|journal| journal.unfinished = entry).await?;
            let taken = telling(|| format!("still at {step}"), self.take(step, plan)).await;
            if let Err(error) = taken {
                return Err(self.after_failure(plan, index, error).await);
            }
            let done = rule::made_final(plan, index);
            self.drop_restores(|restore| done.iter().any(|step| rule::takes_up(step, restore)))
                .await?;
        }
        self.end().await
    }

    async fn take(&self, step: &Step<'_>, plan: &Plan<'_>) -> Result<()> {
        let left_out = &plan.left_out;
        match step {
            Step::Hosts(change) => self.change_hosts(change, left_out).await,
            Step::Workload(change) => {
                say::step(format_args!("changing {}", change.workload.name));
                self.write(&change.workload, &change.write).await?;
                let expected = Expectation { may_wait_for_room: !change.was_well, left_out };
                self.cluster.await_rollout(&change.workload, expected).await
            }
            Step::Fetch(fetching) => self.fetch(fetching, left_out).await,
            Step::Agents { hosts, build, program } => {
                self.replace_agents(hosts, build, program).await
            }
            Step::Reboot(reboots) => self.reboot(reboots).await,
            Step::Gate(gate) => {
                say::step(gate.phase);
                let check = async || {
                    let current = self.cluster.published().await?.spec.revision;
                    gate.check_hosts(&self.cluster.hosts().await?, &current)
                };
                self.deadline().gently("the hosts", check).await?;
                self.cluster.perform(&Task::PassGate(gate)).await
            }
            Step::HoldKubelets(version) => {
                self.note(|journal| journal.kubelets_held_behind.clone_from(version)).await
            }
            Step::Task(task) => self.cluster.perform(task).await,
        }
    }

    async fn after_failure(
        &self,
        plan: &Plan<'_>,
        index: usize,
        error: anyhow::Error,
    ) -> anyhow::Error {
        let step = &plan.steps[index];
        match rule::after_failure(step, &error) {
            OnFailure::Undo => {
                let cause = describe(&error);
                say::step(format_args!("undoing {step}, because {cause}"));
                self.undo(&step.to_string(), &cause).await
            }
            OnFailure::Pause => {
                let hint =
                    hint_of(&error).unwrap_or("remove that cause, and run the command again");
                problem!("{step} is paused: {}", describe(&error); "{hint}")
            }
            OnFailure::Stop => {
                let taken = &plan.steps[..=index];
                let is_unchanged = taken.iter().all(|step| matches!(step.undo(), Undo::Needless));
                // A rollout that an earlier run left unfinished must stay in the journal.
                let is_over = |rollout: Rollout| rollout.restores.is_empty() && !is_unchanged;
                let may_end = self.unfinished().is_none_or(is_over);
                if may_end && let Err(unended) = self.end().await {
                    say::warning(describe(&unended));
                }
                if is_unchanged { error.context("nothing was changed") } else { error }
            }
        }
    }

    /// Undoes every step that is not final, the last first. The returned error says how that went.
    async fn undo(&self, step: &str, cause: &str) -> anyhow::Error {
        let all = async {
            let turn_back = |rollout: &mut Rollout| rollout.failure = Some(cause.into());
            self.note(|journal| journal.unfinished.iter_mut().for_each(turn_back)).await?;
            let mut unwell = None;
            while let Some(restore) =
                self.unfinished().and_then(|mut rollout| rollout.restores.pop())
            {
                unwell = unwell.or(self.put_back(&restore).await?);
            }
            self.end().await.map(|()| unwell)
        };
        match all.await {
            Ok(None) => Undone::because(step, cause),
            Ok(Some(unwell)) => {
                problem!("{step} has failed, because {cause}; {unwell}"; "{RETRY_HINT}")
            }
            Err(error) => {
                self.left_unfinished(error.context(format!("{step} has failed, because {cause}")))
            }
        }
    }

    /// Undoes one step. Returns what is still wrong afterwards, if trying again would not fix it.
    async fn put_back(&self, restore: &Restore) -> Result<Option<String>> {
        let left_out = &self.unfinished().map(|rollout| rollout.left_out).unwrap_or_default();
        let subject = restore.subject();
        let (checked, was_well) = match restore {
            Restore::Hosts { .. } => (self.take_hosts_back(subject, left_out).await, true),
            Restore::Workload { workload, write, was_well } => {
                say::step(format_args!("putting {subject} back"));
                self.write(workload, write).await?;
                let expected = Expectation { may_wait_for_room: !was_well, left_out };
                (self.cluster.await_rollout(workload, expected).await, *was_well)
            }
        };
        let unwell = match checked {
            Ok(()) => None,
            Err(error) if was_well && !error.is::<Failed>() => return Err(error),
            Err(error) => Some(format!("{subject} was put back, but {}", describe(&error))),
        };
        self.drop_restores(|other| other == restore).await?;
        Ok(unwell)
    }

    async fn write(&self, workload: &Workload, write: &Write) -> Result<()> {
        let once = async || {
            let version = self.cluster.version_of(workload).await?;
            self.check_is_holder().await?;
            self.cluster.write(workload, write, version.as_deref()).await
        };
        self.deadline().until(&workload.name, once).await
    }

    /// Removes the rollout's orders, cordons, uploads and journal entry.
    async fn end(&self) -> Result<()> {
        self.release_hosts().await?;
        for blob in self.journal().blobs {
            let discard = async || {
                let is_in_use = self.cluster.published().await?.spec.sealed == blob;
                self.check_is_holder().await?;
                if is_in_use { Ok(()) } else { self.cluster.discard(&blob).await }
            };
            self.deadline().until("the removal of an upload", discard).await?;
        }
        self.note(|journal| (journal.unfinished, journal.blobs) = (None, Vec::new())).await
    }

    fn left_unfinished(&self, error: anyhow::Error) -> anyhow::Error {
        let Some(rollout) = self.unfinished() else { return error };
        Problem { cause: format!("{}\n  {rollout}", describe(&error)), hint: rollout.way_on() }
            .into()
    }

    fn unfinished(&self) -> Option<Rollout> {
        self.journal.borrow().unfinished.clone()
    }

    async fn drop_restores(&self, is_done: impl Fn(&Restore) -> bool) -> Result<()> {
        let drop = |rollout: &mut Rollout| rollout.restores.retain(|restore| !is_done(restore));
        self.note(|journal| journal.unfinished.iter_mut().for_each(drop)).await
    }

    /// Puts this holder's name in the journal, which stops any earlier holder at its next write.
    async fn sign(&self, holder: &str) -> Result<()> {
        let sign = async || {
            let journal = Journal { holder: holder.into(), ..self.cluster.journal().await? };
            self.cluster.save_journal(&journal).await.map(|()| journal)
        };
        self.journal.replace(self.deadline().until("the journal", sign).await?);
        Ok(())
    }

    /// Changes the journal by compare-and-swap. Even with no change, it checks who holds the lock.
    pub(super) async fn note(&self, change: impl FnOnce(&mut Journal)) -> Result<()> {
        let mut next = self.journal();
        change(&mut next);
        let save = async || {
            let stored = self.check_is_holder().await?;
            next.version.clone_from(&stored.version);
            if next == stored { Ok(()) } else { self.cluster.save_journal(&next).await }
        };
        self.deadline().until("the journal", save).await?;
        self.journal.replace(next);
        Ok(())
    }

    /// Never returns if the lock was lost. Call it between reading an object and writing to that version,
    /// so that a former holder cannot overwrite its successor's work.
    pub(super) async fn check_is_holder(&self) -> Result<Journal> {
        let stored = self.cluster.journal().await.context("cannot read the journal")?;
        if stored.holder != self.journal.borrow().holder {
            self.ousted.notify_one();
            std::future::pending::<()>().await;
        }
        Ok(stored)
    }

    pub(super) fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }
}

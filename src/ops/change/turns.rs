//! Takes a revision through the hosts, each in its turn, and then makes it the cluster's.
//!
//! All of its state is in the hosts' records. A host that is off follows the cluster's revision later.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail};
use futures::future::join_all;
use kube::Client;

use super::fleet::{self, Host};
use super::{Failed, drain, printable};
use crate::cluster::published::{self, Published, PublishedSpec};
use crate::cluster::turn::{HostSettings, Progress, State, Turn};
use crate::revision::Revision;
use crate::util::error::{Hint, describe, problem};
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::Deadline;
use crate::util::{random, say};

const LARGEST_BATCH: usize = 50;

pub struct Turns<'a> {
    pub client: &'a Client,
    /// For each host.
    pub timeout: Span,
    pub force: bool,
}

/// Picks the answer to an order out of what a host says.
pub type Answer = fn(&HostSettings) -> &Option<Progress>;

impl Turns<'_> {
    /// `what` is the subject of the change. Without its private part, `revision` keeps the cluster's.
    pub async fn roll(&self, what: &str, revision: &Revision) -> Result<()> {
        let current = self.current().await?.spec;
        let mut next = PublishedSpec { revision: revision.public(), ..current.clone() };
        if revision.private_digest != current.revision.private_digest {
            let seal = async || PublishedSpec::seal(self.client, revision).await;
            next = self.deadline().until("sealing the revision", seal).await?;
        }
        next.revision.number = current.revision.number;
        match self.visit(what, &next, self.force).await {
            Ok(()) => self.commit(next).await,
            // Once the control plane has the new version, a kubelet that has proved itself stays.
            Err(error)
                if error.is::<Failed>()
                    && revision.kubelet_release == current.revision.kubelet_release =>
            {
                let cause = describe(&error);
                say::step(format_args!("undoing the change of {what}, because {cause}"));
                let undone =
                    self.visit(&format!("{what} back"), &self.current().await?.spec, false).await;
                undone.with_context(|| format!("{cause}; the undo is unfinished"))?;
                self.end_turns().await?;
                Err(
                    problem!("the change of {what} was undone, because {cause}"; "correct that, and run the command again"),
                )
            }
            Err(error) => Err(error)
                .with_context(|| format!("the change of {what} is paused"))
                .hint("remove that cause, and run the command again"),
        }
    }

    /// Has each host that is there run the cluster's revision, and takes back any other turn.
    pub async fn conclude(&self, what: &str) -> Result<()> {
        self.roll(what, &self.current().await?.spec.revision).await
    }

    pub async fn current(&self) -> Result<Published> {
        let fetch = async || Published::fetch(self.client).await?.context("the cluster has none");
        self.deadline().until("the revision", fetch).await
    }

    pub async fn fleet(&self) -> Result<Vec<Host>> {
        self.deadline().gently("the list of hosts", async || fleet::list(self.client).await).await
    }

    async fn visit(&self, what: &str, spec: &PublishedSpec, force: bool) -> Result<()> {
        let mut visited = BTreeSet::new();
        loop {
            let fleet = self.fleet().await?;
            let is_due = |it: &&Host| !it.runs(&spec.revision) || (force && it.is_edited());
            let due = fleet
                .iter()
                .filter(|it| it.can_change() && !visited.contains(&it.name))
                .filter(is_due);
            let batch = next_batch(due.collect(), &visited, &fleet);
            if batch.is_empty() {
                return Ok(());
            }
            say::step(format_args!(
                "changing {what} on {}",
                join(batch.iter().map(|it| &it.name), ", ")
            ));
            visited.extend(batch.iter().map(|it| it.name.clone()));
            let turn = Turn { id: random::hex::<8>()?, spec: spec.clone(), force };
            self.give(&batch, &turn).await?;
        }
    }

    async fn give(&self, batch: &[&Host], turn: &Turn) -> Result<()> {
        let release = turn.spec.revision.kubelet_release.as_ref();
        let is_drained = |it: &&&Host| release.is_some_and(|to| drain::is_needed(it, &to.version));
        let drained: Vec<_> = batch.iter().filter(is_drained).map(|it| &it.name).collect();
        let each = async {
            let drains = drained.iter().map(|node| drain::run(self.client, node, self.deadline()));
            join_all(drains).await.into_iter().collect::<Result<()>>()?;
            for host in batch {
                fleet::order(self.client, &host.name, "turn", Some(turn), self.deadline()).await?;
            }
            self.await_answers(batch, &turn.id, |it| &it.turn).await
        };
        let outcome = each.await;
        if !drained.is_empty() {
            drain::uncordon(self.client, self.deadline()).await?;
        }
        outcome
    }

    /// Until each has done as it was told, or has turned out to be off.
    pub async fn await_answers(&self, hosts: &[&Host], id: &str, answer: Answer) -> Result<()> {
        let check = async || {
            let fleet = fleet::list(self.client).await?;
            let asked = fleet.iter().filter(|now| hosts.iter().any(|it| it.name == now.name));
            // Those that are still at work end first, so that an undo meets none halfway.
            let outcomes =
                asked.map(|host| outcome(host, id, answer)).collect::<Result<Vec<_>>>()?;
            Ok(outcomes.into_iter().collect::<Result<()>>())
        };
        self.deadline().gently("the change", check).await?
    }

    async fn commit(&self, mut next: PublishedSpec) -> Result<()> {
        let sealed = next.sealed.clone();
        let commit = async || {
            let before = Published::fetch(self.client).await?;
            // A host that has joined meanwhile had it sealed anew.
            let same = before
                .as_ref()
                .filter(|it| it.spec.revision.private_digest == next.revision.private_digest);
            if let Some(same) = same {
                next = PublishedSpec { revision: next.revision.clone(), ..same.spec.clone() };
            }
            if before.as_ref().is_some_and(|it| it.spec == next) {
                return Ok(());
            }
            published::invite(self.client, &next.revision).await?;
            next.commit(self.client, before.as_ref()).await.map(drop)
        };
        self.deadline().until("publishing the revision", commit).await?;
        self.end_turns().await?;
        if sealed == self.current().await?.spec.sealed {
            Ok(())
        } else {
            sealed.delete(self.client).await
        }
    }

    /// Each host then follows the cluster's revision again.
    async fn end_turns(&self) -> Result<()> {
        let mut unused = Vec::new();
        let in_use = self.current().await?.spec.sealed;
        for host in self.fleet().await? {
            if let Some(turn) = host.orders.turn {
                fleet::order(self.client, &host.name, "turn", None::<Turn>, self.deadline())
                    .await?;
                if turn.spec.sealed != in_use && !unused.contains(&turn.spec.sealed) {
                    unused.push(turn.spec.sealed);
                }
            }
        }
        for sealed in unused {
            sealed.delete(self.client).await?;
        }
        drain::uncordon(self.client, self.deadline()).await
    }

    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }
}

/// One that a killed command left at work, a control-plane host with etcd's leader last, one
/// worker, and then a tenth of the workers.
fn next_batch<'a>(
    mut due: Vec<&'a Host>,
    visited: &BTreeSet<String>,
    fleet: &[Host],
) -> Vec<&'a Host> {
    due.sort_by_key(|it| (!it.on_control_plane, it.orders.turn.is_none(), it.leads_etcd, &it.name));
    let workers = || fleet.iter().filter(|it| !it.on_control_plane);
    let is_tried = workers().any(|it| visited.contains(&it.name));
    let is_alone = due.first().is_some_and(|it| it.on_control_plane) || !is_tried;
    due.truncate(if is_alone { 1 } else { (workers().count() / 10).clamp(1, LARGEST_BATCH) });
    due
}

/// An error while the host is still at it; then how it went.
fn outcome(host: &Host, id: &str, answer: Answer) -> Result<Result<()>> {
    let name = &host.name;
    let progress = host.settings.as_ref().and_then(|it| answer(it).as_ref());
    match progress.filter(|it| it.id == id).map(|it| &it.state) {
        Some(State::Done) => Ok(Ok(())),
        Some(State::Failed(cause)) => {
            Ok(Err(Failed(format!("on {name}, {}", printable(cause))).into()))
        }
        // It may be this very change that has brought it down.
        Some(State::Working(_)) if !host.agent_reports && !host.on_control_plane => {
            Ok(Err(anyhow!("{name} has stopped reporting")))
        }
        Some(State::Working(on)) => bail!("{name}: {}", printable(on)),
        None if host.can_change() => bail!("{name} has not begun"),
        None => {
            host.warning().into_iter().for_each(say::warning);
            Ok(Ok(()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(name: String, on_control_plane: bool) -> Host {
        let settings = Some(HostSettings::default());
        Host {
            name,
            on_control_plane,
            agent_reports: true,
            kubelet_reports: true,
            settings,
            ..Host::default()
        }
    }

    #[test]
    fn the_control_plane_goes_singly_with_the_leader_last_and_workers_in_tenths_after_a_first() {
        let mut fleet: Vec<_> =
            (0..33).map(|number| host(format!("{number:02}"), number >= 30)).collect();
        fleet[30].leads_etcd = true;
        let mut visited = BTreeSet::new();
        let mut batches = Vec::new();
        for _ in 0..6 {
            let due = fleet.iter().filter(|it| !visited.contains(&it.name)).collect();
            let names: Vec<_> =
                next_batch(due, &visited, &fleet).iter().map(|it| it.name.clone()).collect();
            batches.push(names.join(" "));
            visited.extend(names);
        }
        assert_eq!(batches, ["31", "32", "30", "00", "01 02 03", "04 05 06"]);
    }

    #[test]
    fn a_worker_that_was_off_is_passed_over_and_one_that_dies_in_its_turn_pauses_the_rest() {
        let judge = |state: Option<State>, agent_reports| {
            let turn = state.map(|state| Progress { id: "a".into(), state });
            let settings = Some(HostSettings { turn, ..HostSettings::default() });
            let host = Host { agent_reports, settings, ..host("w".into(), false) };
            match outcome(&host, "a", |it| &it.turn) {
                Err(_) => "waits",
                Ok(Ok(())) => "goes on",
                Ok(Err(error)) if error.is::<Failed>() => "undoes",
                Ok(Err(_)) => "pauses",
            }
        };
        let working = || Some(State::Working(String::new()));
        assert_eq!([judge(None, true), judge(working(), true)], ["waits"; 2]);
        assert_eq!([judge(None, false), judge(Some(State::Done), true)], ["goes on"; 2]);
        assert_eq!(judge(working(), false), "pauses");
        assert_eq!(judge(Some(State::Failed(String::new())), true), "undoes");
    }
}

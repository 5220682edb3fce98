//! The steps that agents carry out: each finds an order in its Host's spec, and answers in the status.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail, ensure};
use futures::future::try_join_all;

use super::cluster::Sealed;
use super::fleet::{self, FleetHost};
use super::{ClusterApi, Fetching, HostsChange, Runner};
use crate::cluster::blob::Blob;
use crate::cluster::published::RevisionSpec;
use crate::cluster::record::{Order, Update};
use crate::cluster::turn::{Fetch, OrderState, Turn};
use crate::config::programs::releases;
use crate::host::agent::Build;
use crate::host::prepare::KubeletRelease;
use crate::util::error::{Hint, Problems};
use crate::util::text::{join, some_of};
use crate::util::wait::Failed;
use crate::util::{random, say};

/// So that the mirror is not swamped.
const DOWNLOADS_AT_ONCE: usize = 50;

pub(super) type Names = BTreeSet<String>;

impl<C: ClusterApi> Runner<'_, C> {
    pub(super) async fn change_hosts(&self, change: &HostsChange, left_out: &Names) -> Result<()> {
        let current = self.current().await?;
        let seal = async || self.cluster.seal(&change.revision, &current).await;
        let Sealed { spec, content } = self.deadline().until("sealing the revision", seal).await?;
        if let Some(content) = content {
            self.note(|journal| journal.blobs.push(current.sealed.clone())).await?;
            self.upload("the revision", &content).await?;
        }
        let mut left_out = left_out.clone();
        if change.skips_workers {
            let workers =
                self.fleet(&left_out).await?.into_iter().filter(|host| !host.on_control_plane);
            left_out.extend(workers.map(|worker| worker.name));
        }
        self.take_turns(change.subject, &spec, change.force, &left_out).await?;
        let publish = async || {
            let before = self.cluster.published().await?;
            self.check_is_holder().await?;
            self.cluster.publish(&spec, &before).await
        };
        self.deadline().until("publishing the revision", publish).await?;
        self.release_hosts().await
    }

    pub(super) async fn take_hosts_back(&self, subject: &str, left_out: &Names) -> Result<()> {
        self.take_turns(&format!("{subject} back"), &self.current().await?, false, left_out).await
    }

    async fn current(&self) -> Result<RevisionSpec> {
        Ok(self
            .deadline()
            .until("the revision", async || self.cluster.published().await)
            .await?
            .spec)
    }

    /// Gives turns until every reachable host runs `spec`. A host that is off catches up later.
    async fn take_turns(
        &self,
        subject: &str,
        spec: &RevisionSpec,
        force: bool,
        left_out: &Names,
    ) -> Result<()> {
        let mut visited = Names::new();
        loop {
            let fleet = self.fleet(left_out).await?;
            let batch = fleet::next_batch(&fleet, &visited, &spec.revision, force);
            if batch.is_empty() {
                return Ok(());
            }
            let names: Names = batch.iter().map(|host| host.name.clone()).collect();
            say::step(format_args!("changing {subject} on {}", join(&names, ", ")));
            let release = spec.revision.kubelet_release.as_ref();
            let mut drained = batch.clone();
            drained.retain(|host| release.is_some_and(|to| host.needs_drain(&to.version)));
            let turn = Turn { id: random::hex::<8>()?, spec: spec.clone(), force };
            let change = async {
                try_join_all(drained.iter().map(|host| self.drain(host))).await?;
                self.ask(&names, &Order::Turn(Box::new(turn))).await
            };
            let outcome = change.await;
            let uncordon = async |host: &FleetHost| self.cluster.uncordon(host).await;
            let is_cordoned = |host: &FleetHost| host.is_cordoned_by_us;
            outcome
                .and(self.for_each_host("uncordoning the nodes", is_cordoned, uncordon).await)?;
            visited.extend(names);
        }
    }

    pub(super) async fn drain(&self, host: &FleetHost) -> Result<()> {
        say::step(format_args!("draining {}", host.name));
        let what = format!("the drain of {}", host.name);
        self.deadline().gently(&what, async || self.cluster.drain(host).await).await
    }

    pub(super) async fn fetch(&self, fetching: &Fetching, left_out: &Names) -> Result<()> {
        let mut behind = self.fleet(left_out).await?;
        behind.retain(|host| host.can_change() && fetching.hosts.contains(&host.name));
        let Fetching { kubelet, supply, .. } = fetching.clone();
        let programs =
            kubelet.iter().map(KubeletRelease::release).chain(releases(&supply.upgraded_to));
        let what = some_of(programs).unwrap_or("the images".into());
        say::step(format_args!("downloading {what} on {} hosts", behind.len()));
        let order = Order::Fetch(Fetch { id: random::hex::<8>()?, release: kubelet, supply });
        for hosts in behind.chunks(DOWNLOADS_AT_ONCE) {
            let asked =
                self.ask(&hosts.iter().map(|host| host.name.clone()).collect(), &order).await;
            asked.hint("check --mirror and the checksums, and that the hosts reach that server")?;
        }
        Ok(())
    }

    pub(super) async fn replace_agents(
        &self,
        hosts: &[String],
        build: &Build,
        program: &[u8],
    ) -> Result<()> {
        say::step("sending this program to the cluster");
        self.upload("this program", program).await?;
        let update =
            Update { id: random::hex::<8>()?, build: build.clone(), program: Blob::of(program) };
        let order = Order::Update(update);
        for host in hosts {
            let asked = self.ask(&[host.clone()].into(), &order).await;
            asked.hint("see `journalctl -u bootkube-agent` there; a build by hack/release runs on any host")?;
            say::step(format_args!("{host} runs the agent {}", build.version));
        }
        Ok(())
    }

    async fn upload(&self, what: &str, content: &[u8]) -> Result<()> {
        self.note(|journal| journal.blobs.push(Blob::of(content))).await?;
        let what = format!("the upload of {what}");
        self.deadline().patiently(&what, async || self.cluster.upload(content).await).await
    }

    /// Gives these hosts an order, and waits until each has answered or has turned out to be off.
    async fn ask(&self, names: &Names, order: &Order) -> Result<()> {
        let lacks_order = |host: &FleetHost| names.contains(&host.name) && !host.orders.has(order);
        let give = async |host: &FleetHost| self.cluster.order(host, order).await;
        self.for_each_host("the Host objects", lacks_order, give).await?;

        let all_have_ended = async || {
            let mut asked = self.cluster.hosts().await?;
            asked.retain(|host| names.contains(&host.name));
            // Wait for the hosts that are still at work, so that an undo finds none halfway.
            asked.iter().map(|host| answer(host, order)).collect::<Result<Vec<_>>>()
        };
        let answers = self.deadline().gently("the change", all_have_ended).await?;
        answers.into_iter().find_map(|answer| answer.0).map_or(Ok(()), Err)
    }

    /// Withdraws all orders and cordons, so that each host follows the cluster's revision again.
    pub(super) async fn release_hosts(&self) -> Result<()> {
        self.release(|_| true).await
    }

    /// Withdraws all orders, and the cordons of the hosts that `may_take_pods`.
    pub(super) async fn release(&self, may_take_pods: impl Fn(&FleetHost) -> bool) -> Result<()> {
        let is_held = |host: &FleetHost| {
            host.orders.has_any() || (host.is_cordoned_by_us && may_take_pods(host))
        };
        self.for_each_host("the Host objects", is_held, async |host| {
            self.cluster.withdraw_orders(host).await?;
            if may_take_pods(host) { self.cluster.uncordon(host).await } else { Ok(()) }
        })
        .await
    }

    /// Calls `write` for each host that is due. The lock is checked between reading the Hosts and writing.
    pub(super) async fn for_each_host(
        &self,
        what: &str,
        is_due: impl Fn(&FleetHost) -> bool,
        write: impl AsyncFn(&FleetHost) -> Result<()>,
    ) -> Result<()> {
        let once = async || {
            let mut due = self.cluster.hosts().await?;
            due.retain(&is_due);
            self.check_is_holder().await?;
            let mut failures = Problems::default();
            for host in &due {
                failures.check(write(host).await);
            }
            failures.finish()
        };
        self.deadline().until(what, once).await
    }

    pub(super) async fn fleet(&self, left_out: &Names) -> Result<Vec<FleetHost>> {
        let mut all = self
            .deadline()
            .gently("the list of hosts", async || self.cluster.hosts().await)
            .await?;
        all.retain(|host| !left_out.contains(&host.name));
        Ok(all)
    }
}

/// How an order ended on one host: `Some` holds its error.
struct Answer(Option<anyhow::Error>);

/// Fails while the host is still at work.
fn answer(host: &FleetHost, order: &Order) -> Result<Answer> {
    let name = &host.name;
    // An agent that is being replaced is silent for a moment.
    let is_gone =
        !host.agent_reports && !host.on_control_plane && !matches!(order, Order::Update(_));
    match host.progress_of(order) {
        Some(OrderState::Done) => Ok(Answer(None)),
        Some(OrderState::Failed(cause)) => {
            Ok(Answer(Some(Failed(format!("on {name}, {cause}")).into())))
        }
        // This very change may have brought the worker down.
        Some(OrderState::Working(_)) if is_gone => {
            Ok(Answer(Some(anyhow!("{name} has stopped reporting"))))
        }
        Some(OrderState::Working(on)) => bail!("{name}: {on}"),
        None => {
            ensure!(!host.can_change(), "{name} has not begun");
            host.warning().into_iter().for_each(say::warning);
            Ok(Answer(None))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::turn::{HostSettings, Progress};

    #[test]
    fn a_worker_that_was_off_is_passed_over_and_one_that_dies_at_work_pauses_the_rest() {
        let release =
            KubeletRelease { version: "1.34.3".parse().unwrap(), mirror: None, sha256: None };
        let order = Order::Fetch(Fetch {
            id: "a".into(),
            release: Some(release),
            supply: Default::default(),
        });
        let judge = |state: Option<OrderState>, agent_reports| {
            let fetch = state.map(|state| Progress { id: "a".into(), state });
            let settings = Some(HostSettings { fetch, ..HostSettings::default() });
            let host = FleetHost {
                agent_reports,
                kubelet_reports: true,
                settings,
                ..FleetHost::default()
            };
            match answer(&host, &order) {
                Err(_) => "waits",
                Ok(Answer(None)) => "goes on",
                Ok(Answer(Some(error))) if error.is::<Failed>() => "undoes",
                Ok(_) => "pauses",
            }
        };
        let working = || Some(OrderState::Working(String::new()));
        assert_eq!([judge(None, true), judge(working(), true)], ["waits"; 2]);
        assert_eq!([judge(None, false), judge(Some(OrderState::Done), true)], ["goes on"; 2]);
        assert_eq!(judge(working(), false), "pauses");
        assert_eq!(judge(Some(OrderState::Failed(String::new())), true), "undoes");
    }
}

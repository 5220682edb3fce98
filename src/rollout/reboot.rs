//! The step that reboots hosts: which go next, and what each is taken through.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;

use super::fleet::{self, FleetHost};
use super::hosts::Names;
use super::{ClusterApi, Runner, Task};
use crate::cluster::record::Order;
use crate::etcd::members;
use crate::util::error::{Hint, describe, refuse};
use crate::util::say;
use crate::util::text::join;

/// The boot that is to end, by host. A host that reports another one has been rebooted.
pub type Boots = BTreeMap<String, String>;

pub struct Reboots {
    pub boots: Boots,
    /// The host on which the command runs. The command ends with that host's boot, so it goes last.
    pub own_host: Option<String>,
}

impl Reboots {
    /// First come the hosts that an earlier run has left on their way. Then control-plane hosts go one
    /// at a time, with etcd's leader last; then one worker, and then a tenth of them at a time.
    pub fn next_batch<'a>(&self, fleet: &'a [FleetHost], finished: &Names) -> Vec<&'a FleetHost> {
        let listed = fleet.iter().filter(|host| self.boots.contains_key(&host.name));
        let left = listed.filter(|host| !finished.contains(&host.name));
        let (mut due, begun): (Vec<_>, Vec<_>) = left.partition(|host| self.is_due(host));
        if !begun.is_empty() {
            return begun;
        }
        let is_own = |host: &FleetHost| self.own_host.as_ref() == Some(&host.name);
        due.sort_by_key(|host| {
            (
                is_own(host),
                !host.on_control_plane,
                host.trouble.is_none(),
                host.leads_etcd,
                &host.name,
            )
        });
        let is_tried =
            fleet.iter().any(|host| !host.on_control_plane && finished.contains(&host.name));
        let together =
            due.iter().take_while(|host| is_tried && !host.on_control_plane && !is_own(host));
        due.truncate(together.count().clamp(1, fleet::workers_at_once(fleet)));
        due
    }

    fn has_rebooted(&self, host: &FleetHost) -> bool {
        self.boots.get(&host.name) != Some(&host.boot)
    }

    fn is_due(&self, host: &FleetHost) -> bool {
        host.agent_reports && !self.has_rebooted(host) && !is_ordered(host)
    }

    /// Fails while the host is on its way.
    fn check_is_still(&self, host: &FleetHost) -> Result<()> {
        let name = &host.name;
        ensure!(host.agent_reports, "{name} does not report");
        match &host.trouble {
            Some(trouble) if !self.is_due(host) => bail!("{name}: {trouble}"),
            _ => ensure!(!is_ordered(host), "{name} has not reported from a new boot"),
        }
        Ok(())
    }
}

fn is_ordered(host: &FleetHost) -> bool {
    host.orders.reboot.as_ref() == Some(&host.boot)
}

/// Refuses to take a control-plane host away from a quorum that needs it.
pub fn check_can_spare(fleet: &[FleetHost], host: &FleetHost) -> Result<()> {
    let others = || fleet.iter().filter(|other| other.on_control_plane && other.name != host.name);
    let is_unwell =
        |other: &&FleetHost| !other.agent_reports || other.trouble.is_some() || is_ordered(other);
    let unwell: Vec<_> = others().filter(is_unwell).map(|other| &other.name).collect();
    if host.on_control_plane
        && !members::may_rest(others().count() - unwell.len(), others().count() + 1)
    {
        refuse!(
            "the control plane cannot spare {}, as {} is not well", host.name, join(unwell, " and ");
            "see `bootkube status`, and mend or remove that host first"
        );
    }
    Ok(())
}

impl<C: ClusterApi> Runner<'_, C> {
    pub(super) async fn reboot(&self, reboots: &Reboots) -> Result<()> {
        let mut finished = Names::new();
        loop {
            let fleet = self.fleet(&Names::new()).await?;
            let batch = reboots.next_batch(&fleet, &finished);
            if batch.is_empty() {
                return Ok(());
            }
            let names: Names = batch.iter().map(|host| host.name.clone()).collect();
            let outcome = async {
                if batch.iter().all(|host| reboots.is_due(host)) {
                    // Pods that have nowhere to go are better left to the kubelet's shutdown.
                    self.send_off(&batch, fleet.len() > 1).await?;
                }
                self.await_return(reboots, &names).await
            };
            let outcome = outcome.await;
            // A host that has not come back well keeps its cordon, but no order waits for a later day.
            let released = self
                .release(|host| {
                    outcome.is_ok() || reboots.is_due(host) || !names.contains(&host.name)
                })
                .await;
            match (outcome, released) {
                (Err(error), Err(unreleased)) => {
                    say::warning(describe(&unreleased));
                    return Err(error);
                }
                (outcome, released) => finished.extend(released.and(outcome)?),
            }
        }
    }

    async fn send_off(&self, batch: &[&FleetHost], drains: bool) -> Result<()> {
        let can_be_spared = async || {
            let fleet = self.cluster.hosts().await?;
            batch.iter().try_for_each(|host| check_can_spare(&fleet, host))
        };
        self.deadline().gently("the other hosts", can_be_spared).await?;
        try_join_all(batch.iter().filter(|_| drains).map(|host| self.drain(host))).await?;
        // A drain may take minutes.
        self.deadline().gently("the other hosts", can_be_spared).await?;
        say::step(format_args!("rebooting {}", join(batch.iter().map(|host| &host.name), ", ")));
        let lacks_order = |host: &FleetHost| {
            !is_ordered(host)
                && batch.iter().any(|due| (&due.name, &due.boot) == (&host.name, &host.boot))
        };
        let give = async |host: &FleetHost| {
            self.cluster.order(host, &Order::Reboot(host.boot.clone())).await
        };
        self.for_each_host("the Host objects", lacks_order, give).await
    }

    /// Returns the hosts that are well in a new boot. The others were only silent for a while.
    async fn await_return(&self, reboots: &Reboots, names: &Names) -> Result<Vec<String>> {
        let are_back = async || {
            let mut hosts = self.cluster.hosts().await?;
            hosts.retain(|host| names.contains(&host.name));
            hosts.iter().try_for_each(|host| reboots.check_is_still(host))?;
            hosts.retain(|host| reboots.has_rebooted(host));
            let back: Vec<_> = hosts.into_iter().map(|host| host.name).collect();
            self.cluster.perform(&Task::CheckNodePods(&back)).await.map(|()| back)
        };
        let hinted = async || {
            are_back().await.hint("bring that host back, or remove it, and run the command again; no host reboots twice")
        };
        let back = self.deadline().gently("the reboot", hinted).await?;
        back.iter().for_each(|name| say::step(format_args!("{name} has rebooted, and is well")));
        Ok(back)
    }

    /// A `reboot` that was killed may have left an order, and no other change may begin beside that.
    pub(super) async fn await_ordered_reboots(&self) -> Result<()> {
        let have_happened = async || {
            let fleet = self.cluster.hosts().await?;
            let will_go = |host: &&FleetHost| {
                is_ordered(host) && host.agent_reports && check_can_spare(&fleet, host).is_ok()
            };
            fleet.iter().find(will_go).map_or(Ok(()), |host| bail!("{} is rebooting", host.name))
        };
        self.deadline().gently("an earlier `bootkube reboot`", have_happened).await?;
        self.release_hosts().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fleet(control_plane: u32, workers: u32) -> (Vec<FleetHost>, Reboots) {
        let host = |number| FleetHost {
            name: format!("{number:02}"),
            on_control_plane: number < control_plane,
            leads_etcd: number == 0,
            agent_reports: true,
            boot: "old".into(),
            ..FleetHost::default()
        };
        let fleet: Vec<_> = (0..control_plane + workers).map(host).collect();
        let boots = fleet.iter().map(|host| (host.name.clone(), host.boot.clone())).collect();
        (fleet, Reboots { boots, own_host: None })
    }

    fn batches(fleet: &[FleetHost], reboots: &Reboots) -> Vec<String> {
        let mut finished = Names::new();
        let next = || {
            let names =
                reboots.next_batch(fleet, &finished).into_iter().map(|host| host.name.clone());
            let names: Vec<_> = names.collect();
            finished.extend(names.clone());
            (!names.is_empty()).then(|| names.join(" "))
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn the_leader_ends_the_control_plane_and_the_commands_own_host_goes_last_of_all() {
        let (mut fleet, mut reboots) = fleet(3, 20);
        assert_eq!(batches(&fleet, &reboots)[..6], ["01", "02", "00", "03", "04 05", "06 07"]);

        reboots.own_host = Some("01".into());
        fleet[9].boot = "new".into();
        let batches = batches(&fleet, &reboots);
        assert_eq!(batches[..4], ["09", "02", "00", "03 04"]);
        assert_eq!(batches[batches.len() - 2..], ["22", "01"]);
    }

    #[test]
    fn a_host_goes_only_while_the_others_are_a_quorum_or_could_never_be_one() {
        let can_spare = |members, off: usize| {
            let (mut fleet, _) = fleet(members, 0);
            fleet.iter_mut().rev().take(off).for_each(|host| host.agent_reports = false);
            check_can_spare(&fleet, &fleet[0]).is_ok()
        };
        assert!(can_spare(1, 0) && can_spare(2, 0) && can_spare(3, 0) && can_spare(5, 1));
        assert!(!can_spare(2, 1) && !can_spare(3, 1) && !can_spare(5, 2));
    }
}

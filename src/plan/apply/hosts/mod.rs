//! Compares the list of hosts with the cluster's members, and with what was found on the machines.
//!
//! A machine is reset only if its own record names it, as an SSH target may lead to another by now.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::config::Endpoint;
use crate::config::hosts::ListedHost;
use crate::remote::{Installed, Silent, Survey};
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::applied::item;
use crate::rollout::live::{Difference, Origin};
use crate::rollout::membership::{Enrolment, Leaver, Newcomer};
use crate::util::error::{Problems, describe, problem, refuse};
use crate::util::layout::asset;
use crate::util::text::join;

/// A fifth of the time by which certificates are backdated.
const MAX_CLOCK_LEAD_SECONDS: u64 = 60;

/// By SSH target.
pub type Surveys = BTreeMap<String, Result<Survey>>;

#[derive(Debug, Default)]
pub struct HostChanges {
    pub newcomers: Vec<Newcomer>,
    /// The members whose machines were reinstalled. They go without `--prune`.
    pub replaced: Vec<Leaver>,
    /// The members that have left the list.
    pub leavers: Vec<Leaver>,
    /// The members whose Hosts name another pool or SSH target than the list does.
    pub enrolments: Vec<Enrolment>,
    /// The pool of each listed member, by its name.
    pub pools: BTreeMap<String, String>,
    /// The SSH target of each listed member, by its name.
    pub targets: BTreeMap<String, String>,
    /// The SSH targets of the control-plane hosts that are up and stay.
    pub helpers: Vec<String>,
    pub warnings: Vec<String>,
    /// Why a leaver cannot be removed.
    obstacles: Vec<String>,
}

/// What the machines are compared with.
pub struct KnownMembers<'a> {
    pub fleet: &'a [FleetHost],
    /// Whether that id is the cluster's.
    pub is_cluster: &'a dyn Fn(&str) -> bool,
}

/// The machines to log in to: all but the members that are up, and on record with the target that is listed.
pub fn to_survey<'a>(
    listed: &'a [ListedHost],
    fleet: &'a [FleetHost],
    prune: bool,
) -> Vec<&'a str> {
    let is_known = |entry: &&ListedHost| on_record(entry, fleet).is_some_and(is_up);
    let unknown = listed.iter().filter(|entry| !is_known(entry)).map(|entry| entry.ssh.as_str());
    let recorded = fleet.iter().filter_map(|host| host.orders.ssh.as_deref());
    let unlisted = recorded.filter(|ssh| listed.iter().all(|entry| entry.ssh != *ssh));
    let all: BTreeSet<_> =
        unknown.chain(unlisted.filter(|_| prune && !listed.is_empty())).collect();
    all.into_iter().collect()
}

impl HostChanges {
    /// Reports all that is wrong with the machines together. With no list, nothing changes.
    pub fn of(listed: &[ListedHost], members: &KnownMembers, mut surveys: Surveys) -> Result<Self> {
        let mut changes = Self::default();
        let mut problems = Problems::default();
        // By the name that each has or will have.
        let mut targets = BTreeMap::new();
        let mut machines = BTreeMap::new();
        for entry in listed {
            let survey = surveys.remove(&entry.ssh);
            if let Some(Ok(survey)) = &survey
                && let Some(other) = machines.insert(survey.identity.clone(), &entry.ssh)
            {
                problems
                    .0
                    .push(problem!("{other} and {} are one machine", entry.ssh; "keep one entry"));
            } else if let Some(name) = problems.check(changes.place(entry, survey, members))
                && let Some(other) = targets.insert(name.clone(), &entry.ssh)
            {
                problems.0.push(problem!("{other} and {} are both named {name}", entry.ssh; "give one of them a `name`"));
            }
        }
        problems.finish()?;
        let is_replaced = |name: &String| changes.replaced.iter().any(|old| old.name == *name);
        let mut unlisted: Vec<_> = members.fleet.iter().filter(|_| !listed.is_empty()).collect();
        unlisted.retain(|host| !targets.contains_key(&host.name) && !is_replaced(&host.name));
        for host in unlisted {
            if let Some(ssh) = &host.orders.ssh {
                changes.add_leaver(host, ssh, surveys.get(ssh), members);
            }
        }
        Ok(changes)
    }

    /// Returns the name that the entry's Node has, or will have.
    fn place(
        &mut self,
        entry: &ListedHost,
        survey: Option<Result<Survey>>,
        members: &KnownMembers,
    ) -> Result<String> {
        let KnownMembers { fleet, is_cluster } = members;
        let ssh = &entry.ssh;
        let recorded = on_record(entry, fleet);
        let survey = match (survey, recorded) {
            (Some(Ok(survey)), _) => survey,
            (None, Some(member)) => return self.keep(entry, member),
            (None, None) => refuse!("{ssh} has just left the cluster"; "run the command again"),
            (Some(Err(error)), _) => {
                let is_off = |host: &&FleetHost| {
                    error.is::<Silent>() && !is_up(host) && seems_to_be(entry, host)
                };
                let Some(member) = recorded.or(fleet.iter().find(is_off)) else {
                    return Err(error);
                };
                self.warnings.push(format!(
                    "{} stays a member, though {}",
                    member.name,
                    describe(&error)
                ));
                return if recorded.is_some() {
                    self.keep(entry, member)
                } else {
                    Ok(member.name.clone())
                };
            }
        };
        let name = match &survey.installed {
            None => entry.name.clone().unwrap_or(survey.hostname.clone()),
            Some(Installed { cluster, .. }) if !is_cluster(cluster) => refuse!(
                "{ssh} belongs to another cluster";
                "if it is this config's cluster, put its keys in place; otherwise run `bootkube reset` on that host"
            ),
            Some(Installed { name, is_finished: true, .. }) => match named(name, fleet) {
                Some(member) => return self.keep(entry, member),
                None => refuse!(
                    "{ssh} was installed as {name}, but the cluster has no such Node";
                    "run `bootkube reset --force` on that host, and this command again"
                ),
            },
            Some(earlier) => check_stays(entry, &earlier.name, earlier.on_control_plane)
                .map(|()| earlier.name.clone())?,
        };
        if !survey.installed.as_ref().is_some_and(|earlier| earlier.has_begun) {
            self.make_room(entry, &name, fleet)?;
        }
        if survey.clock_lead.unsigned_abs() > MAX_CLOCK_LEAD_SECONDS {
            let side = if survey.clock_lead > 0 { "ahead of" } else { "behind" };
            refuse!("the clock of {ssh} is {} s {side} this machine's", survey.clock_lead.unsigned_abs(); "set the wrong one, as with `timedatectl set-ntp true`");
        }
        if name.split('.').next() == Some("localhost") && entry.name.is_none() {
            refuse!("{ssh} is named {name}, which is not unique"; "give it a `name`");
        }
        self.newcomers.push(Newcomer {
            listed: entry.clone(),
            name: name.clone(),
            architecture: survey.architecture,
        });
        Ok(name)
    }

    fn keep(&mut self, entry: &ListedHost, member: &FleetHost) -> Result<String> {
        check_stays(entry, &member.name, member.on_control_plane)?;
        let (name, ssh) = (member.name.clone(), Some(entry.ssh.clone()));
        if member.orders.ssh != ssh || member.pool() != entry.pool() {
            self.enrolments.push(Enrolment { name: name.clone(), ssh, pool: entry.pool().into() });
        }
        self.targets.insert(name.clone(), entry.ssh.clone());
        self.pools.insert(name.clone(), entry.pool().into());
        self.helpers.extend((member.on_control_plane && is_up(member)).then(|| entry.ssh.clone()));
        Ok(name)
    }

    /// A blank machine takes the place of the member that had its SSH target, or its name.
    fn make_room(&mut self, entry: &ListedHost, name: &str, fleet: &[FleetHost]) -> Result<()> {
        let ssh = &entry.ssh;
        for old in
            fleet.iter().filter(|host| host.name == name || host.orders.ssh.as_ref() == Some(ssh))
        {
            let was_here = old.orders.ssh.as_ref() == Some(ssh);
            if old.agent_reports || (old.kubelet_reports && !was_here) {
                refuse!(
                    "{ssh} is blank, but the cluster's node {} is alive", old.name;
                    "give the entry another `name`; or, if you have just reinstalled that host, wait until its Node is NotReady"
                );
            }
            let (name, on_control_plane) = (old.name.clone(), old.on_control_plane);
            self.replaced.push(Leaver { name, ssh: ssh.clone(), on_control_plane, is_dead: true });
        }
        Ok(())
    }

    /// Only the very host is reset: its target may lead to another machine by now.
    fn add_leaver(
        &mut self,
        host: &FleetHost,
        ssh: &str,
        survey: Option<&Result<Survey>>,
        members: &KnownMembers,
    ) {
        let found = survey.and_then(|survey| survey.as_ref().ok());
        let is_it = |it: &Installed| it.name == host.name && (members.is_cluster)(&it.cluster);
        let is_there = found.is_some_and(|found| found.installed.iter().any(is_it));
        let was_reset = found.is_some_and(|found| found.installed.is_none());
        let is_dead = !is_there && !host.agent_reports && (was_reset || !host.kubelet_reports);
        if !is_there && !is_dead {
            let why = survey.and_then(|survey| survey.as_ref().err()).map(describe);
            let why = why.unwrap_or(format!("{ssh} leads to another machine"));
            self.obstacles.push(format!("{} is alive, and cannot be reset: {why}", host.name));
        }
        let (name, on_control_plane) = (host.name.clone(), host.on_control_plane);
        self.leavers.push(Leaver { name, ssh: ssh.into(), on_control_plane, is_dead });
    }

    /// The hosts that a run removes.
    pub fn leaving(&self, prune: bool) -> impl Iterator<Item = &Leaver> {
        self.replaced.iter().chain(self.leavers.iter().filter(move |_| prune))
    }

    /// Refuses what would cost etcd its quorum, or the cluster its endpoint.
    pub fn check(&self, prune: bool, fleet: &[FleetHost], endpoint: &Endpoint) -> Result<()> {
        if prune && let Some(obstacle) = self.obstacles.first() {
            refuse!("{obstacle}"; "make its login work, or run `bootkube reset` on it, or turn it off");
        }
        let leaves = |host: &&FleetHost| self.leaving(prune).any(|leaver| leaver.name == host.name);
        let (leaving, staying): (Vec<_>, Vec<_>) =
            fleet.iter().filter(|host| host.on_control_plane).partition(leaves);
        let joining: Vec<_> =
            self.newcomers.iter().filter(|new| new.listed.on_control_plane()).collect();
        let is_off = |host: &&&FleetHost| {
            !host.agent_reports && joining.iter().all(|new| new.name != host.name)
        };
        let off: Vec<_> = staying.iter().filter(is_off).map(|host| &host.name).collect();
        let cure = "bring that back, or take it out of `hosts` and give --prune";
        if let Some(new) = joining.first().filter(|_| !off.is_empty()) {
            refuse!("etcd takes no new member, such as {}, while {} is off", new.name, join(off, " and "); "{cure}");
        }
        if let Some(leaver) =
            leaving.first().filter(|_| !off.is_empty() && 2 * off.len() >= staying.len())
        {
            refuse!("without {}, etcd would lose its quorum, as {} is off", leaver.name, join(off, " and "); "{cure}");
        }
        let is_pruned =
            |host: &&&FleetHost| self.leavers.iter().any(|leaver| leaver.name == host.name);
        let is_endpoint = |host: &&&FleetHost| host.addresses.contains(&endpoint.host.to_string());
        if let Some(host) = leaving.iter().filter(is_pruned).find(is_endpoint) {
            refuse!("{} is the endpoint {endpoint}, which would go with it", host.name; "first apply another `api-servers`, or a `virtual-address`");
        }
        Ok(())
    }

    pub fn differences(&self, fleet: &[FleetHost]) -> Vec<Difference> {
        let text =
            |name: &str, ssh: &str, pool: &str| format!("node: {name}\nssh: {ssh}\npool: {pool}\n");
        let as_recorded = |name: &str| {
            let member = named(name, fleet);
            member.map(|it| text(name, it.orders.ssh.as_deref().unwrap_or("(none)"), it.pool()))
        };
        let difference = |ssh: &str, old: Option<String>, new: Option<String>, origin| Difference {
            subject: item::host_subject(ssh),
            source: asset::HOSTS.into(),
            old: old.unwrap_or_default().into(),
            new: new.unwrap_or_default().into(),
            origin,
        };
        let installed = self.newcomers.iter().map(|Newcomer { listed, name, .. }| {
            let replaced = self.replaced.iter().find(|old| old.ssh == listed.ssh);
            let origin = Origin::Blank { replaces: replaced.map(|old| old.name.clone()) };
            difference(&listed.ssh, None, Some(text(name, &listed.ssh, listed.pool())), origin)
        });
        let changed = self.enrolments.iter().map(|Enrolment { name, ssh, pool }| {
            let ssh = ssh.as_deref().unwrap_or_default();
            difference(ssh, as_recorded(name), Some(text(name, ssh, pool)), Origin::Assets)
        });
        let left = self
            .leavers
            .iter()
            .map(|it| difference(&it.ssh, as_recorded(&it.name), None, Origin::Unlisted));
        installed.chain(changed).chain(left).collect()
    }
}

fn check_stays(entry: &ListedHost, name: &str, on_control_plane: bool) -> Result<()> {
    let ssh = &entry.ssh;
    let cure = "take it out of `hosts` and apply with --prune, and then add it again";
    if on_control_plane != entry.on_control_plane() {
        refuse!("{ssh} cannot move into or out of the pool control-plane as it is"; "{cure}");
    }
    match &entry.name {
        Some(wanted) if wanted != name => {
            refuse!("{ssh} is the node {name}, which cannot become {wanted}"; "{cure}")
        }
        _ => Ok(()),
    }
}

fn on_record<'a>(entry: &ListedHost, fleet: &'a [FleetHost]) -> Option<&'a FleetHost> {
    fleet.iter().find(|host| host.orders.ssh.as_ref() == Some(&entry.ssh))
}

fn named<'a>(name: &str, fleet: &'a [FleetHost]) -> Option<&'a FleetHost> {
    fleet.iter().find(|host| host.name == name)
}

fn is_up(host: &FleetHost) -> bool {
    host.agent_reports && host.kubelet_reports
}

/// A guess, which only ever spares a host that is off.
fn seems_to_be(entry: &ListedHost, host: &FleetHost) -> bool {
    let words =
        || entry.name.iter().chain(&entry.node_ip).map(String::as_str).chain([entry.machine()]);
    words().any(|word| word == host.name || host.addresses.iter().any(|address| address == word))
}

#[cfg(test)]
mod tests;

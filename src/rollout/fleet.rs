//! Every host as a rollout sees it, and the order in which hosts take their turns.

use std::collections::BTreeSet;

use crate::cluster::record::{HostSpec, Order};
use crate::cluster::turn::{Edits, HostSettings, OrderState, Progress};
use crate::config::Version;
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::config::programs::{self, Versions};
use crate::etcd::members;
use crate::host::agent::Build;
use crate::revision::RevisionData;

const LARGEST_BATCH: usize = 50;

#[derive(Clone, Default)]
pub struct FleetHost {
    pub name: String,
    /// The resource version of its Host object.
    pub version: Option<String>,
    pub on_control_plane: bool,
    /// The addresses and host names that its Node shows.
    pub addresses: Vec<String>,
    pub agent_reports: bool,
    pub kubelet_reports: bool,
    pub kubelet: Option<Version>,
    pub leads_etcd: bool,
    pub is_cordoned_by_us: bool,
    /// `None` if the host has no agent that could change its settings.
    pub settings: Option<HostSettings>,
    pub agent: Option<Build>,
    /// The host has no agent, or one of an older protocol than this program needs.
    pub is_outdated: bool,
    /// The agent is new, and the previous one would come back if it failed.
    pub is_on_trial: bool,
    /// The id of an update whose agent did not come up.
    pub failed_update: Option<String>,
    pub orders: HostSpec,
    /// The id of the boot in which its agent last reported.
    pub boot: String,
    /// Its distribution asks for a reboot.
    pub needs_reboot: bool,
    /// Why it is not well, though its agent reports.
    pub trouble: Option<String>,
}

impl FleetHost {
    /// A worker that is off shows first by its silent kubelet, unless a hand edit may have stopped that.
    pub fn can_change(&self) -> bool {
        let Some(settings) = &self.settings else { return false };
        let seems_off = !self.kubelet_reports && settings.edits.is_none();
        self.agent_reports && (self.on_control_plane || !seems_off)
    }

    pub fn runs(&self, revision: &RevisionData) -> bool {
        self.fingerprint() == Some(&revision.fingerprint(self.pool_in(revision)))
    }

    /// The pool that its Host names.
    pub fn pool(&self) -> &str {
        if self.on_control_plane { CONTROL_PLANE_POOL } else { self.orders.pool() }
    }

    pub fn pool_in<'a>(&'a self, revision: &'a RevisionData) -> &'a str {
        revision.pool_of(&self.name, self.pool())
    }

    /// `None` while the host is between two revisions.
    fn fingerprint(&self) -> Option<&String> {
        self.settings.as_ref()?.fingerprint.as_ref()
    }

    /// Whether the host was given a turn that it has not finished.
    pub fn has_open_turn(&self) -> bool {
        let Some(turn) = &self.orders.turn else { return false };
        let answer = self.settings.as_ref().and_then(|settings| settings.turn.as_ref());
        let answer = answer.filter(|answer| answer.id == turn.id);
        answer.is_none_or(|answer| matches!(answer.state, OrderState::Working(_)))
    }

    pub fn edits(&self) -> Option<&Edits> {
        self.settings.as_ref()?.edits.as_ref()
    }

    pub fn is_edited(&self) -> bool {
        self.edits().is_some()
    }

    pub fn owns_kubelet(&self) -> bool {
        self.settings.as_ref().is_some_and(|settings| settings.own_kubelet)
    }

    pub fn is_behind(&self, version: &Version) -> bool {
        self.kubelet.as_ref().is_some_and(|kubelet| kubelet.is_behind(version))
    }

    /// The programs other than the kubelet that bootkube has installed there, and that are older than `wanted`.
    pub fn due_programs(&self, wanted: &Versions) -> Versions {
        self.settings
            .as_ref()
            .map(|settings| programs::due(&settings.programs, wanted))
            .unwrap_or_default()
    }

    /// A worker is drained before it gets a kubelet of a newer minor version.
    pub fn needs_drain(&self, version: &Version) -> bool {
        let is_older = self.kubelet.as_ref().is_some_and(|kubelet| kubelet.minor < version.minor);
        is_older && self.owns_kubelet() && !self.on_control_plane
    }

    /// `None` until the host has begun `order`.
    pub fn progress_of(&self, order: &Order) -> Option<OrderState> {
        let answer = |progress: &Option<Progress>, id: &String| {
            Some(progress.as_ref().filter(|progress| progress.id == *id)?.state.printable())
        };
        match order {
            Order::Turn(turn) => answer(&self.settings.as_ref()?.turn, &turn.id),
            Order::Fetch(fetch) => answer(&self.settings.as_ref()?.fetch, &fetch.id),
            Order::Reboot(boot) => (self.boot != *boot).then_some(OrderState::Done),
            Order::Update(update) if self.failed_update.as_ref() == Some(&update.id) => {
                let version = &update.build.version;
                Some(OrderState::Failed(format!(
                    "the agent {version} did not come up, and the one before is back"
                )))
            }
            Order::Update(update) => Some(match &self.agent {
                Some(build) if build.sha256 != update.build.sha256 => {
                    OrderState::Working("its agent has not been replaced yet".into())
                }
                Some(_) if self.agent_reports && !self.is_on_trial => OrderState::Done,
                _ => OrderState::Working("its new agent is on trial".into()),
            }),
        }
    }

    /// Why a change skips this host, if it does.
    pub fn warning(&self) -> Option<String> {
        let why = match self.settings {
            None => "its agent cannot change it; run `bootkube agent --install` on it",
            Some(_) => "it does not report, and catches up when it returns",
        };
        (!self.can_change()).then(|| format!("{} is left alone: {why}", self.name))
    }
}

/// Whether etcd can spare each member in turn.
pub fn etcd_may_roll(fleet: &[FleetHost]) -> bool {
    let members: Vec<_> = fleet.iter().filter(|host| host.on_control_plane).collect();
    let up = members.iter().filter(|host| host.agent_reports).count();
    members::may_rest(up.saturating_sub(1), members.len())
}

/// The next hosts to take `revision`. Control-plane hosts go first, one at a time: any that is already
/// changing first, and etcd's leader last. Then comes one worker, and then a tenth of them at a time,
/// or one at a time while any is to get a new runtime.
pub fn next_batch<'a>(
    fleet: &'a [FleetHost],
    visited: &BTreeSet<String>,
    revision: &RevisionData,
    force: bool,
) -> Vec<&'a FleetHost> {
    let is_due = |host: &&FleetHost| {
        !host.runs(revision) || host.has_open_turn() || (force && host.is_edited())
    };
    let waiting = fleet.iter().filter(|host| host.can_change() && !visited.contains(&host.name));
    let mut due: Vec<_> = waiting.filter(is_due).collect();
    let is_idle = |host: &FleetHost| host.fingerprint().is_some() && !host.has_open_turn();
    due.sort_by_key(|host| (!host.on_control_plane, is_idle(host), host.leads_etcd, &host.name));

    let workers = || fleet.iter().filter(|host| !host.on_control_plane);
    let is_tried = workers().any(|host| visited.contains(&host.name));
    let gets_runtime =
        |host: &&FleetHost| !host.due_programs(&revision.supply.upgraded_to).is_empty();
    let is_alone = due.first().is_some_and(|host| host.on_control_plane)
        || !is_tried
        || due.iter().any(gets_runtime);
    due.truncate(if is_alone { 1 } else { workers_at_once(fleet) });
    due
}

pub fn workers_at_once(fleet: &[FleetHost]) -> usize {
    (fleet.iter().filter(|host| !host.on_control_plane).count() / 10).clamp(1, LARGEST_BATCH)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::revision::tests::sample;

    #[test]
    fn the_control_plane_goes_singly_with_the_leader_last_and_workers_in_tenths_after_a_first() {
        let host = |number| FleetHost {
            name: format!("{number:02}"),
            on_control_plane: number >= 30,
            leads_etcd: number == 30,
            agent_reports: true,
            kubelet_reports: true,
            settings: Some(HostSettings {
                fingerprint: Some("old".into()),
                ..HostSettings::default()
            }),
            ..FleetHost::default()
        };
        let (fleet, revision): (Vec<_>, _) = ((0..33).map(host).collect(), sample());
        let mut visited = BTreeSet::new();
        let mut batches = Vec::new();
        for _ in 0..6 {
            let batch = next_batch(&fleet, &visited, &revision, false);
            let names: Vec<_> = batch.iter().map(|host| host.name.clone()).collect();
            batches.push(names.join(" "));
            visited.extend(names);
        }
        assert_eq!(batches, ["31", "32", "30", "00", "01 02 03", "04 05 06"]);
    }
}

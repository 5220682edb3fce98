//! New kubelets and runtimes: which hosts need one, and all that can be done before anything changes.

use std::collections::BTreeSet;

use crate::config::Version;
use crate::config::programs::{HostProgram, ProgramRelease, Supply, Versions, releases};
use crate::host::prepare::KubeletRelease;
use crate::revision::RevisionData;
use crate::rollout::fleet::FleetHost;
use crate::rollout::{Fetching, Step, Task};
use crate::util::text::some_of;

/// The programs that hosts are to have after a plan.
#[derive(Clone, Default)]
pub struct NextPrograms {
    /// `None` if no kubelet is replaced.
    pub kubelet: Option<KubeletRelease>,
    pub supply: Supply,
}

impl NextPrograms {
    /// `asked` is what the config and the flags say. With no `version`, the kubelets stay as they are.
    pub fn of(
        asked: &Supply,
        version: Option<&Version>,
        current: &RevisionData,
        fleet: &[FleetHost],
    ) -> Self {
        let kubelet = version.and_then(|version| kubelet(asked, version, current, fleet));
        let mut supply = current.supply.clone();
        // Only the config and the flags hold a program at a version.
        supply.programs.values_mut().for_each(|setting| setting.version = None);
        let wanted = supply.clone().overlaid(asked).wanted();
        let is_trying = |host: &FleetHost| {
            host.orders.turn.as_ref().map(|turn| turn.spec.revision.supply.upgraded_to.clone())
        };
        let mut due: Versions = fleet.iter().filter_map(is_trying).flatten().collect();
        due.retain(|program, version| wanted.get(program) == Some(version));
        due.extend(fleet.iter().flat_map(|host| host.due_programs(&wanted)));
        due.retain(|program, version| supply.upgraded_to.get(program) != Some(version));
        // A checksum that was given for the version before cannot be that of the next.
        let is_new_kubelet = kubelet.as_ref().map(|it| &it.version)
            > current.kubelet_release.as_ref().map(|it| &it.version);
        let is_new = |program: &HostProgram| {
            due.contains_key(program) || is_new_kubelet && *program == HostProgram::Kubelet
        };
        supply.programs.retain(|program, setting| !is_new(program) && !setting.sha256.is_empty());
        supply.upgraded_to.retain(|program, version| wanted.get(program) >= Some(&*version));
        supply.upgraded_to.extend(due);
        Self { kubelet, supply: supply.overlaid(asked) }
    }

    /// The releases that would replace that host's programs.
    pub fn due_on(&self, host: &FleetHost) -> Vec<ProgramRelease> {
        let kubelet =
            self.kubelet.as_ref().filter(|new| host.owns_kubelet() && host.is_behind(&new.version));
        releases(&host.due_programs(&self.supply.upgraded_to))
            .chain(kubelet.map(KubeletRelease::release))
            .collect()
    }

    /// Each host with each of its programs that is replaced, and the version that it has now.
    pub fn rows<'a>(
        &'a self,
        fleet: &'a [FleetHost],
    ) -> impl Iterator<Item = (&'a FleetHost, String, ProgramRelease)> {
        fleet.iter().flat_map(|host| {
            self.due_on(host).into_iter().filter_map(move |release| {
                let from = match release.program {
                    HostProgram::Kubelet => host.kubelet.as_ref()?.to_string(),
                    program => host.settings.as_ref()?.programs.get(&program)?.to_string(),
                };
                Some((host, from, release))
            })
        })
    }

    pub fn changes(&self, current: &RevisionData) -> bool {
        self.kubelet.is_some() || self.supply.upgraded_to != current.supply.upgraded_to
    }

    /// What is changed, for messages.
    pub fn subject(&self) -> &'static str {
        if self.kubelet.is_some() { "the kubelet" } else { "the runtime" }
    }

    pub fn apply_to(&self, revision: &mut RevisionData) {
        revision.kubelet_release = self.kubelet.clone().or(revision.kubelet_release.take());
        revision.supply = self.supply.clone();
    }

    /// The check of the disruption budgets, before any kubelet changes.
    pub fn check(&self, fleet: &[FleetHost]) -> Option<Step<'static>> {
        let version = &self.kubelet.as_ref()?.version;
        let drained = fleet.iter().filter(|host| host.can_change() && host.needs_drain(version));
        Some(Step::Task(Task::CheckBudgets(drained.map(|host| host.name.clone()).collect())))
    }

    /// `lacks_images` picks the hosts that need an air-gap file even if they get no program from it.
    pub fn fetching(
        &self,
        fleet: &[FleetHost],
        lacks_images: impl Fn(&FleetHost) -> bool,
    ) -> Option<Fetching> {
        let is_due = |host: &&FleetHost| {
            !self.due_on(host).is_empty() || (!host.is_outdated && lacks_images(host))
        };
        let hosts: BTreeSet<_> = fleet
            .iter()
            .filter(|host| host.can_change())
            .filter(is_due)
            .map(|host| host.name.clone())
            .collect();
        (!hosts.is_empty()).then(|| Fetching {
            kubelet: self.kubelet.clone(),
            supply: self.supply.clone(),
            hosts,
        })
    }

    /// What the user should know of an upgrade: the runtimes that it leaves alone, and a download that is unsafe.
    pub fn warnings(&self, fleet: &[FleetHost]) -> Vec<String> {
        let upgrades = self.rows(fleet).next().is_some();
        let is_theirs = |host: &&FleetHost| {
            host.settings.iter().any(|it| !it.programs.contains_key(&HostProgram::Containerd))
        };
        let theirs =
            some_of(fleet.iter().filter(is_theirs).map(|host| &host.name)).filter(|_| upgrades);
        let theirs = theirs.map(|hosts| {
            format!(
                "the container runtime of {hosts} is left alone, as bootkube did not install it"
            )
        });
        theirs.into_iter().chain(self.warning_of_http(fleet)).collect()
    }

    fn warning_of_http(&self, fleet: &[FleetHost]) -> Option<String> {
        let supply = self
            .kubelet
            .as_ref()
            .map_or_else(|| self.supply.clone(), |kubelet| kubelet.over(&self.supply));
        let is_unsafe = |(host, _, release): &(&FleetHost, String, ProgramRelease)| {
            let own = || host.settings.iter().any(|settings| settings.has_http_mirror);
            supply.mirror.as_ref().map_or_else(own, |mirror| mirror.starts_with("http:"))
                && supply.checksums(release, "amd64").is_empty()
        };
        let (.., release) = self.rows(fleet).find(is_unsafe)?;
        Some(format!(
            "over http, whoever can change {release} can change its published checksum: give its SHA-256"
        ))
    }
}

/// The release that hosts must fetch. `None` if no host needs to be told about `version`.
fn kubelet(
    asked: &Supply,
    version: &Version,
    current: &RevisionData,
    fleet: &[FleetHost],
) -> Option<KubeletRelease> {
    let last = current.kubelet_release.as_ref();
    let same = last.filter(|release| release.version == *version);
    let is_due = |host: &FleetHost| {
        host.owns_kubelet() && host.is_behind(version) && (host.can_change() || same.is_none())
    };
    // The last host may have taken the release just before the command was killed.
    let is_trying = |host: &FleetHost| {
        let turn = host.orders.turn.as_ref();
        let release = turn.and_then(|turn| turn.spec.revision.kubelet_release.as_ref());
        release.is_some_and(|release| release.version == *version && same.is_none())
    };
    let own =
        Some(asked.own_checksums(HostProgram::Kubelet).join(",")).filter(|sums| !sums.is_empty());
    fleet.iter().any(|host| is_due(host) || is_trying(host)).then(|| KubeletRelease {
        version: version.clone(),
        mirror: asked
            .mirror
            .clone()
            .or(current.supply.mirror.clone())
            .or_else(|| last?.mirror.clone()),
        sha256: own.or_else(|| same?.sha256.clone()),
    })
}

/// A warning for each kubelet that is behind `version`, but that the operator runs.
pub fn left_alone(fleet: &[FleetHost], version: &Version) -> Vec<String> {
    let theirs = fleet
        .iter()
        .filter(|host| host.settings.is_some() && !host.owns_kubelet() && host.is_behind(version));
    theirs.map(|host| format!("the kubelet of {} is older than {version}, and is left alone, as bootkube does not run it", host.name)).collect()
}

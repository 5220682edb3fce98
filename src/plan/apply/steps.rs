//! The differences between the assets and the cluster, as steps in a safe order.

use std::collections::BTreeSet;

use anyhow::Result;

use super::hosts::HostChanges;
use super::settings::{SettingsChange, Stage};
use super::units::{self, Unit};
use crate::assets::charts;
use crate::config::Version;
use crate::plan::found::{check_admission, hosts_step};
use crate::plan::{Found, kubelets};
use crate::revision::RevisionData;
use crate::rollout::fleet::{self, FleetHost};
use crate::rollout::live::images::Images;
use crate::rollout::live::{ChartChange, Inventory, Leftover, LeftoverRelease, Object};
use crate::rollout::membership::Enrolment;
use crate::rollout::{BackupPurpose, Plan, Step, Task};

pub const COMMAND: &str = "apply";

/// The assets, compared with the cluster and its hosts.
pub struct Changes<'a> {
    pub found: Found,
    /// The Kubernetes version of the assets.
    pub version: Version,
    pub settings: SettingsChange,
    /// The inventory to save before the first change.
    pub inventory: Inventory,
    pub objects: Vec<Object<'a>>,
    /// What was applied once, and is no longer in the assets.
    pub leftovers: Vec<Leftover>,
    pub charts: Vec<ChartChange<'a>>,
    pub leftover_releases: Vec<LeftoverRelease>,
    pub install_order: Vec<charts::InstallStep<'a>>,
    pub hosts: HostChanges,
    /// The Nodes whose labels or taints are not their pool's.
    pub unsettled: Vec<String>,
    /// The workers with a hand edit that the assets do not have.
    pub edited_workers: BTreeSet<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub prune: bool,
    /// Overwrite hand edits.
    pub force: bool,
    pub backs_up: bool,
}

impl Changes<'_> {
    pub fn plan(&self, options: Options) -> Result<Plan<'_>> {
        let fleet = &self.found.fleet;
        let units = units::changing(&self.objects);
        let changes = self.changes(&units, options)?;
        let is_upgrade = self.found.version().ok().as_ref() != Some(&self.version);

        let mut steps = vec![Step::Task(Task::CheckAgents), check_admission(&changes)];
        steps.extend(
            self.settings.kubelet.iter().flat_map(|release| kubelets::preparation(release, fleet)),
        );
        let drained = self.hosts.leaving(options.prune).filter(|leaver| !leaver.is_dead);
        let drained: Vec<_> = drained.map(|leaver| leaver.name.clone()).collect();
        steps.extend((!drained.is_empty()).then_some(Step::Task(Task::CheckBudgets(drained))));
        steps.push(Step::Task(Task::PullImages(self.new_images(&units))));
        if options.backs_up && (is_upgrade || self.settings.new_etcd_image().is_some()) {
            steps.push(Step::Task(Task::BackUp(BackupPurpose::BeforeChange)));
        }
        steps.extend(is_upgrade.then_some(Step::HoldKubelets(None)));
        steps.push(Step::Task(Task::OpenInventory(self.inventory.clone())));
        steps.extend(changes);
        if self.settings.changes_backups()? {
            steps.push(Step::Task(Task::BackUp(BackupPurpose::Trial)));
        }
        Ok(Plan { left_out: self.left_out(options), ..self.found.plan(COMMAND, steps) })
    }

    fn left_out(&self, options: Options) -> BTreeSet<String> {
        let edited = self.edited_workers.iter().filter(|_| !options.force).cloned();
        self.found.left_out().into_iter().chain(edited).collect()
    }

    fn removals(&self, options: Options, of_dead: bool) -> impl Iterator<Item = Step<'_>> {
        let leaving =
            self.hosts.leaving(options.prune).filter(move |leaver| leaver.is_dead == of_dead);
        leaving.map(|leaver| Step::Task(Task::Remove { leaver, helpers: &self.hosts.helpers }))
    }

    /// `None` if the Hosts and the Nodes are as they should be, and will stay so.
    fn enrolment(&self) -> Option<Step<'static>> {
        let SettingsChange { current, given, .. } = &self.settings;
        let moved = given.moved.iter().map(|(name, pool)| Enrolment {
            name: name.clone(),
            ssh: None,
            pool: pool.clone(),
        });
        let all: Vec<_> = moved.chain(self.hosts.enrolments.iter().cloned()).collect();
        let is_due = !all.is_empty() || !self.unsettled.is_empty() || current.pools != given.pools;
        is_due.then_some(Step::Task(Task::Enrol(all)))
    }

    fn changes<'a>(&'a self, units: &[Unit<'a>], options: Options) -> Result<Vec<Step<'a>>> {
        let mut hosts = HostSteps {
            settings: &self.settings,
            last: self.settings.current.clone(),
            force: options.force,
        };
        let in_unit = |object| units.iter().any(|unit| unit.has(object));
        let others = self.objects.iter().filter(|&object| object.differs() && !in_unit(object));
        let (foundations, others): (Vec<_>, Vec<_>) =
            others.partition(|object| object.is_foundation());
        let apply = |objects: Vec<&'a Object>| {
            let manifests: Vec<_> = objects.iter().map(|object| &*object.wanted).collect();
            (!manifests.is_empty()).then_some(Step::Task(Task::Apply(manifests)))
        };
        let new: Vec<_> = self.charts.iter().filter(|chart| chart.is_new()).collect();
        let releases = new.iter().map(|chart| chart.release).collect();
        let upgraded = self.charts.iter().filter(|chart| chart.needs_upgrade());

        // A flag may name a new file, so files go first. An etcd that must wait holds up nothing else.
        let mut steps = Vec::from_iter(self.removals(options, true));
        steps.extend(hosts.take(Stage::Files)?);
        steps.extend(self.enrolment());
        steps.extend(hosts.take(Stage::Moved)?);
        if fleet::etcd_may_roll(&self.found.fleet) {
            steps.extend(hosts.take(Stage::Etcd)?);
        }
        steps.extend((!new.is_empty()).then_some(Step::Task(Task::DefineCharts(releases))));
        steps.extend(apply(foundations));
        steps.extend(units.iter().map(|unit| unit.step(&self.found)));
        // New hosts take the new settings and versions, and charts may need them to run on.
        let newcomers = &self.hosts.newcomers;
        steps.extend((!newcomers.is_empty()).then_some(Step::Task(Task::Join(newcomers))));
        steps.extend(upgraded.map(|chart| Step::Task(Task::UpgradeChart(chart))));
        if !new.is_empty() {
            steps.push(Step::Task(Task::InstallCharts { new, order: self.install_order.clone() }));
        }
        steps.extend(apply(others));
        steps.push(Step::Task(Task::CloseInventory(&self.objects)));
        steps.extend(hosts.take(Stage::Kubelets)?);
        steps.extend(hosts.take(Stage::Etcd)?);
        steps.extend(self.removals(options, false));
        if options.prune {
            if !self.leftovers.is_empty() {
                steps.push(Step::Task(Task::Prune(&self.leftovers)));
            }
            // Later than the objects, which may need a release's operator in order to go.
            steps.extend(self.leftover_releases.iter().map(Task::UninstallChart).map(Step::Task));
            steps.extend(hosts.take(Stage::Prune)?);
        }
        let left_out = self.left_out(options);
        let needs_turn = |host: &FleetHost| {
            !left_out.contains(&host.name)
                && (!host.runs(&hosts.last) || (options.force && host.is_edited()))
        };
        let visits_all =
            steps.iter().any(|step| matches!(step, Step::Hosts(change) if !change.skips_workers));
        if !visits_all && self.found.fleet.iter().any(|host| host.can_change() && needs_turn(host))
        {
            steps.push(hosts_step(Stage::Files.subject(), &hosts.last, &hosts.last, options.force));
        }
        Ok(steps)
    }

    fn new_images(&self, units: &[Unit]) -> Images {
        let mut images = Images::default();
        units.iter().for_each(|unit| unit.add_images(&self.found, &mut images));
        if let Some(image) = self.settings.new_etcd_image() {
            images.add_for_control_plane(&self.found.fleet, image);
        }
        images
    }
}

/// Makes each stage's revision from the one before.
struct HostSteps<'a> {
    settings: &'a SettingsChange,
    last: RevisionData,
    force: bool,
}

impl HostSteps<'_> {
    /// `None` if `stage` changes nothing.
    fn take(&mut self, stage: Stage) -> Result<Option<Step<'static>>> {
        let next = self.settings.after(stage, &self.last)?;
        let step =
            (next != self.last).then(|| hosts_step(stage.subject(), &self.last, &next, self.force));
        self.last = next;
        Ok(step)
    }
}

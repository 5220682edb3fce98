//! The differences between the assets and the cluster, as steps in a safe order.

use std::collections::BTreeSet;

use anyhow::Result;

use super::hosts::HostChanges;
use super::settings::{SettingsChange, Stage};
use super::units::{self, Unit};
use crate::assets::charts;
use crate::config::Version;
use crate::config::mirror::Mirror;
use crate::plan::Found;
use crate::plan::found::{check_admission, hosts_step};
use crate::revision::RevisionData;
use crate::rollout::fleet::{self, FleetHost};
use crate::rollout::live::Provisions;
use crate::rollout::live::images::Images;
use crate::rollout::live::{ChartChange, Inventory, Leftover, LeftoverRelease, Object};
use crate::rollout::membership::{Delivery, Enrolment};
use crate::rollout::{BackupPurpose, Fetching, Plan, Step, Task};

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
    pub offline: Offline,
    /// The workers with a hand edit that the assets do not have.
    pub edited_workers: BTreeSet<String>,
}

/// Whether hosts take their images from an air-gap file, and how it gets to them.
#[derive(Clone, Default)]
pub enum Offline {
    #[default]
    No,
    /// Each host reads it by itself, and only there is its content known.
    OnHosts,
    /// This machine sends it. With the file's id, unless it is a folder with only programs.
    Sent(Option<String>),
}

impl Offline {
    /// A file that the cluster only remembers has been taken already, and does not count.
    pub fn of(provisions: &Provisions) -> Result<Self> {
        Ok(match &provisions.site {
            Some(site) => Self::Sent(site.index.as_ref().map(|index| index.id())),
            None if Mirror::parse(provisions.supply.mirror.as_deref())?.is_offline() => {
                Self::OnHosts
            }
            None => Self::No,
        })
    }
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
        steps.extend(self.settings.programs.check(fleet));
        if let Some(fetching) = self.fetching(!changes.is_empty()) {
            if matches!(self.offline, Offline::Sent(_)) {
                steps.push(Step::Task(Task::SendSite(self.deliveries(&fetching))));
            }
            steps.push(Step::Fetch(fetching.into()));
        }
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

    fn fetching(&self, has_changes: bool) -> Option<Fetching> {
        self.settings.programs.fetching(&self.found.fleet, |host| match &self.offline {
            Offline::OnHosts => has_changes && self.has_new_images(),
            _ => self.lacks_site(host),
        })
    }

    fn has_new_images(&self) -> bool {
        let runs_pods = |object: &Object| {
            object.differs() && object.given.object.to_string().contains("\"image\"")
        };
        self.objects.iter().any(runs_pods)
            || self.charts.iter().any(|chart| chart.needs_helm() || chart.is_new())
    }

    /// Whether this machine has a file to send that a listed host has not taken.
    pub fn lacks_site(&self, host: &FleetHost) -> bool {
        let Offline::Sent(Some(id)) = &self.offline else { return false };
        let has_it = host.settings.iter().any(|settings| settings.site.as_ref() == Some(id));
        host.can_change()
            && !host.is_outdated
            && self.hosts.targets.contains_key(&host.name)
            && !has_it
    }

    fn deliveries(&self, fetching: &Fetching) -> Vec<Delivery> {
        let due = self.found.fleet.iter().filter(|host| fetching.hosts.contains(&host.name));
        let delivery = |host: &FleetHost| {
            Some(Delivery {
                ssh: self.hosts.targets.get(&host.name)?.clone(),
                releases: self.settings.programs.due_on(host),
            })
        };
        due.filter_map(delivery).collect()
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
            steps.push(hosts_step(
                self.settings.subject(Stage::Files),
                &hosts.last,
                &hosts.last,
                options.force,
            ));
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
        let step = (next != self.last)
            .then(|| hosts_step(self.settings.subject(stage), &self.last, &next, self.force));
        self.last = next;
        Ok(step)
    }
}

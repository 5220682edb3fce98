//! A plan is a value: a list of steps, each with its undo or the reason that it has none.

use std::collections::BTreeSet;
use std::fmt;

use super::journal::Restore;
use super::live::images::Images;
use super::live::{ChartChange, Inventory, Leftover, LeftoverRelease, Object};
use super::membership::{Delivery, Enrolment, Leaver, Newcomer};
use super::reboot::Reboots;
use super::rotation::Gate;
use super::workload::{Workload, Write};
use crate::assets::charts::{self, Release};
use crate::config::Version;
use crate::config::programs::Supply;
use crate::host::agent::Build;
use crate::host::prepare::KubeletRelease;
use crate::k8s::manifest::Manifest;
use crate::revision::RevisionData;
use crate::util::text::{join, some_of};

pub struct Plan<'a> {
    /// The command that resumes this plan, without the leading `bootkube`.
    pub command: String,
    pub steps: Vec<Step<'a>>,
    /// The workers that the plan neither changes nor waits for.
    pub left_out: BTreeSet<String>,
}

pub enum Step<'a> {
    /// Each host takes a revision in its turn, and then that becomes the cluster's.
    Hosts(Box<HostsChange>),
    Workload(WorkloadChange),
    /// Hosts download and check their next programs and images, and change nothing that runs.
    Fetch(Box<Fetching>),
    /// These hosts, one at a time, get this program as their agent.
    Agents {
        hosts: Vec<String>,
        build: Build,
        program: &'a [u8],
    },
    /// Drains and reboots hosts in a safe order, and waits until each is well.
    Reboot(Reboots),
    /// Waits until the next phase of a rotation is safe.
    Gate(Box<Gate>),
    /// Tells a later `apply` that the kubelets are meant to stay behind this version. `None` ends that.
    HoldKubelets(Option<Version>),
    Task(Task<'a>),
}

pub struct HostsChange {
    /// What is changed, for messages.
    pub subject: &'static str,
    /// If this has no private part, the cluster's is kept.
    pub revision: RevisionData,
    /// Overwrite hand edits.
    pub force: bool,
    /// It is about etcd, so a worker that is behind for reasons of its own must not hold it up.
    pub skips_workers: bool,
    /// Why a host that has taken the revision cannot go back.
    pub no_way_back: Option<&'static str>,
}

#[derive(Clone, Default)]
pub struct Fetching {
    pub kubelet: Option<KubeletRelease>,
    pub supply: Supply,
    /// The hosts that lack something.
    pub hosts: BTreeSet<String>,
}

pub struct WorkloadChange {
    pub workload: Workload,
    pub write: Write,
    /// The write that undoes the change. `None` if the workload is new.
    pub before: Option<Write>,
    /// Whether all of its pods were ready before the change.
    pub was_well: bool,
}

/// A step that the runner hands whole to `ClusterApi::perform`, and that is safe to repeat.
pub enum Task<'a> {
    /// Every control-plane host is either off, or has an agent that covers it.
    CheckAgents,
    /// The API would admit a pod of each workload, so a pod that is replaced can come back.
    CheckAdmission(BTreeSet<Workload>),
    /// No disruption budget would hold up a drain of these workers for good.
    CheckBudgets(Vec<String>),
    /// The pods that make these hosts working nodes, such as the network's, are ready.
    CheckNodePods(&'a [String]),
    PullImages(Images),
    BackUp(BackupPurpose),
    /// Saves the inventory, with the objects that are about to change marked as changing.
    OpenInventory(Inventory),
    /// Notes in the inventory that these objects are applied.
    CloseInventory(&'a [Object<'a>]),
    Apply(Vec<&'a Manifest>),
    DefineCharts(Vec<&'a Release>),
    InstallCharts {
        new: Vec<&'a ChartChange<'a>>,
        order: Vec<charts::InstallStep<'a>>,
    },
    UpgradeChart(&'a ChartChange<'a>),
    UninstallChart(&'a LeftoverRelease),
    Prune(&'a [Leftover]),
    /// Sends each of these hosts what it lacks of an air-gap file.
    SendSite(Vec<Delivery>),
    /// Installs these machines side by side. Control-plane hosts then join one at a time.
    Join(&'a [Newcomer]),
    /// Drains a host, takes it out of etcd and resets it. `helpers` are SSH targets of the control plane.
    Remove {
        leaver: &'a Leaver,
        helpers: &'a [String],
    },
    /// Writes pools and SSH targets to Hosts, and gives each Node its pool's labels and taints.
    Enrol(Vec<Enrolment>),
    /// A [`Gate`]'s checks of everything but hosts.
    PassGate(&'a Gate),
    /// Gives the operator's assets the keys of this revision.
    KeepKeys(Box<RevisionData>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum BackupPurpose {
    BeforeChange,
    /// Shows that new backup settings work.
    Trial,
}

pub enum Undo {
    /// The step changes nothing that runs.
    Needless,
    By(Restore),
    /// The step has no undo. The text says what happens instead.
    None(&'static str),
}

impl Plan<'_> {
    pub fn new(command: impl Into<String>) -> Self {
        Self { command: command.into(), steps: Vec::new(), left_out: BTreeSet::new() }
    }
}

impl Step<'_> {
    pub fn undo(&self) -> Undo {
        match self {
            Self::Hosts(change) => match change.no_way_back {
                Some(reason) => Undo::None(reason),
                None => Undo::By(Restore::Hosts { subject: change.subject.into() }),
            },
            Self::Workload(WorkloadChange { workload, before, was_well, .. }) => match before {
                Some(write) => Undo::By(Restore::Workload {
                    workload: workload.clone(),
                    write: write.clone(),
                    was_well: *was_well,
                }),
                None => Undo::None("it is new, and stays"),
            },
            Self::Agents { .. } => Undo::None("a host whose new agent fails keeps the one before"),
            Self::Reboot(_) => Undo::None("a host that does not come back stops the rest"),
            Self::Task(Task::UpgradeChart(_)) => Undo::None("Helm rolls it back if it fails"),
            Self::Task(Task::InstallCharts { .. }) => Undo::None("one that fails is removed again"),
            Self::Task(Task::Apply(_) | Task::DefineCharts(_)) => {
                Undo::None("objects that were applied stay")
            }
            Self::Task(Task::UninstallChart(leftover)) if !leftover.is_ours => Undo::Needless,
            Self::Task(Task::Prune(_) | Task::UninstallChart(_)) => {
                Undo::None("what is deleted is gone")
            }
            Self::Task(Task::Join(_)) => Undo::None("a host that has joined stays"),
            Self::Task(Task::Remove { .. }) => Undo::None("a host that is removed must join anew"),
            _ => Undo::Needless,
        }
    }

    /// What the step changes, for the history.
    pub fn subject(&self) -> String {
        match self {
            Self::Hosts(change) => change.subject.into(),
            Self::Workload(change) => change.workload.name.clone(),
            _ => self.to_string(),
        }
    }

    /// The three components are undone together, as none may be newer than the API server.
    pub fn is_of_control_plane(&self) -> bool {
        matches!(self, Self::Workload(change) if change.workload.component().is_some())
    }
}

impl fmt::Display for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hosts(change) => write!(f, "the change of {}", change.subject),
            Self::Workload(change) => write!(f, "the change of {}", change.workload.name),
            Self::Fetch(_) => f.write_str("the download of programs and images"),
            Self::Agents { hosts, .. } => write!(f, "the new agent for {}", join(hosts, ", ")),
            Self::Reboot(reboots) => {
                write!(f, "the reboot of {}", some_of(reboots.boots.keys()).unwrap_or_default())
            }
            Self::Gate(gate) => write!(f, "the checks before {}", gate.phase),
            Self::HoldKubelets(_) => f.write_str("recording whether the kubelets stay behind"),
            Self::Task(task) => task.fmt(f),
        }
    }
}

impl fmt::Display for Task<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CheckAgents => f.write_str("the check of the agents"),
            Self::CheckAdmission(_) => f.write_str("the check that new pods are admitted"),
            Self::CheckBudgets(_) => f.write_str("the check of the disruption budgets"),
            Self::CheckNodePods(_) => f.write_str("the check of the nodes' own pods"),
            Self::PullImages(_) => f.write_str("the pull of the images"),
            Self::BackUp(_) => f.write_str("a backup"),
            Self::OpenInventory(_) | Self::CloseInventory(_) => {
                f.write_str("the record of what is applied")
            }
            Self::Apply(objects) => write!(f, "the change of {} objects", objects.len()),
            Self::DefineCharts(_) => f.write_str("the definitions of new releases"),
            Self::InstallCharts { .. } => f.write_str("the installation of new releases"),
            Self::UpgradeChart(chart) => write!(f, "the upgrade of release {}", chart.release.name),
            Self::UninstallChart(leftover) => {
                write!(f, "the removal of release {}", leftover.name.name)
            }
            Self::Prune(leftovers) => write!(f, "the pruning of {} objects", leftovers.len()),
            Self::SendSite(_) => f.write_str("the upload of programs and images"),
            Self::Join(newcomers) => {
                let names = some_of(newcomers.iter().map(|host| &host.name));
                write!(f, "the installation of {}", names.unwrap_or_default())
            }
            Self::Remove { leaver, .. } => write!(f, "the removal of {}", leaver.name),
            Self::Enrol(_) => f.write_str("the pools' labels and taints"),
            Self::PassGate(gate) => write!(f, "the checks before {}", gate.phase),
            Self::KeepKeys(_) => f.write_str("the new keys of the assets"),
        }
    }
}

/// The steps that change something, each with what happens if it fails.
impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| match step.undo() {
            Undo::Needless => Ok(()),
            Undo::By(_) => writeln!(f, "# Step: {step}, which is undone if it fails"),
            Undo::None(reason) => writeln!(f, "# Step: {step}; {reason}"),
        })
    }
}

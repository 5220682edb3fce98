//! The cluster as every planner sees it, and the steps that they share.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kube::Client;

use crate::cluster::published::{Revision, RevisionSpec};
use crate::config::pools::WORKER_POOL;
use crate::config::{Component, Version};
use crate::etcd;
use crate::revision::RevisionData;
use crate::rollout::fleet::FleetHost;
use crate::rollout::journal::Journal;
use crate::rollout::live::workload::RunningWorkload;
use crate::rollout::live::{fleet, journal, workload};
use crate::rollout::workload::Workload;
use crate::rollout::{HostsChange, Plan, Step, Task};
use crate::util::error::Hint;

pub struct Found {
    pub published: RevisionSpec,
    pub fleet: Vec<FleetHost>,
    /// The workloads of [`Workload::own`] that the cluster has, in that order.
    pub workloads: Vec<RunningWorkload>,
    pub journal: Journal,
}

impl Found {
    pub async fn in_cluster(client: &Client) -> Result<Self> {
        let published = Revision::require(client).await?.spec;
        let (fleet, workloads, journal) =
            tokio::try_join!(fleet::list(client), workload::own(client), journal::load(client))?;
        Ok(Self { published, fleet, workloads, journal })
    }

    pub fn running(&self, workload: &Workload) -> Option<&RunningWorkload> {
        self.workloads.iter().find(|running| running.workload == *workload)
    }

    /// The Kubernetes version of the API server's DaemonSet.
    pub fn version(&self) -> Result<Version> {
        let is_api =
            |running: &&RunningWorkload| running.workload.component() == Some(Component::ApiServer);
        let api = self.workloads.iter().find(is_api).context("the API server has no DaemonSet");
        let version =
            api.hint("see `bootkube status`")?.images().find_map(|image| Version::of_image(image));
        version
            .context("the API server's image names no version")
            .hint("give it a tag such as v1.34.3")
    }

    /// The workers that the current rotation leaves out.
    pub fn left_out(&self) -> BTreeSet<String> {
        self.published.revision.keys.left_out()
    }

    pub fn plan<'a>(&self, command: impl Into<String>, steps: Vec<Step<'a>>) -> Plan<'a> {
        Plan { command: command.into(), steps, left_out: self.left_out() }
    }
}

/// The step that takes hosts `from` one revision `to` the next.
pub fn hosts_step<'a>(
    subject: &'static str,
    from: &RevisionData,
    to: &RevisionData,
    force: bool,
) -> Step<'a> {
    let etcd_minor =
        |revision: &RevisionData| etcd::version::minor_of(revision.etcd_image.as_ref()?);
    let no_way_back = if to.kubelet_release != from.kubelet_release
        || to.supply.upgraded_to != from.supply.upgraded_to
    {
        Some("a program that fails is put back, and those that have proved themselves stay")
    } else if etcd_minor(from).zip(etcd_minor(to)).is_some_and(|(old, new)| old != new) {
        Some("a member that has served on the new minor version stays on it")
    } else {
        None
    };
    let of_workers =
        |it: &RevisionData| (it.fingerprint(WORKER_POOL), it.pools.clone(), it.moved.clone());
    let skips_workers = from.etcd_image != to.etcd_image && of_workers(from) == of_workers(to);
    Step::Hosts(Box::new(HostsChange {
        subject,
        revision: to.clone(),
        force,
        skips_workers,
        no_way_back,
    }))
}

/// The admission check to run before `changes`: a pod that is replaced must be able to come back.
pub fn check_admission<'a>(changes: &[Step]) -> Step<'a> {
    let replaced = changes.iter().flat_map(|step| match step {
        Step::Workload(change) => vec![change.workload.clone()],
        // New files and keys restart the components.
        Step::Hosts(_) => {
            Workload::own().filter(|workload| workload.component().is_some()).collect()
        }
        _ => Vec::new(),
    });
    Step::Task(Task::CheckAdmission(replaced.collect()))
}

//! The commands, each run by its real planner and the real runner, and a check of what each reports.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::host::SimHost;
use super::operator::{self, Assets, Connection, WORKLOADS};
use super::rules;
use super::world::{Shared, World};
use crate::config::Version;
use crate::config::programs::Supply;
use crate::k8s::manifest::Manifest;
use crate::pki::rotation::{Phase, Subject};
use crate::plan::apply::{self, Changes, Options, SettingsChange};
use crate::plan::{Found, reboot, rotate, upgrade};
use crate::revision::RevisionData;
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::workload::RunningWorkload;
use crate::rollout::live::{Object, Origin};
use crate::rollout::workload::Workload;
use crate::rollout::{self, Runner};
use crate::util::error::describe;
use crate::util::span::Span;
use crate::util::wait::Deadline;

pub const TIMEOUT: Span = Span(Duration::from_secs(30));

#[derive(Clone, Debug)]
pub enum Command {
    Apply(Assets),
    Upgrade { target: Version, kubelets: bool },
    Rotate { subject: Subject, without: BTreeSet<String> },
    Reboot,
}

impl Command {
    /// `prompt` is how long the operator takes to confirm the plan.
    pub async fn run(&self, world: &Shared, prompt: Duration) -> Result<()> {
        world.borrow().narrate(format_args!("{self:?}"));
        let cluster = &Connection::to(world);
        let work = async |runner: &Runner<Connection>| {
            let earlier = runner.finish_undo().await?;
            if let Some(error) = earlier.filter(|_| matches!(self, Self::Upgrade { .. })) {
                return Err(error);
            }
            let look = async || cluster.call(|world| Ok(self.look(world))).await;
            let (found, current, objects) =
                Deadline::after(TIMEOUT).until("the cluster", look).await?;
            tokio::time::sleep(prompt).await;
            let outcome = self.carry_out(runner, world, found, current, objects).await;
            self.check_what_it_says(&mut world.borrow_mut(), &outcome);
            outcome
        };
        let held = rollout::hold(cluster, "command", TIMEOUT, std::future::pending(), work);
        let outcome = Box::pin(held).await;
        world.borrow().narrate(format_args!("it ends: {:?}", outcome.as_ref().map_err(describe)));
        outcome
    }

    fn look(&self, world: &mut World) -> (Found, RevisionData, Vec<Object<'static>>) {
        let running = |workload: Workload| {
            let pod = world.etcd.workloads.get(&workload)?["spec"]["template"]["spec"].clone();
            let is_well =
                !rules::has_bad_flag(&world.etcd.workloads[&workload]) && !world.fault(0.2);
            let pod = serde_json::from_value(pod).unwrap();
            Some(RunningWorkload {
                workload,
                pod,
                is_well,
                annotations: Default::default(),
                nodes: Vec::new(),
            })
        };
        let workloads = Workload::own().filter_map(running).collect();
        let etcd = &world.etcd;
        let found = Found {
            published: etcd.published.spec.clone(),
            fleet: world.hosts.iter().map(|host| host.as_listed(etcd)).collect(),
            journal: etcd.journal.clone(),
            workloads,
        };
        let object = |given: Manifest| {
            let live = Workload::of(&given)
                .map_or(&etcd.config_map, |workload| &etcd.workloads[&workload]);
            let mut object = Object::new(Cow::Owned(given), Some(live.clone()));
            object.set_next(object.given.object.clone());
            object
        };
        let objects = match self {
            Self::Apply(assets) => assets.manifests().into_iter().map(object).collect(),
            _ => Vec::new(),
        };
        (found, world.open(&etcd.published.spec).with_its_etcd_image(), objects)
    }

    async fn carry_out(
        &self,
        runner: &Runner<'_, Connection>,
        world: &Shared,
        found: Found,
        current: RevisionData,
        mut objects: Vec<Object<'static>>,
    ) -> Result<()> {
        let source = &Supply::default();
        match self {
            Self::Apply(assets) => {
                runner.journal().check_may_begin(apply::COMMAND)?;
                apply::check_version(&found.version()?, &assets.version, &found.fleet)?;
                let mut inventory = world.borrow().etcd.inventory.clone();
                apply::compare_with_inventory(&mut objects, &mut inventory, &found.journal);
                let is_edit = |object: &Object| {
                    object.differs() && matches!(object.origin(), Origin::Edit(_))
                };
                let blames_an_edit = objects.iter().any(is_edit) && !self.follows_upgrade(&objects);
                world.borrow_mut().require(!blames_an_edit, || "what the command said is what is so, but it takes its own write for a hand edit".into());
                let programs = apply::next_programs(source, &assets.version, &found);
                let settings =
                    SettingsChange { given: assets.revision(&current.keys), current, programs };
                let (version, leftovers, charts, install_order) =
                    (assets.version.clone(), vec![], vec![], vec![]);
                let changes = Changes {
                    found,
                    version,
                    settings,
                    inventory,
                    objects,
                    leftovers,
                    charts,
                    leftover_releases: Vec::new(),
                    install_order,
                    hosts: Default::default(),
                    unsettled: Vec::new(),
                    offline: Default::default(),
                    edited_workers: Default::default(),
                };
                runner.run(&changes.plan(Options::default())?).await
            }
            Self::Upgrade { target, kubelets } => {
                let request = upgrade::UpgradeRequest {
                    target: target.clone(),
                    kubelets: kubelets.then_some(source),
                    backs_up: false,
                };
                runner.run(&request.plan(&found)?.plan).await
            }
            Self::Reboot => {
                found.journal.check_may_begin("reboot")?;
                let planned =
                    reboot::RebootRequest::default().plan(&found.fleet, &found.journal)?;
                runner.run(&planned.plan).await?;
                let world = &mut *world.borrow_mut();
                let is_left = |(before, now): (&FleetHost, &SimHost)| {
                    planned.due.contains(&before.name) && before.boot == now.status.boot
                };
                let is_so = !found.fleet.iter().zip(&world.hosts).any(is_left);
                world.require(is_so, || {
                    "what the command said is what is so, but a host has not rebooted".into()
                });
                Ok(())
            }
            Self::Rotate { subject, without } => {
                let without = without.clone();
                let request = rotate::RotateRequest {
                    subject: Some(*subject),
                    own_ca: None,
                    now: false,
                    without,
                    backs_up: false,
                };
                runner.run(&request.plan(&found, &current, &phases(&request, &current)?)?).await
            }
        }
    }

    /// `upgrade` changes images without updating the inventory, which `apply` rightly shows as an edit.
    fn follows_upgrade(&self, objects: &[Object]) -> bool {
        let image =
            |object: &Value| object.pointer("/spec/template/spec/containers/0/image").cloned();
        objects.iter().any(|object| object.live.as_ref().and_then(image) != image(object.next()))
    }

    fn check_what_it_says(&self, world: &mut World, outcome: &Result<()>) {
        let revision = world.open(&world.etcd.published.spec).with_its_etcd_image();
        let is_so = match (self, outcome) {
            (Self::Apply(assets), Ok(())) => {
                let is_live = |wanted: Manifest| match Workload::of(&wanted) {
                    Some(workload) => {
                        world.etcd.workloads[&workload]["spec"] == wanted.object["spec"]
                    }
                    None => world.etcd.config_map == wanted.object,
                };
                let private = |revision: &RevisionData| revision.private().unwrap().clone();
                assets.is_good()
                    && assets.manifests().into_iter().all(is_live)
                    && private(&revision) == private(&assets.revision(&revision.keys))
            }
            (Self::Upgrade { target, .. }, Ok(())) => {
                WORKLOADS.iter().all(|name| world.version_of(name) == *target)
            }
            (Self::Rotate { subject, .. }, Ok(())) => {
                // The last phase of a CA's rotation may wait on, behind that of another key.
                revision.keys.underway.iter().all(|waits| !waits.subjects.contains(subject))
                    && world.kept_keys == revision.keys
            }
            (_, Err(error)) if describe(error).contains("was undone") => {
                let versions: BTreeSet<_> =
                    WORKLOADS[..3].iter().map(|name| world.version_of(name)).collect();
                versions.len() == 1 && !world.etcd.workloads.values().any(rules::has_bad_flag)
            }
            (Self::Reboot, _) | (_, Err(_)) => true,
        };
        let said = outcome.as_ref().map_err(describe).err().unwrap_or("success".into());
        world
            .require(is_so, || format!("what the command said is what is so, but it said: {said}"));
    }
}

/// The revisions of a rotation, whose keys are only numbers.
fn phases(request: &rotate::RotateRequest, current: &RevisionData) -> Result<rotate::Phases> {
    let (subjects, first) = request.place(current)?;
    let mut revisions: Vec<(Phase, RevisionData)> = Vec::new();
    for phase in std::iter::successors(Some(first), |phase| phase.next()) {
        let from = revisions.last().map_or(current, |(_, revision)| revision);
        let mut keys = from.keys.after(&subjects, phase, &request.without);
        if subjects.contains(&Subject::Ca)
            && matches!(phase, Phase::Trust | Phase::Renew | Phase::Revoke)
        {
            keys.kubelets = Some(rules::level(&keys).to_string());
        }
        revisions.push((phase, operator::with_keys(from, keys)));
    }
    Ok(rotate::Phases { subjects, revisions })
}

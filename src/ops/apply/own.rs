//! The workloads that the cluster itself rests on. Each must prove itself, and is put back if it does not.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::PodSpec;
use kube::Client;
use serde_json::json;

use super::ledger::{self, Ledger};
use super::object::Object;
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::Spec;
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::Manifest;
use crate::ops::boot::add_ons::ADD_ONS;
use crate::ops::change::turns::Turns;
use crate::ops::change::workload::Workload;
use crate::ops::change::{Failed, images};
use crate::util::error::{Hint, describe, problem};
use crate::util::say;
use crate::util::text::sha256;

/// On a pod template: the checksum of its ConfigMaps and Secrets, once one of those has changed.
const INPUTS: &str = "bootkube.io/inputs";

/// A workload, with the ConfigMaps and Secrets of the assets that it uses.
pub struct Unit<'a> {
    object: &'a Object,
    inputs: Vec<&'a Object>,
    workload: Workload,
}

/// Those that have a change.
pub fn units(objects: &[Object]) -> Vec<Unit<'_>> {
    let mut all: Vec<_> = all(objects).map(|(_, unit)| unit).collect();
    all.retain(|unit| unit.objects().any(is_changing));
    all
}

/// In the order of an upgrade.
fn all(objects: &[Object]) -> impl Iterator<Item = (usize, Unit<'_>)> {
    let control_plane =
        Component::ALL.map(|component| ["DaemonSet", KUBE_SYSTEM, component.name()]);
    let add_ons = ADD_ONS.map(|add_on| [add_on.kind, add_on.namespace, add_on.name]);
    control_plane.into_iter().chain(add_ons).filter_map(|[kind, namespace, name]| {
        let at = objects.iter().position(|it| it.given.is(kind, namespace, name))?;
        let object = &objects[at];
        let used = Spec::new(pod(&object.given)).inputs();
        let is_used =
            |it: &&Object| used.iter().any(|(kind, name)| it.given.is(kind, namespace, name));
        Some((
            at,
            Unit {
                object,
                inputs: objects.iter().filter(is_used).collect(),
                workload: Workload::of(&object.given)?,
            },
        ))
    })
}

/// Has a workload restart with a changed input. A kubelet would slip that under its pods, unproved.
pub async fn mark(applier: &Applier, objects: &mut [Object]) -> Result<()> {
    let mark_of = |(at, unit): (usize, Unit)| {
        let live = unit.object.live.as_ref()?;
        let present = live["spec"]["template"]["metadata"]["annotations"][INPUTS].as_str();
        let changes = unit.inputs.iter().any(|it| is_changing(it));
        // With the workload's generation, going back from an edit of an input restarts it too.
        let inputs: Vec<_> = unit.inputs.iter().map(|it| &it.given.object).collect();
        let fresh =
            || sha256(json!([inputs, live["metadata"]["generation"]]).to_string())[..16].to_owned();
        Some((at, changes.then(fresh).or(present.map(String::from))?))
    };
    for (at, mark) in all(objects).filter_map(mark_of).collect::<Vec<_>>() {
        let template = json!({"metadata": {"annotations": {INPUTS: mark}}});
        let object = &mut objects[at];
        json_patch::merge(&mut object.wanted.object, &json!({"spec": {"template": template}}));
        // A difference that the mark alone makes is no edit.
        object.is_as_applied &= object.differs();
        object.rehearse(applier, MANAGER).await?;
    }
    Ok(())
}

/// The control plane is one step, and once that is done it is final. Each add-on is a step of its own.
pub async fn roll(turns: &Turns<'_>, units: Vec<Unit<'_>>, ledger: &mut Ledger) -> Result<()> {
    let (control_plane, add_ons): (Vec<_>, Vec<_>) =
        units.into_iter().partition(|it| it.workload.component().is_some());
    for step in [&control_plane[..]].into_iter().chain(add_ons.chunks(1)) {
        take(turns, step, ledger).await?;
    }
    // What is left is of objects that are no longer in the assets.
    ledger.undo.clear();
    Ok(())
}

async fn take(turns: &Turns<'_>, units: &[Unit<'_>], ledger: &mut Ledger) -> Result<()> {
    let mut begun = 0;
    let each = async {
        for unit in units {
            unit.note_undo(turns, ledger).await?;
            begun += 1;
            say::step(format_args!("changing {}", unit.workload.name));
            unit.set(turns, unit.objects().map(|it| it.wanted.clone()).collect(), ledger).await?;
        }
        anyhow::Ok(())
    };
    let outcome = match each.await {
        Ok(()) => {
            ledger.note(units.iter().flat_map(Unit::objects).map(|it| &it.given));
            Ok(())
        }
        Err(error)
            if error.is::<Failed>() || units.iter().any(|it| it.workload.component().is_some()) =>
        {
            let cause = describe(&error);
            say::step(format_args!("undoing that, because {cause}"));
            // Last first, so that nothing is ever newer than the API server.
            for unit in units[..begun].iter().rev() {
                let before = unit
                    .objects()
                    .filter_map(|it| ledger.undo.get(&ledger::key(&it.given))?.clone());
                let before =
                    before.map(|object| Manifest { file: "the cluster".into(), object }).collect();
                unit.set(turns, before, ledger)
                    .await
                    .with_context(|| format!("{cause}; the undo is unfinished"))?;
            }
            Err(
                problem!("the change was undone, because {cause}"; "correct that, and run the command again"),
            )
        }
        Err(error) => {
            return Err(error).context("the change is paused").hint("run the command again");
        }
    };
    for object in units.iter().flat_map(Unit::objects) {
        ledger.undo.remove(&ledger::key(&object.given));
    }
    ledger.save(turns.client).await.and(outcome)
}

impl Unit<'_> {
    pub fn has(&self, object: &Object) -> bool {
        self.objects().any(|it| std::ptr::eq(it, object))
    }

    /// A Deployment keeps its old pods until the new ones run, and so needs none beforehand.
    pub async fn add_images(&self, client: &Client, wanted: &mut images::Wanted) -> Result<()> {
        let Some(live) = self.object.as_live().filter(|it| it.kind() == "DaemonSet") else {
            return Ok(());
        };
        let images = |pod: &PodSpec| -> Vec<String> {
            pod.containers
                .iter()
                .chain(pod.init_containers.iter().flatten())
                .filter_map(|it| it.image.clone())
                .collect()
        };
        let old = images(&pod(&live));
        let next = pod(&self.object.given);
        let new = images(&next);
        wanted.add(
            &self.workload.nodes(client).await?,
            new.iter().filter(|it| !old.contains(it)),
            &next,
        );
        Ok(())
    }

    /// The inputs first.
    fn objects(&self) -> impl Iterator<Item = &Object> {
        self.inputs.iter().copied().chain([self.object])
    }

    async fn note_undo(&self, turns: &Turns<'_>, ledger: &mut Ledger) -> Result<()> {
        let ask =
            async || Ok(self.object.live.is_some() && self.workload.is_well(turns.client).await?);
        let was_well = turns.deadline().gently(&self.workload.name, ask).await?;
        for object in self.objects() {
            let before = object.as_live().filter(|_| was_well).map(|it| it.object);
            ledger.undo.entry(ledger::key(&object.given)).or_insert(before);
        }
        ledger.save(turns.client).await
    }

    async fn set(
        &self,
        turns: &Turns<'_>,
        manifests: Vec<Manifest>,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let applier = Applier::new(turns.client.clone(), turns.deadline(), true);
        let record = |manifest: &_, live: &_| ledger.record_applied(manifest, live);
        let applied = applier.apply_and_tell(&manifests, MANAGER, record).await;
        applied.map_err(|error| Failed(describe(&error)))?;
        // An add-on that was not well before may be waiting for a later step, such as a network's chart.
        let was_well =
            ledger.undo.get(&ledger::key(&self.object.given)).is_some_and(Option::is_some);
        if !manifests.is_empty() && (was_well || self.workload.component().is_some()) {
            self.workload.await_rollout(turns.client, turns.timeout).await?;
        }
        Ok(())
    }
}

fn is_changing(object: &Object) -> bool {
    object.differs() || object.is_under_way
}

fn pod(manifest: &Manifest) -> PodSpec {
    manifest.typed("/spec/template/spec").unwrap_or_default()
}

//! The workloads that the cluster itself depends on, each with its inputs: its ConfigMaps and Secrets.
//!
//! A change of an input marks the pod template. A kubelet would otherwise slip the new content under pods
//! that run, unproved.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::json;

use crate::fallback::Spec;
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::Manifest;
use crate::plan::Found;
use crate::rollout::live::Object;
use crate::rollout::live::images::Images;
use crate::rollout::workload::{Workload, Write};
use crate::rollout::{Step, WorkloadChange};
use crate::util::text::sha256;

/// On a pod template: the checksum of its ConfigMaps and Secrets, once one of those has changed.
const INPUTS: &str = "bootkube.io/inputs";

pub struct Unit<'a> {
    /// The position of `object` among all objects.
    index: usize,
    object: &'a Object<'a>,
    inputs: Vec<&'a Object<'a>>,
    workload: Workload,
    pod: PodSpec,
}

pub fn changing<'a>(objects: &'a [Object]) -> Vec<Unit<'a>> {
    all(objects)
        .filter(|unit| unit.object.is_under_way || unit.objects().any(Object::differs))
        .collect()
}

/// In the order of an upgrade.
fn all<'a>(objects: &'a [Object]) -> impl Iterator<Item = Unit<'a>> {
    Workload::own().filter_map(|workload| {
        let is_workload = |object: &Object| Workload::of(&object.given).as_ref() == Some(&workload);
        let index = objects.iter().position(is_workload)?;
        let object = &objects[index];
        let pod: PodSpec = object.given.typed("/spec/template/spec").unwrap_or_default();
        let used = Spec::new(pod.clone()).inputs();
        let is_used = |input: &&Object| {
            used.iter().any(|(kind, name)| input.given.is(kind, &workload.namespace, name))
        };
        let inputs = objects.iter().filter(is_used).collect();
        Some(Unit { index, object, inputs, workload, pod })
    })
}

/// Restarts each workload whose inputs change. Otherwise the kubelet would update running pods, unproved.
pub async fn mark(applier: &Applier, objects: &mut [Object<'_>]) {
    let mark_of = |unit: Unit| {
        let live = unit.object.live.as_ref()?;
        let present = live["spec"]["template"]["metadata"]["annotations"][INPUTS].as_str();
        // A run that was cut short may have written the inputs, and not yet the workload.
        let changes = unit.inputs.iter().any(|input| input.differs() || unit.object.is_under_way);
        // The generation is in the checksum, so that reverting a hand edit of an input restarts the pods too.
        let inputs: Vec<_> = unit.inputs.iter().map(|input| &input.given.object).collect();
        let fresh =
            || sha256(json!([inputs, live["metadata"]["generation"]]).to_string())[..16].to_owned();
        Some((unit.index, changes.then(fresh).or(present.map(String::from))?))
    };
    for (index, mark) in all(objects).filter_map(mark_of).collect::<Vec<_>>() {
        let template = json!({"metadata": {"annotations": {INPUTS: mark}}});
        let object = &mut objects[index];
        json_patch::merge(
            &mut object.wanted.to_mut().object,
            &json!({"spec": {"template": template}}),
        );
        // A difference that the mark alone makes is no edit.
        object.is_as_applied &= object.differs();
        object.dry_run(applier, MANAGER).await;
    }
}

impl Unit<'_> {
    pub fn has(&self, object: &Object) -> bool {
        self.objects().any(|own| std::ptr::eq(own, object))
    }

    pub fn step(&self, found: &Found) -> Step<'static> {
        let before = || Write::Objects(self.objects().filter_map(Object::as_live).collect());
        Step::Workload(WorkloadChange {
            workload: self.workload.clone(),
            write: Write::Objects(
                self.objects().map(|object| Manifest::clone(&object.wanted)).collect(),
            ),
            before: self.object.live.is_some().then(before),
            was_well: found.running(&self.workload).is_some_and(|running| running.is_well),
        })
    }

    pub fn add_images(&self, found: &Found, images: &mut Images) {
        if let Some(running) = found.running(&self.workload) {
            let containers =
                self.pod.containers.iter().chain(self.pod.init_containers.iter().flatten());
            let wanted = containers.filter_map(|container| container.image.as_ref());
            images.add(
                running,
                wanted.filter(|&image| !running.images().any(|old| old == image)),
                &self.pod,
            );
        }
    }

    /// The inputs, and then the workload.
    fn objects(&self) -> impl Iterator<Item = &Object<'_>> {
        self.inputs.iter().copied().chain([self.object])
    }
}

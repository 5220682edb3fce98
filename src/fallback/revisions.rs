//! The ControllerRevisions of a component's DaemonSet.
//!
//! A newer controller manager may serialise a template differently, and then makes a second revision of
//! it without replacing a pod. Such revisions are twins, and what holds for one holds for all.

use anyhow::Result;
use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::config::{Component, KUBE_SYSTEM};

pub struct Revisions {
    component: Component,
    pub all: Vec<ControllerRevision>,
}

impl Revisions {
    pub async fn of(admin: &Client, component: Component) -> Result<Self> {
        let selector = ListParams::default().labels(&format!("k8s-app={component}"));
        let all = api(admin).list(&selector).await?.items;
        Ok(Self { component, all })
    }

    /// The revision with that hash, and its twins.
    pub fn like(&self, hash: &str) -> impl Iterator<Item = &ControllerRevision> {
        let name = name(self.component, hash);
        let wanted = self.all.iter().find(|found| found.name_any() == name).and_then(template);
        self.all.iter().filter(move |other| wanted.is_some() && template(other) == wanted)
    }

    /// The command that undoes all edits since the revision which a host has kept, if there were any.
    pub fn undo_command(&self, kept: Option<&str>) -> Option<String> {
        let name = self.component;
        let undo = format!("kubectl -n {KUBE_SYSTEM} rollout undo daemonset/{name}");
        let Some(kept) = kept else { return (self.all.len() > 1).then_some(undo) };
        // After two bad edits in a row, a plain undo would go back and forth between them.
        match self.like(kept).map(|twin| twin.revision).max() {
            Some(number) => {
                let is_edited = self.all.iter().any(|other| other.revision > number);
                is_edited.then(|| format!("{undo} --to-revision={number}"))
            }
            // The revision was pruned, or deleted with its DaemonSet. `apply` would leave added fields.
            None => Some(format!("kubectl replace -f assets/manifests/{name}.yaml")),
        }
    }
}

pub fn api(admin: &Client) -> Api<ControllerRevision> {
    Api::namespaced(admin.clone(), KUBE_SYSTEM)
}

pub fn name(component: Component, hash: &str) -> String {
    format!("{component}-{hash}")
}

/// The template without its nulls: before 1.34 each had `creationTimestamp: null`.
fn template(revision: &ControllerRevision) -> Option<Value> {
    let mut template = json!({});
    json_patch::merge(&mut template, &revision.data.as_ref()?.0);
    Some(template)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn revision(hash: &str, number: i64, image: &str, metadata: Value) -> ControllerRevision {
        let template = json!({"metadata": metadata, "spec": {"containers": [{"image": image}]}});
        serde_json::from_value(json!({
            "metadata": {"name": format!("kube-scheduler-{hash}")},
            "revision": number,
            "data": {"spec": {"template": template}},
        }))
        .unwrap()
    }

    #[test]
    fn the_way_back_is_to_the_kept_revision_or_to_the_manifest_if_that_is_gone() {
        let undo_command = |hashes: &[&str], kept| {
            let all =
                hashes.iter().zip(1..).map(|(it, number)| revision(it, number, it, json!({})));
            Revisions { component: Component::Scheduler, all: all.collect() }.undo_command(kept)
        };
        let undo = "kubectl -n kube-system rollout undo daemonset/kube-scheduler";
        let replace = "kubectl replace -f assets/manifests/kube-scheduler.yaml";
        assert_eq!(
            undo_command(&["a", "b", "c"], Some("a")),
            Some(format!("{undo} --to-revision=1"))
        );
        assert_eq!(undo_command(&["a", "b"], Some("b")), None);
        assert_eq!(undo_command(&["b"], Some("a")).unwrap(), replace);
        assert_eq!(undo_command(&["b", "c"], Some("a")).unwrap(), replace);
        assert_eq!(undo_command(&["a", "b"], None).unwrap(), undo);
        assert_eq!(undo_command(&["a"], None), None);
    }

    #[test]
    fn a_template_that_a_newer_controller_wrote_down_again_is_a_twin() {
        let all = vec![
            revision("a", 1, "v1.33.4", json!({"creationTimestamp": null})),
            revision("b", 2, "v1.34.3", json!({"creationTimestamp": null})),
            revision("c", 3, "v1.34.3", json!({})),
            revision("d", 4, "v1.34.3", json!({"annotations": {"restartedAt": "noon"}})),
        ];
        let revisions = Revisions { component: Component::Scheduler, all };
        let like = |hash| revisions.like(hash).map(|it| it.revision).collect::<Vec<_>>();
        assert_eq!(["a", "b", "c", "d"].map(like), [vec![1], vec![2, 3], vec![2, 3], vec![4]]);
        assert!(like("gone").is_empty());
    }
}

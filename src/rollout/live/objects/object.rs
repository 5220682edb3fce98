//! One object: as the assets have it, as it is, and as applying would leave it.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::difference::{Difference, Origin};
use crate::config::token;
use crate::k8s::apply::{AT_ONCE, Applier, UnknownKind};
use crate::k8s::managers::{self, TakenField};
use crate::k8s::manifest::{ApplyPhase, Manifest, secret};
use crate::k8s::{self, MANAGER};
use crate::rollout::live::applied::Applied;
use crate::rollout::workload::Workload;
use crate::util::error::{Hint, describe};
use crate::util::text::join;
use crate::util::yaml;

/// There may be ten thousand of these, so each borrows what it can.
pub struct Object<'a> {
    pub given: Cow<'a, Manifest>,
    /// `given`, without the fields that are `taken`, and with any annotation that restarts its pods.
    pub wanted: Cow<'a, Manifest>,
    /// The fields that are left to controllers.
    pub taken: Vec<TakenField>,
    pub live: Option<Value>,
    /// What applying would make of `live`. `None` if that is no different, or there is no `live`.
    changed: Option<Value>,
    /// Why the API refused the dry run.
    pub rejection: Option<String>,
    /// The manifest is as it was last applied, so a difference does not come from the assets.
    pub is_as_applied: bool,
    /// An unfinished rollout has begun to change this object.
    pub is_under_way: bool,
}

impl<'a> Object<'a> {
    pub async fn inspect_all(
        applier: &Applier,
        manifests: impl Iterator<Item = Cow<'a, Manifest>>,
        manager: &str,
        applied: &Applied,
    ) -> Result<Vec<Self>> {
        stream::iter(manifests)
            .map(|manifest| Self::inspect(applier, manifest, manager, applied))
            .buffered(AT_ONCE)
            .try_collect()
            .await
    }

    async fn inspect(
        applier: &Applier,
        given: Cow<'a, Manifest>,
        manager: &str,
        applied: &Applied,
    ) -> Result<Self> {
        let mut object = Self::find(applier, given).await?;
        object.leave_to_controllers(manager, applied);
        object.dry_run(applier, manager).await;
        Ok(object)
    }

    /// A field that a controller has taken stays its own until the assets change it, and an autoscaler's
    /// even then.
    fn leave_to_controllers(&mut self, manager: &str, applied: &Applied) {
        let Some(live) = self.live.as_ref().filter(|_| !self.is_component()) else { return };
        let mut sent = secret::as_sent(&self.given);
        self.taken = managers::taken_fields(&sent, live, manager);
        self.taken.retain(|field| {
            field.is_by_autoscaler || applied.has_field_of(&self.given, field.pointer.as_str())
        });
        if !self.taken.is_empty() {
            self.taken.iter().for_each(|field| drop(field.pointer.delete(&mut sent)));
            self.wanted.to_mut().object = sent;
        }
    }

    /// Nothing but a person has any business with the three components.
    fn is_component(&self) -> bool {
        Workload::of(&self.given).is_some_and(|workload| workload.component().is_some())
    }

    /// Reads the live object, with no dry run.
    pub async fn find(applier: &Applier, given: Cow<'a, Manifest>) -> Result<Self> {
        let live = applier.find(&given).await.hint("see `bootkube status`")?;
        Ok(Self::new(given, live))
    }

    pub fn new(given: Cow<'a, Manifest>, live: Option<Value>) -> Self {
        Self {
            wanted: given.clone(),
            given,
            taken: Vec::new(),
            live,
            changed: None,
            rejection: None,
            is_as_applied: false,
            is_under_way: false,
        }
    }

    pub async fn dry_run(&mut self, applier: &Applier, manager: &str) {
        let next = applier.dry_run(&self.wanted, manager).await.unwrap_or_else(|error| {
            // Its kind, its namespace or its account may be as new as it is.
            let is_early =
                error.is::<UnknownKind>() || matches!(k8s::status_of(&error), Some(403 | 404));
            self.rejection = (self.live.is_some() || !is_early).then(|| describe(&error));
            self.wanted.object.clone()
        });
        self.set_next(next);
    }

    /// The object as applying would leave it.
    pub fn next(&self) -> &Value {
        self.changed.as_ref().or(self.live.as_ref()).unwrap_or(&self.wanted.object)
    }

    pub fn set_next(&mut self, next: Value) {
        let differs =
            self.live.as_ref().is_some_and(|live| *live != next && plain(live) != plain(&next));
        self.changed = differs.then_some(next);
    }

    pub fn differs(&self) -> bool {
        match &self.live {
            Some(_) => self.changed.is_some(),
            None => !(self.is_as_applied && self.given.expires()),
        }
    }

    /// Whether its pods would be replaced.
    pub fn restarts(&self) -> bool {
        let live = self.live.as_ref().filter(|_| self.given.group() == "apps");
        live.is_some_and(|live| live["spec"]["template"] != self.next()["spec"]["template"])
    }

    /// The people's tools that would lose a field.
    pub fn editors(&self) -> BTreeSet<&str> {
        let writes =
            |object| Value::pointer(object, "/metadata/managedFields").and_then(Value::as_array);
        let Some((before, after)) = self.live.as_ref().and_then(writes).zip(writes(self.next()))
        else {
            return BTreeSet::new();
        };
        let stays = |write: &&Value| {
            after.iter().any(|new| ["manager", "fieldsV1"].iter().all(|key| new[key] == write[key]))
        };
        // The status may have changed between the read and the dry run.
        let edits = before.iter().filter(|old| old["subresource"] != "status" && !stays(old));
        let names = edits.filter_map(|write| write["manager"].as_str());
        names.filter(|name| managers::is_tool(name) || self.is_component()).collect()
    }

    pub fn origin(&self) -> Origin {
        let mut editors = self.editors();
        editors.remove(MANAGER);
        match &self.live {
            Some(_) if !editors.is_empty() => {
                Origin::Edit(format!("in the cluster, by {}", join(editors, ", ")))
            }
            Some(_) if self.is_as_applied => Origin::Edit("in the cluster".into()),
            None if self.is_as_applied => Origin::Missing,
            _ => Origin::Assets,
        }
    }

    pub fn difference(&self, origin: Origin) -> Result<Difference> {
        let text = |object: &Value| yaml::to_string(&plain(object));
        let is_gone = matches!(origin, Origin::Leftover | Origin::Dropped);
        Ok(Difference {
            subject: self.given.subject(),
            source: self.given.file.clone(),
            old: self.live.as_ref().map(text).transpose()?.unwrap_or_default().into(),
            new: if is_gone { Vec::new() } else { text(self.next())?.into() },
            origin,
        })
    }

    pub fn uid(&self) -> Option<&str> {
        self.live.as_ref()?["metadata"]["uid"].as_str()
    }

    pub fn is_foundation(&self) -> bool {
        ApplyPhase::of(&self.given) <= ApplyPhase::Foundations && self.given.is_built_in()
    }

    /// The live object, as a manifest.
    pub fn as_live(&self) -> Option<Manifest> {
        Some(Manifest { file: "the cluster".into(), object: plain(self.live.as_ref()?) })
    }
}

/// `apply` skips join tokens, so that an expired one never comes back. `start` and `token create` make them.
pub fn is_token(manifest: &Manifest) -> bool {
    manifest.kind() == "Secret" && manifest.text("/type") == Some(token::SECRET_TYPE)
}

/// `object` without the fields that the API server and the controllers maintain.
fn plain(object: &Value) -> Value {
    let theirs = json!({"status": null, "metadata": {
        "creationTimestamp": null, "generation": null, "managedFields": null, "resourceVersion": null, "uid": null,
        "annotations": {
            "deployment.kubernetes.io/revision": null,
            "deprecated.daemonset.template.generation": null,
            "kubectl.kubernetes.io/last-applied-configuration": null,
        },
    }});
    let mut plain = object.clone();
    json_patch::merge(&mut plain, &theirs);
    if plain["metadata"]["annotations"] == json!({}) {
        json_patch::merge(&mut plain, &json!({"metadata": {"annotations": null}}));
    }
    plain.sort_all_objects();
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_is_a_field_that_another_would_lose_or_a_difference_that_the_assets_did_not_make() {
        let with = |writes: &[(&str, &str)]| {
            let writes = writes
                .iter()
                .map(|(manager, field)| json!({"manager": manager, "fieldsV1": {*field: {}}}));
            json!({"metadata": {"managedFields": writes.collect::<Vec<_>>()}})
        };
        let origin = |live: Option<Value>, is_as_applied| {
            let given = Manifest { file: String::new(), object: Value::Null };
            let next = with(&[(MANAGER, "f:a"), ("kubectl-label", "f:labels")]);
            Object { changed: Some(next), is_as_applied, ..Object::new(Cow::Owned(given), live) }
                .origin()
        };
        let ours = with(&[(MANAGER, "f:b"), ("kubectl-label", "f:labels")]);
        assert_eq!(origin(Some(ours.clone()), false), Origin::Assets);
        assert_eq!(origin(Some(ours), true), Origin::Edit("in the cluster".into()));
        assert_eq!(
            origin(Some(with(&[("kubectl-edit", "f:a")])), false),
            Origin::Edit("in the cluster, by kubectl-edit".into())
        );
        assert_eq!(origin(Some(with(&[("an-operator", "f:a")])), false), Origin::Assets);
        let mut status = with(&[("kube-controller-manager", "f:status")]);
        status["metadata"]["managedFields"][0]["subresource"] = "status".into();
        assert_eq!(origin(Some(status), false), Origin::Assets);
        assert_eq!([origin(None, true), origin(None, false)], [Origin::Missing, Origin::Assets]);
    }
}

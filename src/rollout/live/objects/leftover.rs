//! An object that was applied once and is no longer in the assets, and what `--prune` does with it.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::difference::{Difference, Origin};
use super::inventory::{self, Inventory};
use super::object::Object;
use crate::assets::Assets;
use crate::assets::charts::Release;
use crate::k8s::apply::{AT_ONCE, Applier};
use crate::k8s::manifest::Manifest;
use crate::k8s::{self, MANAGER, managers};
use crate::util::error::Hint;
use crate::util::say;

pub struct Leftover {
    pub object: Object<'static>,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Delete,
    /// The object stays, without the fields that we set.
    Disown,
    /// The object stays as it is.
    Spare,
}

impl Leftover {
    /// Also updates the inventory: drops what is gone, and renames what the assets have under another name.
    pub async fn all(
        applier: &Applier,
        assets: &Assets,
        inventory: &mut Inventory,
    ) -> Result<Vec<Self>> {
        let own = by_key(&assets.manifests);
        let of_charts = by_key(assets.releases.iter().flat_map(Release::manifests));
        let find = async |manifest| {
            let served = applier.as_served(manifest).await.hint("see `bootkube status`")?;
            Object::find(applier, Cow::Owned(served)).await
        };
        let absent = inventory.all().filter(|entry| !own.contains_key(&inventory::key(entry)));
        let found: Vec<_> = stream::iter(absent).map(find).buffered(AT_ONCE).try_collect().await?;

        let mut leftovers = Vec::new();
        for object in found {
            let given = &object.given;
            let Some(live) = &object.live else {
                inventory.forget(given);
                continue;
            };
            if let Some(wanted) = namesake(given, live, &own) {
                inventory.rename(given, wanted);
            } else if namesake(given, live, &of_charts).is_some() {
                inventory.forget(given);
            } else if let Some(fate) = fate(given, live, inventory.is_ours(given, live)) {
                leftovers.push(Self { object, fate }.after_dry_run(applier).await);
            } else {
                inventory.forget(given);
            }
        }
        Ok(leftovers)
    }

    async fn after_dry_run(mut self, applier: &Applier) -> Self {
        if self.fate == Fate::Disown {
            match applier.dry_run(&self.object.given.name_only(), MANAGER).await {
                Ok(next) if self.would_cut_traffic(&next) => self.fate = Fate::Spare,
                Ok(next) => self.object.set_next(next),
                // The object is invalid without our fields, as a Deployment is without its selector.
                Err(error) if matches!(k8s::status_of(&error), Some(400 | 403 | 422)) => {
                    self.fate = Fate::Spare;
                }
                // Only `--prune` needs an answer, and it asks again.
                Err(_) => {}
            }
        }
        self
    }

    /// A NetworkPolicy without its rules denies all, and without its selector it does so for every pod.
    fn would_cut_traffic(&self, next: &Value) -> bool {
        self.object.given.kind() == "NetworkPolicy"
            && self.object.live.as_ref().is_some_and(|live| live["spec"] != next["spec"])
    }

    pub fn difference(&self) -> Result<Difference> {
        self.object.difference(match self.fate {
            Fate::Delete => Origin::Leftover,
            Fate::Disown => Origin::Disowned,
            Fate::Spare => Origin::Spared,
        })
    }

    /// Touches only the very object that the plan showed, and none that has taken its name since.
    pub async fn prune(&self, applier: &Applier) -> Result<()> {
        let subject = self.object.given.subject();
        let uid = self.object.uid().with_context(|| format!("{subject} has no uid"))?;
        // An earlier step may have changed its CRD.
        let manifest = || applier.as_served(Manifest::clone(&self.object.given));
        match self.fate {
            Fate::Delete => {
                applier.delete_exactly(&manifest().await?, uid).await?;
                say::step(format_args!("deleted {subject}"));
            }
            Fate::Disown => {
                applier.disown(&manifest().await?, uid, MANAGER).await?;
                say::step(format_args!("kept {subject}, and gave up its fields"));
            }
            Fate::Spare => {}
        }
        Ok(())
    }
}

fn by_key<'a>(manifests: impl IntoIterator<Item = &'a Manifest>) -> HashMap<String, &'a Manifest> {
    manifests.into_iter().map(|manifest| (inventory::key(manifest), manifest)).collect()
}

/// The manifest for the same object as `entry`. The API ignores the namespace of a cluster-wide object.
fn namesake<'a>(
    entry: &Manifest,
    live: &Value,
    manifests: &HashMap<String, &'a Manifest>,
) -> Option<&'a Manifest> {
    if live["metadata"]["namespace"].is_string() {
        return manifests.get(&inventory::key(entry)).copied();
    }
    let name = (entry.group(), entry.kind(), entry.name());
    manifests.values().copied().find(|other| (other.group(), other.kind(), other.name()) == name)
}

/// `None` if neither the object nor any of its fields is ours.
fn fate(entry: &Manifest, live: &Value, is_ours: bool) -> Option<Fate> {
    if !is_ours || belongs_to_kubernetes(entry) {
        managers::has_applied(live, MANAGER).then_some(Fate::Disown)
    } else if entry.holds_data() {
        Some(Fate::Spare)
    } else {
        Some(Fate::Delete)
    }
}

/// Kubernetes makes these objects itself and pods depend on them, even if our manifest came first.
fn belongs_to_kubernetes(entry: &Manifest) -> bool {
    matches!(
        (entry.group(), entry.kind(), entry.name()),
        ("", "Node", _) | ("", "ServiceAccount", "default") | ("", "ConfigMap", "kube-root-ca.crt")
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn manifest(version: &str, kind: &str, metadata: Value) -> Manifest {
        let object = json!({"apiVersion": version, "kind": kind, "metadata": metadata});
        Manifest { file: String::new(), object }
    }

    #[test]
    fn only_what_we_made_is_deleted_and_never_a_node_or_what_holds_others_data() {
        for (kind, name, is_ours, manager, expected) in [
            ("ConfigMap", "a", true, MANAGER, Some(Fate::Delete)),
            ("ConfigMap", "a", false, MANAGER, Some(Fate::Disown)),
            ("ConfigMap", "a", false, "an-operator", None),
            ("Node", "a", true, MANAGER, Some(Fate::Disown)),
            ("ServiceAccount", "default", true, MANAGER, Some(Fate::Disown)),
            ("Namespace", "a", true, MANAGER, Some(Fate::Spare)),
            ("CustomResourceDefinition", "a", true, MANAGER, Some(Fate::Spare)),
            ("Namespace", "a", false, MANAGER, Some(Fate::Disown)),
        ] {
            let writes = json!([{"manager": manager, "operation": "Apply"}]);
            let live = json!({"metadata": {"managedFields": writes}});
            let entry = manifest("v1", kind, json!({"name": name}));
            assert_eq!(fate(&entry, &live, is_ours), expected, "{kind} {is_ours} {manager}");
        }
    }

    #[test]
    fn an_object_is_still_wanted_in_any_version_and_if_cluster_wide_in_any_namespace() {
        let wanted = [manifest("example.test/v1", "Issuer", json!({"name": "a"}))];
        let is_wanted = |namespace: &str, live_namespace: Value| {
            let metadata = json!({"name": "a", "namespace": namespace});
            let entry = manifest("example.test/v1beta1", "Issuer", metadata);
            let live = json!({"metadata": {"namespace": live_namespace}});
            namesake(&entry, &live, &by_key(&wanted)).is_some()
        };
        assert!(is_wanted("tools", Value::Null));
        assert!(is_wanted("default", "default".into()));
        assert!(!is_wanted("tools", "tools".into()));
    }
}

//! The inventory of what bootkube has applied. It tells a hand edit from a change of the assets, shows
//! what has left the assets, and tells objects that bootkube made from those that it only set fields of.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::assets::charts::record::{decode, encode};
use crate::config::KUBE_SYSTEM;
use crate::k8s::manifest::Manifest;
use crate::k8s::{MANAGER, managers};
use crate::util::error::Hint;
use crate::util::random;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// The Secret is in `kube-system`, as whoever writes it chooses what `--prune` deletes.
const NAME: &str = "bootkube-applied";
const KEY: &str = "ledger";
/// Long enough for a handover of the API server.
const SAVE_TIMEOUT: Span = Span(Duration::from_secs(60));

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    /// By [`key`]: the API version, and the start of the manifest's checksum. That is empty
    /// from just before an object's first apply until it is known to be done.
    objects: BTreeMap<String, (String, String)>,
    /// By [`key`]: the [`short_uid`] of the object that was seen there, and whether we made it.
    #[serde(default)]
    makers: BTreeMap<String, (String, bool)>,
    /// Salts the checksums of what is applied, as those are kept where a reader sees them.
    #[serde(default)]
    pub salt: String,
}

impl Inventory {
    pub async fn load(client: &Client) -> Result<Self> {
        let mut inventory = Self::read(client).await?;
        if inventory.salt.is_empty() {
            inventory.salt = random::hex::<16>()?;
        }
        Ok(inventory)
    }

    /// False for a user who may read no Secret.
    pub async fn is_readable(client: &Client) -> bool {
        let found = secrets(client).get_metadata_opt(NAME).await;
        !matches!(found, Err(kube::Error::Api(status)) if status.code == 403)
    }

    async fn read(client: &Client) -> Result<Self> {
        let secret =
            secrets(client).get_opt(NAME).await.hint("give an administrator's kubeconfig")?;
        let Some(encoded) = secret.and_then(|secret| secret.data?.remove(KEY)) else {
            return Ok(Self::default());
        };
        let inventory = decode(&encoded.0).ok().and_then(|json| serde_json::from_value(json).ok());
        inventory
            .with_context(|| format!("the Secret {NAME} in {KUBE_SYSTEM} is damaged"))
            .hint("delete it")
    }

    /// If nothing has changed, the API stores nothing.
    pub async fn save(&self, client: &Client) -> Result<()> {
        let encoded = encode(&serde_json::to_value(self)?)?;
        let secret = Patch::Apply(Secret {
            metadata: ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() },
            data: Some([(KEY.into(), ByteString(encoded.into()))].into()),
            ..Secret::default()
        });
        let save = async || {
            Ok(secrets(client).patch(NAME, &PatchParams::apply(MANAGER).force(), &secret).await?)
        };
        Deadline::after(SAVE_TIMEOUT).until("the record of what is applied", save).await.map(drop)
    }

    pub fn note<'a>(&mut self, applied: impl Iterator<Item = &'a Manifest>) {
        self.objects.extend(applied.map(|manifest| (key(manifest), entry(manifest))));
    }

    /// Lists objects before they are applied, so that a command that dies midway loses none.
    pub fn expect<'a>(&mut self, manifests: impl Iterator<Item = &'a Manifest>) {
        for manifest in manifests {
            let unconfirmed = (manifest.api_version().into(), String::new());
            self.objects.entry(key(manifest)).or_insert(unconfirmed);
        }
    }

    /// Marks objects that are about to change. Until they are noted as applied, a difference may be
    /// bootkube's own write, and so is no hand edit.
    pub fn mark_changing<'a>(&mut self, manifests: impl Iterator<Item = &'a Manifest>) {
        for manifest in manifests {
            self.objects.entry(key(manifest)).and_modify(|(_, checksum)| checksum.clear());
        }
    }

    /// Whether bootkube made this very object.
    pub fn is_ours(&self, manifest: &Manifest, live: &Value) -> bool {
        let key = key(manifest);
        let was_applied = match self.makers.get(&key) {
            Some((uid, is_ours)) if uid == short_uid(live) => return *is_ours,
            // An entry from before uids were kept. An object with no fields shows no manager.
            None if self.objects.get(&key).is_some_and(|(_, sum)| !sum.is_empty()) => true,
            _ => managers::has_applied(live, MANAGER),
        };
        was_applied && managers::is_only_author(live, MANAGER)
    }

    /// Records who made an object before we apply to it, which may take all fields from their author.
    pub fn record_found(&mut self, manifest: &Manifest, live: &Value) {
        let is_ours = self.is_ours(manifest, live);
        self.makers.insert(key(manifest), (short_uid(live).into(), is_ours));
    }

    /// `live` is the API's answer to an apply. If that made the object, it has no other author yet.
    pub fn record_applied(&mut self, manifest: &Manifest, live: &Value) {
        let key = key(manifest);
        if self.makers.get(&key).is_none_or(|(uid, _)| uid != short_uid(live)) {
            let is_ours = managers::is_only_author(live, MANAGER);
            self.makers.insert(key, (short_uid(live).into(), is_ours));
        }
    }

    /// Moves an entry, when two manifests name the same object differently.
    pub fn rename(&mut self, old: &Manifest, new: &Manifest) {
        if let Some(entry) = self.objects.remove(&key(old)) {
            self.objects.entry(key(new)).or_insert(entry);
        }
        if let Some(maker) = self.makers.remove(&key(old)) {
            self.makers.insert(key(new), maker);
        }
    }

    pub fn forget(&mut self, manifest: &Manifest) {
        self.objects.remove(&key(manifest));
        self.makers.remove(&key(manifest));
    }

    /// Whether `manifest` is exactly as it was last applied.
    pub fn has(&self, manifest: &Manifest) -> bool {
        self.objects.get(&key(manifest)) == Some(&entry(manifest))
    }

    /// The checksum of the manifest that the object was last applied from, if that is known.
    pub fn checksum_of(&self, manifest: &Manifest) -> Option<&str> {
        self.objects.get(&key(manifest)).map(|(_, sum)| sum.as_str()).filter(|sum| !sum.is_empty())
    }

    /// Every listed object, as a manifest with only its kind and name.
    pub fn all(&self) -> impl Iterator<Item = Manifest> {
        self.objects.iter().filter_map(|(key, (version, _))| {
            let [_, kind, namespace, name] =
                key.splitn(4, '/').collect::<Vec<_>>().try_into().ok()?;
            let metadata = json!({"name": name, "namespace": namespace});
            Some(Manifest {
                file: "the assets".into(),
                object: json!({"apiVersion": version, "kind": kind, "metadata": metadata}),
            })
        })
    }
}

pub fn key(manifest: &Manifest) -> String {
    manifest.identity().join("/")
}

fn entry(manifest: &Manifest) -> (String, String) {
    (manifest.api_version().into(), manifest.checksum())
}

/// Enough to tell apart objects that have had the same name. The inventory must fit in a Secret.
fn short_uid(live: &Value) -> &str {
    let uid = live["metadata"]["uid"].as_str().unwrap_or_default();
    uid.get(..8).unwrap_or(uid)
}

fn secrets(client: &Client) -> Api<Secret> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map() -> Manifest {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}});
        Manifest { file: String::new(), object }
    }

    fn live(uid: &str, managers: &[&str]) -> Value {
        let write =
            |manager| json!({"manager": manager, "operation": "Apply", "fieldsV1": {"f:data": {}}});
        json!({"metadata": {"uid": uid, "managedFields": Vec::from_iter(managers.iter().map(write))}})
    }

    #[test]
    fn what_we_made_stays_ours_whoever_edits_it_but_not_once_another_has_made_it_anew() {
        let mut inventory = Inventory::default();
        inventory.record_applied(&map(), &live("first", &[MANAGER]));
        inventory.note([&map()].into_iter());
        assert!(inventory.is_ours(&map(), &live("first", &[MANAGER, "kubectl-edit"])));
        assert!(!inventory.is_ours(&map(), &live("second", &["an-operator"])));
        assert!(!inventory.is_ours(&map(), &live("second", &[])));
    }

    #[test]
    fn what_was_there_before_never_becomes_ours() {
        for authors in [&["an-operator"][..], &[]] {
            let mut inventory = Inventory::default();
            inventory.record_found(&map(), &live("first", authors));
            inventory.record_applied(&map(), &live("first", &[MANAGER]));
            assert!(!inventory.is_ours(&map(), &live("first", &[MANAGER])));
        }
    }

    #[test]
    fn after_a_crash_before_the_record_an_object_is_listed_and_judged_by_its_managers() {
        let mut inventory = Inventory::default();
        inventory.expect([&map()].into_iter());
        assert!(inventory.all().count() == 1 && !inventory.has(&map()));
        assert!(inventory.is_ours(&map(), &live("first", &[MANAGER])));
        assert!(!inventory.is_ours(&map(), &live("first", &[MANAGER, "an-operator"])));
        assert!(!inventory.is_ours(&map(), &live("first", &[])));
    }

    #[test]
    fn an_entry_with_no_uid_is_ours_unless_another_manager_set_a_field() {
        let stored =
            json!({"objects": {"/ConfigMap/default/a": ["v1", "0123456789abcdef"]}, "undo": {}});
        let inventory: Inventory = serde_json::from_value(stored).unwrap();
        assert!(inventory.is_ours(&map(), &live("first", &[])));
        assert!(inventory.is_ours(&map(), &live("first", &[MANAGER, "kube-controller-manager"])));
        assert!(!inventory.is_ours(&map(), &live("first", &[MANAGER, "kubelet"])));
    }

    #[test]
    fn it_knows_a_manifest_however_it_is_written_and_can_name_it_once_it_is_gone() {
        let parse = |text: &str| Manifest::parse("f", text.as_bytes()).unwrap().remove(0);
        let role = parse(
            "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: 'a:b'}}",
        );
        let mut inventory = Inventory::default();
        inventory.note([&role].into_iter());
        assert!(inventory.has(&parse("kind: ClusterRole # why\nmetadata: {name: a:b}\napiVersion: rbac.authorization.k8s.io/v1")));
        assert!(!inventory.has(&parse("{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: 'a:b'}, rules: []}")));
        assert_eq!(inventory.all().map(|it| key(&it)).collect::<Vec<_>>(), [key(&role)]);
    }
}

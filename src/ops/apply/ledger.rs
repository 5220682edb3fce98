//! What bootkube has applied: by this an edit is told from a change, and a removal is noticed.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::object::is_token;
use crate::assets::Assets;
use crate::assets::charts::record::{decode, encode};
use crate::config::KUBE_SYSTEM;
use crate::k8s::MANAGER;
use crate::k8s::manifest::Manifest;
use crate::util::error::Hint;
use crate::util::span::Span;
use crate::util::text::sha256;
use crate::util::wait::Deadline;

/// In `kube-system`, as whoever writes it chooses what is deleted, and what an undo runs.
const NAME: &str = "bootkube-applied";
const KEY: &str = "ledger";
/// The API may be changing hands just then.
const PATIENCE: Span = Span(Duration::from_secs(60));

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// By [`key`]: the API version, and the start of the manifest's checksum.
    objects: BTreeMap<String, (String, String)>,
    /// What a step under way has changed, as it was if that is worth going back to.
    pub undo: BTreeMap<String, Option<Value>>,
}

impl Ledger {
    pub async fn of_boot(client: &Client, assets: &Assets) -> Result<()> {
        let mut ledger = Self::load(client).await?;
        ledger.undo.clear();
        ledger.note(assets.manifests.iter().filter(|it| !is_token(it)));
        ledger.save(client).await
    }

    /// A cluster of format 1 has an empty one.
    pub async fn load(client: &Client) -> Result<Self> {
        let secret =
            secrets(client).get_opt(NAME).await.hint("give an administrator's kubeconfig")?;
        let Some(encoded) = secret.and_then(|it| it.data?.remove(KEY)) else {
            return Ok(Self::default());
        };
        let ledger = decode(&encoded.0).ok().and_then(|it| serde_json::from_value(it).ok());
        ledger
            .with_context(|| format!("the Secret {NAME} in {KUBE_SYSTEM} is damaged"))
            .hint("delete it")
    }

    /// The API stores nothing if that is no change.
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
        Deadline::after(PATIENCE).until("the record of what is applied", save).await.map(drop)
    }

    pub fn is_unfinished(&self) -> bool {
        !self.undo.is_empty()
    }

    pub fn note<'a>(&mut self, applied: impl Iterator<Item = &'a Manifest>) {
        self.objects.extend(applied.map(|it| (key(it), entry(it))));
    }

    pub fn forget(&mut self, manifest: &Manifest) {
        self.objects.remove(&key(manifest));
    }

    /// Whether it is just as it was last applied.
    pub fn has(&self, manifest: &Manifest) -> bool {
        self.objects.get(&key(manifest)) == Some(&entry(manifest))
            && !self.undo.contains_key(&key(manifest))
    }

    /// Each with no more than its name.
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
    let mut sorted = manifest.object.clone();
    sorted.sort_all_objects();
    (manifest.api_version().into(), sha256(sorted.to_string())[..16].into())
}

fn secrets(client: &Client) -> Api<Secret> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_knows_a_manifest_however_it_is_written_and_can_name_it_once_it_is_gone() {
        let parse = |text: &str| Manifest::parse("f", text.as_bytes()).unwrap().remove(0);
        let role = parse(
            "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: 'a:b'}}",
        );
        let mut ledger = Ledger::default();
        ledger.note([&role].into_iter());
        assert!(ledger.has(&parse("kind: ClusterRole # why\nmetadata: {name: a:b}\napiVersion: rbac.authorization.k8s.io/v1")));
        assert!(!ledger.has(&parse("{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: 'a:b'}, rules: []}")));
        assert_eq!(ledger.all().map(|it| key(&it)).collect::<Vec<_>>(), [key(&role)]);
    }
}

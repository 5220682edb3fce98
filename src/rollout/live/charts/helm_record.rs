//! Helm's records of a release, in the cluster.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::assets::charts::record::{self, APPLIED, BY_US, INSTALLED};
use crate::assets::charts::{Release, ReleaseName};
use crate::k8s::gone;
use crate::rollout::live::Origin;

/// One revision of a release, as Helm stores it.
pub struct HelmRecord {
    secret: Secret,
    content: Value,
}

impl HelmRecord {
    /// Every record of `release`, the oldest first.
    pub async fn all(client: &Client, release: &ReleaseName) -> Result<Vec<Self>> {
        let listed = secrets(client, &release.namespace)
            .list(&ListParams::default().labels(&record::selector(&release.name)))
            .await?;
        let read = |secret: Secret| {
            let encoded = secret.data.as_ref().and_then(|data| data.get("release"));
            let content = encoded.context("it is empty").and_then(|bytes| record::decode(&bytes.0));
            Ok(Self {
                content: content
                    .with_context(|| format!("cannot read Helm's record {}", secret.name_any()))?,
                secret,
            })
        };
        let mut all = listed.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        all.sort_by_key(Self::number);
        Ok(all)
    }

    pub async fn newest(client: &Client, release: &ReleaseName) -> Result<Self> {
        Self::all(client, release).await?.pop().context("Helm has no record of the release")
    }

    pub fn reason_to_upgrade(&self, release: &Release) -> Result<Option<Origin>> {
        let description = self.content["info"]["description"].as_str().unwrap_or_default();
        let has_its_inputs = self.inputs() == release.inputs();
        Ok(match self.mark(APPLIED) {
            Some(digest) => (digest != release.digest()).then_some(Origin::Assets),
            // An upgrade of ours that has not proved itself has no mark either.
            None if self.number() > 1 && description.ends_with(BY_US) => Some(Origin::Assets),
            None if has_its_inputs && record::has_output_of(&self.content, release)? => None,
            None if has_its_inputs || description.ends_with(BY_US) => Some(Origin::Assets),
            None => Some(Origin::Edit("in the cluster, by helm".into())),
        })
    }

    pub async fn patch(&self, client: &Client, patch: Value) -> Result<()> {
        self.api(client)
            .patch(&self.secret.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await?;
        Ok(())
    }

    pub async fn set_manifest(&self, client: &Client, text: String) -> Result<()> {
        let mut content = self.content.clone();
        content["manifest"] = text.into();
        let patch = json!({"stringData": {"release": record::encode(&content)?}});
        self.patch(client, patch).await
    }

    pub fn manifest(&self) -> &str {
        self.content["manifest"].as_str().unwrap_or_default()
    }

    pub fn number(&self) -> u64 {
        self.content["version"].as_u64().unwrap_or_default()
    }

    pub fn status(&self) -> &str {
        self.content["info"]["status"].as_str().unwrap_or_default()
    }

    pub fn is_pending(&self) -> bool {
        self.status().starts_with("pending")
    }

    pub fn mark(&self, name: &str) -> Option<&str> {
        self.secret.annotations().get(name).map(String::as_str)
    }

    /// Helm keeps only ten records, but hands a label on from each to the next.
    pub fn shows_our_install(&self) -> bool {
        self.secret.labels().contains_key(INSTALLED)
            || self.content["info"]["description"] == format!("Installed {BY_US}")
    }

    /// The chart's version, and its values.
    pub fn inputs(&self) -> (String, Value) {
        record::inputs_of(&self.content)
    }

    pub async fn delete(&self, client: &Client) -> Result<()> {
        gone(self.api(client).delete(&self.secret.name_any(), &DeleteParams::default()).await)
    }

    fn api(&self, client: &Client) -> Api<Secret> {
        secrets(client, &self.secret.namespace().unwrap_or_default())
    }
}

fn secrets(client: &Client, namespace: &str) -> Api<Secret> {
    Api::namespaced(client.clone(), namespace)
}

//! The cluster's current revision. Its private part is sealed to each control-plane host's own key.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, CustomResource};
use serde::{Deserialize, Serialize};

use super::blob::Blob;
use super::{HostKey, if_served, key, record};
use crate::config::BOOTKUBE;
use crate::k8s::MANAGER;
use crate::revision::Revision;
use crate::revision::format_1::{self, ENDPOINT, INVITATION};
use crate::util::error::Hint;

pub const NAME: &str = "current";

#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize)]
#[kube(group = "bootkube.io", version = "v1", kind = "Revision", root = "Published")]
#[kube(schema = "disabled", derive = "PartialEq")]
pub struct PublishedSpec {
    pub revision: Revision,
    sealed: Blob,
    pub recipients: BTreeSet<String>,
}

impl Published {
    /// `None` while every agent is of format 1.
    pub async fn fetch(client: &Client) -> Result<Option<Self>> {
        if_served(Api::all(client.clone()).get(NAME).await)
    }

    /// The whole revision.
    pub async fn open(&self, client: &Client, key: &HostKey) -> Result<Revision> {
        let mut sealed = Vec::new();
        self.spec.sealed.get(client, &mut sealed).await?;
        let private = serde_json::from_slice(&key.open(&sealed)?).ok();
        let private = private.context("the revision's sealed part cannot be read")?;
        Ok(Revision { private: Some(private), ..self.spec.revision.clone() })
    }
}

/// Makes `revision` the cluster's in place of `before`, sealed to `key` and to each host that has
/// proved its claim. It fails if another has published meanwhile. Returns its number.
pub async fn publish(
    admin: &Client,
    revision: &Revision,
    before: Option<&Published>,
    key: &HostKey,
) -> Result<u64> {
    let private = revision.private()?.shared()?;
    let claims = record::claims(&record::members(admin).await?, &private.tls);
    let recipients = claims.into_iter().map(|claim| claim.recipient).chain([key.recipient()]);
    let recipients: BTreeSet<_> = recipients.collect();
    let sealed = Blob::put(admin, &key::seal(&serde_json::to_vec(&private)?, &recipients)?).await?;

    let number = match before.map(|before| &before.spec.revision) {
        Some(before) if before.is_alike(revision, true) => before.number,
        Some(before) => before.number.max(revision.number) + 1,
        None => revision.number.max(1),
    };
    let revision = Revision { number, ..revision.public() };
    let mut published =
        Published::new(NAME, PublishedSpec { revision, sealed: sealed.clone(), recipients });
    published.metadata.resource_version =
        before.and_then(|it| it.metadata.resource_version.clone());
    let revisions = Api::all(admin.clone());
    let written = match before {
        Some(_) => revisions.replace(NAME, &PostParams::default(), &published).await,
        None => revisions.create(&PostParams::default(), &published).await,
    };
    // After a failure that is no refusal, there is no telling which of the two is in use.
    let unused = match &written {
        Ok(_) => before.map(|before| &before.spec.sealed),
        Err(kube::Error::Api(status)) if status.code < 500 => Some(&sealed),
        Err(_) => None,
    };
    if let Some(unused) = unused {
        unused.delete(admin).await?;
    }
    written?;
    Ok(number)
}

pub async fn invitation(client: &Client) -> Result<ConfigMap> {
    let found = Api::namespaced(client.clone(), BOOTKUBE).get(INVITATION).await;
    found
        .with_context(|| {
            format!("cannot read the ConfigMap {INVITATION} in the namespace {BOOTKUBE}")
        })
        .hint("check that this is a bootkube cluster, and that `bootkube start` has finished")
}

/// The endpoint that hosts join by. An operator changes it there.
pub fn endpoint_of(invitation: &ConfigMap) -> Result<String> {
    let endpoint = invitation.data.as_ref().and_then(|data| data.get(ENDPOINT).cloned());
    endpoint.with_context(|| format!("the ConfigMap {INVITATION} has no {ENDPOINT}"))
}

pub async fn invite(admin: &Client, revision: &Revision) -> Result<()> {
    let invitation = Patch::Apply(format_1::invitation(revision)?);
    let maps = Api::<ConfigMap>::namespaced(admin.clone(), BOOTKUBE);
    maps.patch(INVITATION, &PatchParams::apply(MANAGER).force(), &invitation).await?;
    Ok(())
}

//! The cluster's current revision. Its private part is sealed to each control-plane host's own key.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, CustomResource};
use serde::{Deserialize, Serialize};

use super::blob::Blob;
use super::{HostKey, if_served, key, record};
use crate::config::BOOTKUBE;
use crate::k8s::{self, MANAGER};
use crate::revision::format_1::{self, ENDPOINT, INVITATION};
use crate::revision::{Private, Revision};
use crate::util::error::Hint;

pub const NAME: &str = "current";

#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize)]
#[kube(group = "bootkube.io", version = "v1", kind = "Revision", root = "Published")]
#[kube(schema = "disabled", derive = "PartialEq")]
pub struct PublishedSpec {
    pub revision: Revision,
    pub sealed: Blob,
    pub recipients: BTreeSet<String>,
    /// Of those, the cluster's own key.
    pub reader: Option<String>,
    /// The control-plane hosts, for workers' doors.
    #[serde(default)]
    pub servers: BTreeSet<IpAddr>,
}

impl Published {
    /// `None` while every agent is of format 1.
    pub async fn fetch(client: &Client) -> Result<Option<Self>> {
        if_served(Api::all(client.clone()).get(NAME).await)
    }
}

impl PublishedSpec {
    /// Seals `revision` to the cluster's key, and to each host that has proved its claim.
    /// Also returns the content of its blob, which is for the caller to upload.
    pub async fn seal(admin: &Client, revision: &Revision) -> Result<(Self, Vec<u8>)> {
        let private = revision.private()?.shared()?;
        let reader = HostKey::of_cluster(&private.tls)?.recipient();
        let members = record::members(admin).await?;
        let claims = record::claims(&members, &private.tls);
        let servers = record::servers(&members, &private.tls);
        let recipients = claims.into_iter().map(|claim| claim.recipient);
        let recipients: BTreeSet<_> =
            recipients.chain(HostKey::recipients_of_cluster(&private.tls)?).collect();
        let content = key::seal(&serde_json::to_vec(&private)?, &recipients)?;
        let (revision, sealed) = (revision.public(), Blob::of(&content));
        Ok((Self { revision, sealed, recipients, reader: Some(reader), servers }, content))
    }

    /// The whole revision.
    pub async fn open(&self, client: &Client, key: &HostKey) -> Result<Revision> {
        let mut sealed = Vec::new();
        self.sealed.get(client, &mut sealed).await?;
        let private = serde_json::from_slice(&key.open(&sealed)?).ok();
        let private: Private = private.context("the revision's sealed part cannot be read")?;
        Ok(Revision { private: Some(private), ..self.revision.clone() }.with_its_etcd_image())
    }

    /// Makes it the cluster's in place of `before`, unless another has meanwhile. Returns its number.
    pub async fn commit(&self, admin: &Client, before: Option<&Published>) -> Result<u64> {
        let revision = &self.revision;
        let number =
            before.map_or(revision.number.max(1), |it| revision.number_after(&it.spec.revision));
        let mut published = Published::new(NAME, self.clone());
        published.spec.revision.number = number;
        published.metadata.resource_version =
            before.and_then(|it| it.metadata.resource_version.clone());
        let revisions = Api::all(admin.clone());
        match before {
            Some(_) => revisions.replace(NAME, &PostParams::default(), &published).await?,
            None => revisions.create(&PostParams::default(), &published).await?,
        };
        Ok(number)
    }
}

/// Seals and commits at once, for a revision that changes no host.
pub async fn publish(
    admin: &Client,
    revision: &Revision,
    before: Option<&Published>,
) -> Result<u64> {
    let (spec, content) = PublishedSpec::seal(admin, revision).await?;
    Blob::put(admin, &content).await?;
    let committed = spec.commit(admin, before).await;
    // After a failure that is no refusal, there is no telling which of the two is in use.
    let unused = match committed.as_ref().map_err(k8s::status_of) {
        Ok(_) => before.map(|before| &before.spec.sealed),
        Err(status) => status.is_some_and(|status| status < 500).then_some(&spec.sealed),
    };
    if let Some(unused) = unused {
        // All that a failure leaves is a chunk that nobody reads.
        let _ = unused.delete(admin).await;
    }
    committed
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

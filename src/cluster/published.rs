//! The cluster's current revision. Its private part is sealed to the cluster's key.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, CustomResource};
use serde::{Deserialize, Serialize};

use super::blob::Blob;
use super::{ClusterKey, key, logins, record};
use crate::config::{Endpoint, Name};
use crate::k8s::{self, MANAGER};
use crate::revision::{Private, RevisionData};
use crate::util::error::Hint;
use crate::util::random;

pub const NAME: &str = "current";

#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize)]
#[kube(group = "bootkube.io", version = "v1", kind = "Revision")]
#[kube(schema = "disabled", derive = "PartialEq")]
pub struct RevisionSpec {
    pub revision: RevisionData,
    pub sealed: Blob,
    /// The public keys that `sealed` is encrypted to: one for each CA.
    pub recipients: BTreeSet<String>,
    /// The recipient that belongs to the signing CA.
    pub reader: String,
    /// The control-plane hosts, for workers' doors.
    #[serde(default)]
    pub servers: BTreeSet<IpAddr>,
}

impl Revision {
    pub async fn fetch(client: &Client) -> Result<Option<Self>> {
        Ok(Api::all(client.clone()).get_opt(NAME).await?)
    }

    /// Like [`Self::fetch`], but a missing revision is an error.
    pub async fn require(client: &Client) -> Result<Self> {
        let found = Api::all(client.clone()).get(NAME).await;
        found.context("cannot read the cluster's revision").hint(
            "see `bootkube status`; a control-plane host with no agent there needs `bootkube agent --install`",
        )
    }
}

impl RevisionSpec {
    /// Also returns the content of the blob, which the caller must upload.
    pub async fn seal(admin: &Client, revision: &RevisionData) -> Result<(Self, Vec<u8>)> {
        let current = Revision::fetch(admin).await?;
        logins::share(admin, revision, current.as_ref().map(|it| &it.spec.revision)).await?;
        let private = revision.private()?.shared()?;
        let reader = ClusterKey::of(&private.tls)?.recipient();
        let recipients = ClusterKey::recipients(&private.tls)?;
        let servers = record::servers(&record::members(admin).await?, &private.tls);
        let content = key::seal(&serde_json::to_vec(&private)?, &recipients)?;
        let (revision, sealed) = (revision.public(), Blob::of(&content));
        Ok((Self { revision, sealed, recipients, reader, servers }, content))
    }

    /// The servers that another host can join by: the endpoint, and then each control-plane host.
    pub fn join_servers(&self) -> Result<Vec<Endpoint>> {
        let endpoint = Endpoint::parse("the endpoint", &self.revision.endpoint)?;
        let port = self.revision.control_plane.port;
        let hosts = self.servers.iter().map(|&address| Endpoint { host: Name::Ip(address), port });
        let mut servers = Vec::from_iter((!endpoint.host.is_loopback()).then(|| endpoint.clone()));
        servers.extend(hosts.filter(|host| *host != endpoint));
        Ok(servers)
    }

    /// Downloads and decrypts the private part, and returns the whole revision.
    pub async fn open(&self, client: &Client, key: &ClusterKey) -> Result<RevisionData> {
        let mut sealed = Vec::new();
        self.sealed.get(client, &mut sealed).await?;
        let private = serde_json::from_slice(&key.open(&sealed)?).ok();
        let private: Private = private.context("the revision's sealed part cannot be read")?;
        Ok(RevisionData { private: Some(private), ..self.revision.clone() }.with_its_etcd_image())
    }

    /// Replaces `before` as the cluster's revision, by compare-and-swap. Returns the new number.
    pub async fn commit(&self, admin: &Client, before: Option<&Revision>) -> Result<u64> {
        let revision = &self.revision;
        let number =
            before.map_or(revision.number.max(1), |old| revision.number_after(&old.spec.revision));
        let mut published = Revision::new(NAME, self.clone());
        published.spec.revision.number = number;
        published.metadata.resource_version =
            before.and_then(|old| old.metadata.resource_version.clone());
        let revisions = Api::all(admin.clone());
        match before {
            Some(_) => revisions.replace(NAME, &PostParams::default(), &published).await?,
            // The API holds a `create` of a new kind for 2 s. Under a name of its own, this too conflicts with any other writer.
            None => {
                let apply = PatchParams::apply(&format!("{MANAGER}-{}", random::hex::<4>()?));
                revisions.patch(NAME, &apply, &Patch::Apply(&published)).await?
            }
        };
        Ok(number)
    }
}

/// Seals and commits at once, for a revision that changes no host.
pub async fn publish(
    admin: &Client,
    revision: &RevisionData,
    before: Option<&Revision>,
) -> Result<u64> {
    let (spec, content) = RevisionSpec::seal(admin, revision).await?;
    Blob::put(admin, &content).await?;
    let committed = spec.commit(admin, before).await;
    // Unless the API refused the write, a failure leaves it unknown which of the two blobs is in use.
    let unused = match committed.as_ref().map_err(k8s::status_of) {
        Ok(_) => before.map(|before| &before.spec.sealed),
        Err(status) => status.is_some_and(|status| status < 500).then_some(&spec.sealed),
    };
    if let Some(unused) = unused {
        // If this fails, it only leaves chunks that nobody reads.
        let _ = unused.delete(admin).await;
    }
    committed
}

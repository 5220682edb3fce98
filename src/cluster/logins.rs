//! The registries' logins, in a Secret that nodes may read and join tokens may not.
//!
//! The revision has a salted mark of each, which makes a new password a new revision.

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client};

use crate::config::KUBE_SYSTEM;
use crate::config::registries::{self, Logins};
use crate::k8s::MANAGER;
use crate::revision::RevisionData;

/// A role in `templates/host/cluster.yaml` names it too.
const NAME: &str = "bootkube-registries";

/// Stores the logins of `next`, and keeps only those of `current` beside them, for an undo.
pub async fn share(
    admin: &Client,
    next: &RevisionData,
    current: Option<&RevisionData>,
) -> Result<()> {
    let secrets = secrets(admin);
    let present = secrets.get_opt(NAME).await?;
    let Some(mut data) =
        present.map(|it| it.data.unwrap_or_default()).or(id(next).map(|_| Default::default()))
    else {
        return Ok(());
    };
    data.retain(|key, _| current.and_then(id).as_ref() == Some(key));
    if let Some((id, logins)) = id(next).zip(next.private()?.logins.as_ref()) {
        data.insert(id, ByteString(serde_json::to_vec(logins)?));
    }
    let metadata = ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() };
    let secret = Secret { metadata, data: Some(data), ..Secret::default() };
    secrets.patch(NAME, &PatchParams::apply(MANAGER).force(), &Patch::Apply(secret)).await?;
    Ok(())
}

/// From the revision itself on a control-plane host, and otherwise from the Secret.
pub async fn of(revision: &RevisionData, client: &Client) -> Result<Logins> {
    let Some(id) = id(revision).filter(|_| revision.private.is_none()) else {
        return Ok(revision.own_logins());
    };
    let secret = secrets(client).get(NAME).await.context("cannot read the registries' logins")?;
    let stored = secret
        .data
        .and_then(|mut data| serde_json::from_slice::<Logins>(&data.remove(&id)?.0).ok());
    let stored = stored.filter(|logins| logins.are_of(&revision.registries));
    stored.with_context(|| format!("the Secret {NAME} lacks the logins of this revision"))
}

/// Whether workers can read the logins of `revision`.
pub async fn are_shared(admin: &Client, revision: &RevisionData) -> bool {
    of(&revision.public(), admin).await.is_ok()
}

fn id(revision: &RevisionData) -> Option<String> {
    registries::logins_id(&revision.registries)
}

fn secrets(client: &Client) -> Api<Secret> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

//! Stores the journal in a Secret, as the data for an undo may include Secrets.
//!
//! It is in `kube-system`, as whoever writes it chooses what an undo runs.

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};

use crate::assets::charts::record::{decode, encode};
use crate::config::KUBE_SYSTEM;
use crate::rollout::journal::Journal;
use crate::util::error::Hint;
use crate::util::wait::failed;

/// The Secret is in `kube-system`, as whoever writes it chooses what an undo runs.
const NAME: &str = "bootkube-rollout";
const KEY: &str = "journal";

pub async fn load(client: &Client) -> Result<Journal> {
    let found = secrets(client).get_opt(NAME).await.hint("give an administrator's kubeconfig")?;
    let Some(Secret { metadata, data, .. }) = found else { return Ok(Journal::default()) };
    let content = data.and_then(|mut data| decode(&data.remove(KEY)?.0).ok());
    let journal = content.and_then(|content| serde_json::from_value(content).ok());
    let journal = journal.with_context(|| format!("the Secret {NAME} in {KUBE_SYSTEM} is damaged"));
    Ok(Journal { version: metadata.resource_version, ..journal.hint("delete it").map_err(failed)? })
}

/// Fails if the journal has changed since it was read.
pub async fn save(client: &Client, journal: &Journal) -> Result<()> {
    let content = encode(&serde_json::to_value(journal)?)?;
    let resource_version = journal.version.clone();
    let secret = Secret {
        metadata: ObjectMeta { name: Some(NAME.into()), resource_version, ..ObjectMeta::default() },
        data: Some([(KEY.into(), ByteString(content.into()))].into()),
        ..Secret::default()
    };
    match journal.version {
        Some(_) => secrets(client).replace(NAME, &PostParams::default(), &secret).await?,
        None => secrets(client).create(&PostParams::default(), &secret).await?,
    };
    Ok(())
}

fn secrets(client: &Client) -> Api<Secret> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

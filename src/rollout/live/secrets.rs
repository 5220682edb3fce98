//! The Secrets that still depend on an old key.

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, ObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::k8s;
use crate::pki::Key;
use crate::util::error::refuse;
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::some_of;
use crate::util::wait::Deadline;

const AT_ONCE: usize = 8;

/// Re-encrypts every Secret. Even an empty patch rewrites a value that is stored under an old key.
pub async fn rewrite(client: &Client, timeout: Span) -> Result<()> {
    let list = async || {
        Ok(Api::<Secret>::all(client.clone()).list_metadata(&ListParams::default()).await?)
    };
    let all = Deadline::after(timeout).gently("the list of Secrets", list).await?.items;
    say::step(format_args!("encrypting {} Secrets with the new key", all.len()));
    let each = async |secret: ObjectMeta| {
        let write = async || patch(client, &secret, json!({})).await;
        Deadline::after(timeout).gently(&format!("the Secret {}", name(&secret)), write).await
    };
    let writes = stream::iter(all).map(|secret| each(secret.metadata));
    writes.buffer_unordered(AT_ONCE).try_collect().await
}

/// Refuses tokens of the old key in Secrets, or with `now` replaces them. Nothing else renews those.
pub async fn outlive_tokens(client: &Client, signer: &Key, now: bool) -> Result<()> {
    let of_accounts = ListParams::default().fields("type=kubernetes.io/service-account-token");
    let mut old = Api::<Secret>::all(client.clone()).list(&of_accounts).await?.items;
    let id = signer.id();
    old.retain(|secret| signer_of(secret).is_some_and(|header| header["kid"] != id));
    let Some(names) = some_of(old.iter().map(|secret| name(&secret.metadata))) else {
        return Ok(());
    };
    if !now {
        refuse!(
            "these Secrets hold a token of the old key: {names}";
            "recreate each Secret, hand out its new token, and run the command again. If the key has leaked, give --now, which replaces their tokens"
        );
    }
    for secret in &old {
        patch(client, &secret.metadata, json!({"data": {"token": null}})).await?;
    }
    say::warning(format_args!("these Secrets get new tokens, which you must hand out: {names}"));
    Ok(())
}

/// The JWT header of the Secret's token, which names the signing key.
fn signer_of(secret: &Secret) -> Option<Value> {
    let token = &secret.data.as_ref()?.get("token")?.0;
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split(|&byte| byte == b'.').next()?).ok()?;
    serde_json::from_slice(&header).ok()
}

async fn patch(client: &Client, secret: &ObjectMeta, change: Value) -> Result<()> {
    let [namespace, name] =
        [&secret.namespace, &secret.name].map(|field| field.as_deref().unwrap_or_default());
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    k8s::gone(secrets.patch_metadata(name, &PatchParams::default(), &Patch::Merge(change)).await)
}

fn name(secret: &ObjectMeta) -> String {
    [&secret.namespace, &secret.name].map(|field| field.as_deref().unwrap_or_default()).join("/")
}

//! A new join token, with the kubeconfig that a worker joins by.

use std::time::SystemTime;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client};

use super::published::RevisionSpec;
use crate::config::token::{self, SECRET_PREFIX, Token};
use crate::config::{KUBE_SYSTEM, pools};
use crate::k8s::kubeconfig;
use crate::util::error::Hint;
use crate::util::span::Span;

pub struct Invitation {
    /// The public half of the token.
    pub id: String,
    pub kubeconfig: String,
}

impl Invitation {
    pub async fn create(
        admin: &Client,
        spec: &RevisionSpec,
        pool: &str,
        ttl: Span,
        description: &str,
    ) -> Result<Self> {
        pools::check_takes_workers(pool, &spec.revision.pools)?;
        let token = Token::generate()?;
        let kubeconfig =
            kubeconfig::join_by_any(&spec.join_servers()?, spec.revision.trust.as_bytes(), &token);
        let kubeconfig = kubeconfig.hint("see `bootkube status`")?;
        let secret = token.secret(pool, description, token::expiry(SystemTime::now(), ttl.0));
        let created = secrets(admin).create(&PostParams::default(), &secret).await;
        created.context("cannot create the token")?;
        Ok(Self { id: token.id, kubeconfig })
    }

    pub async fn delete(admin: &Client, id: &str) -> kube::Result<()> {
        secrets(admin)
            .delete(&format!("{SECRET_PREFIX}{id}"), &DeleteParams::default())
            .await
            .map(drop)
    }
}

pub fn secrets(admin: &Client) -> Api<Secret> {
    Api::namespaced(admin.clone(), KUBE_SYSTEM)
}

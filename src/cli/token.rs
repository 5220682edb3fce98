//! `bootkube token`

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use kube::api::ListParams;
use serde::Serialize;

use super::Output;
use crate::cluster::invitation::{Invitation, secrets};
use crate::cluster::published::Revision;
use crate::config::pools::WORKER_POOL;
use crate::config::token::{self, SECRET_TYPE};
use crate::k8s::Access;
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::span::Span;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token, and print a kubeconfig for `bootkube join`
    Create {
        /// How long it works; 0 for ever
        #[arg(long, value_name = "DURATION", default_value = "24h")]
        ttl: Span,

        /// The pool that a host joins with it
        #[arg(long, value_name = "NAME", default_value = WORKER_POOL)]
        pool: String,
        /// What it is for
        #[arg(long, value_name = "TEXT", default_value = "Made by bootkube token create")]
        description: String,

        #[command(flatten)]
        access: Access,
    },
    /// List the tokens, without their secrets
    List {
        /// How to print them
        #[arg(long, short, value_name = "FORMAT", default_value = "table")]
        output: Output,

        #[command(flatten)]
        access: Access,
    },
    /// Delete a token; hosts that joined with it stay
    Delete {
        /// The token's id, as `list` shows it
        id: String,

        #[command(flatten)]
        access: Access,
    },
}

pub async fn run(command: Command) -> Result<()> {
    let result = match command {
        Command::Create { ttl, pool, description, access } => {
            create(access.client().await?, &pool, ttl, &description).await
        }
        Command::List { output, access } => list(access.client().await?, output).await,
        Command::Delete { id, access } => delete(access.client().await?, &id).await,
    };
    result.hint("check that the cluster is up, and that the kubeconfig is an administrator's")
}

async fn create(client: Client, pool: &str, ttl: Span, description: &str) -> Result<()> {
    let spec = Revision::require(&client).await?.spec;
    let invitation = Invitation::create(&client, &spec, pool, ttl, description).await?;
    say::note(format_args!("Created the token {}.", invitation.id));
    say::data(invitation.kubeconfig)
}

#[derive(Serialize)]
struct ListedToken {
    id: String,
    expires: Option<String>,
    description: String,
    pool: String,
}

async fn list(client: Client, output: Output) -> Result<()> {
    let found =
        secrets(&client).list(&ListParams::default().fields(&format!("type={SECRET_TYPE}"))).await;
    let describe = |secret: Secret| {
        let text = |key| {
            let bytes = &secret.data.as_ref()?.get(key)?.0;
            Some(String::from_utf8_lossy(bytes).replace(char::is_control, " "))
        };
        ListedToken {
            id: text("token-id").unwrap_or_default(),
            expires: text("expiration"),
            description: text("description").unwrap_or_default(),
            pool: token::pool_of(text("auth-extra-groups").unwrap_or_default().split(',')).into(),
        }
    };
    let tokens: Vec<_> =
        found.context("cannot list the tokens")?.into_iter().map(describe).collect();
    let row = |token: ListedToken| {
        [token.id, token.expires.unwrap_or_else(|| "never".into()), token.description, token.pool]
    };
    match output {
        Output::Json => say::json(&tokens),
        Output::Table => say::data(say::table(
            ["ID", "EXPIRES", "DESCRIPTION", "POOL"],
            tokens.into_iter().map(row).collect(),
        )),
    }
}

async fn delete(client: Client, given: &str) -> Result<()> {
    // The user may have pasted a whole token, whose secret half must not be printed.
    let id = given.split('.').next().unwrap_or_default();
    if !token::is_word(id, 6) {
        refuse!("that is not a token's id"; "give the six characters that `bootkube token list` shows");
    }
    match Invitation::delete(&client, id).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => {
            refuse!("there is no token {id}"; "see `bootkube token list`")
        }
        result => result.context("cannot delete the token")?,
    };
    say::note(format_args!("Deleted the token {id}."));
    Ok(())
}

//! `bootkube token`

use std::time::SystemTime;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client};
use serde::Serialize;

use super::Output;
use crate::cluster::published::Revision;
use crate::config::token::{self, SECRET_PREFIX, SECRET_TYPE, Token};
use crate::config::{Endpoint, KUBE_SYSTEM, Name};
use crate::k8s::{self, Access, kubeconfig};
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
        Command::Create { ttl, description, access } => create(&access, ttl, &description).await,
        Command::List { output, access } => list(access.client().await?, output).await,
        Command::Delete { id, access } => delete(access.client().await?, &id).await,
    };
    result.hint("check that the cluster is up, and that the kubeconfig is an administrator's")
}

async fn create(access: &Access, ttl: Span, description: &str) -> Result<()> {
    let config = access.config().await?;
    let ca = k8s::trusted_ca(&config)?;
    let client = k8s::client(config)?;
    let spec = Revision::require(&client).await?.spec;
    let endpoint = Endpoint::parse("the endpoint", &spec.revision.endpoint)?;
    let port = spec.revision.control_plane.port;
    let hosts = spec.servers.iter().map(|&address| Endpoint { host: Name::Ip(address), port });
    let mut servers = Vec::from_iter((!endpoint.host.is_loopback()).then(|| endpoint.clone()));
    servers.extend(hosts.filter(|host| *host != endpoint));

    let token = Token::generate()?;
    let joining =
        kubeconfig::join_by_any(&servers, ca.as_bytes(), &token).hint("see `bootkube status`")?;
    let secret = token.secret(description, token::expiry(SystemTime::now(), ttl.0));
    secrets(client)
        .create(&PostParams::default(), &secret)
        .await
        .context("cannot create the token")?;
    say::note(format_args!("Created the token {}.", token.id));
    say::data(joining)
}

#[derive(Serialize)]
struct ListedToken {
    id: String,
    expires: Option<String>,
    description: String,
}

async fn list(client: Client, output: Output) -> Result<()> {
    let found =
        secrets(client).list(&ListParams::default().fields(&format!("type={SECRET_TYPE}"))).await;
    let describe = |secret: Secret| {
        let text = |key| {
            let bytes = &secret.data.as_ref()?.get(key)?.0;
            Some(String::from_utf8_lossy(bytes).replace(char::is_control, " "))
        };
        ListedToken {
            id: text("token-id").unwrap_or_default(),
            expires: text("expiration"),
            description: text("description").unwrap_or_default(),
        }
    };
    let tokens: Vec<_> =
        found.context("cannot list the tokens")?.into_iter().map(describe).collect();
    let row = |token: ListedToken| {
        [token.id, token.expires.unwrap_or_else(|| "never".into()), token.description]
    };
    match output {
        Output::Json => say::json(&tokens),
        Output::Table => say::data(say::table(
            ["ID", "EXPIRES", "DESCRIPTION"],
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
    match secrets(client).delete(&format!("{SECRET_PREFIX}{id}"), &DeleteParams::default()).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => {
            refuse!("there is no token {id}"; "see `bootkube token list`")
        }
        result => result.context("cannot delete the token")?,
    };
    say::note(format_args!("Deleted the token {id}."));
    Ok(())
}

fn secrets(client: Client) -> Api<Secret> {
    Api::namespaced(client, KUBE_SYSTEM)
}

//! Whether an API server serves this cluster as the one before did.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Secret, ServiceAccount};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::config::AuthInfo;
use kube::{Api, Client, Config};

use super::{NotProved, metadata};
use crate::config::{Component, KUBE_SYSTEM};
use crate::k8s::{self, MANAGER, node};
use crate::pki::table::{ADMIN, KUBELET};
use crate::util::error::describe;
use crate::util::wait::within;

const API_CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum ApiCheck {
    Secret,
    Node,
    Token,
    DaemonSet,
    Write,
    Kubelet,
}

const CHECKS: [(ApiCheck, &str); 6] = [
    (ApiCheck::Secret, "it does not have this cluster's data"),
    (ApiCheck::Node, "the kubelet cannot read its Node"),
    (ApiCheck::Token, "a service account's token no longer works"),
    (ApiCheck::DaemonSet, "it does not serve DaemonSets"),
    (ApiCheck::Write, "it takes no write"),
    (ApiCheck::Kubelet, "it cannot reach the kubelet"),
];

/// An API server under test, with the token that the server before it has issued.
struct TestedServer<'a> {
    node: &'a str,
    address: SocketAddr,
    admin: Client,
    /// A service account's token. If it is set, the proof's Secret has been written too.
    token: Option<String>,
}

/// With no server `before`, only the checks that need none run, and none counts as failed.
pub async fn prove(
    node: &str,
    new: SocketAddr,
    before: Option<SocketAddr>,
) -> Result<(), NotProved> {
    let mut new = TestedServer::at(new, node).await?;
    let Some(before) = before else { return compare(&new, None).await };
    let mut before = TestedServer::at(before, node).await?;
    let token = within(API_CALL_TIMEOUT, before.set_up()).await;
    let no_copy =
        |error| NotProved::Inconclusive(format!("its copy takes no write: {}", describe(&error)));
    before.token = Some(token.map_err(no_copy)?);
    new.token.clone_from(&before.token);
    let outcome = compare(&new, Some(&before)).await;
    within(API_CALL_TIMEOUT, before.clean_up()).await?;
    outcome
}

async fn compare(
    new: &TestedServer<'_>,
    before: Option<&TestedServer<'_>>,
) -> Result<(), NotProved> {
    for (check, failure) in CHECKS {
        let Err(error) = within(API_CALL_TIMEOUT, new.pass(check)).await else { continue };
        let cause = format!("{failure}: {}", describe(&error));
        let passed_before = match before {
            Some(before) => within(API_CALL_TIMEOUT, before.pass(check)).await.is_ok(),
            None => false,
        };
        // An overloaded server answers 429 or 504, or not at all.
        let is_definite = k8s::status_of(&error).is_some_and(|code| ![429, 504].contains(&code));
        match (passed_before, check) {
            (true, _) if is_definite => return Err(NotProved::Failed(cause)),
            // An operator's kubelet may never have been reachable.
            (false, ApiCheck::Kubelet) => {}
            _ => return Err(NotProved::Pending(cause)),
        }
    }
    Ok(())
}

impl<'a> TestedServer<'a> {
    async fn at(address: SocketAddr, node: &'a str) -> Result<Self> {
        Ok(Self { node, address, admin: k8s::client(config(ADMIN, address).await?)?, token: None })
    }

    async fn pass(&self, check: ApiCheck) -> Result<()> {
        match (check, &self.token) {
            (ApiCheck::Secret | ApiCheck::Token, None) => {}
            // The Secret is fresh, so only this cluster has it, and only this cluster's key decrypts it.
            (ApiCheck::Secret, Some(_)) => drop(self.api::<Secret>().get(&self.name()).await?),
            (ApiCheck::Token, Some(token)) => {
                let mut config = config(ADMIN, self.address).await?;
                config.auth_info = AuthInfo::default();
                config.auth_info.token = Some(token.clone().into());
                k8s::client(config)?.list_core_api_versions().await?;
            }
            (ApiCheck::Node, _) => {
                let kubelet = k8s::client(config(KUBELET, self.address).await?)?;
                Api::<Node>::all(kubelet).get(self.node).await?;
            }
            (ApiCheck::DaemonSet, _) => {
                self.api::<DaemonSet>().get(Component::ApiServer.name()).await?;
            }
            // Write a Lease: the server before might not be able to decrypt a Secret.
            (ApiCheck::Write, _) => {
                let lease =
                    Lease { metadata: metadata(Component::ApiServer, self.node), spec: None };
                let options = PatchParams::apply(MANAGER);
                self.api::<Lease>().patch(&self.name(), &options, &Patch::Apply(lease)).await?;
                self.api::<Lease>().delete(&self.name(), &DeleteParams::default()).await?;
            }
            (ApiCheck::Kubelet, _) => node::reach_kubelet(&self.admin, self.node).await?,
        }
        Ok(())
    }

    /// Writes the proof's Secret, and returns a new service account token.
    async fn set_up(&self) -> Result<String> {
        let spec = TokenRequestSpec { expiration_seconds: Some(600), ..Default::default() };
        let request = TokenRequest { spec, ..Default::default() };
        let options = PostParams::default();
        let accounts = self.api::<ServiceAccount>();
        let issued = accounts.create_token_request("default", &options, &request).await?;
        let metadata = metadata(Component::ApiServer, self.node);
        let secret = Patch::Apply(Secret { metadata, ..Secret::default() });
        self.api::<Secret>().patch(&self.name(), &PatchParams::apply(MANAGER), &secret).await?;
        Ok(issued.status.context("it issued no token")?.token)
    }

    async fn clean_up(&self) -> Result<()> {
        k8s::gone(self.api::<Secret>().delete(&self.name(), &DeleteParams::default()).await)
    }

    /// The name of the proof's Secret and Lease.
    fn name(&self) -> String {
        metadata(Component::ApiServer, self.node).name.unwrap_or_default()
    }

    fn api<K: k8s::Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.admin.clone(), KUBE_SYSTEM)
    }
}

async fn config(identity: &str, address: SocketAddr) -> Result<Config> {
    let mut config = k8s::local_config(identity).await?;
    config.cluster_url = format!("https://{address}").parse()?;
    config.tls_server_name = Some("kubernetes".into());
    Ok(config)
}

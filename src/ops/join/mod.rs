//! Adding a host to a cluster that runs.

mod control_plane;
mod registration;
mod worker;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use rustls::CertificateError::*;

pub use self::control_plane::join as control_plane;
pub use self::registration::Registration;
pub use self::worker::join as worker;
use crate::config::timing::NOT_READY_AFTER;
use crate::config::{CONTROL_PLANE, Endpoint, Version};
use crate::host::kubelet::CLIENT_CERTIFICATE;
use crate::host::preflight::{self, NodeOptions};
use crate::host::{self, LocalHost};
use crate::k8s::{self, node};
use crate::pki::{self, table::CA};
use crate::util::error::{describe, problem, refuse};
use crate::util::files::Tree;
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::{Deadline, within};

/// The record that an earlier run left on this host, which must be for a cluster with one of the CAs in `tls`.
/// CAs are compared because only the cluster can tell its identity.
fn earlier(tls: &Tree, control_plane: bool) -> Result<Option<LocalHost>> {
    let given = pki::chain(tls, CA)?;
    let is_ours = |_: &LocalHost| match pki::chain(&host::read_tls()?, CA) {
        Ok(trusted) => Ok(trusted.iter().any(|ca| given.contains(ca))),
        // The earlier run ended before it installed any CA.
        Err(_) => Ok(true),
    };
    preflight::earlier(is_ours, control_plane)
}

fn has_joined(earlier: Option<&LocalHost>) -> bool {
    let has_joined = earlier.is_some_and(|host| host.finished);
    if has_joined {
        say::note("This host has joined the cluster already, so nothing was changed.");
    }
    has_joined
}

/// The servers to join by: `urls` or, if there are none, the endpoint.
pub fn servers(urls: &[String], endpoint: &Endpoint) -> Result<Vec<Endpoint>> {
    let parse = |url: &String| Endpoint::parse("--server", url);
    let mut servers: Vec<_> = urls.iter().map(parse).collect::<Result<_>>()?;
    if servers.is_empty() {
        servers.push(endpoint.clone());
    }
    servers.iter().try_for_each(Endpoint::check_others_can_join).map(|()| servers)
}

/// Returns the server that answers first, with its version. If none does, reports the first server's error.
async fn greet_any(
    servers: &[Endpoint],
    connect: impl AsyncFn(&Endpoint) -> Result<Client>,
) -> Result<(Endpoint, Client, Version)> {
    let call = async |server: &Endpoint| {
        let client = connect(server).await?;
        let version = greet(&client, server).await?;
        anyhow::Ok((server.clone(), client, version))
    };
    let numbered = async |(index, server)| call(server).await.map_err(|error| (index, error));
    let mut calls: FuturesUnordered<_> = servers.iter().enumerate().map(numbered).collect();
    let mut failures = BTreeMap::new();
    while let Some(outcome) = calls.next().await {
        match outcome {
            Ok(greeted) => return Ok(greeted),
            Err((index, error)) => drop(failures.insert(index, error)),
        }
    }
    Err(failures.into_values().next().context("there is no server to join by")?)
}

/// The first call to the cluster, where each kind of failure has a cure of its own.
async fn greet(client: &Client, endpoint: &Endpoint) -> Result<Version> {
    let error = match within(Duration::from_secs(15), client.apiserver_version()).await {
        Ok(info) => return info.git_version.parse(),
        Err(error) => error,
    };
    let cause = describe(&error);
    Err(match (k8s::status_of(&error), k8s::certificate_error(&error)) {
        (Some(401), _) => problem!(
            "{endpoint} does not accept the credentials: the token has expired, or was deleted";
            "make a new kubeconfig with `bootkube token create`"
        ),
        (Some(_), _) => {
            problem!("{endpoint} is not ready for hosts to join: {cause}"; "try again once `bootkube start` has finished")
        }
        (_, Some(NotValidForName | NotValidForNameContext { .. })) => problem!(
            "the certificate of {endpoint} does not hold that name";
            "add {} to `api-server-alt-names`, and run `bootkube apply`", endpoint.host
        ),
        (_, Some(Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. })) => {
            problem!("the certificate of {endpoint} is not valid now: {cause}"; "check this host's clock")
        }
        (_, Some(_)) => problem!(
            "the certificate of {endpoint} is signed by another CA than the one given";
            "use the kubeconfig or the assets of that very cluster"
        ),
        (None, None) => problem!(
            "cannot reach {endpoint}: {cause}";
            "check that the cluster is up, and that DNS, routes and firewalls let this host reach it"
        ),
    })
}

/// Two hosts under one name would each run the other's pods.
async fn check_name(
    client: &Client,
    options: &NodeOptions,
    host: &LocalHost,
    is_resumed: bool,
) -> Result<()> {
    let name = &host.node.name;
    if host.node.is_unnamed() && options.node_name.is_none() {
        refuse!("this host is named {name}, which is not unique"; "name it with `hostnamectl set-hostname`, or give --node-name");
    }
    let nodes = Api::<Node>::all(client.clone());
    let Some(node) = nodes.get_opt(name).await? else { return Ok(()) };
    let is_elsewhere = node::internal_address(&node, host.node.address.is_ipv4())
        .is_some_and(|address| address != host.node.address);
    let is_worker = host.control_plane.is_none();
    if (is_elsewhere && node::is_alive(&node))
        || (is_worker && node.labels().contains_key(CONTROL_PLANE))
    {
        refuse!("the cluster has a node {name} already"; "give another --node-name, or if that host is gone: kubectl delete node {name}");
    }
    // The Node is left over from this host, but agents refuse a token the name of a Node that looks alive.
    if is_worker && node::is_alive(&node) && !(is_resumed && Path::new(CLIENT_CERTIFICATE).exists())
    {
        say::step(format_args!("waiting until the earlier node {name} is NotReady"));
        let is_down = async || match nodes.get_opt(name).await? {
            Some(node) if node::is_alive(&node) => {
                refuse!("it is alive"; "give another --node-name, or if that host is gone: kubectl delete node {name}")
            }
            _ => Ok(()),
        };
        Deadline::after(Span(NOT_READY_AFTER))
            .until(&format!("the earlier node {name}"), is_down)
            .await?;
    }
    Ok(())
}

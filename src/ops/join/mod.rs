//! Adding a host to a cluster that runs.

mod control_plane;
mod registration;
mod worker;

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};

pub use self::control_plane::join as control_plane;
pub use self::registration::Registration;
pub use self::worker::join as worker;
use crate::config::{CONTROL_PLANE, Endpoint, Version};
use crate::host::Host;
use crate::host::preflight::NodeOptions;
use crate::k8s::{self, node};
use crate::util::error::{describe, problem, refuse};
use crate::util::say;
use crate::util::wait::within;

fn has_joined(earlier: Option<&Host>) -> bool {
    let has_joined = earlier.is_some_and(|host| host.finished);
    if has_joined {
        say::note("This host has joined the cluster already, so nothing was changed.");
    }
    has_joined
}

/// The first call to the cluster, where each kind of failure has a cure of its own.
async fn greet(client: &Client, endpoint: &Endpoint) -> Result<Version> {
    let error = match within(Duration::from_secs(15), client.apiserver_version()).await {
        Ok(info) => return info.git_version.parse(),
        Err(error) => error,
    };
    let cause = describe(&error);
    Err(match k8s::status_of(&error) {
        Some(401) => problem!(
            "{endpoint} does not accept the credentials: the token has expired, or was deleted";
            "make a new kubeconfig with `bootkube token create`"
        ),
        Some(_) => {
            problem!("{endpoint} is not ready for hosts to join: {cause}"; "try again once `bootkube start` has finished")
        }
        None if cause.contains("not valid for name") => problem!(
            "the certificate of {endpoint} does not hold that name";
            "on each control-plane host: bootkube certs renew --api-server-alt-names {}", endpoint.host
        ),
        None if cause.contains("expired") || cause.contains("not valid yet") => {
            problem!("the certificate of {endpoint} is not valid now: {cause}"; "check this host's clock")
        }
        None if cause.contains("invalid peer certificate") => problem!(
            "the certificate of {endpoint} is signed by another CA than the one given";
            "use the kubeconfig or the assets of that very cluster"
        ),
        None => problem!(
            "cannot reach {endpoint}: {cause}";
            "check that the cluster is up, and that DNS, routes and firewalls let this host reach it"
        ),
    })
}

/// Two hosts under one name would each run the other's pods.
async fn check_name(client: &Client, options: &NodeOptions, host: &Host) -> Result<()> {
    let name = &host.node.name;
    if host.node.is_unnamed() && options.node_name.is_none() {
        refuse!("this host is named {name}, as any other without a name is"; "name it with `hostnamectl set-hostname`, or give --node-name");
    }
    let Some(node) = Api::<Node>::all(client.clone()).get_opt(name).await? else { return Ok(()) };
    let is_elsewhere = node::internal_address(&node, host.node.address.is_ipv4())
        .is_some_and(|it| it != host.node.address);
    let would_be_promoted =
        node.labels().contains_key(CONTROL_PLANE) && host.control_plane.is_none();
    if (is_elsewhere && node::is_alive(&node)) || would_be_promoted {
        refuse!("the cluster has a node {name} already"; "give another --node-name, or if that host is gone: kubectl delete node {name}");
    }
    Ok(())
}

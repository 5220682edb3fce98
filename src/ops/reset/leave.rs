//! Takes a control-plane host out of a cluster that goes on.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt};

use crate::cluster::lock;
use crate::config::{Endpoint, Name};
use crate::etcd::{Etcd, Member, members, pod as local};
use crate::fallback::{Health, Prober};
use crate::host::membership::Membership;
use crate::host::store::Store;
use crate::host::virtual_address::Link;
use crate::host::{self, LocalHost, addresses};
use crate::k8s::{self, node};
use crate::pki::table::ADMIN;
use crate::revision::RevisionData;
use crate::rollout::live::members::forget;
use crate::util::error::{Hint, describe, refuse};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::{Deadline, within};

const API_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const ADDRESS_MOVE_TIMEOUT: Span = Span(Duration::from_secs(10));
const ROLLOUT_LOCK_TIMEOUT: Span = Span(Duration::from_secs(3600));

/// This host has left etcd, and these others carry on.
pub struct Departure {
    peers: Vec<IpAddr>,
}

/// Runs `work` under the rollout lock, taken through a host that stays. If none serves, no rollout can run.
pub async fn between_rollouts(
    host: &LocalHost,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    if let (Some(plane), Ok(tls)) = (host.control_plane, host::read_tls()) {
        for peer in Membership::load(&Store::host()).peers {
            if Prober::new().api_server((peer, plane.port).into()).await == Health::Ready {
                let server = Endpoint { host: Name::Ip(peer), port: plane.port };
                return lock::queue(&server, &tls, "reset", ROLLOUT_LOCK_TIMEOUT, work).await;
            }
        }
    }
    work.await
}

/// Lets another host take the virtual address. The agent leaves it alone until the returned lock is dropped.
pub async fn hand_address_on() -> Result<File> {
    let departing = host::await_lock(host::DEPARTURE).await?;
    let has_peers = !Membership::load(&Store::host()).is_alone();
    if let Some(address) = virtual_address().filter(|&ip| has_peers && addresses::is_own(ip)) {
        say::step(format_args!("moving the virtual address {address} to another host"));
        let link = Link::of(address)?;
        let has_moved = async || {
            link.neighbours.ask(address, None)?;
            link.neighbours.listen().holder.context("no other host has taken it")
        };
        let moved = Deadline::after(ADDRESS_MOVE_TIMEOUT).until("the address", has_moved).await;
        if let Err(error) = moved {
            say::warning(describe(&error));
        }
    }
    Ok(departing)
}

pub fn virtual_address() -> Option<IpAddr> {
    RevisionData::load(&Store::host()).ok()??.virtual_address
}

/// Takes this host out of etcd. `None` if it is a worker, or the cluster's only control-plane host.
pub async fn depart(host: &LocalHost) -> Result<Option<Departure>> {
    let (Some(plane), mut peers) = (host.control_plane, Membership::load(&Store::host()).peers)
    else {
        return Ok(None);
    };
    if plane.runs_etcd
        && let Ok(tls) = host::read_tls()
    {
        let is_ours = |member: &&Member| member.address() == Some(host.node.address);
        // Our own member is asked last, as it stops once it is removed.
        let ask = |peers: &[IpAddr]| Etcd::new(&tls, [peers, &[host.node.address]].concat());
        match async { ask(&peers)?.members().await }.await {
            Ok(all) => {
                peers = all
                    .iter()
                    .filter(|member| !is_ours(member) && !member.is_learner)
                    .filter_map(|member| member.address())
                    .collect();
                if let Some(ours) = all.iter().find(is_ours).filter(|_| !peers.is_empty()) {
                    members::leave(&ask(&peers)?, ours).await?;
                }
            }
            Err(error) if !peers.is_empty() => {
                return Err(error)
                    .context("cannot take this host out of etcd")
                    .hint("bring the others back, or give --force if the cluster is gone");
            }
            Err(_) => {}
        }
    }
    Ok((!peers.is_empty()).then_some(Departure { peers }))
}

impl Departure {
    /// Call this only once the kubelet and the agent have stopped, or they would put back what it removes.
    pub async fn finish(self, host: &LocalHost, etcd: Option<&Pod>) -> Result<()> {
        // A removed member's data can never start again.
        etcd.into_iter().try_for_each(local::set_data_aside)?;
        let tls = host::read_tls()?;
        let port = host.control_plane.map_or(0, |plane| plane.port);
        let name = &host.node.name;
        let mut failure = String::new();
        for peer in self.peers {
            let client = k8s::as_admin(&Endpoint { host: Name::Ip(peer), port }, &tls).await?;
            match within(API_CALL_TIMEOUT, forget(&client, name)).await {
                Ok(()) => return Ok(()),
                Err(error) => failure = describe(&error),
            }
        }
        say::warning(format_args!(
            "the Node is still there ({failure}); to remove it: kubectl delete node {name}"
        ));
        Ok(())
    }
}

/// Removes another host, given by its name or, if its etcd never started, by its address.
pub async fn remove_dead(name: &str) -> Result<()> {
    let (host, plane) = LocalHost::load_control_plane()?;
    let client = k8s::local(ADMIN).await?;
    let ipv4 = host.node.address.is_ipv4();
    let no_quorum =
        "a host can be removed only while most are up; if they are lost, use `bootkube recover`";
    let nodes = within(API_CALL_TIMEOUT, node::control_plane(&client))
        .await
        .context("the API does not answer")
        .hint(no_quorum)?;
    let has_that_address =
        |node| node::internal_address(node, ipv4).is_some_and(|own| name.parse() == Ok(own));
    let node = nodes.iter().find(|node| node.name_any() == name || has_that_address(node));
    let name = &node.map_or(name.into(), ResourceExt::name_any);
    let etcd = Etcd::new(
        &host::read_tls()?,
        [&[host.node.address], &Membership::load(&Store::host()).peers[..]].concat(),
    )?;
    let all = if plane.runs_etcd { etcd.members().await.hint(no_quorum)? } else { Vec::new() };
    let address = node.and_then(|node| node::internal_address(node, ipv4)).or(name.parse().ok());
    let member = all
        .iter()
        .find(|member| member.name == *name || (address.is_some() && member.address() == address));
    let Some(address) =
        member.and_then(|member| member.address()).or(address.filter(|_| node.is_some()))
    else {
        return remove_dead_worker(&client, name).await;
    };
    let serves =
        Prober::new().api_server(SocketAddr::new(address, plane.port)).await == Health::Ready;
    if address == host.node.address
        || (member.is_none_or(|member| !member.is_learner)
            && (serves || etcd.is_healthy(address).await))
    {
        refuse!("{name} is alive"; "run `bootkube reset` on that host");
    }
    let remove = async {
        if let Some(member) = member {
            members::leave(&etcd, member).await?;
        }
        within(API_CALL_TIMEOUT, forget(&client, name)).await.hint("run the command again")
    };
    let server = Endpoint::local(plane.port);
    lock::queue(&server, &host::read_tls()?, "reset", ROLLOUT_LOCK_TIMEOUT, remove).await?;
    say::note(format_args!(
        "{name} is removed. Should it come back, run `bootkube reset` on it before it joins again."
    ));
    Ok(())
}

async fn remove_dead_worker(client: &Client, name: &str) -> Result<()> {
    let node = within(API_CALL_TIMEOUT, Api::<Node>::all(client.clone()).get_opt(name)).await?;
    match node {
        None => refuse!("{name} is not a host of this cluster"; "see `bootkube status`"),
        Some(node) if node::is_alive(&node) => {
            refuse!("{name} is alive"; "run `bootkube reset` on that host")
        }
        Some(_) => within(API_CALL_TIMEOUT, forget(client, name)).await?,
    }
    say::note(format_args!("{name} is removed."));
    Ok(())
}

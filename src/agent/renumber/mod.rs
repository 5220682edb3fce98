//! Follows this host to a new address, in three parts: [`notice`] records the move and ends the agent,
//! the next agent [`rewrite`]s the host's files before it starts, and [`finish`] sees the cluster catch up.

mod rule;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use if_addrs::{IfAddr, Interface};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use self::rule::OwnAddress;
use super::Agent;
use super::control::{Again, Controller};
use crate::config::timing::PROBE_INTERVAL;
use crate::config::{Endpoint, Name, flags};
use crate::etcd::{self, Etcd};
use crate::host::former::FormerAddresses;
use crate::host::process::Process;
use crate::host::store::Store;
use crate::host::{self, LocalHost, addresses, certificates, containers, kubelet};
use crate::k8s::{cache, node};
use crate::pki::{Policy, Renew};
use crate::revision::RevisionData;
use crate::util::error::describe;
use crate::util::text::join;

/// A link that is coming up may get one address before another.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// Returns once a move is on record.
pub async fn run(agent: &Agent, routes: &watch::Receiver<()>) {
    let (has_moved, mut odd_since) = (Notify::new(), None);
    let notice = async || notice(agent, &mut odd_since, &has_moved).await;
    let finish = async || finish(agent).await;
    tokio::select! {
        () = Controller::new("follow this host's address").on(routes).run(notice) => {}
        () = Controller::new("finish this host's move").on(&agent.published).run(finish) => {}
        () = has_moved.notified() => {}
    }
}

async fn notice(
    agent: &Agent,
    odd_since: &mut Option<Instant>,
    has_moved: &Notify,
) -> Result<Again> {
    let node = &agent.host.node;
    let origin = FormerAddresses::load(&agent.store, node)?.origin;
    let next = rule::next(node, &origin, &present(*agent.virtual_address.borrow())?);
    if next.as_ref() == Ok(node) {
        *odd_since = None;
        agent.fault("address", None);
        return Ok(None);
    }
    let has_settled = odd_since.get_or_insert_with(Instant::now).elapsed() >= SETTLING_TIME;
    if !agent.status.borrow().faults.contains_key("address") {
        agent.fault("address", Some("its address is changing".into()));
    }
    if !has_settled || !agent.is_set_up()? || agent.is_on_trial() {
        return Ok(Some(PROBE_INTERVAL));
    }
    let fault = match next {
        Err(lost) if node.links.contains_key(&lost) => {
            format!("it has lost its address {lost}, and {} has no other", node.links[&lost])
        }
        Err(lost) => format!("it has lost its address {lost}, which it was told to keep"),
        Ok(_) if is_clone(&agent.host).await => {
            format!("it is a copy of the host that still runs at {}", node.address)
        }
        Ok(next) => {
            tracing::info!(
                "this host moves from {} to {}",
                join(node.addresses(), ", "),
                join(next.addresses(), ", ")
            );
            agent.store.change(|_| FormerAddresses::begin_move(next, true)).await?;
            has_moved.notify_one();
            return std::future::pending().await;
        }
    };
    agent.fault(
        "address",
        Some(format!("{fault}; give that back to it, or run `bootkube renumber` on it")),
    );
    Ok(Some(SETTLING_TIME))
}

fn present(virtual_address: Option<IpAddr>) -> Result<Vec<OwnAddress>> {
    let preferred = [true, false].map(addresses::default_source);
    let one = |link: Interface| OwnAddress {
        address: link.ip(),
        is_preferred: preferred.contains(&Some(link.ip())),
        is_single: matches!(&link.addr, IfAddr::V4(it) if it.prefixlen == 32)
            || matches!(&link.addr, IfAddr::V6(it) if it.prefixlen == 128),
        link: link.name,
    };
    Ok(addresses::all()?
        .into_iter()
        .filter(|link| Some(link.ip()) != virtual_address)
        .map(one)
        .collect())
}

/// Two machines with one member's data would both vote as that member.
async fn is_clone(host: &LocalHost) -> bool {
    let old = host.node.address;
    let runs_there = async {
        let etcd = Etcd::new(&host::read_tls()?, vec![old])?;
        let (there, members) = (etcd.status_at(old).await?.member, etcd.members().await?);
        anyhow::Ok(members.iter().any(|member| member.id == there && member.name == host.node.name))
    };
    runs_etcd(host) && !addresses::is_own(old) && runs_there.await.unwrap_or(false)
}

/// Puts the host's addresses in its certificates, its etcd's pod and its kubelet's flags.
pub async fn rewrite(host: &LocalHost) -> Result<()> {
    let former = FormerAddresses::load(&Store::host(), &host.node)?;
    if !former.is_moving() {
        return Ok(());
    }
    if host.control_plane.is_some() {
        let revision = RevisionData::load(&Store::host())?.and_then(|revision| revision.private);
        let of_cluster =
            revision.map(|private| private.policy()).transpose()?.map(|policy| policy.subjects.api);
        let is_former =
            |name: &Name| name.ip().is_some_and(|address| former.all.contains(&address));
        let adjust = |Policy { subjects, .. }: &mut Policy| {
            subjects.api.retain(|name| {
                !is_former(name) || of_cluster.iter().any(|names| names.contains(name))
            });
            subjects.etcd.iter_mut().for_each(|names| names.retain(|name| !is_former(name)));
            subjects.add_host(&host.node.name, &host.node.addresses());
        };
        certificates::renew(host, Renew::Due, adjust).await?;
    }
    if runs_etcd(host) {
        etcd::pod::move_member(host)?;
    }
    if host.own_kubelet { kubelet::move_to(host.node.addresses()) } else { Ok(()) }
}

async fn finish(agent: &Agent) -> Result<Again> {
    let node = &agent.host.node;
    let former = FormerAddresses::load(&agent.store, node)?;
    let published =
        cache::only(&agent.published).flatten().filter(|_| agent.host.control_plane.is_some());
    let endpoint = published.and_then(|it| Endpoint::parse("", &it.spec.revision.endpoint).ok());
    let left =
        endpoint.filter(|endpoint| endpoint.host.ip().is_some_and(|ip| former.all.contains(&ip)));
    agent.warn("endpoint", left.map(|endpoint| {
        let now = Endpoint { host: Name::Ip(node.address), ..endpoint.clone() };
        format!("the cluster's endpoint {endpoint} is an address that this host has left; change `api-servers` in the config, and run `bootkube apply --server {now}`")
    }));
    if !former.is_moving() {
        return Ok(None);
    }
    let say = |what: &str| {
        agent.fault(
            "move",
            Some(format!("it is moving to {}: {what}", join(node.addresses(), ", "))),
        )
    };
    if !agent.status.borrow().faults.contains_key("move") {
        say("the cluster has yet to hear of that");
    }
    if let Err(error) = catch_up(agent, &former).await {
        say(&describe(&error));
        return Ok(Some(PROBE_INTERVAL));
    }
    agent.store.change(|store| former.end_move(store)).await?;
    agent.fault("move", None);
    Ok(None)
}

/// The membership corrects etcd's member and tells the other hosts, and the kubelet corrects its Node.
async fn catch_up(agent: &Agent, former: &FormerAddresses) -> Result<()> {
    let host = &agent.host;
    let is_stale =
        |process: Process| process.variables().values().any(|value| mentions(value, former));
    if runs_etcd(host) {
        let listens_at_former = |process: Process| {
            process
                .variables()
                .get(etcd::pod::ADVERTISED_PEER_URL)
                .is_some_and(|url| mentions(url, former))
        };
        containers::restart_where(|name, process| {
            name == flags::ETCD && listens_at_former(process)
        })
        .await?;
        let members = agent.status.borrow().etcd_members.clone();
        let own = members.iter().find(|member| member.name == host.node.name);
        ensure!(
            !members.is_empty()
                && own.is_none_or(|own| own.address.is_none_or(|at| !former.all.contains(&at))),
            "etcd has yet to correct its member; if all of several hosts have moved at once, give one of them its old address too, until `status` is well"
        );
    }
    let registered = Api::<Node>::all(agent.client.clone()).get(agent.name()).await?;
    let is_corrected = |address: &IpAddr| {
        node::internal_address(&registered, address.is_ipv4())
            .is_none_or(|at| !former.all.contains(&at))
    };
    ensure!(host.node.addresses().iter().all(is_corrected), "its Node still has the old address");
    // A container is told the host's address when it starts, by the Node as it is then.
    for pod in
        containers::restart_where(|name, process| name != flags::ETCD && is_stale(process)).await?
    {
        tracing::info!("restarted {pod}, which had the old address");
    }
    Ok(())
}

/// Whether a list of addresses or URLs holds a former address.
fn mentions(text: &str, former: &FormerAddresses) -> bool {
    let address =
        |word: &str| word.parse().or_else(|_| word.parse().map(|it: SocketAddr| it.ip())).ok();
    text.split([',', '/']).filter_map(address).any(|address| former.all.contains(&address))
}

fn runs_etcd(host: &LocalHost) -> bool {
    host.control_plane.is_some_and(|plane| plane.runs_etcd)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_found_only_whole() {
        let former = FormerAddresses {
            all: ["192.0.2.2", "fd00::2"].map(|it| it.parse().unwrap()).into(),
            origin: Vec::new(),
        };
        let texts = [
            "192.0.2.2",
            "https://127.0.0.1:2379,https://[fd00::2]:2379",
            "192.0.2.22",
            "https://[fd00::22]:1",
        ];
        assert_eq!(texts.map(|text| mentions(text, &former)), [true, true, false, false]);
    }
}

//! Works out who is in the control plane: etcd's voters or, if etcd is external, those with a proved claim.
//!
//! A Node's label makes no host a peer. Its absence retires a host, but only in favour of a peer that serves.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use kube::ResourceExt;

use super::{Plane, first_ready};
use crate::agent::control::{self, Again, Controller};
use crate::cluster::Claim;
use crate::cluster::record::{self, EtcdMember, Role};
use crate::etcd::{self, Member};
use crate::host::membership::Membership;
use crate::host::{self, LocalNode};
use crate::k8s::cache;

/// etcd has no watch of its members. Their Host objects change with them, which also starts a round.
const MEMBERS_POLL: Duration = Duration::from_secs(10);
const JOINING_POLL: Duration = Duration::from_millis(500);

/// The hosts that hold the CA's key, this one included. `None` until that is known.
pub type Roster = Option<Vec<Peer>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub name: String,
    pub address: IpAddr,
}

pub async fn run(plane: &Plane<'_>) {
    let controller = Controller::new("list the control-plane hosts");
    controller
        .on(&plane.labelled)
        .on(&plane.members)
        .on(&plane.agent.mended.subscribe())
        .run(async || round(plane).await)
        .await;
}

pub async fn round(plane: &Plane<'_>) -> Result<Again> {
    let agent = plane.agent;
    let own = &agent.host.node;
    let tls = host::read_tls()?;
    let mut hosts = cache::all(&plane.members).unwrap_or_default();
    hosts.retain(|host| host.role() == Some(Role::ControlPlane));
    let claims = record::claims(&hosts, &tls);
    let roster = if plane.settings.runs_etcd {
        let members = members_with_own_corrected(plane).await?;
        control::update(&agent.status, |status| {
            status.etcd_members = members.iter().map(listed).collect()
        });
        voters(own, &members, &claims)
    } else {
        claimants(own, &claims)
    };
    let (ours, peers): (Vec<_>, Vec<_>) = roster.iter().partition(|peer| peer.name == own.name);
    let is_member = !ours.is_empty();

    let before = plane.membership.borrow().clone();
    let retired = match cache::all(&plane.labelled).filter(|_| agent.is_set_up().unwrap_or(false)) {
        Some(nodes) => {
            let labelled: Vec<_> = nodes.iter().map(ResourceExt::name_any).collect();
            let heirs = heirs(&own.name, &labelled, &peers);
            let servers = heirs.iter().map(|&heir| SocketAddr::new(heir, plane.settings.port));
            let probe = async |server| plane.prober.api_server(server).await;
            !heirs.is_empty() && (before.retired || first_ready(servers, probe).await.is_some())
        }
        None => before.retired,
    };
    let peers = peers.iter().map(|peer| peer.address).collect();
    let membership = Membership { peers, retired, is_lost: false };
    let saved = membership.clone();
    agent.store.change(move |store| saved.save(store)).await?;
    match (before.retired, retired) {
        (false, true) => tracing::info!("this host has left the control plane"),
        (true, false) => tracing::info!("this host is in the control plane again"),
        _ => {}
    }
    let claim = is_member.then(|| Claim::new(own, &tls)).transpose()?;
    control::update(&plane.membership, |shared| *shared = membership);
    control::update(&plane.roster, |shared| *shared = Some(roster));
    control::update(&plane.claim, |shared| *shared = claim);
    Ok(Some(if is_member || agent.is_set_up()? { MEMBERS_POLL } else { JOINING_POLL }))
}

/// A member that has a new address still reaches those that have not moved, and is corrected through them.
async fn members_with_own_corrected(plane: &Plane<'_>) -> Result<Vec<Member>> {
    let (host, etcd) = (&plane.agent.host, plane.etcd()?);
    let members = etcd.members().await?;
    let is_astray = |member: &&Member| {
        member.name == host.node.name && member.address() != Some(host.node.address)
    };
    let advertised = |member| Some((member, etcd::pod::advertised_peer_url(host)?));
    match members.iter().find(is_astray).and_then(advertised) {
        Some((member, url)) if !member.peer_urls.contains(&url) && plane.agent.is_set_up()? => {
            etcd.set_peer_url(member, &url).await?;
            tracing::info!("etcd now calls this host's member at {url}");
            etcd.members().await
        }
        _ => Ok(members),
    }
}

fn listed(member: &Member) -> EtcdMember {
    EtcdMember { name: member.label(), address: member.address(), learner: member.is_learner }
}

/// Matches members to hosts by name or by address, as etcd's flags may have changed either.
fn voters(own: &LocalNode, members: &[Member], claims: &[Claim]) -> Vec<Peer> {
    let known = claimants(own, claims);
    let host_of = |member: &Member| {
        let is_match =
            |host: &&Peer| host.name == member.name || Some(host.address) == member.address();
        let unclaimed = || Some(Peer { name: member.label(), address: member.address()? });
        known.iter().find(is_match).cloned().or_else(unclaimed)
    };
    members.iter().filter(|member| !member.is_learner).filter_map(host_of).collect()
}

fn claimants(own: &LocalNode, claims: &[Claim]) -> Vec<Peer> {
    let others = claims.iter().filter(|claim| claim.name != own.name);
    let others = others.filter_map(|claim| {
        Some(Peer { name: claim.name.clone(), address: *claim.addresses.first()? })
    });
    [Peer { name: own.name.clone(), address: own.address }].into_iter().chain(others).collect()
}

/// The labelled peers that could take this host's place. Empty while this host has the label itself.
fn heirs(own: &String, labelled: &[String], peers: &[&Peer]) -> Vec<IpAddr> {
    let heirs =
        peers.iter().filter(|peer| labelled.contains(&peer.name) && !labelled.contains(own));
    heirs.map(|peer| peer.address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u8) -> IpAddr {
        [192, 0, 2, number].into()
    }

    fn member(name: &str, number: u8, is_learner: bool) -> Member {
        let peer_urls = vec![crate::etcd::peer_url(address(number))];
        Member { name: name.into(), peer_urls, is_learner, ..Member::default() }
    }

    #[test]
    fn the_peers_are_etcds_voters_whatever_their_members_are_named() {
        let own = LocalNode::new("a".into(), address(1));
        let members = [member("renamed", 1, false), member("b", 2, false), member("c", 3, true)];
        let peer = |name: &str, number| Peer { name: name.into(), address: address(number) };
        assert_eq!(voters(&own, &members, &[]), [peer("a", 1), peer("b", 2)]);
        assert_eq!(voters(&own, &members[1..], &[]), [peer("b", 2)], "this host was removed");
    }

    #[test]
    fn a_host_retires_only_in_favour_of_a_peer_that_has_the_label() {
        let peer = Peer { name: "b".into(), address: address(2) };
        let heirs = |labelled: &[&str]| {
            let labelled: Vec<_> = labelled.iter().map(|&name| name.into()).collect();
            heirs(&"a".into(), &labelled, &[&peer])
        };
        assert_eq!(heirs(&["b"]), [address(2)]);
        for labelled in [&["a", "b"][..], &["worker"], &[]] {
            assert!(heirs(labelled).is_empty(), "{labelled:?}");
        }
    }
}

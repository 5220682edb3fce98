//! The controllers of a control-plane host.
//!
//! The [`failover`] loops apply the rule, and depend only on this host. No other controller can delay them.

pub mod address;
mod approve;
mod backups;
mod components;
mod diagnose;
mod endpoints;
mod etcd;
mod failover;
mod hangs;
mod images;
mod lease;
mod local_component;
mod membership;
mod metrics;
mod node;
mod pools;
mod pre_stop;
mod publisher;
mod readers;
mod readiness;
mod renew;
mod repair;
mod reporter;
mod review;
mod shutdown;
mod spread_dns;
mod static_pods;
mod verify;
mod view;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use futures::future::{LocalBoxFuture, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Node, NodeStatus, Pod};
use kube::{Api, Client};
use tokio::sync::watch;

use self::local_component::LocalComponent;
use self::membership::Roster;
pub use self::shutdown::end_api_server_if_shutting_down;
use self::view::View;
use super::control::Failures;
use super::follow::{self, Goal, Handlers, Machine, attempt};
use super::{Agent, heartbeat, kubelet_client, reboot, upstreams, vacate, without_status};
use crate::cluster::backups::Log;
use crate::cluster::record::{Host, MEMBER};
use crate::cluster::{self, Claim};
use crate::config::{CONTROL_PLANE, Component, KUBE_SYSTEM};
use crate::etcd::Etcd;
use crate::etcd::quota::Space;
use crate::fallback::{Health, Prober};
use crate::host::containers::Containers;
use crate::host::membership::Membership;
use crate::host::{self, ControlPlane};
use crate::k8s::cache::{Cache, Watch};
use crate::k8s::{self, pods};
use crate::pki::table::ADMIN;

/// What the control plane's controllers share, beside [`Agent`]. Each channel's comment names its writer.
struct Plane<'a> {
    agent: &'a Agent,
    settings: ControlPlane,
    prober: Prober,
    containers: Containers,
    /// The administrator's client, for what the agent's identity may not do, such as publishing and evicting.
    admin: Client,
    /// Each field of [`View`] names its own writer.
    view: watch::Sender<View>,
    /// Written by [`membership`], as are the next two.
    membership: watch::Sender<Membership>,
    roster: watch::Sender<Roster>,
    claim: watch::Sender<Option<Claim>>,
    /// Written by [`etcd`]. Kept out of the view, as it changes all the time.
    etcd_space: watch::Sender<Option<Space>>,
    /// This host's pods in `kube-system`.
    pods: Cache<Pod>,
    labelled: Cache<Node>,
    members: Cache<Host>,
    backups: Cache<ConfigMap>,
}

pub async fn run(agent: &Agent, settings: ControlPlane) -> Result<()> {
    let plane = &Plane::new(agent, settings);
    // Certificates may have expired while the host was off, and nothing works until they are renewed.
    Failures::new("renew certificates", Duration::ZERO).note(renew::round(plane).await.map(drop));
    Failures::new("write the pods' kubeconfig", Duration::ZERO)
        .note(upstreams::lead_pods(settings.port).map(drop));
    let leaders = [Component::ControllerManager, Component::Scheduler];
    let leases = leaders.map(|component| lease::Lease::watch(plane, component));
    let lease = |component| leases.iter().find(|lease| lease.component == component);
    let failover = |component| {
        let host = LocalComponent::new(plane, component, lease(component));
        failover::run(host, component, &plane.view)
    };
    let hangs = |component: Component| {
        hangs::run(component.name(), move || plane.containers.named(component.name()))
    };
    let verify = |component| verify::run(plane, component, lease(component));
    // The kubelet's first connection must find the door.
    let come_up = async {
        let _ = plane.view.subscribe().wait_for(View::is_whole).await;
        agent.come_up().await;
    };
    // Each controller is boxed: as one future, they would overflow the stack of a debug build.
    let controllers = [
        boxed(join_all(Component::ALL.map(failover))),
        boxed(join_all(Component::ALL.map(verify))),
        boxed(join_all(Component::ALL.map(|component| readiness::run(plane, component)))),
        boxed(join_all(Component::ALL.map(hangs))),
        boxed(join_all(leases.iter().map(|lease| lease.run(plane)))),
        boxed(come_up),
        boxed(follow::run(agent, kubelet_client(&agent.host), plane)),
        boxed(address::run(plane)),
        boxed(approve::run(plane)),
        boxed(backups::run(plane)),
        boxed(endpoints::run(plane)),
        boxed(etcd::run(plane)),
        boxed(heartbeat::run(agent, plane.claim.subscribe())),
        boxed(images::run(plane)),
        boxed(pre_stop::run(plane)),
        boxed(membership::run(plane)),
        boxed(metrics::run(plane)),
        boxed(node::run(plane)),
        boxed(pools::run(plane)),
        boxed(renew::run(plane)),
        boxed(repair::run(plane, cluster::own_objects()?)),
        boxed(reporter::run(plane)),
        boxed(publisher::run(plane)),
        boxed(reboot::run(agent, async || shutdown::prepare_reboot(plane).await)),
        boxed(shutdown::run(plane)),
        boxed(spread_dns::run(plane)),
        boxed(vacate::run(agent, &plane.admin)),
    ];
    join_all(controllers).await;
    Ok(())
}

impl Handlers for &Plane<'_> {
    async fn attempt(&self, machine: &impl Machine, goal: Option<&Goal>) -> Result<()> {
        attempt::run(machine, &readers::Readers(self), goal).await?;
        attempt::run(machine, &static_pods::StaticPods(&self.agent.host), goal).await?;
        attempt::run(machine, &etcd::EtcdHandler(self), goal).await
    }
}

impl<'a> Plane<'a> {
    fn new(agent: &'a Agent, settings: ControlPlane) -> Self {
        let client = || agent.client.clone();
        let admin = k8s::renewing(ADMIN, host::certificate_path(ADMIN));
        let on_this_host = k8s::pods::bound_to(agent.name());
        Self {
            prober: Prober::new(),
            containers: Containers::default(),
            backups: Watch::of(Log::api(&admin)).named(cluster::backups::NAME).start(),
            admin,
            view: watch::Sender::default(),
            membership: watch::Sender::new(Membership::load(&agent.store)),
            roster: watch::Sender::default(),
            claim: watch::Sender::default(),
            etcd_space: watch::Sender::default(),
            pods: Watch::of(Api::namespaced(client(), KUBE_SYSTEM)).fields(&on_this_host).start(),
            labelled: Watch::of(Api::all(client()))
                .labels(CONTROL_PLANE)
                .trimmed(addresses_only)
                .start(),
            members: Watch::of(Api::all(client())).labels(MEMBER).trimmed(without_status).start(),
            agent,
            settings,
        }
    }

    /// A host that is still joining, or has been removed, has a working API but must not act for the cluster.
    fn is_member(&self) -> bool {
        self.claim.borrow().is_some()
    }

    /// The component's newest pod on this host, as the API last showed it.
    fn pod(&self, component: Component) -> Option<Pod> {
        pods::of(self.pods.borrow().as_deref()?, component.name()).cloned()
    }

    fn is_alone(&self) -> bool {
        self.membership.borrow().is_alone()
    }

    /// Whether this host leaves its clients to the others.
    fn is_out_of_service(&self) -> bool {
        self.membership.borrow().retired || self.view.borrow().shutdown.is_some()
    }

    /// A client of this host's member, or else of a peer's.
    fn etcd(&self) -> Result<Etcd> {
        let known = [&[self.agent.host.node.address], &self.membership.borrow().peers[..]].concat();
        Etcd::new(&host::read_tls()?, known)
    }

    /// Asks etcd again: a host is removed from etcd just before its Node and its Host are deleted.
    async fn is_still_member(&self) -> Result<bool> {
        membership::round(self).await.map(|_| self.is_member())
    }

    /// The first other control-plane host that answers as ready on `port`.
    async fn healthy_peer(
        &self,
        port: u16,
        probe: impl AsyncFn(SocketAddr) -> Health,
    ) -> Option<SocketAddr> {
        let peers = self.membership.borrow().peers.clone();
        first_ready(peers.into_iter().map(|peer| SocketAddr::new(peer, port)), probe).await
    }
}

fn boxed<'a>(controller: impl Future + 'a) -> LocalBoxFuture<'a, ()> {
    controller.map(drop).boxed_local()
}

async fn first_ready(
    servers: impl Iterator<Item = SocketAddr>,
    probe: impl AsyncFn(SocketAddr) -> Health,
) -> Option<SocketAddr> {
    let ask = async |server| (server, probe(server).await);
    let mut answers: FuturesUnordered<_> = servers.map(ask).collect();
    while let Some((server, health)) = answers.next().await {
        if health == Health::Ready {
            return Some(server);
        }
    }
    None
}

fn addresses_only(node: &mut Node) {
    node.metadata.resource_version = None;
    let addresses = node.status.take().and_then(|status| status.addresses);
    node.status = Some(NodeStatus { addresses, ..NodeStatus::default() });
}

//! A guard's [`Site`] on the real host: probes, processes, the static pod and the door.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use super::Plane;
use super::guard::Site;
use super::lease::Lease;
use crate::config::{Component, LOCAL, SELF_HOSTED, TEMPORARY};
use crate::door::Door;
use crate::fallback::rule::Route;
use crate::fallback::{Cover, Health, copy};
use crate::host::addresses;
use crate::host::process::Process;
use crate::k8s::pod::find_flag;

/// Debian gives the host's own name the second of these.
const LOOPBACK: [IpAddr; 3] =
    [LOCAL, IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1)), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub struct Post<'a> {
    plane: &'a Plane<'a>,
    cover: Cover<'a>,
    copy: Option<Process>,
    /// The API server has the door, and a controller has a lease.
    door: Option<Door>,
    lease: Option<&'a Lease>,
}

impl<'a> Post<'a> {
    pub fn new(plane: &'a Plane, component: Component, lease: Option<&'a Lease>) -> Self {
        let door = || Door::new((SELF_HOSTED, plane.settings.port).into());
        Self {
            cover: Cover { host: &plane.agent.host, component },
            copy: None,
            door: (component == Component::ApiServer).then(door),
            lease,
            plane,
        }
    }

    /// A guard goes on by its probes alone while the runtime does not answer.
    async fn running(&self, name: &str) -> Vec<Process> {
        self.plane.containers.named(name).await.unwrap_or_default()
    }

    async fn api_server(&self, is_covered: bool) -> Health {
        let address = (SELF_HOSTED, self.plane.settings.port).into();
        if !is_covered {
            return self.plane.prober.api_server_alone(address).await;
        }
        let all = self.running(self.cover.component.name()).await;
        if all.into_iter().filter(|it| !it.has_variable(copy::VARIABLE)).count() > 1 {
            return Health::Doubled;
        }
        self.plane.prober.api_server(address).await
    }

    async fn controller(&self) -> Health {
        let probe = async |port| self.plane.prober.controller((LOCAL, port).into()).await;
        let usual = self.cover.component.default_port();
        let health = probe(usual).await;
        if health != Health::Absent {
            return health;
        }
        let running = self.running(self.cover.component.name()).await;
        let port = |it: &Process| find_flag(&it.arguments(), "--secure-port")?.parse().ok();
        match running.iter().filter_map(port).find(|port| ![0, usual].contains(port)) {
            Some(moved) => probe(moved).await,
            None => Health::Absent,
        }
    }
}

impl Site for Post<'_> {
    fn is_first_boot(&self) -> bool {
        !self.plane.agent.host.finished
    }

    fn is_retired(&self) -> bool {
        self.plane.membership.borrow().retired
    }

    async fn own(&self, is_covered: bool) -> Health {
        match self.lease {
            None => self.api_server(is_covered).await,
            Some(lease) if lease.is_shunned() => {
                Health::Unready("it runs, but does not take the lease".into())
            }
            Some(_) => self.controller().await,
        }
    }

    async fn copy(&self) -> Health {
        self.plane.prober.api_server((TEMPORARY, self.plane.settings.port).into()).await
    }

    async fn copy_runs(&mut self, is_expected: bool) -> bool {
        self.copy = self.copy.filter(|process| process.is_running());
        if self.copy.is_none() && is_expected {
            self.copy = self.cover.process(&self.plane.containers).await;
        }
        self.copy.is_some()
    }

    async fn has_etcd(&self) -> bool {
        let is_elsewhere = !self.plane.settings.runs_etcd || self.plane.view.borrow().borrows_etcd;
        is_elsewhere || !self.running("etcd").await.is_empty()
    }

    fn is_raised(&self) -> bool {
        self.cover.is_raised()
    }

    fn raise(&self) -> Result<()> {
        self.cover.raise(&self.plane.agent.store, self.copy)
    }

    fn lower(&self) -> Result<()> {
        self.cover.lower()
    }

    async fn steer(&mut self, route: Route) -> Result<()> {
        let (Some(door), plane) = (&mut self.door, self.plane) else { return Ok(()) };
        let port = plane.settings.port;
        let is_alone = plane.membership.borrow().peers.is_empty();
        // Listed anew each time, as an address may move to this host while the door is open.
        let everywhere = || -> Vec<IpAddr> {
            addresses::all().into_iter().flatten().map(|link| link.ip()).chain(LOOPBACK).collect()
        };
        match route {
            Route::SelfHosted | Route::Nowhere => door.close().await,
            Route::Copy => door.open(&everywhere(), Some((TEMPORARY, port).into())).await,
            Route::Hold if is_alone => door.open(&everywhere(), None).await,
            // Clients from elsewhere are better refused, so that they try another host.
            Route::Hold => door.open(&LOOPBACK, None).await,
            Route::Peer => {
                let probe = async |peer| plane.prober.api_server(peer).await;
                door.open(&LOOPBACK, plane.healthy_peer(port, probe).await).await
            }
        }
    }
}

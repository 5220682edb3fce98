//! [`ComponentHost`] on the real host: probes, processes, the static pod and the door.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Pod;
use procfs::net::{TcpNetEntry, TcpState};

use super::Plane;
use super::failover::ComponentHost;
use super::lease::Lease;
use crate::config::{Component, LOCAL, SELF_HOSTED, TEMPORARY};
use crate::door::Door;
use crate::fallback::rule::Route;
use crate::fallback::{CopyPod, Health, History, crash};
use crate::host::process::Process;
use crate::host::watchdog::Watchdog;
use crate::host::{addresses, containers, power};
use crate::k8s::pod::{find_flag, has_ended, main_container};
use crate::k8s::pods;

/// Debian resolves the host's own name to 127.0.1.1.
const LOOPBACK: [IpAddr; 3] =
    [LOCAL, IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1)), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub struct LocalComponent<'a> {
    plane: &'a Plane<'a>,
    copy_pod: CopyPod<'a>,
    own: Option<Process>,
    watchdog: Watchdog,
    copy: Option<Process>,
    /// The last copy that was seen to listen.
    listening: Cell<Option<Process>>,
    /// How many specs the copy has failed with since it was started.
    spec_index: usize,
    /// The API server has the door, and a controller has a lease.
    door: Option<Door>,
    lease: Option<&'a Lease>,
    kubelet: Option<Process>,
}

impl<'a> LocalComponent<'a> {
    pub fn new(plane: &'a Plane, component: Component, lease: Option<&'a Lease>) -> Self {
        let door = || Door::new((SELF_HOSTED, plane.settings.port).into());
        Self {
            copy_pod: CopyPod { host: &plane.agent.host, component },
            own: None,
            watchdog: Watchdog::default(),
            copy: None,
            listening: Cell::default(),
            spec_index: 0,
            door: (component == Component::ApiServer).then(door),
            lease,
            kubelet: None,
            plane,
        }
    }

    /// Empty while the runtime does not answer: the failover loop then relies on its probes alone.
    async fn self_hosted(&self) -> Vec<Process> {
        self.copy_pod.self_hosted(&self.plane.containers).await.unwrap_or_default()
    }

    async fn api_server(&self, is_covered: bool) -> Health {
        let address = (SELF_HOSTED, self.plane.settings.port).into();
        if !is_covered {
            return self.plane.prober.api_server_alone(address).await;
        }
        if self.copy_pod.is_doubled(&self.plane.containers).await {
            return Health::Doubled;
        }
        match self.plane.prober.api_server(address).await {
            Health::Absent => self.misbound().await.unwrap_or(Health::Absent),
            health => health,
        }
    }

    async fn misbound(&self) -> Option<Health> {
        let arguments = self.self_hosted().await.pop()?.arguments();
        let bound: IpAddr = find_flag(&arguments, "--bind-address")?.parse().ok()?;
        let cause = format!("its --bind-address is {bound}, where it cannot be asked; use 0.0.0.0");
        (!bound.is_unspecified()).then_some(Health::Unready(cause))
    }

    async fn controller(&self) -> Health {
        let probe = async |port| self.plane.prober.controller((LOCAL, port).into()).await;
        let usual = self.copy_pod.component.default_port();
        let health = probe(usual).await;
        if health != Health::Absent {
            return health;
        }
        let port_of = |own: &Process| find_flag(&own.arguments(), "--secure-port")?.parse().ok();
        let processes = self.self_hosted().await;
        match processes.iter().filter_map(port_of).find(|port| ![0, usual].contains(port)) {
            Some(moved) => probe(moved).await,
            None => Health::Absent,
        }
    }

    /// Whether the copy has ended for a fault of its spec.
    async fn copy_has_failed(&self, container: &str) -> bool {
        let Some(pod) = self.copy_pod.pod().filter(|_| self.copy.is_none()) else { return false };
        let Ok(Some(run)) = containers::last_run(&pod, container).await else { return false };
        let steady = self.plane.view.borrow().steady_since(self.copy_pod.component);
        // A controller also exits when it loses its lease.
        crash::gave_up_at_once(&run) || (self.lease.is_none() && crash::is_its_fault(&run, steady))
    }
}

impl<'a> ComponentHost for LocalComponent<'a> {
    fn is_first_boot(&self) -> bool {
        !self.plane.agent.host.finished
    }

    fn is_retired(&self) -> bool {
        self.plane.is_out_of_service()
    }

    fn expects_pod(&self) -> bool {
        let is_listed = self.plane.pods.borrow().is_some();
        let will_start = |it: Pod| !has_ended(&it) && it.metadata.deletion_timestamp.is_none();
        let has_pod = !is_listed || self.plane.pod(self.copy_pod.component).is_some_and(will_start);
        !self.plane.is_alone() || (has_pod && !self.is_first_boot())
    }

    fn has_kept_revision(&self) -> bool {
        let component = self.copy_pod.component;
        let kept = History { store: &self.plane.agent.store, component }.current().ok().flatten();
        let both = kept.and_then(|kept| kept.revision).zip(self.plane.pod(component));
        both.is_some_and(|(kept, pod)| pods::revision(&pod) == Some(&kept))
    }

    async fn probe(&self, is_covered: bool) -> Health {
        match self.lease {
            None => self.api_server(is_covered).await,
            Some(lease) if lease.is_ignored() => {
                Health::Unready("it runs, but does not take the lease".into())
            }
            Some(_) => self.controller().await,
        }
    }

    async fn judge(&mut self, health: Health, is_covered: bool) -> Health {
        if self.own.take_if(|process| !process.is_running()).is_some() {
            return Health::Absent;
        }
        if self.own.is_none() && health != Health::Absent {
            self.own = self.self_hosted().await.pop();
        }
        self.watchdog
            .check(self.copy_pod.component.name(), self.own.filter(|_| health == Health::Slow));
        self.plane.view.borrow().judge(self.copy_pod.component, self.own, health, is_covered)
    }

    fn alarm(&self, is_handing_over: bool) -> impl Future<Output = ()> + use<'a> {
        let Self { plane, copy_pod, own, .. } = *self;
        async move {
            tokio::select! {
                Some(()) = OptionFuture::from(own.map(Process::exited)) => {}
                Ok(()) = until_doubled(plane, copy_pod), if is_handing_over => {}
                else => std::future::pending().await,
            }
        }
    }

    async fn copy(&self) -> Health {
        let address = (TEMPORARY, self.plane.settings.port).into();
        // Until the copy listens, the self-hosted server answers at that address.
        if self.copy.is_some() && self.listening.get() != self.copy && is_listened_at(address) {
            self.listening.set(self.copy);
        }
        if self.listening.get().is_none_or(|process| !process.is_running()) {
            return Health::Absent;
        }
        self.plane.prober.api_server(address).await
    }

    async fn copy_runs(&mut self, is_expected: bool) -> bool {
        self.copy = self.copy.filter(|process| process.is_running());
        if self.copy.is_none() && is_expected {
            self.copy = self.copy_pod.process(&self.plane.containers).await;
        }
        self.copy.is_some()
    }

    async fn has_etcd(&self) -> bool {
        let is_elsewhere = !self.plane.settings.runs_etcd || self.plane.view.borrow().borrows_etcd;
        is_elsewhere || self.plane.containers.named("etcd").await.is_ok_and(|all| !all.is_empty())
    }

    fn is_started(&self) -> bool {
        self.copy_pod.is_started()
    }

    async fn start_copy(&mut self) -> Result<()> {
        let component = self.copy_pod.component;
        if !self.is_started() && power::is_about_to_shut_down().await {
            return Ok(());
        }
        let fallback_specs = History { store: &self.plane.agent.store, component }.fallback_specs();
        let Some(fallback_specs) = fallback_specs.ok().filter(|specs| !specs.is_empty()) else {
            return self
                .copy_pod
                .start_staged()
                .context("this host has no spec to make a copy from");
        };
        let spec =
            |spec_index: usize| fallback_specs.get(spec_index.checked_rem(fallback_specs.len())?);
        let main =
            spec(self.spec_index).and_then(|spec| main_container(&spec.pod, component.name()));
        let main = main.context("its spec has no container")?;
        // An agent that was restarted must not take a copy that runs back to the first spec.
        if let Some(serving) = self.copy.and_then(|_| self.copy_pod.spec_index(&fallback_specs)) {
            self.spec_index = serving;
        } else if fallback_specs.len() > 1 && self.copy_has_failed(&main.name).await {
            tracing::warn!("the copy of {component} has failed, so another spec is tried");
            self.spec_index += 1;
        }
        self.copy_pod.start_copy(spec(self.spec_index).context("there is no such spec")?).await
    }

    fn stop_copy(&mut self) -> Result<()> {
        self.spec_index = 0;
        self.copy_pod.stop_copy()
    }

    async fn steer(&mut self, route: Route) -> Result<()> {
        let (Some(door), plane) = (&mut self.door, self.plane) else { return Ok(()) };
        let port = plane.settings.port;
        // Listed anew each time, as an address may move to this host while the door is open.
        let everywhere = || -> Vec<IpAddr> {
            addresses::all().into_iter().flatten().map(|link| link.ip()).chain(LOOPBACK).collect()
        };
        // With several hosts, remote clients are better refused than held, so that they try another host.
        let held = || if plane.is_alone() { everywhere() } else { LOOPBACK.into() };
        match route {
            Route::SelfHosted | Route::Nowhere => door.close().await,
            Route::Copy => door.open(&everywhere(), Some((TEMPORARY, port).into())).await,
            Route::Hold => door.hold(&held(), None).await,
            Route::HoldAllButKubelet => {
                if !self.kubelet.is_some_and(Process::is_running) {
                    // Finding the kubelet takes longer than clients should be refused.
                    door.hold(&held(), None).await?;
                    self.kubelet = Process::daemon("kubelet");
                }
                door.hold(&held(), self.kubelet).await
            }
            Route::Peer => {
                let probe = async |peer| plane.prober.api_server(peer).await;
                match plane.healthy_peer(port, probe).await {
                    // A kubelet that is stopping its pods must not wait for calls that nobody will answer.
                    None if plane.view.borrow().shutdown.is_some() => door.close().await,
                    peer => door.open(&LOOPBACK, peer).await,
                }
            }
        }
    }
}

/// Returns once two self-hosted servers exist: they share the port, and the new one answers 403 at first. Polls the runtime only while the API shows two pods.
async fn until_doubled(plane: &Plane<'_>, copy_pod: CopyPod<'_>) -> Result<()> {
    let is_own = |pod: &&Pod| pods::is_of(pod, copy_pod.component.name());
    let mut cache = plane.pods.clone();
    loop {
        cache.wait_for(|pods| pods.iter().flatten().filter(is_own).count() > 1).await?;
        if copy_pod.is_doubled(&plane.containers).await {
            return Ok(());
        }
        tokio::time::sleep(containers::CACHE_TTL).await;
    }
}

fn is_listened_at(address: SocketAddr) -> bool {
    let listens = |tcp: &TcpNetEntry| tcp.state == TcpState::Listen && tcp.local_address == address;
    procfs::net::tcp().is_ok_and(|sockets| sockets.iter().any(listens))
}

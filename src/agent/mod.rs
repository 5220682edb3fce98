//! The agent of a host: small controllers, joined by `watch` channels.
//!
//! Each is handed the host and its inputs, and watches only this host's objects and the control
//! plane's, so its cost does not grow with the cluster. This file has those that every host runs.

pub mod bridge;
pub mod control;
mod control_plane;
#[cfg(feature = "fake-hosts")]
pub mod fake_hosts;
pub mod follow;
mod heartbeat;
mod hooks;
pub mod mend;
mod network;
mod policies;
mod reboot;
mod renumber;
mod update;
pub mod upstreams;
mod vacate;

use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};

use self::control::Failures;
use crate::cluster::published::{self, Revision};
use crate::cluster::record::{Host, HostStatus, PROTOCOL, Role};
use crate::config::Endpoint;
use crate::host::agent::{self, Build};
use crate::host::store::Store;
use crate::host::{LocalHost, power, systemd};
use crate::k8s::cache::{Cache, Watch};
use crate::pki::table::{AGENT, KUBELET};
use crate::revision::RevisionData;
use crate::{host, k8s};

/// What every controller may use.
pub struct Agent {
    host: LocalHost,
    /// Once true it stays so, even if the host's record is damaged.
    set_up: AtomicBool,
    store: Store,
    client: Client,
    status: watch::Sender<HostStatus>,
    record: Cache<Host>,
    node: Cache<Node>,
    published: Cache<Revision>,
    /// A worker's door, once the kubelet may rely on it.
    door: watch::Sender<Option<Endpoint>>,
    /// The virtual address of this host's revision.
    virtual_address: watch::Sender<Option<IpAddr>>,
    /// Wakes the controllers that own a record, once a lost one is out of their way.
    mended: watch::Sender<()>,
}

/// Returns on SIGTERM, or once the agent has put a new program in its place or its host has moved.
pub async fn run(mut host: LocalHost) -> Result<()> {
    let mut stop = signal(SignalKind::terminate())?;
    if agent::is_on_trial() {
        agent::install_units(&mut host)?;
        systemd::start(systemd::DOOR)?;
    }
    Failures::new("give this host's files its address", Duration::ZERO)
        .note(Box::pin(renumber::rewrite(&host)).await);
    let agent = &Agent::new(host)?;
    let routes = &host::routes::changes()?;
    let role = async {
        match agent.host.control_plane {
            Some(plane) => control_plane::run(agent, plane).await,
            None => work(agent).await,
        }
    };
    let outcome = tokio::select! {
        outcome = role => outcome,
        outcome = update::run(agent) => outcome,
        () = Box::pin(renumber::run(agent, routes)) => Ok(()),
        () = Box::pin(network::run(agent, routes)) => Ok(()),
        () = Box::pin(mend::run(agent)) => Ok(()),
        _ = stop.recv() => {
            let let_go = control_plane::address::let_go(agent).await;
            Failures::new("let go of the virtual address", Duration::ZERO).note(let_go);
            if agent.host.control_plane.is_some() {
                control_plane::end_api_server_if_shutting_down();
            }
            Ok(())
        }
    };
    heartbeat::last(agent).await;
    outcome
}

/// A client with the agent's own identity, or on a worker with the kubelet's.
pub fn client(host: &LocalHost) -> Client {
    match host.control_plane {
        Some(_) => k8s::renewing(AGENT, host::certificate_path(AGENT)),
        None => kubelet_client(host),
    }
}

fn kubelet_client(host: &LocalHost) -> Client {
    match host.control_plane {
        Some(_) => k8s::renewing(KUBELET, host::certificate_path(KUBELET)),
        None => k8s::renewing(KUBELET, host::kubelet::CLIENT_CERTIFICATE.into()),
    }
}

async fn work(agent: &Agent) -> Result<()> {
    let follow = follow::run(agent, agent.client.clone(), ());
    let heartbeat = heartbeat::run(agent, watch::channel(None).1);
    // The kubelet's first connection must find the door.
    let steered = Notify::new();
    let come_up = async {
        steered.notified().await;
        agent.come_up().await;
    };
    let reboot = reboot::run(agent, async || Ok(()));
    tokio::join!(
        upstreams::run(agent, || steered.notify_one()),
        come_up,
        follow,
        heartbeat,
        reboot,
        vacate::run(agent, &agent.client)
    );
    Ok(())
}

impl Agent {
    fn new(host: LocalHost) -> Result<Self> {
        let client = client(&host);
        let (agent, boot) = (Self::with(host, client, Build::this()?), power::boot_id()?);
        agent.status.send_modify(|status| status.boot = boot);
        Ok(agent)
    }

    fn with(host: LocalHost, client: Client, build: Build) -> Self {
        let role = if host.control_plane.is_some() { Role::ControlPlane } else { Role::Worker };
        let pause = watch_backoff(&host);
        let record = Watch::of(Api::<Host>::all(client.clone())).named(&host.node.name);
        let node = Watch::of(Api::all(client.clone())).named(&host.node.name);
        let published = Watch::of(Api::all(client.clone())).named(published::NAME);
        let status = HostStatus {
            role,
            agent: build,
            protocol: PROTOCOL,
            on_trial: agent::is_on_trial(),
            ..HostStatus::default()
        };
        let store = Store::host();
        let revision = RevisionData::load(&store).ok().flatten();
        Self {
            door: watch::Sender::default(),
            mended: watch::Sender::default(),
            set_up: host.finished.into(),
            virtual_address: watch::Sender::new(revision.and_then(|own| own.virtual_address)),
            record: record.trimmed(without_status).pausing_at_most(pause).start(),
            node: node.pausing_at_most(pause).start(),
            published: published.pausing_at_most(pause).start(),
            status: watch::Sender::new(status),
            store,
            client,
            host,
        }
    }

    fn name(&self) -> &str {
        &self.host.node.name
    }

    /// False while `start`, `join` or `recover` is still at work, and so in charge of the host.
    fn is_set_up(&self) -> Result<bool> {
        if !self.set_up.load(Relaxed) {
            let host = self.store.load::<LocalHost>(host::RECORD)?;
            self.set_up.store(host.is_some_and(|host| host.finished), Relaxed);
        }
        Ok(self.set_up.load(Relaxed))
    }

    /// A new agent on trial leaves the host's settings and specs alone, as the previous one may come back.
    fn is_on_trial(&self) -> bool {
        self.status.borrow().on_trial
    }

    /// Sets a warning that `status` shows until it is cleared with `None`.
    fn warn(&self, subject: &str, warning: Option<String>) {
        control::update(&self.status, |status| status.warn(subject, warning));
    }

    /// Like [`Self::warn`], for what makes the host unwell.
    fn fault(&self, subject: &str, fault: Option<String>) {
        control::update(&self.status, |status| status.fault(subject, fault));
    }

    /// Lets systemd start the kubelet, and then ends any trial.
    async fn come_up(&self) {
        let told = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
        Failures::new("tell systemd that the agent is ready", Duration::ZERO)
            .note(told.map_err(Into::into));
        update::pass_trial(self).await;
    }
}

/// A thousand workers must not rush at an API that has just come back.
fn watch_backoff(host: &LocalHost) -> Duration {
    Duration::from_secs(if host.control_plane.is_some() { 1 } else { 10 })
}

/// Trims a cached Host, so that a heartbeat wakes no controller.
fn without_status(host: &mut Host) {
    host.status = None;
    host.metadata.resource_version = None;
}

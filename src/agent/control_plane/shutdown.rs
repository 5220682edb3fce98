//! Takes this host out of service before it goes down, so that no request fails. The kubelet would stop
//! the API server and etcd at once, so both wait for this in their preStop hooks.
//!
//! New connections are dropped, not refused: a client sends its SYN again, by when another host has the
//! virtual address.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use socket2::Socket;
use tokio::time::{sleep, timeout};

use super::Plane;
use super::view::Shutdown;
use crate::agent::control::{self, Controller};
use crate::config::Component;
use crate::config::timing::PROBE;
use crate::door;
use crate::etcd::members;
use crate::host::process::Process;
use crate::host::{addresses, power};
use crate::k8s::pod::find_flag;
use crate::util::wait::off_thread;

/// New connections are turned away this long before the server closes its port, so that none is halfway in.
const HANDSHAKE_TIME: Duration = Duration::from_millis(500);
/// The time for the requests and watches that are under way to end.
const DRAIN_TIME: Duration = Duration::from_secs(4);
/// The kubelet has 15 s for both the API server and etcd.
const LONGEST_DELAY: Duration = Duration::from_secs(8);
const CANCELLATION_POLL: Duration = Duration::from_secs(5);

pub async fn run(plane: &Plane<'_>) {
    let set = |stage| control::update(&plane.view, |view| view.shutdown = stage);
    let round = async || {
        plane.view.subscribe().wait_for(|view| view.shutdown.is_some()).await?;
        plane.agent.fault("shutdown", Some("it is shutting down".into()));
        let _deaf_ports = wind_down(plane).await;
        set(Some(Shutdown::Done));
        until_cancelled().await;
        plane.agent.fault("shutdown", None);
        set(None);
        Ok(Some(Duration::ZERO))
    };
    Controller::new("shut down in order").taking_at_most(Duration::MAX).run(round).await;
}

/// Returns once the API server has stopped, and other hosts do this one's work.
pub async fn step_aside(plane: &Plane<'_>) -> Result<()> {
    control::update(&plane.view, |view| _ = view.shutdown.get_or_insert(Shutdown::Begun));
    plane.view.subscribe().wait_for(|view| view.shutdown == Some(Shutdown::Done)).await?;
    Ok(())
}

/// Fails while etcd needs this host. A sole host has nobody to leave its clients to, and so waits for its pods.
pub async fn prepare_reboot(plane: &Plane<'_>) -> Result<()> {
    if plane.is_alone() {
        return Ok(());
    }
    if plane.settings.runs_etcd {
        members::check_may_rest(&plane.etcd()?, plane.agent.host.node.address).await?;
    }
    step_aside(plane).await
}

/// With no graceful shutdown, systemd stops all pods at once, and an API server with no etcd would hold it up. It blocks.
pub fn end_api_server_if_shutting_down() {
    if power::is_shutting_down() {
        Process::daemon(Component::ApiServer.name()).into_iter().for_each(Process::kill);
    }
}

/// Meanwhile the failover loops and the Service's endpoints treat the host as retired.
///
/// Moving the virtual address breaks the connections to it. So the server first sends its clients away,
/// and their new connections get no answer until another host has the address.
async fn wind_down(plane: &Plane<'_>) -> Vec<Socket> {
    let servers = plane.containers.named(Component::ApiServer.name()).await.unwrap_or_default();
    let delay =
        servers.iter().filter_map(|&server| shutdown_delay(server)).max().unwrap_or_default();
    if let Some(etcd) = plane.etcd().ok().filter(|_| plane.settings.runs_etcd && !plane.is_alone())
    {
        let _ = timeout(PROBE, members::relieve(&etcd, plane.agent.host.node.address)).await;
    }
    servers.iter().copied().for_each(Process::terminate);
    sleep(delay.min(LONGEST_DELAY).saturating_sub(HANDSHAKE_TIME)).await;
    let own = addresses::all().into_iter().flatten().filter(|_| !plane.is_alone());
    let deafen = |link: if_addrs::Interface| {
        door::deaf(SocketAddr::new(link.ip(), plane.settings.port)).ok()
    };
    let deaf_ports = own.filter_map(deafen).collect();
    let _ = timeout(
        HANDSHAKE_TIME + DRAIN_TIME,
        join_all(servers.iter().map(|server| server.exited())),
    )
    .await;
    servers.into_iter().for_each(Process::kill);
    deaf_ports
}

fn shutdown_delay(server: Process) -> Option<Duration> {
    humantime::parse_duration(find_flag(&server.arguments(), "--shutdown-delay-duration")?).ok()
}

async fn until_cancelled() {
    loop {
        sleep(CANCELLATION_POLL).await;
        let has_begun = async || off_thread(|| Ok(power::is_shutting_down())).await.unwrap_or(true);
        if !power::is_about_to_shut_down().await && !has_begun().await {
            return;
        }
    }
}

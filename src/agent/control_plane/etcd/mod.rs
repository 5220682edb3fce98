//! Looks after this host's etcd member. While that is unhealthy, a door leads the API server to another.
//!
//! API servers dial only loopback, so their DaemonSet needs no list of members, and a new host rolls nothing.

mod clients;
mod defragment;
mod edits;
mod member;
mod space;
mod split;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, timeout};

pub use self::member::{EtcdHandler, MemberBefore};
use super::{Plane, hangs};
use crate::agent::control::{self, Controller};
use crate::config::timing::PROBE_INTERVAL;
use crate::config::{ETCD_CLIENT_PORT, LOCAL};
use crate::door::Door;
use crate::etcd;
use crate::fallback::Health;
use crate::host::process::Process;
use crate::host::watchdog::Watchdog;

/// A member that was to be restarted, and still runs after this long, gets its clients back.
const LEAVING_TIME: Duration = Duration::from_secs(30);

pub async fn run(plane: &Plane<'_>) {
    if plane.settings.runs_etcd {
        let hangs = hangs::run("etcd", || etcd::pod::processes(&plane.containers));
        tokio::join!(
            lead_to_healthy_member(plane),
            edits::run(plane),
            hangs,
            space::run(plane),
            split::run(plane)
        );
    }
}

async fn lead_to_healthy_member(plane: &Plane<'_>) {
    let own = SocketAddr::new(plane.agent.host.node.address, ETCD_CLIENT_PORT);
    let mut door = Door::new(own);
    let mut watchdog = Watchdog::default();
    let round = async || {
        if plane.view.borrow().etcd_pauses_until.is_some_and(|end| Instant::now() < end) {
            return Ok(Some(PROBE_INTERVAL / 4));
        }
        let probe = async |member| plane.prober.etcd(member).await;
        let health = probe(own).await;
        let is_ready = health == Health::Ready;
        // A member that does not listen is starting, or is disconnecting its clients by itself.
        let sick = if is_ready || health == Health::Absent { None } else { process(plane).await };
        watchdog.check("etcd", sick.filter(|_| health == Health::Slow));

        let leaves = plane.view.borrow().etcd_leaves;
        let stays = is_ready
            && !leaves
                .is_some_and(|(member, at)| member.is_running() && at.elapsed() < LEAVING_TIME);
        let peer = if stays { None } else { plane.healthy_peer(ETCD_CLIENT_PORT, probe).await };
        let was_led_away = plane.view.borrow().borrows_etcd;
        if is_ready && plane.view.borrow().etcd != Some(Health::Ready) {
            door.close().await?;
            process(plane).await.into_iter().for_each(clients::cut_gateway);
        }
        control::update(&plane.view, |view| view.note_etcd(health, peer.is_some()));
        match peer {
            Some(peer) => door.open(&[LOCAL], Some(peer)).await?,
            None => door.close().await?,
        }
        // Cutting fails the calls under way, so it takes two bad probes in a row.
        if was_led_away && peer.is_some() {
            sick.into_iter().for_each(clients::cut);
        }
        Ok(Some(if stays { PROBE_INTERVAL } else { PROBE_INTERVAL / 4 }))
    };
    Controller::new("lead to another etcd member").run(round).await;
}

/// Has the door lead to another member before this one stops. An API server that is refused twice waits for seconds.
async fn lead_away_from(plane: &Plane<'_>, member: Process) {
    if !plane.is_alone() {
        control::update(&plane.view, |view| view.etcd_leaves = Some((member, Instant::now())));
        let mut view = plane.view.subscribe();
        let _ = timeout(2 * PROBE_INTERVAL, view.wait_for(|view| view.borrows_etcd)).await;
    }
}

/// A pod whose file names no uid has one that its kubelet made up.
async fn running_uid(plane: &Plane<'_>) -> Option<String> {
    plane.containers.pod_of(process(plane).await?).await
}

async fn process(plane: &Plane<'_>) -> Option<Process> {
    etcd::pod::processes(&plane.containers).await.ok()?.pop()
}

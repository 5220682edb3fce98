//! While this host's etcd member is down, leads its API server to another member.

use std::net::SocketAddr;

use super::Plane;
use crate::agent::control::{self, Controller};
use crate::config::timing::LOOK;
use crate::config::{ETCD_CLIENT_PORT, LOCAL};
use crate::door::Door;
use crate::fallback::Health;

pub async fn run(plane: &Plane<'_>) {
    if !plane.settings.runs_etcd {
        return;
    }
    let own = SocketAddr::new(plane.agent.host.node.address, ETCD_CLIENT_PORT);
    let mut door = Door::new(own);
    let round = async || {
        let probe = async |member| plane.prober.etcd(member).await;
        let health = probe(own).await;
        let is_ready = health == Health::Ready;
        let peer = if is_ready { None } else { plane.healthy_peer(ETCD_CLIENT_PORT, probe).await };
        control::update(&plane.view, |view| {
            view.etcd = Some(health);
            view.borrows_etcd = peer.is_some();
        });
        match peer {
            Some(peer) => door.open(&[LOCAL], Some(peer)).await?,
            None => door.close().await?,
        }
        Ok(Some(if is_ready { LOOK } else { LOOK / 2 }))
    };
    Controller::new("lead to another etcd member").run(round).await;
}

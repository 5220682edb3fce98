//! While this host's etcd member is down, leads its API server to another member.

use std::net::SocketAddr;

use super::{Agent, Pace};
use crate::config::{ETCD_CLIENT_PORT, LOCAL};
use crate::door::Door;
use crate::fallback::Health;

pub async fn run(agent: &Agent) {
    if !agent.plane.runs_etcd {
        return;
    }
    let own = SocketAddr::new(agent.host.node.address, ETCD_CLIENT_PORT);
    let (mut door, mut view) = (Door::new(own), agent.view.subscribe());
    loop {
        let health = agent.prober.etcd(own).await;
        let peer = match health {
            Health::Ready => None,
            _ => {
                agent
                    .healthy_peer(ETCD_CLIENT_PORT, async |peer| agent.prober.etcd(peer).await)
                    .await
            }
        };
        match peer {
            Some(peer) => door.open(&[LOCAL], Some(peer)),
            None => door.close(),
        }
        agent.update(|view| view.etcd = Some(health));
        view.mark_unchanged();
        agent.pause(&Pace::millis(500, 1000), &mut view).await;
    }
}

//! Follows who the other control-plane hosts are, and whether this still is one.

use std::net::IpAddr;

use anyhow::Result;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{Agent, Pace};
use crate::api::node;
use crate::host::Host;
use crate::host::store::Store;
use crate::say;

/// It is on disk because it is needed most when there is no API to ask.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub peers: Vec<IpAddr>,
    pub retired: bool,
}

impl Membership {
    /// Without a record the agent covers, which is the safe side.
    pub fn load() -> Self {
        Store::host().load("membership").ok().flatten().unwrap_or_default()
    }

    pub fn save(&self) -> Result<()> {
        Store::host().save("membership", self).map(drop)
    }
}

pub(super) async fn run(agent: &Agent) {
    let own = &agent.host.node;
    let round = async |client| {
        let (ours, others): (Vec<_>, Vec<_>) = node::control_plane(&client)
            .await?
            .into_iter()
            .partition(|node| node.name_any() == own.name);
        // The last host goes on covering whatever its labels say: without it nobody could put them back.
        let retired = ours.is_empty()
            && others.iter().any(node::is_alive)
            && Host::load()?.is_some_and(|host| host.finished);
        let peers = others
            .iter()
            .filter_map(|node| node::internal_address(node, own.address.is_ipv4()))
            .collect();
        let membership = Membership { peers, retired };
        let before = agent.membership.borrow().clone();
        if membership != before {
            membership.save()?;
            agent.membership.replace(membership);
        }
        if retired != before.retired {
            say::note(if retired {
                "this host has left the control plane"
            } else {
                "this host is in the control plane again"
            });
        }
        Ok(())
    };
    agent.repeat("list the control-plane hosts", Pace::millis(1000, 5000), round).await;
}

//! Keeps this host's [`Membership`] in step with the Nodes.

use kube::ResourceExt;

use super::{Agent, Pace};
use crate::host::Host;
use crate::host::membership::Membership;
use crate::k8s::node;
use crate::util::say;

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

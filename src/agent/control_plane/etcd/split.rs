//! Notices a member that takes itself for the only voter, and so accepts writes that no other gets.
//!
//! Such a member is healthy and lists the right members. The only sign: it leads, and the others do not follow.

use std::net::IpAddr;
use std::time::Duration;

use futures::future::join_all;

use crate::agent::control::{self, Controller};
use crate::agent::control_plane::Plane;
use crate::etcd::Etcd;
use crate::host;
use crate::k8s::cache;

/// A leader that has lost its quorum steps down well within this time.
const LEADER_POLL: Duration = Duration::from_secs(10);

pub async fn run(plane: &Plane<'_>) {
    let own = plane.agent.host.node.address;
    let mut was_suspect = false;
    let round = async || {
        let hosts =
            cache::all(&plane.members).into_iter().flatten().filter(|host| host.role().is_some());
        let addresses = hosts.filter_map(|host| host.spec.claim?.addresses.first().copied());
        let peers: Vec<IpAddr> = addresses.filter(|&address| address != own).collect();
        let mut is_suspect = false;
        if !peers.is_empty() {
            let etcd = &Etcd::new(&host::read_tls()?, Vec::new())?;
            if let Ok(status) = etcd.status_at(own).await
                && status.leads
            {
                let answers = join_all(peers.iter().map(|&peer| etcd.status_at(peer))).await;
                let of_this_cluster =
                    answers.into_iter().flatten().filter(|peer| peer.cluster == status.cluster);
                let dissenters =
                    of_this_cluster.filter(|peer| peer.leader != status.member).count();
                is_suspect = lacks_quorum(peers.len() + 1, dissenters);
            }
        }
        control::update(&plane.agent.status, |status| {
            status.leads_etcd_alone = was_suspect && is_suspect
        });
        was_suspect = is_suspect;
        Ok(Some(LEADER_POLL))
    };
    Controller::new("check whom etcd's members follow").run(round).await;
}

/// A member that does not answer may well be a follower.
fn lacks_quorum(voters: usize, dissenters: usize) -> bool {
    voters - dissenters <= voters / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_needs_a_majority_that_may_be_following_it() {
        for (voters, most_dissenters) in [(2, 0), (3, 1), (4, 1), (5, 2)] {
            assert!(
                !lacks_quorum(voters, most_dissenters) && lacks_quorum(voters, most_dissenters + 1)
            );
        }
    }
}

//! Adding a host to etcd and taking one out, without ever putting the quorum at risk.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;

use super::pod as local;
use crate::etcd::{Etcd, Member};
use crate::host::{LocalHost, trouble};
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::Deadline;

/// etcd refuses changes for five seconds after any member has connected.
const MEMBER_CHANGE_TIMEOUT: Span = Span(std::time::Duration::from_secs(30));

/// This host's member, unless there is no `pod` because etcd is external.
pub async fn find(etcd: &Etcd, host: &LocalHost, pod: Option<&Pod>) -> Result<Option<Member>> {
    let members = if pod.is_some() { etcd.members().await? } else { Vec::new() };
    Ok(members.into_iter().find(|member| member.address() == Some(host.node.address)))
}

/// Fails if a voter has this host's name or address, but its data is not on this host.
pub async fn check_may_enter(etcd: &Etcd, host: &LocalHost, pod: &Pod) -> Result<()> {
    let list = async || {
        etcd.members().await.hint("see `bootkube status`, and open port 2379 to this host")
    };
    let members = Deadline::after(MEMBER_CHANGE_TIMEOUT).until("etcd", list).await?;
    let is_here = |member: &Member| member.address() == Some(host.node.address);
    let mut voters = members.iter().filter(|member| !member.is_learner);
    let conflicts = |member: &&Member| {
        if is_here(member) { !local::has_data(pod) } else { member.name == host.node.name }
    };
    if let Some(member) = voters.find(conflicts) {
        refuse!(
            "etcd has a member {} at {} already, and its data is not on this host", member.label(), join(&member.peer_urls, ", ");
            "on a control-plane host, run `bootkube reset --node {}`", member.label()
        );
    }
    Ok(())
}

/// Makes this host a voting member. It votes only once it has caught up.
pub async fn enter(etcd: &Etcd, host: &mut LocalHost, pod: &Pod, deadline: Deadline) -> Result<()> {
    // An existing member or learner is left over from a join that was killed.
    match deadline.until("etcd", async || find(etcd, host, Some(pod)).await).await? {
        Some(member) if !member.is_learner => return local::install(host, pod, &[]).await,
        Some(learner) => remove(etcd, &learner).await?,
        None => {}
    }
    local::stop(host).await?;
    local::set_data_aside(pod)?;
    catch_up(etcd, host, pod, deadline).await
}

async fn catch_up(etcd: &Etcd, host: &mut LocalHost, pod: &Pod, deadline: Deadline) -> Result<()> {
    let address = host.node.address;
    let is_ours = |member: &Member| member.address() == Some(address);
    // etcd takes one learner at a time, which is how hosts that join together take turns.
    let add = async || {
        let members = etcd.members().await?;
        match members.iter().find(|member| member.is_learner || is_ours(member)) {
            Some(member) if is_ours(member) => Ok(members),
            Some(other) => {
                refuse!("{} is joining", other.label(); "if it is not, run `bootkube reset --node {}` on a control-plane host", other.label())
            }
            None => etcd.add_learner(address).await,
        }
    };
    let members = deadline.until("a turn to join etcd", add).await?;
    say::step("this host is an etcd learner");
    let others = members.iter().filter(|member| !is_ours(member));
    let others: Vec<_> = others
        .flat_map(|member| member.peer_urls.iter().map(|url| format!("{}={url}", member.label())))
        .collect();
    local::install(host, pod, &others).await?;
    let promote =
        async || match find(etcd, host, Some(pod)).await?.context("the learner was removed")? {
            member if member.name.is_empty() => {
                Err(trouble::of_static_pod("etcd-", "etcd", "etcd.yaml on a control-plane host"))
            }
            member if member.is_learner => etcd.promote(&member).await,
            _ => Ok(()),
        };
    deadline.until("this host's etcd to catch up", promote).await?;
    say::step("this host is a voting member of etcd");
    Ok(())
}

/// Removes a member, unless the remaining ones would have no quorum.
pub async fn leave(etcd: &Etcd, leaving: &Member) -> Result<()> {
    let (others, down) = others(etcd, |member| member.id == leaving.id).await?;
    if !leaving.is_learner && !is_quorum(others - down.len(), others) {
        refuse!(
            "without {}, etcd would lose its quorum: of the {} other members, {} does not answer",
            leaving.label(), others, join(&down, " and ");
            "bring that back first, or remove it with `bootkube reset --node NAME`"
        );
    }
    if let Some(address) = leaving.address() {
        relieve(etcd, address).await;
    }
    remove(etcd, leaving).await
}

/// Fails unless the member at that address may stop for a moment.
pub async fn check_may_rest(etcd: &Etcd, address: IpAddr) -> Result<()> {
    let (others, down) = others(etcd, |member| member.address() == Some(address)).await?;
    ensure!(
        may_rest(others - down.len(), others + 1),
        "etcd would lose its quorum, as {} does not answer",
        join(&down, " and ")
    );
    Ok(())
}

/// Moves the leadership away from the member at that address. An election would lose a second's writes.
pub async fn relieve(etcd: &Etcd, address: IpAddr) {
    for member in etcd.members().await.unwrap_or_default() {
        if let Some(other) = member.address()
            && other != address
            && !member.is_learner
            && etcd.is_healthy(other).await
        {
            // The error is ignored: either the member does not lead, or there is an election after all.
            return drop(etcd.move_lead(address, &member).await);
        }
    }
}

/// Whether a voter may stop for a moment. With one or two voters, a pause cannot be avoided.
pub fn may_rest(others_up: usize, voters: usize) -> bool {
    others_up + 1 >= voters || is_quorum(others_up, voters)
}

/// The number of voters other than the excluded one, and the names of those that are down.
async fn others(etcd: &Etcd, exclude: impl Fn(&Member) -> bool) -> Result<(usize, Vec<String>)> {
    let mut voters = etcd.members().await?;
    voters.retain(|member| !member.is_learner && !exclude(member));
    let is_down = async |member: &Member| match member.address() {
        Some(address) if etcd.is_healthy(address).await => None,
        _ => Some(member.label()),
    };
    Ok((voters.len(), join_all(voters.iter().map(is_down)).await.into_iter().flatten().collect()))
}

async fn remove(etcd: &Etcd, member: &Member) -> Result<()> {
    let attempt = async || match etcd.members().await?.iter().any(|other| other.id == member.id) {
        true => etcd.remove(member).await,
        false => Ok(()),
    };
    Deadline::after(MEMBER_CHANGE_TIMEOUT)
        .until("removing the etcd member", async || attempt().await.hint("see `bootkube status`"))
        .await?;
    say::step(format_args!("{} is no longer a member of etcd", member.label()));
    Ok(())
}

fn is_quorum(healthy: usize, voters: usize) -> bool {
    healthy > voters / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_rests_only_if_no_other_is_down_or_the_quorum_holds() {
        for (others_up, voters) in [(0, 1), (1, 2), (2, 3), (3, 5)] {
            assert!(may_rest(others_up, voters));
        }
        for (others_up, voters) in [(0, 2), (1, 3), (2, 4), (2, 5)] {
            assert!(!may_rest(others_up, voters));
        }
    }
}

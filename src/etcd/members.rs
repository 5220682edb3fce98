//! Adding a host to etcd and taking one out, without ever putting the quorum at risk.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;

use super::pod as local;
use crate::etcd::{Etcd, Member};
use crate::host::{Host, systemd, trouble};
use crate::util::error::{Hint, describe, refuse};
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::{Deadline, unless_interrupted};

/// etcd refuses changes for five seconds after any member has connected.
const CHANGE: Span = Span(std::time::Duration::from_secs(30));

pub async fn find(etcd: &Etcd, address: IpAddr) -> Result<Option<Member>> {
    Ok(etcd.members().await?.into_iter().find(|member| member.address() == Some(address)))
}

/// Makes this host a voting member. It votes only once it has caught up, so a failure costs nothing.
pub async fn enter(etcd: &Etcd, host: &mut Host, pod: &Pod, deadline: Deadline) -> Result<()> {
    let address = host.node.address;
    match deadline.until("etcd", async || find(etcd, address).await).await? {
        Some(member) if !member.is_learner && local::has_data(pod) => {
            return local::install(host, pod, &[]).await;
        }
        Some(member) if !member.is_learner => refuse!(
            "etcd has a member {} at {address} already, and its data is not on this host", member.label();
            "on a control-plane host, run `bootkube reset --node {}`", member.label()
        ),
        _ => withdraw(etcd, host, pod).await?,
    }
    let result = unless_interrupted(catch_up(etcd, host, pod, deadline)).await;
    if result.is_err()
        && let Err(error) = withdraw(etcd, host, pod).await
    {
        say::warning(format_args!("this host may still be an etcd learner: {}", describe(&error)));
    }
    result
}

async fn catch_up(etcd: &Etcd, host: &mut Host, pod: &Pod, deadline: Deadline) -> Result<()> {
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
        .flat_map(|it| it.peer_urls.iter().map(|url| format!("{}={url}", it.label())))
        .collect();
    local::install(host, pod, &others).await?;
    if host.own_kubelet {
        systemd::enable(&[systemd::KUBELET])?;
    }
    let promote = async || match find(etcd, address).await?.context("the learner was removed")? {
        member if member.name.is_empty() => {
            Err(trouble::of_static_pod("etcd-", "etcd", "static-manifests/etcd.yaml"))
        }
        member if member.is_learner => etcd.promote(&member).await,
        _ => Ok(()),
    };
    deadline.until("this host's etcd to catch up", promote).await?;
    say::step("this host is a voting member of etcd");
    Ok(())
}

/// Removes this host's learner, and whatever etcd it runs without being a member.
async fn withdraw(etcd: &Etcd, host: &Host, pod: &Pod) -> Result<()> {
    match find(etcd, host.node.address).await? {
        Some(member) if !member.is_learner => return Ok(()),
        Some(learner) => remove(etcd, &learner).await?,
        None => {}
    }
    local::stop(host).await?;
    local::set_data_aside(pod)
}

/// Takes a member out, unless those that remain would have no quorum.
pub async fn leave(etcd: &Etcd, leaving: &Member) -> Result<()> {
    let mut voters = etcd.members().await?;
    voters.retain(|member| !member.is_learner && member.id != leaving.id);
    let is_down = async |member: &Member| match member.address() {
        Some(address) if etcd.is_healthy(address).await => None,
        _ => Some(member.label()),
    };
    let down: Vec<String> =
        join_all(voters.iter().map(is_down)).await.into_iter().flatten().collect();
    if !leaving.is_learner && !is_quorum(voters.len() - down.len(), voters.len()) {
        refuse!(
            "without {}, etcd would lose its quorum: of the {} other members, {} does not answer",
            leaving.label(), voters.len(), join(&down, " and ");
            "bring that back first, or remove it with `bootkube reset --node NAME`"
        );
    }
    remove(etcd, leaving).await
}

async fn remove(etcd: &Etcd, member: &Member) -> Result<()> {
    let attempt = async || match etcd.members().await?.iter().any(|it| it.id == member.id) {
        true => etcd.remove(member).await,
        false => Ok(()),
    };
    Deadline::after(CHANGE)
        .until("removing the etcd member", async || attempt().await.hint("see `bootkube status`"))
        .await?;
    say::step(format_args!("{} is no longer a member of etcd", member.label()));
    Ok(())
}

fn is_quorum(healthy: usize, voters: usize) -> bool {
    healthy > voters / 2
}

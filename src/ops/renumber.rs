//! `bootkube renumber`: for the moves that an agent does not make by itself.

use std::net::IpAddr;

use anyhow::{Result, bail};

use crate::agent::upstreams::Upstreams;
use crate::cluster::record::HostStatus;
use crate::host::former::FormerAddresses;
use crate::host::store::Store;
use crate::host::{self, LocalHost, LocalNode, addresses, systemd};
use crate::util::error::refuse;
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::Deadline;

#[derive(clap::Args)]
pub struct Args {
    /// The addresses to move to and keep; one of each family [default: those that the host has, and then any that their links get]
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',')]
    node_ip: Vec<IpAddr>,

    /// Instead, tell this worker the addresses that control-plane hosts have now
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',', conflicts_with = "node_ip")]
    control_plane: Vec<IpAddr>,

    /// How long to wait for the cluster to hear of it
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    timeout: Span,
}

pub async fn run(args: Args) -> Result<()> {
    let _only_change = host::lock("command")?;
    let host = LocalHost::require(LocalHost::load()?.filter(|host| host.finished))?;
    if !args.control_plane.is_empty() {
        if host.control_plane.is_some() {
            refuse!("a control-plane host finds the others through etcd"; "leave --control-plane out");
        }
        let upstreams = Upstreams::at(&args.control_plane).await?;
        while_agent_is_stopped(|| upstreams.save(&Store::host()))?;
        say::note("This worker reaches the control plane again.");
        return Ok(());
    }
    let node = chosen(&host, &args.node_ip)?;
    let said = format!(
        "This host is at {}, and {}.",
        join(node.addresses(), ", "),
        if node.links.is_empty() { "keeps that" } else { "follows its link to any new address" }
    );
    while_agent_is_stopped(|| FormerAddresses::begin_move(node.clone(), false))?;
    let has_arrived = async || {
        if FormerAddresses::load(&Store::host(), &node)?.is_moving() {
            bail!(join(HostStatus::read_local()?.faults.values(), "; "));
        }
        Ok(())
    };
    Deadline::after(args.timeout).until("the move", has_arrived).await?;
    say::note(said);
    Ok(())
}

fn while_agent_is_stopped(change: impl FnOnce() -> Result<()>) -> Result<()> {
    systemd::stop(systemd::AGENT)?;
    change().and(systemd::start(systemd::AGENT))
}

fn chosen(host: &LocalHost, given: &[IpAddr]) -> Result<LocalNode> {
    let is_kept = |old: &IpAddr| {
        addresses::is_own(*old) && given.iter().all(|new| new.is_ipv4() != old.is_ipv4())
    };
    let kept = host.node.addresses().into_iter().filter(is_kept);
    let mut node = LocalNode::choose(
        host.node.name.clone(),
        &given.iter().copied().chain(kept).collect::<Vec<_>>(),
        &host.network,
    )?;
    node.follow_links(|address| {
        given.is_empty() || (!given.contains(address) && host.node.links.contains_key(address))
    })?;
    Ok(node)
}

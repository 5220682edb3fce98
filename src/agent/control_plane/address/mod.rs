//! Elects one control-plane host to hold the virtual address, preferring a host that serves the API.
//!
//! The election is on the link, by ARP or NDP, and not by a Lease: the address must be there before any
//! API, and with no quorum.

mod holder;
mod rule;

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use tokio::sync::watch;

use self::holder::{Holder, Inputs};
use self::rule::Candidacy;
use super::Plane;
use super::view::Shutdown;
use crate::agent::Agent;
use crate::agent::control::{self, Controller};
use crate::config::timing::PROBE_INTERVAL;
use crate::fallback::Health;
use crate::host::membership::Membership;
use crate::host::virtual_address::Link;

pub(super) async fn run(plane: &Plane<'_>) {
    let agent = plane.agent;
    let (holds, held) = watch::channel(None);
    let (trouble, troubles) = watch::channel(None);
    let mut input_sender = None;
    let round = async || {
        let inputs = inputs(plane)?;
        let is_set_up = inputs.candidacy.may_hold || plane.membership.borrow().retired;
        match &input_sender {
            Some(input_sender) => control::update(input_sender, |sent| *sent = inputs),
            // Most clusters never need the thread.
            None if inputs.address.is_none() => return Ok(None),
            None => input_sender = Some(spawn(plane, inputs, holds.clone(), trouble.clone())?),
        }
        let held = *held.borrow();
        match (agent.status.borrow().virtual_address, held) {
            (None, Some(address)) => tracing::info!("this host holds {address}"),
            (Some(address), None) => tracing::info!("this host has let go of {address}"),
            _ => {}
        }
        control::update(&agent.status, |status| status.virtual_address = held);
        let fault = troubles
            .borrow()
            .as_ref()
            .map(|why| format!("it cannot hold the virtual address: {why}"));
        agent.fault("virtual address", fault);
        Ok((!is_set_up).then_some(PROBE_INTERVAL))
    };
    Controller::new("take part in the virtual address's election")
        .on(&agent.virtual_address.subscribe())
        .on(&plane.view.subscribe())
        .on(&plane.membership.subscribe())
        .on(&held)
        .on(&troubles)
        .run(round)
        .await;
}

/// Releases the address on a planned stop, so that another host has it within a second or two.
pub async fn let_go(agent: &Agent) -> Result<()> {
    let address = *agent.virtual_address.borrow();
    match address.filter(|_| !Membership::load(&agent.store).is_alone()) {
        Some(address) => Link::of(address)?.release().await,
        None => Ok(()),
    }
}

fn inputs(plane: &Plane) -> Result<Inputs> {
    let agent = plane.agent;
    let view = plane.view.borrow();
    let membership = plane.membership.borrow();
    let address = *agent.virtual_address.borrow();
    let has_etcd =
        !plane.settings.runs_etcd || view.etcd == Some(Health::Ready) || view.borrows_etcd;
    let ahead = membership.peers.iter().filter(|&&peer| peer < agent.host.node.address);
    let candidacy = Candidacy {
        is_alone: membership.is_alone(),
        may_hold: address.is_some()
            && !membership.retired
            && view.shutdown != Some(Shutdown::Done)
            && agent.is_set_up()?,
        is_eligible: view.api_is_up() && has_etcd && view.shutdown.is_none(),
        rank: ahead.count().try_into()?,
        peers: membership.peers.len().try_into()?,
    };
    Ok(Inputs { address, candidacy })
}

fn spawn(
    plane: &Plane,
    inputs: Inputs,
    holds: watch::Sender<Option<IpAddr>>,
    trouble: watch::Sender<Option<String>>,
) -> Result<watch::Sender<Inputs>> {
    let (input_sender, inputs) = watch::channel(inputs);
    let own = SocketAddr::new(plane.agent.host.node.address, plane.settings.port);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    std::thread::Builder::new()
        .spawn(move || runtime.block_on(Holder { own, inputs, holds, trouble }.run()))?;
    Ok(input_sender)
}

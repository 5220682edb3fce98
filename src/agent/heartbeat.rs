//! Writes this host's Host object: at once when its status changes or at a roll call, and otherwise as a heartbeat.
//!
//! A node may write no Lease but its kubelet's. The API server times the write, as hosts' clocks differ.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use tokio::sync::watch;

use super::Agent;
use super::control::{self, Controller};
use crate::cluster::record::{Host, HostSpec, HostStatus, Role};
use crate::cluster::{Claim, roll_call};
use crate::host::power;
use crate::k8s::{MANAGER, cache};
use crate::util::text;
use crate::util::wait::within;

/// A control-plane host writes its Host only while it has a `claim` to be one.
pub async fn run(agent: &Agent, claim: watch::Receiver<Option<Claim>>) {
    let status = agent.status.subscribe();
    let (mut last_call, mut dnf_asks) = (None, false);
    let beat = async || {
        let call = agent
            .published
            .borrow()
            .iter()
            .flatten()
            .find_map(|it| it.annotations().get(roll_call::ANNOTATION).cloned());
        if call.is_some() && call != std::mem::replace(&mut last_call, call.clone()) {
            dnf_asks = power::dnf_asks_for_reboot().await;
        }
        control::update(&agent.status, |status| {
            status.needs_reboot = dnf_asks || power::is_marked_for_reboot()
        });
        let status = status.borrow().clone();
        let claim = claim.borrow().clone();
        let role = status.role;
        let Some(host) = cache::only(&agent.record) else { return Ok(None) };
        match (role, claim, host) {
            (Role::ControlPlane, None, _) => return Ok(None),
            (_, Some(claim), host)
                if host.as_ref().and_then(|host| host.spec.claim.as_ref()) != Some(&claim) =>
            {
                let patch = Patch::Apply(Host::claiming(agent.name(), claim));
                hosts(agent)
                    .patch(agent.name(), &PatchParams::apply(MANAGER).force(), &patch)
                    .await?;
            }
            (Role::Worker, _, None) if !create(agent).await? => {
                return Ok(Some(Duration::from_secs(5)));
            }
            _ => {}
        }
        write(agent, status).await?;
        Ok(Some(role.heartbeat()))
    };
    let on_disk = async || {
        let status = stamped(status.borrow().clone());
        status.write_local().map(|()| Some(status.role.heartbeat()))
    };
    let controller = Controller::new("update this host's Host object").on(&status).on(&claim);
    tokio::join!(
        controller.on(&agent.record).on(&agent.published).run(beat),
        Controller::new("write the status").on(&status).run(on_disk),
    );
}

/// Says that the agent has stopped, so that `status` and `upgrade` need not wait for a missed heartbeat.
pub async fn last(agent: &Agent) {
    let status = HostStatus { stopped: true, ..agent.status.borrow().clone() };
    let _ = within(Duration::from_secs(1), write(agent, status)).await;
}

/// Creates a worker's Host, owned by its Node so that both are deleted together. False if there is no Node.
async fn create(agent: &Agent) -> Result<bool> {
    let node = Api::<Node>::all(agent.client.clone()).get_opt(agent.name()).await?;
    let Some(owner) = node.and_then(|node| node.owner_ref(&())) else { return Ok(false) };
    let mut host = Host::new(agent.name(), HostSpec::default());
    host.metadata.owner_references = Some(vec![owner]);
    hosts(agent).create(&PostParams::default(), &host).await?;
    Ok(true)
}

pub async fn write(agent: &Agent, status: HostStatus) -> Result<()> {
    let status = stamped(status);
    let whole = serde_json::from_value(json!([{"op": "add", "path": "/status", "value": status}]))?;
    hosts(agent)
        .patch_status(agent.name(), &PatchParams::default(), &Patch::<()>::Json(whole))
        .await?;
    Ok(())
}

fn stamped(status: HostStatus) -> HostStatus {
    HostStatus { heartbeat: text::date(SystemTime::now()), ..status }
}

fn hosts(agent: &Agent) -> Api<Host> {
    Api::all(agent.client.clone())
}

//! Keeps this host's record: at once when its status changes, and otherwise as a sign of life.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Resource};
use serde_json::json;
use tokio::sync::watch;

use super::Agent;
use super::control::Controller;
use crate::cluster::Claim;
use crate::cluster::record::{Host, HostSpec, HostStatus, Role};
use crate::k8s::{MANAGER, cache};
use crate::util::text;
use crate::util::wait::within;

/// A control-plane host keeps a record only while it has a `claim` to be one.
pub async fn run(agent: &Agent, claim: watch::Receiver<Option<Claim>>) {
    let status = agent.status.subscribe();
    let beat = async || {
        let status = status.borrow().clone();
        let claim = claim.borrow().clone();
        let role = status.role;
        let Some(record) = cache::only(&agent.record) else { return Ok(None) };
        match (role, claim, record) {
            (Role::ControlPlane, None, _) => return Ok(None),
            (_, Some(claim), record)
                if record.as_ref().and_then(|it| it.spec.claim.as_ref()) != Some(&claim) =>
            {
                let record = Patch::Apply(Host::claiming(agent.name(), claim));
                records(agent)
                    .patch(agent.name(), &PatchParams::apply(MANAGER).force(), &record)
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
        let status = beating(status.borrow().clone());
        status.write_local().map(|()| Some(status.role.heartbeat()))
    };
    tokio::join!(
        Controller::new("keep this host's record")
            .on(&status)
            .on(&claim)
            .on(&agent.record)
            .run(beat),
        Controller::new("write the status").on(&status).run(on_disk),
    );
}

/// So that `status` and `upgrade` need not wait for a heartbeat to be missed.
pub async fn last(agent: &Agent) {
    let status = HostStatus { stopped: true, ..agent.status.borrow().clone() };
    let _ = within(Duration::from_secs(1), write(agent, status)).await;
}

/// A worker's record goes with its Node. Says whether there is one.
async fn create(agent: &Agent) -> Result<bool> {
    let node = Api::<Node>::all(agent.client.clone()).get_opt(agent.name()).await?;
    let Some(owner) = node.and_then(|node| node.owner_ref(&())) else { return Ok(false) };
    let mut record = Host::new(agent.name(), HostSpec::default());
    record.metadata.owner_references = Some(vec![owner]);
    records(agent).create(&PostParams::default(), &record).await?;
    Ok(true)
}

pub async fn write(agent: &Agent, status: HostStatus) -> Result<()> {
    let status = beating(status);
    let whole = serde_json::from_value(json!([{"op": "add", "path": "/status", "value": status}]))?;
    records(agent)
        .patch_status(agent.name(), &PatchParams::default(), &Patch::<()>::Json(whole))
        .await?;
    Ok(())
}

fn beating(status: HostStatus) -> HostStatus {
    HostStatus { heartbeat: text::date(SystemTime::now()), ..status }
}

fn records(agent: &Agent) -> Api<Host> {
    Api::all(agent.client.clone())
}

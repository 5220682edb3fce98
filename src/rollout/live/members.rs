//! Records hosts, and removes them with the `reset` that an operator would run.

use std::io;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use super::drain;
use crate::cluster::pools;
use crate::cluster::published::Revision;
use crate::cluster::record::Host;
use crate::config::KUBE_SYSTEM;
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::k8s::{gone, node, pods};
use crate::remote::{Errand, Machines};
use crate::rollout::membership::{Enrolment, Leaver};
use crate::util::error::Hint;
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{progress, say};

pub async fn enrol(client: &Client, Enrolment { name, ssh, pool }: &Enrolment) -> Result<()> {
    if pool != CONTROL_PLANE_POOL {
        pools::record(client, name, pool).await?;
    }
    if ssh.is_some() {
        let patch = Patch::Merge(json!({"spec": {"ssh": ssh}}));
        Api::<Host>::all(client.clone()).patch(name, &PatchParams::default(), &patch).await?;
    }
    Ok(())
}

pub async fn enrol_all(client: &Client, all: &[Enrolment], deadline: Deadline) -> Result<()> {
    for one in all {
        deadline
            .until(&format!("the Host {}", one.name), async || enrol(client, one).await)
            .await?;
    }
    let settle =
        async || pools::settle_all(client, &Revision::require(client).await?.spec.revision).await;
    deadline.patiently("the Nodes' labels and taints", settle).await
}

pub struct Removal<'a> {
    pub client: &'a Client,
    pub machines: &'a Machines,
    pub lock_holder: String,
    pub timeout: Span,
}

impl Removal<'_> {
    /// etcd answers only to its own hosts, so one of `helpers` takes a dead member out.
    pub async fn run(&self, leaver: &Leaver, helpers: &[String]) -> Result<()> {
        let Leaver { name, ssh, on_control_plane, is_dead } = leaver;
        let deadline = || Deadline::after(self.timeout);
        if !is_dead {
            say::step(format_args!("draining {name}"));
            let drain = async || drain::run(self.client, name).await;
            if self.is_alive(name).await {
                deadline().gently(&format!("the drain of {name}"), drain).await?;
            }
            self.reset(ssh, &[]).await?;
        } else if *on_control_plane {
            let helper = helpers.first().context("no listed control-plane host is up");
            self.reset(helper.hint("see `bootkube status`")?, &["--node", name]).await?;
        }
        deadline()
            .until(&format!("the removal of {name}"), async || forget(self.client, name).await)
            .await?;
        say::step(format_args!("{name} is removed"));
        Ok(())
    }

    /// With no kubelet, evicted pods would never end.
    async fn is_alive(&self, name: &str) -> bool {
        let found = Api::<Node>::all(self.client.clone()).get(name).await;
        found.map_or(true, |node| node::is_alive(&node))
    }

    async fn reset(&self, target: &str, flags: &[&str]) -> Result<()> {
        let lock_holder = Some(self.lock_holder.clone());
        let errand = Errand { lock_holder, ..Errand::of(["reset", "--yes"].iter().chain(flags)) };
        let outcome = self.machines.run(target, &errand, &mut io::sink()).await;
        progress::end();
        outcome
    }
}

/// Deletes a host's Node, and what its agent published.
pub async fn forget(client: &Client, name: &str) -> Result<()> {
    let now = &DeleteParams::default();
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), "default");
    gone(slices.delete(&node::slice_name(name), now).await)?;
    gone(Api::<Node>::all(client.clone()).delete(name, now).await)?;
    gone(Api::<Host>::all(client.clone()).delete(name, now).await)?;
    // Kubernetes would take a minute to collect the node's pods, and any rollout would wait for that.
    let its_pods = ListParams::default().fields(&pods::bound_to(name));
    let pods = Api::<Pod>::namespaced(client.clone(), KUBE_SYSTEM);
    gone(pods.delete_collection(&now.clone().grace_period(0), &its_pods).await)
}

//! Keeps each component's spec on disk, once it has proved itself on this host.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};

use super::{Agent, Pace, lease};
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::report::Mode;
use crate::fallback::{Spec, copy};
use crate::host::store::Store;
use crate::k8s::pod::{self, Flags};
use crate::k8s::{self, pods};
use crate::pki::table::KUBELET;
use crate::util::error::Problems;
use crate::util::say;

/// How long a component must have served with no copy beside it.
const PROOF: Duration = Duration::from_secs(5);

pub async fn run(agent: &Agent) {
    // For each component, when the container that was last dealt with started.
    let mut done = BTreeMap::new();
    let round = async |client: Client| {
        let (pods, mut problems) =
            (pods::on_node(&client, &agent.host.node.name).await?, Problems::default());
        for component in Component::ALL {
            if let Some((pod, started)) = candidate(agent, &pods, component)
                && done.get(&component) != Some(&started)
                && has_led(agent, &client, component, pod).await?
                && problems.check(keep(component, pod, started).await.context(component)).is_some()
            {
                done.insert(component, started);
            }
        }
        problems.finish()
    };
    agent.repeat("keep the healthy specs", Pace::millis(1000, 15_000), round).await;
}

/// The pod that has been healthy for long enough, and when its container started.
fn candidate<'a>(
    agent: &Agent,
    pods: &'a [Pod],
    component: Component,
) -> Option<(&'a Pod, SystemTime)> {
    agent
        .state(component)
        .filter(|state| state.mode == Mode::SelfHosted && state.since.elapsed() >= PROOF)?;
    // With two, there is no telling which one answered.
    let [pod] =
        pods.iter().filter(|pod| pods::is_of(pod, component.name())).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let main = &pod::main_container(pod.spec.as_ref()?, component.name())?.name;
    let running =
        pods::containers(pod).find(|it| it.name == *main)?.state.as_ref()?.running.as_ref()?;
    let started = SystemTime::from(running.started_at.as_ref()?.0);
    (pod::is_ready(pod) && started.elapsed().is_ok_and(|age| age >= PROOF))
        .then_some((pod, started))
}

/// A controller on standby has used few of its flags. Many a bad one kills it only once it leads.
async fn has_led(agent: &Agent, client: &Client, component: Component, pod: &Pod) -> Result<bool> {
    let main = pod.spec.as_ref().and_then(|spec| pod::main_container(spec, component.name()));
    if component == Component::ApiServer
        || !main.is_some_and(|main| lease::is_used_with(|name| main.flag(name)))
    {
        return Ok(true);
    }
    let lease = Api::<Lease>::namespaced(client.clone(), KUBE_SYSTEM)
        .get(component.name())
        .await?
        .spec
        .unwrap_or_default();
    let (Some(holder), Some(acquired), Some(renewed)) =
        (lease.holder_identity, lease.acquire_time, lease.renew_time)
    else {
        return Ok(false);
    };
    let held = SystemTime::from(renewed.0).duration_since(acquired.0.into()).unwrap_or_default();
    let is_live = SystemTime::from(renewed.0).elapsed().unwrap_or_default() < PROOF;
    if holder.is_empty() || held < PROOF || !is_live {
        return Ok(false);
    }
    if lease::is_here(agent, &holder) {
        return Ok(true);
    }
    // The leader on another host vouches for the spec once every host runs the same one.
    let daemon_set =
        Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM).get(component.name()).await?;
    Ok(k8s::is_rolled_out(&daemon_set))
}

async fn keep(component: Component, pod: &Pod, started: SystemTime) -> Result<()> {
    let mut spec = Spec::new(pod.spec.clone().unwrap_or_default());
    spec.revision = pods::revision(pod).cloned();
    // A node may read just what its own pods use, so the agent needs no right to Secrets.
    let used = spec.fetch_references(&k8s::local(KUBELET).await?).await?;
    let edits = used
        .iter()
        .flat_map(|object| object.managed_fields.iter().flatten())
        .filter_map(|it| it.time.as_ref());
    if edits.into_iter().any(|edited| SystemTime::from(edited.0) > started) {
        // The container has not started with what they hold now, which may well be wrong.
        return Ok(());
    }
    copy::derive(component, &spec, None).context("no temporary copy can be made of it")?;
    if spec.keep(&Store::host(), component)? {
        say::note(format_args!(
            "kept revision {} of {component}",
            spec.revision.unwrap_or_default()
        ));
    }
    Ok(())
}

//! Rolls a plan's DaemonSets forward or back, each only once the one before is healthy.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};

use super::plan::{Change, Rollout};
use super::{Plan, daemon_sets};
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::report::Mode;
use crate::k8s::{self, MANAGER, pods};
use crate::ops::status::Overview;
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::Deadline;

/// A controller may fail only once it leads, which is after its copy has gone.
const STEADY: Duration = Duration::from_secs(4);

pub async fn forward(client: &Client, plan: &Plan, timeout: Span) -> Result<()> {
    for step in &plan.steps {
        say::step(format_args!("upgrading {}", step.daemon_set));
        roll(client, step, |change| &change.to, Deadline::after(timeout)).await?;
    }
    Ok(())
}

/// Last step first, so that nothing is ever newer than the API server. A step that never ran is a no-op.
pub async fn back(client: &Client, plan: &Plan, timeout: Span) -> Result<()> {
    for step in plan.steps.iter().rev() {
        roll(client, step, |change| &change.from, Deadline::after(timeout)).await?;
    }
    Ok(())
}

async fn roll(
    client: &Client,
    step: &Rollout,
    image: fn(&Change) -> &String,
    deadline: Deadline,
) -> Result<()> {
    let (name, patch) = (&step.daemon_set, Patch::Strategic(step.patch(image)));
    let options = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
    let patched = deadline
        .until(name, async || Ok(daemon_sets(client).patch(name, &options, &patch).await?))
        .await?;
    let (mut healthy_since, steady) =
        (None, if k8s::is_rolled_out(&patched) { Duration::ZERO } else { STEADY });
    let labels = patched.spec.iter().flat_map(|spec| spec.selector.match_labels.iter().flatten());
    let its_pods = ListParams::default()
        .labels(&join(labels.map(|(key, value)| format!("{key}={value}")), ","));
    let check = async || {
        // Asked ten times a second, a busy control plane would spend its time on us.
        tokio::time::sleep(Duration::from_millis(400)).await;
        let since = healthy_since.take().unwrap_or_else(Instant::now);
        let pods = Api::<Pod>::namespaced(client.clone(), KUBE_SYSTEM).list(&its_pods).await?.items;
        let is_new = |pod: &&Pod| {
            pods::is_of(pod, name)
                && pod.spec.iter().flat_map(|it| &it.containers).any(|container| {
                    step.changes
                        .iter()
                        .any(|change| container.image.as_ref() == Some(image(change)))
                })
        };
        if let Some(failure) = pods.iter().filter(is_new).find_map(lasting_failure) {
            return Ok(Err(anyhow!("{name} did not become healthy on {failure}")));
        }
        check_healthy(client, name).await?;
        healthy_since = Some(since);
        ensure!(since.elapsed() >= steady, "it has only just become healthy");
        Ok(Ok(()))
    };
    deadline.until(name, check).await?
}

fn lasting_failure(pod: &Pod) -> Option<String> {
    pods::keeps_failing(pod).then_some(())?;
    Some(format!("{}: {}", pods::node(pod)?, pods::failure(pod)?))
}

async fn check_healthy(client: &Client, name: &str) -> Result<()> {
    let daemon_set = daemon_sets(client).get(name).await?;
    if !k8s::is_rolled_out(&daemon_set) {
        let status = daemon_set.status.context("it has no status")?;
        bail!(
            "{} of {} pods are replaced",
            status.updated_number_scheduled.unwrap_or(0),
            status.desired_number_scheduled
        );
    }
    if let Some(component) = Component::ALL.into_iter().find(|component| component.name() == name) {
        for host in Overview::of(client).await?.hosts {
            let is_covered = host
                .report
                .components
                .iter()
                .any(|it| it.name == component && it.mode != Mode::SelfHosted);
            ensure!(!is_covered, "its temporary copy still runs on {}", host.host.node);
        }
    }
    Ok(())
}

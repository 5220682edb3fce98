//! Moving a cluster to another Kubernetes version with no assets, by changing only images and programs.

pub mod agents;
mod plan;
mod rest;
mod rollout;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};

pub use self::plan::Plan;
use self::plan::Rollout;
use self::rest::Rest;
use super::apply::Ledger;
use super::change::backup::Precaution;
use super::change::kubelets::KubeletSource;
use super::change::turns::Turns;
use super::change::workload::Workload;
use super::change::{self, fleet, images};
use crate::config::{Component, KUBE_SYSTEM, Version};
use crate::ops::status::Overview;
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::span::Span;

/// In this order. The last two are optional; the bridge network runs in kube-proxy's image.
const DAEMON_SETS: [&str; 5] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "bridge"];

pub struct Upgrade {
    plan: Plan,
    rest: Option<Rest>,
    is_resumed: bool,
}

impl Upgrade {
    /// Checks the cluster, and prints the plan. With `kubelets` it takes in all else too.
    pub async fn plan(
        client: &Client,
        target: &Version,
        kubelets: Option<&KubeletSource>,
    ) -> Result<Self> {
        let interrupted = Plan::load(client).await.context("the API does not answer");
        let interrupted = interrupted.hint("see `bootkube status`")?;
        let is_resumed = interrupted.is_some();
        let plan = match interrupted {
            Some(plan) if plan.target == target.to_string() => {
                check_agents(client).await?;
                say::note("Resuming an upgrade that was interrupted.");
                plan
            }
            Some(plan) => return Err(plan.unfinished()),
            None => check_and_plan(client, target).await?,
        };
        let rest = match kubelets {
            Some(source) => Some(Rest::plan(client, target, source).await?),
            None => None,
        };
        say::data(plan.to_string() + &rest.as_ref().map(Rest::table).unwrap_or_default())?;
        Ok(Self { plan, rest, is_resumed })
    }

    pub async fn carry_out(
        self,
        client: &Client,
        precaution: Precaution,
        timeout: Span,
    ) -> Result<()> {
        let Self { mut plan, rest, is_resumed } = self;
        let turns = &Turns { client, timeout, force: false };
        if plan.failure.is_none() {
            let mut wanted = images::Wanted::default();
            for step in &plan.steps {
                let pod = daemon_sets(client)
                    .get(&step.daemon_set)
                    .await?
                    .spec
                    .and_then(|it| it.template.spec);
                let nodes = Workload::daemon_set(&step.daemon_set).nodes(client).await?;
                wanted.add(&nodes, step.changes.iter().map(|it| &it.to), &pod.unwrap_or_default());
            }
            if let Some(rest) = &rest {
                rest.prepare(turns, &mut wanted)
                    .await
                    .context("the upgrade stopped before its next change")?;
            }
            let pulled = wanted.pull(client, turns.deadline()).await;
            pulled.context("the upgrade stopped before its next change")?;
            if !is_resumed && (!plan.steps.is_empty() || rest.as_ref().is_some_and(Rest::has_etcd))
            {
                precaution.take(client, turns.deadline()).await?;
            }
            if let Some(rest) = &rest {
                rest.before_the_control_plane(turns).await?;
            }
        }
        if !plan.steps.is_empty() {
            plan.save(client).await?;
            rollout::control_plane(client, &mut plan, timeout).await?;
        }
        rollout::add_ons(client, &plan, timeout).await?;
        match rest {
            Some(rest) => rest.after_the_add_ons(turns).await,
            None => Ok(()),
        }
    }
}

/// That of the API server's DaemonSet.
pub async fn current_version(client: &Client) -> Result<Version> {
    let daemon_set = daemon_sets(client).get(Component::ApiServer.name()).await;
    let daemon_set = daemon_set
        .context("cannot read the API server's DaemonSet")
        .hint("see `bootkube status`")?;
    let version = plan::version_of(&daemon_set).context("the API server's image names no version");
    version.hint("give it a tag such as v1.34.3")
}

async fn check_and_plan(client: &Client, target: &Version) -> Result<Plan> {
    check_healthy(&Overview::of(client).await?)?;
    if Ledger::load(client).await?.is_unfinished() {
        refuse!("an apply is unfinished"; "finish it: bootkube apply");
    }
    change::check_skew(&current_version(client).await?, target, &fleet::list(client).await?)?;
    let mut steps = Vec::new();
    for name in DAEMON_SETS {
        let Some(daemon_set) = daemon_sets(client).get_opt(name).await? else { continue };
        if let Some(step) = Rollout::new(&daemon_set, target) {
            if !Workload::daemon_set(name).is_well(client).await? {
                refuse!("not every pod of {name} is ready, so its rollout would stall"; "see `kubectl -n {KUBE_SYSTEM} get pods -o wide`");
            }
            steps.push(step);
        }
    }
    Ok(Plan { target: target.to_string(), steps, failure: None })
}

fn check_healthy(overview: &Overview) -> Result<()> {
    if !overview.healthy {
        refuse!("the control plane is degraded:\n  {}", overview.problems.join("\n  "); "mend that first");
    }
    Ok(())
}

/// An upgrade that is resumed may find a component covered, but never a host that could not cover.
async fn check_agents(client: &Client) -> Result<()> {
    if let Some(silent) = Overview::of(client).await?.hosts.iter().find(|it| !it.host.reachable) {
        refuse!("{} does not report", silent.host.node; "start the host and its bootkube-agent, and run the command again");
    }
    Ok(())
}

fn daemon_sets(client: &Client) -> Api<DaemonSet> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

//! `bootkube upgrade`

use anyhow::{Context, Result};
use kube::{Client, ResourceExt};

use crate::config::Version;
use crate::k8s::{Access, node};
use crate::ops::upgrade;
use crate::ops::upgrade::{Plan, agents, images, rollout};
use crate::util::error::{Hint, describe, problem, refuse};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

#[derive(clap::Args)]
pub struct Args {
    /// The version to go to: a patch of the current minor version, or of the next
    #[arg(long, value_name = "VERSION", required_unless_present = "agents")]
    kubernetes_version: Option<String>,

    /// Instead, give every host this bootkube as its agent, one host at a time
    #[arg(long, conflicts_with = "kubernetes_version")]
    agents: bool,

    /// Check the cluster and print the plan, but change nothing
    #[arg(long)]
    dry_run: bool,

    /// How long to wait for each step
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,

    #[command(flatten)]
    access: Access,
}

pub async fn run(args: Args) -> Result<()> {
    let Some(target) = &args.kubernetes_version else {
        return agents::upgrade_all(&args.access.client().await?, args.dry_run, args.timeout).await;
    };
    let target: Version = target.parse()?;
    target.check_supported()?.into_iter().for_each(say::warning);
    let client = args.access.client().await?;
    let interrupted = Plan::load(&client)
        .await
        .context("the API does not answer")
        .hint("see `bootkube status`")?;
    let mut plan = match interrupted {
        Some(plan) if plan.target == target.to_string() => {
            upgrade::check_agents(&client).await?;
            say::note("Resuming an upgrade that was interrupted.");
            plan
        }
        Some(plan) => {
            refuse!("an upgrade to {} is unfinished", plan.target; "finish it: bootkube upgrade --kubernetes-version {}", plan.target)
        }
        None => upgrade::check_and_plan(&client, &target).await?,
    };
    say::data(plan.to_string())?;
    if args.dry_run {
        return Ok(());
    }

    if plan.failure.is_none() && !plan.steps.is_empty() {
        images::pull(&client, &plan, Deadline::after(args.timeout))
            .await
            .context("the upgrade stopped before its next change")?;
        plan.save(&client).await?;
        plan.failure =
            rollout::forward(&client, &plan, args.timeout).await.err().as_ref().map(describe);
    }
    if let Some(failure) = &plan.failure {
        say::step(format_args!("rolling back, because {failure}"));
        plan.save(&client).await?;
        rollout::back(&client, &plan, args.timeout).await.context("the rollback is unfinished")?;
        Plan::clear(&client).await?;
        return Err(
            problem!("the upgrade to {target} was rolled back: {failure}"; "remove that cause, and run the command again"),
        );
    }
    Plan::clear(&client).await?;
    say::data(what_is_left(&client, &target).await?)
}

async fn what_is_left(client: &Client, target: &Version) -> Result<String> {
    let nodes = node::all(client).await?;
    let behind = nodes.iter().filter_map(|node| {
        Some((node.name_any(), node::kubelet_version(node).filter(|it| it < target)?))
    });
    let rows: Vec<_> = behind.map(|(name, version)| [name, version.to_string()]).collect();
    let mut text = format!("\nThe control plane is at {target}.\n");
    if !rows.is_empty() {
        text += "\nThese kubelets are behind. One node at a time: drain it, replace its kubelet binary,\n";
        text += "run `systemctl restart kubelet`, and uncordon it.\n";
        text += &say::table(["NODE", "KUBELET"], rows);
    }
    Ok(text
        + &format!(
            "\nTake a new backup, and bring the asset directory up to date, as applying it would undo this:\n  \
         bootkube render --config assets/cluster.yaml --asset-dir assets --kubernetes-version {target}\n"
        ))
}

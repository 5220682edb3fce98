//! `bootkube upgrade`

use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use kube::{Client, ResourceExt};

use super::backup_first::BackupFirst;
use crate::config::Version;
use crate::host::agent::{Build, THIS_PROGRAM};
use crate::host::prepare::Sources;
use crate::k8s::{Access, node};
use crate::ops::status::Overview;
use crate::plan::upgrade::{Upgrade, UpgradeRequest};
use crate::plan::{Found, agents};
use crate::rollout::Runner;
use crate::rollout::live::{Credentials, Live, fleet};
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::span::Span;

#[derive(clap::Args)]
#[command(mut_group("Sources", |group| group.requires("kubelets")))]
pub struct Args {
    /// The version to go to: a patch of the current minor version, or of the next
    #[arg(long, value_name = "VERSION", required_unless_present_any = ["agents", "kubelets"])]
    kubernetes_version: Option<String>,

    /// Also upgrade the kubelets, etcd, CoreDNS and the runtime that bootkube installed; with no version, to the control plane's
    #[arg(long)]
    kubelets: bool,

    #[command(flatten)]
    sources: Sources,

    /// Instead, give every host this bootkube as its agent, one host at a time
    #[arg(long, conflicts_with_all = ["kubernetes_version", "kubelets"])]
    agents: bool,

    /// Check the cluster and print the plan, but change nothing
    #[arg(long)]
    dry_run: bool,

    /// It never asks; this is taken as `apply` takes it
    #[arg(long, short, hide = true)]
    yes: bool,

    #[command(flatten)]
    backup_first: BackupFirst,

    /// How long to wait for each step
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,

    #[command(flatten)]
    access: Access,
}

pub async fn run(args: Args) -> Result<()> {
    let given: Option<Version> = args.kubernetes_version.as_deref().map(str::parse).transpose()?;
    if let Some(target) = &given {
        target.check_supported()?.into_iter().for_each(say::warning);
    }
    args.sources.supply()?;
    let client = &args.access.client().await?;
    let upgrade = async |runner: Option<&Runner<Live>>| {
        if args.agents {
            replace_agents(client, runner).await
        } else {
            upgrade_kubernetes(client, runner, given, &args).await
        }
    };
    if args.dry_run {
        return upgrade(None).await;
    }
    let work = async |runner: &Runner<Live>| match runner.finish_undo().await? {
        Some(earlier) => Err(earlier),
        None => upgrade(Some(runner)).await,
    };
    Live::new(client.clone(), Credentials::Kubeconfig(&args.access), args.timeout)
        .hold("upgrade", work)
        .await
}

/// With no `runner` this is a dry run, which only prints the plan.
async fn upgrade_kubernetes(
    client: &Client,
    runner: Option<&Runner<'_, Live<'_>>>,
    given: Option<Version>,
    args: &Args,
) -> Result<()> {
    let found = Found::in_cluster(client).await?;
    let flags = args.sources.supply()?;
    let request = UpgradeRequest {
        target: given.map_or_else(|| found.version(), Ok)?,
        kubelets: args.kubelets.then_some(&flags),
        backs_up: args.backup_first.backs_up(),
    };
    found.journal.check_may_begin(&request.command())?;
    if request.is_resumed(&found) {
        say::note("Resuming an upgrade that was interrupted.");
    } else {
        check_healthy(client).await?;
    }
    let Upgrade { plan, tables, warnings } = request.plan(&found)?;
    warnings.iter().for_each(say::warning);
    say::data(tables)?;
    let Some(runner) = runner else { return say::data(plan.to_string()) };
    runner.run_in_history(&plan).await?;
    say::data(what_is_left(client, &request.target).await?)
}

async fn replace_agents(client: &Client, runner: Option<&Runner<'_, Live<'_>>>) -> Result<()> {
    check_healthy(client).await?;
    let (hosts, build) = (fleet::list(client).await?, Build::this()?);
    say::data(agents::table(&hosts, &build))?;
    let Some(runner) = runner else { return Ok(()) };
    let mut program = GzEncoder::new(Vec::new(), Compression::fast());
    if agents::is_due(&hosts, &build) {
        io::copy(&mut File::open(THIS_PROGRAM)?, &mut program)?;
    }
    runner.run_in_history(&agents::plan(&hosts, &build, &program.finish()?)).await
}

async fn check_healthy(client: &Client) -> Result<()> {
    let overview = Overview::of(client)
        .await
        .context("the API does not answer")
        .hint("see `bootkube status`")?;
    if !overview.healthy {
        refuse!("the control plane is degraded:\n  {}", overview.problems.join("\n  "); "mend that first");
    }
    Ok(())
}

async fn what_is_left(client: &Client, target: &Version) -> Result<String> {
    let nodes = node::all(client).await?;
    let behind = nodes.iter().filter_map(|node| {
        Some((node.name_any(), node::kubelet_version(node).filter(|version| version < target)?))
    });
    let rows: Vec<_> = behind.map(|(name, version)| [name, version.to_string()]).collect();
    let mut text = format!("\nThe control plane is at {target}.\n");
    if !rows.is_empty() {
        text += "\nThese kubelets are behind. `bootkube upgrade --kubelets` replaces those that bootkube runs.\n";
        text += &say::table(["NODE", "KUBELET"], rows);
    }
    text += &format!(
        "\nTake a new backup, and bring the assets up to date, as applying them would undo this.\n\
         With a config file of your own, set `kubernetes-version: {target}` in it, and render again. With none:\n  \
         bootkube render --config assets/cluster.yaml --asset-dir assets --kubernetes-version {target}\n"
    );
    Ok(text)
}

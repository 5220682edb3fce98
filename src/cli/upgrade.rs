//! `bootkube upgrade`

use anyhow::Result;
use kube::{Client, ResourceExt};

use crate::cluster::lock;
use crate::config::Version;
use crate::k8s::{Access, node};
use crate::ops::change::backup::Precaution;
use crate::ops::change::kubelets::KubeletSource;
use crate::ops::upgrade::{self, Upgrade, agents};
use crate::util::say;
use crate::util::span::Span;

#[derive(clap::Args)]
#[command(mut_arg("mirror", |it| it.requires("kubelets")), mut_arg("kubelet_sha256", |it| it.requires("kubelets")))]
pub struct Args {
    /// The version to go to: a patch of the current minor version, or of the next
    #[arg(long, value_name = "VERSION", required_unless_present_any = ["agents", "kubelets"])]
    kubernetes_version: Option<String>,

    /// Also upgrade the kubelets, etcd and CoreDNS; with no version, to the control plane's
    #[arg(long)]
    kubelets: bool,

    #[command(flatten)]
    source: KubeletSource,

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
    precaution: Precaution,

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
    args.source.check()?;
    let client = &args.access.client().await?;
    let work = async {
        if args.agents {
            return agents::upgrade_all(client, args.dry_run, args.timeout).await;
        }
        let target = match given {
            Some(target) => target,
            None => upgrade::current_version(client).await?,
        };
        let upgrade = Upgrade::plan(client, &target, args.kubelets.then_some(&args.source)).await?;
        if args.dry_run {
            return Ok(());
        }
        upgrade.carry_out(client, args.precaution, args.timeout).await?;
        say::data(what_is_left(client, &target).await?)
    };
    if args.dry_run { work.await } else { lock::hold(client, "upgrade", work).await }
}

async fn what_is_left(client: &Client, target: &Version) -> Result<String> {
    let nodes = node::all(client).await?;
    let behind = nodes.iter().filter_map(|node| {
        Some((node.name_any(), node::kubelet_version(node).filter(|it| it < target)?))
    });
    let rows: Vec<_> = behind.map(|(name, version)| [name, version.to_string()]).collect();
    let mut text = format!("\nThe control plane is at {target}.\n");
    if !rows.is_empty() {
        text += "\nThese kubelets are behind. `bootkube upgrade --kubelets` replaces those that bootkube runs.\n";
        text += &say::table(["NODE", "KUBELET"], rows);
    }
    Ok(text
        + &format!(
            "\nTake a new backup, and bring the asset directory up to date, as applying it would undo this:\n  \
         bootkube render --config assets/cluster.yaml --asset-dir assets --kubernetes-version {target}\n"
        ))
}

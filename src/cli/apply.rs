//! `bootkube diff` and `bootkube apply`, and the post-renderer that `apply` has Helm run.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use kube::Client;

use super::backup_first::BackupFirst;
use crate::assets::Assets;
use crate::assets::charts::alter::Alterations;
use crate::k8s::{self, Access};
use crate::plan::apply::{COMMAND, Comparison, Options};
use crate::plan::kubelets::KubeletSource;
use crate::rollout::live::{Credentials, Live, fleet};
use crate::rollout::{Plan, Runner};
use crate::util::error::{describe, refuse};
use crate::util::layout::asset;
use crate::util::span::Span;
use crate::util::text::some_of;
use crate::util::{files, say};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
#[command(mut_arg("kubeconfig", |arg| arg.help("The kubeconfig to use [default: $KUBECONFIG, a control-plane host's own, or the assets']")))]
pub struct AssetsAndCluster {
    /// The rendered assets
    #[arg(long, value_name = "DIR", default_value = "assets")]
    asset_dir: PathBuf,

    #[command(flatten)]
    access: Access,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: AssetsAndCluster,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    /// Delete what bootkube made and the assets no longer have, but no Node, Namespace, CRD or volume; of others' objects, remove only the fields that the assets set
    #[arg(long)]
    prune: bool,

    /// Overwrite edits that were made in the cluster or on a host
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    source: KubeletSource,

    #[command(flatten)]
    backup_first: BackupFirst,

    /// How long to wait for each host, and for each pod
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,
}

impl AssetsAndCluster {
    async fn open(self) -> Result<(Assets, Access, Client)> {
        let assets = Assets::read(&self.asset_dir)?;
        assets.warnings.iter().for_each(say::warning);
        let access = self.access.or(self.asset_dir.join(asset::ADMIN_KUBECONFIG));
        let client = k8s::greeted(access.config().await?).await?;
        Ok((assets, access, client))
    }
}

/// Returns whether there are changes.
pub async fn diff(target: AssetsAndCluster) -> Result<bool> {
    let (assets, _, client) = target.open().await?;
    let comparison = Comparison::of(&client, &assets, &KubeletSource::default()).await?;
    show(&comparison, &comparison.changes.plan(Options::default())?)?;
    Ok(comparison.has_changes(true))
}

/// Exits as `kubectl diff` does: 0 for no changes, 1 for changes and 2 for an error.
pub fn exit_status(has_changes: Result<bool>) -> ExitCode {
    has_changes.inspect_err(say::error).map_or(2, u8::from).into()
}

pub async fn run(args: Args) -> Result<()> {
    let Args { target, yes, prune, force, source, backup_first, timeout } = args;
    source.check()?;
    let (assets, access, client) = &target.open().await?;
    let work = async |runner: &Runner<Live>| {
        if let Some(earlier) = runner.finish_undo().await? {
            say::warning(describe(&earlier));
        }
        runner.journal().check_may_begin(COMMAND)?;
        let comparison = Comparison::of(client, assets, &source).await?;
        let plan =
            comparison.changes.plan(Options { prune, force, backs_up: backup_first.backs_up() })?;
        show(&comparison, &plan)?;
        if !force {
            comparison.check_no_edit()?;
        }
        comparison.check_helm().context("nothing was changed")?;
        let has_changes = comparison.has_changes(prune);
        say::confirm(yes || !has_changes, "This changes the cluster as shown.").await?;
        runner.run(&plan).await?;
        check_no_host_is_edited(client).await?;
        say::note(if has_changes {
            "The assets are applied."
        } else {
            "There is nothing to change."
        });
        Ok(())
    };
    Live::new(client.clone(), Credentials::Kubeconfig(access), timeout).hold(COMMAND, work).await
}

/// Catches a hand edit that was made after planning, or that the plan had no change for.
async fn check_no_host_is_edited(client: &Client) -> Result<()> {
    let hosts = fleet::list(client).await?;
    let edited = hosts.iter().filter(|host| host.can_change() && host.is_edited());
    match some_of(edited.map(|host| &host.name)) {
        Some(names) => {
            refuse!("{names} has a hand edit, which was left as it is"; "see `bootkube diff`")
        }
        None => Ok(()),
    }
}

pub fn post_render(alterations: &Path) -> Result<()> {
    let alterations: Alterations = serde_json::from_slice(&files::read(alterations)?)?;
    say::data(alterations.carry(&io::read_to_string(io::stdin())?)?)
}

fn show(comparison: &Comparison, plan: &Plan) -> Result<()> {
    comparison.warnings().iter().for_each(say::warning);
    say::data(comparison.text(plan)?)
}

//! `bootkube apply`, and the post-renderer that it has Helm run.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use kube::Client;

use super::assets_and_cluster::AssetsAndCluster;
use super::backup_first::BackupFirst;
use super::config::RenderInput;
use super::diff;
use super::render::{self, Rendered};
use crate::assets::charts::alter::Alterations;
use crate::assets::charts::helm::HelmClient;
use crate::cluster::history::Entry;
use crate::k8s;
use crate::plan::apply::{COMMAND, Comparison, Options};
use crate::plan::kubelets::KubeletSource;
use crate::rollout::Runner;
use crate::rollout::live::{Credentials, Live, fleet};
use crate::util::error::{describe, refuse};
use crate::util::span::Span;
use crate::util::text::some_of;
use crate::util::wait::Deadline;
use crate::util::{files, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: AssetsAndCluster,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    /// Delete what bootkube made or installed and the assets no longer have, but no Node, Namespace, CRD or volume; of others' objects, remove only the fields that the assets set
    #[arg(long)]
    prune: bool,

    /// Overwrite edits that were made in the cluster or on a host, and changes that these assets have never seen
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

pub async fn run(args: Args) -> Result<()> {
    let Args { mut target, yes, prune, force, source, backup_first, timeout } = args;
    source.check()?;
    let is_rendered = target.read_config()?.map(render_first).transpose()?.is_some();
    let (assets, mut desk) = target.read_assets()?;
    assets.warnings.iter().filter(|_| !is_rendered).for_each(say::warning);
    let access = &target.access;
    let client = &k8s::greeted(access.config().await?).await?;
    let helm = &HelmClient(access);
    let compare = async || Comparison::of(client, helm, &assets, &source).await;
    let work = async |runner: &Runner<Live>| {
        if let Some(earlier) = runner.finish_undo().await? {
            say::warning(describe(&earlier));
        }
        runner.journal().check_may_begin(COMMAND)?;
        let comparison = compare().await?;
        let plan =
            comparison.changes.plan(Options { prune, force, backs_up: backup_first.backs_up() })?;
        diff::show(&comparison, &plan)?;
        if !force {
            comparison.stale(prune, &desk).check()?;
            comparison.check_no_edit()?;
        }
        comparison.check_releases(prune).context("nothing was changed")?;
        let has_changes = comparison.has_changes(prune);
        say::confirm(yes || !has_changes, "This changes the cluster as shown.").await?;

        let entry =
            Entry::new(client, COMMAND, desk.checkout.as_ref(), comparison.subjects(prune)).await?;
        let outcome = match has_changes {
            true => runner.run_as(entry.clone(), &plan).await,
            false => runner.run(&plan).await,
        };
        drop(plan);
        let record = async {
            let differs = match outcome {
                Ok(()) => comparison.left_over(prune),
                // Some steps may be done all the same.
                Err(_) => compare().await?.subjects(true).collect(),
            };
            let applied = comparison.into_record(&entry, &differs, &mut desk);
            applied.save(client, Deadline::after(timeout)).await
        };
        let recorded = record.await;
        desk.save().unwrap_or_else(|error| say::warning(describe(&error)));
        outcome.and(recorded)?;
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

fn render_first(config: RenderInput) -> Result<()> {
    let present = render::secrets(&config.settings)?;
    if !render::has_keys(&present) {
        let folder = config.settings.secrets_dir.as_ref().unwrap_or(&config.settings.asset_dir);
        refuse!(
            "{} has no keys of a cluster", folder.display();
            "put that folder in place; for a new cluster, run `bootkube render` and `bootkube start`"
        );
    }
    Rendered::new(config, present)?.write().map(drop)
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

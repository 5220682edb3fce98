//! `bootkube apply`, and the post-renderer that it has Helm run.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kube::Client;

use super::assets_and_cluster::AssetsAndCluster;
use super::backup_first::BackupFirst;
use super::config::RenderInput;
use super::diff;
use super::render::{self, Rendered};
use crate::assets::charts::alter::Alterations;
use crate::assets::charts::helm::HelmClient;
use crate::assets::downloads;
use crate::cluster::history::Entry;
use crate::cluster::published::Revision;
use crate::config::mirror;
use crate::host::prepare::Sources;
use crate::k8s::Access;
use crate::ops::desk::{Founding, Site};
use crate::plan::apply::{COMMAND, Comparison, Options};
use crate::remote::Machines;
use crate::rollout::Runner;
use crate::rollout::live::Provisions;
use crate::rollout::live::applied::Desk;
use crate::rollout::live::{Credentials, HostInstaller, Live, fleet};
use crate::util::error::{describe, refuse};
use crate::util::layout::asset;
use crate::util::span::Span;
use crate::util::text::{join, shell_quote, some_of};
use crate::util::wait::Deadline;
use crate::util::{files, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: AssetsAndCluster,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    /// Delete what bootkube made or installed and the assets no longer have, but no Node, Namespace, CRD or volume; of others' objects, remove only the fields that the assets set; drain, remove and reset the hosts that have left the list
    #[arg(long)]
    prune: bool,

    /// Overwrite edits that were made in the cluster or on a host, and changes that these assets have never seen
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    sources: Sources,
    /// Install new hosts with this bootkube, for another architecture or a build that is not static; repeatable [default: this program]
    #[arg(long, value_name = "FILE")]
    bootkube_binary: Vec<PathBuf>,
    #[command(flatten)]
    backup_first: BackupFirst,

    /// How long to wait for each host, and for each pod
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,
    /// The user has just agreed to found this cluster, with all of its hosts.
    #[arg(skip)]
    is_approved: bool,
}

pub async fn run(mut args: Args) -> Result<()> {
    args.sources.supply()?;
    let machines = &args.target.machines(std::mem::take(&mut args.bootkube_binary));
    let outcome = machines.unless_cut(apply(args, machines)).await;
    machines.tidy().await;
    outcome
}

async fn apply(mut args: Args, machines: &Machines) -> Result<()> {
    let config = args.target.read_config()?;
    let is_rendered = config.is_some();
    let asset_dir = &args.target.asset_dir();
    let mut founding = None;
    if let Some(config) = config {
        let local_mirror = config.settings.mirror.clone().filter(|place| mirror::is_path(place));
        let (rendered, has_new_keys) = render_first(config)?;
        // New keys are kept only for a new cluster. Beside one that runs, they would pass for its own.
        if has_new_keys {
            let provisions = &Provisions::of(&rendered.assets, local_mirror, &args.sources)?;
            let installer =
                HostInstaller::new(machines, &rendered.assets, asset_dir, provisions, args.timeout);
            founding = Some(args.approve_founding(&installer).await?);
        }
        rendered.write()?;
    }
    let (assets, desk) = &mut args.target.read_assets()?;
    assets.warnings.iter().filter(|_| !is_rendered).for_each(say::warning);
    let site = Site { assets, machines };
    let provisions = &Provisions::of(assets, downloads::local_mirror(asset_dir), &args.sources)?;
    let installer = &HostInstaller::new(machines, assets, asset_dir, provisions, args.timeout);
    let founding = match founding {
        Some(founding) => founding,
        None => match site.reach(&mut args.target.access, args.prune).await? {
            Some(client) => return args.roll_out(&client, installer, desk).await,
            None => args.approve_founding(installer).await?,
        },
    };
    founding.run(installer).await?;

    // Whatever $KUBECONFIG names, it is not this new cluster.
    let kubeconfig = asset_dir.join(asset::ADMIN_KUBECONFIG);
    args.target.access = Access::by(kubeconfig.clone());
    let client = site
        .reach(&mut args.target.access, false)
        .await?
        .context("the first host has not finished")?;
    args.is_approved = !founding.is_resumed;
    args.roll_out(&client, installer, desk).await?;
    say_where(&client, &kubeconfig, args.target.access.server.is_some()).await
}

impl Args {
    async fn approve_founding(&self, installer: &HostInstaller<'_>) -> Result<Founding> {
        let HostInstaller { assets, machines, .. } = *installer;
        let founding = Founding::plan(Site { assets, machines }).await?;
        founding.check(installer).await?;
        say::data(founding.text())?;
        say::confirm(self.yes, "This installs the hosts as shown.").await.map(|()| founding)
    }

    async fn roll_out(
        &self,
        client: &Client,
        installer: &HostInstaller<'_>,
        desk: &mut Desk,
    ) -> Result<()> {
        let Self { prune, force, is_approved, timeout, .. } = *self;
        let HostInstaller { assets, machines, .. } = *installer;
        let access = &self.target.access;
        let compare = async || {
            let hosts = Site { assets, machines }.compare(client, prune).await?;
            Comparison::of(client, &HelmClient(access), assets, installer.provisions, hosts).await
        };
        let work = async |runner: &Runner<Live>| {
            if let Some(earlier) = runner.finish_undo().await? {
                say::warning(describe(&earlier));
            }
            runner.journal().check_may_begin(COMMAND)?;
            let comparison = compare().await?;
            installer.remembered.replace(comparison.changes.settings.programs.supply.clone());
            let backs_up = self.backup_first.backs_up();
            let plan = comparison.changes.plan(Options { prune, force, backs_up })?;
            if !is_approved {
                diff::show(&comparison, &plan)?;
            }
            if !force {
                comparison.stale(prune, desk).check()?;
                comparison.check_no_edit()?;
            }
            comparison.check_releases(prune).context("nothing was changed")?;
            if !is_approved {
                installer.check(&comparison.changes.hosts.newcomers, None).await?;
            }
            let has_changes = comparison.has_changes(prune);
            say::confirm(
                self.yes || is_approved || !has_changes,
                "This changes the cluster as shown.",
            )
            .await?;

            let entry =
                Entry::new(client, COMMAND, desk.checkout.as_ref(), comparison.subjects(prune))
                    .await?;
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
                let applied = comparison.into_record(&entry, &differs, desk);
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
        let live = Live::new(client.clone(), Credentials::Kubeconfig(access), timeout);
        live.with_installer(installer).hold(COMMAND, work).await
    }
}

/// Also returns whether the render has made new keys, which only a config with `hosts` may.
fn render_first(config: RenderInput) -> Result<(Rendered, bool)> {
    let present = render::secrets(&config.settings)?;
    let has_new_keys = !render::has_keys(&present);
    if has_new_keys && config.settings.hosts.is_none() {
        let folder = config.settings.secrets_dir.as_ref().unwrap_or(&config.settings.asset_dir);
        refuse!(
            "{} has no keys of a cluster", folder.display();
            "put that folder in place; for a new cluster, list its `hosts`, or run `bootkube render` and `bootkube start`"
        );
    }
    Ok((Rendered::new(config, present)?, has_new_keys))
}

async fn say_where(client: &Client, kubeconfig: &Path, is_tunnelled: bool) -> Result<()> {
    let kubeconfig = shell_quote(&std::path::absolute(kubeconfig)?.to_string_lossy());
    say::note(format_args!("The cluster is up. To use it: export KUBECONFIG={kubeconfig}"));
    if is_tunnelled {
        let servers = Revision::require(client).await?.spec.join_servers()?;
        say::note(format_args!(
            "Its endpoint does not answer from here. Where you can reach one of these, give it to kubectl as --server: {}",
            join(servers, ", ")
        ));
    }
    Ok(())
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

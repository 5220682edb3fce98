//! `bootkube diff` and `bootkube apply`, and the post-renderer that the second has Helm run.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;

use crate::assets::Assets;
use crate::assets::charts::alter::Alterations;
use crate::assets::charts::helm::Live;
use crate::cluster::lock;
use crate::k8s::{self, Access};
use crate::ops::apply::{Plan, Run};
use crate::ops::change::backup::Precaution;
use crate::ops::change::kubelets::KubeletSource;
use crate::ops::change::turns::Turns;
use crate::util::error::Hint;
use crate::util::layout::asset;
use crate::util::span::Span;
use crate::util::wait::within;
use crate::util::{files, say};

const GREETING: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
#[command(mut_arg("kubeconfig", |it| it.help("The kubeconfig to use [default: $KUBECONFIG, a control-plane host's own, or the assets']")))]
pub struct Target {
    /// The rendered assets
    #[arg(long, value_name = "DIR", default_value = "assets")]
    asset_dir: PathBuf,

    #[command(flatten)]
    access: Access,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,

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
    precaution: Precaution,

    /// How long to wait for each host, and for each pod
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,
}

impl Target {
    async fn open(self) -> Result<(Assets, Access, Client)> {
        let assets = Assets::read(&self.asset_dir)?;
        assets.warnings.iter().for_each(say::warning);
        let access = self.access.or(self.asset_dir.join(asset::ADMIN_KUBECONFIG));
        let config = access.config().await?;
        let silence = format!("the API does not answer at {}", config.cluster_url);
        let client = k8s::client(config)?;
        within(GREETING, client.apiserver_version()).await.context(silence).hint(
            "see `bootkube status`; if the endpoint is new, give --server the URL of one that works",
        )?;
        Ok((assets, access, client))
    }
}

/// Says whether there are changes.
pub async fn diff(target: Target) -> Result<bool> {
    let (assets, _, client) = target.open().await?;
    let plan = Plan::of(&client, &assets, &KubeletSource::default()).await?;
    show(&plan).map(|()| plan.has_changes(true))
}

/// As that of `kubectl diff`.
pub fn exit_status(has_changes: Result<bool>) -> ExitCode {
    has_changes.inspect_err(say::error).map_or(2, u8::from).into()
}

pub async fn run(args: Args) -> Result<()> {
    let Args { target, yes, prune, force, source, precaution, timeout } = args;
    source.check()?;
    let (assets, access, client) = &target.open().await?;
    let work = async {
        let plan = Plan::of(client, assets, &source).await?;
        show(&plan)?;
        if !force {
            plan.check_no_edit()?;
        }
        let has_changes = plan.has_changes(prune);
        say::confirm(yes || !has_changes, "This changes the cluster as shown.").await?;
        Run { turns: Turns { client, timeout, force }, helm: Live(access), prune, precaution }
            .carry_out(&plan)
            .await?;
        say::note(if has_changes {
            "The assets are applied."
        } else {
            "There is nothing to change."
        });
        Ok(())
    };
    lock::hold(client, "apply", work).await
}

pub fn post_render(alterations: &Path) -> Result<()> {
    let alterations: Alterations = serde_json::from_slice(&files::read(alterations)?)?;
    say::data(alterations.carry(&io::read_to_string(io::stdin())?)?)
}

fn show(plan: &Plan) -> Result<()> {
    plan.warnings().iter().for_each(say::warning);
    say::data(plan.text()?)
}

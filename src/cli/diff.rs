//! `bootkube diff`

use std::process::ExitCode;

use anyhow::Result;
use kube::Client;

use super::assets_and_cluster::AssetsAndCluster;
use super::config::RenderInput;
use super::render::{self, Rendered};
use crate::assets::Assets;
use crate::assets::charts::helm::HelmClient;
use crate::assets::render::throwaway;
use crate::k8s::{self, Access};
use crate::plan::apply::{Comparison, Options, Preview};
use crate::plan::kubelets::KubeletSource;
use crate::rollout::Plan;
use crate::rollout::live::Inventory;
use crate::rollout::live::applied::{Applied, Desk};
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::say;

/// Returns whether there are changes.
pub async fn run(mut target: AssetsAndCluster) -> Result<bool> {
    let config = target.read_config()?;
    let access = &target.access;
    let connect = async || k8s::greeted(access.config().await?).await;
    let Some(config) = config else {
        let (assets, desk) = &target.read_assets()?;
        assets.warnings.iter().for_each(say::warning);
        let client = &connect().await?;
        return match Inventory::is_readable(client).await {
            true => compare(client, access, assets, desk).await,
            false => {
                show_preview(&Preview::of(assets, assets, &Applied::load(client).await?, desk)?)
            }
        };
    };
    let client = &connect().await?;
    // A reader's keys are not even read: they may be there, and still encrypted.
    if Inventory::is_readable(client).await {
        let present = render::secrets(&config.settings)?;
        if render::has_keys(&present) {
            let (assets, checkout) = Rendered::new(config, present)?.outcome()?;
            return compare(client, access, &assets, &Desk::at(&target.asset_dir(), checkout))
                .await;
        }
    }
    preview(client, config).await
}

/// Exits as `kubectl diff` does: 0 for no changes, 1 for changes and 2 for an error.
pub fn exit_status(has_changes: Result<bool>) -> ExitCode {
    has_changes.inspect_err(say::error).map_or(2, u8::from).into()
}

pub fn show(comparison: &Comparison, plan: &Plan) -> Result<()> {
    comparison.warnings().iter().for_each(say::warning);
    comparison.taken_fields().iter().for_each(say::note);
    say::data(comparison.text(plan)?)
}

async fn compare(client: &Client, access: &Access, assets: &Assets, desk: &Desk) -> Result<bool> {
    let source = &KubeletSource::default();
    let comparison = Comparison::of(client, &HelmClient(access), assets, source).await?;
    show(&comparison, &comparison.changes.plan(Options::default())?)?;
    say::data(comparison.stale(true, desk).text())?;
    Ok(comparison.has_changes(true))
}

/// Renders with throwaway keys, and twice, to learn what depends on them.
async fn preview(
    client: &Client,
    RenderInput { mut settings, checkout }: RenderInput,
) -> Result<bool> {
    let mut applied = Applied::load(client).await?;
    for name in throwaway::drop_secret_charts(&mut settings) {
        say::warning(format_args!(
            "release {name} is not compared, as it has values in the `secrets-dir`"
        ));
        applied.leave_out_release(&name);
    }
    let desk = Desk::at(&settings.asset_dir, checkout);
    let scratch = tempfile::tempdir()?;
    let settings = throwaway::settings(settings, &scratch)?;
    let defaults =
        applied.defaults.iter().map(|text| (asset::DEFAULTS.into(), text.clone().into()));
    let present: Tree = defaults.collect();
    let render = || {
        Rendered::new(RenderInput { settings: settings.clone(), checkout: None }, present.clone())
    };
    let (first, (second, _)) = (render()?, say::overhear(render));
    show_preview(&Preview::of(&first.assets, &second?.assets, &applied, &desk)?)
}

fn show_preview(preview: &Preview) -> Result<bool> {
    say::data(preview.text())?;
    say::note(preview.limits());
    Ok(preview.has_changes())
}

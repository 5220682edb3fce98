//! `bootkube diff`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use kube::Client;

use super::assets_and_cluster::AssetsAndCluster;
use super::config::RenderInput;
use super::render::{self, Rendered};
use crate::assets::charts::helm::HelmClient;
use crate::assets::downloads;
use crate::assets::render::throwaway;
use crate::cluster::published::Revision;
use crate::config::mirror;
use crate::host::prepare::Sources;
use crate::k8s::{self, Access};
use crate::ops::desk::{DIRECT_TIMEOUT, Founding, Site};
use crate::plan::apply::{Comparison, Options, Preview};
use crate::rollout::Plan;
use crate::rollout::live::Inventory;
use crate::rollout::live::Provisions;
use crate::rollout::live::applied::{Applied, Desk};
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::say;
use crate::util::wait::within;

/// Returns whether there are changes.
pub async fn run(mut target: AssetsAndCluster) -> Result<bool> {
    let config = target.read_config()?;
    let machines = &target.machines(Vec::new());
    let Some(config) = config else {
        let (assets, desk) = &target.read_assets()?;
        assets.warnings.iter().for_each(say::warning);
        return match reader(&target.access, !assets.hosts.is_empty()).await? {
            Some(client) => {
                show_preview(&Preview::of(assets, assets, &Applied::load(&client).await?, desk)?)
            }
            None => {
                let mirror = downloads::local_mirror(&target.asset_dir());
                compare(Site { assets, machines }, &mut target.access, desk, mirror).await
            }
        };
    };
    let has_hosts = config.settings.hosts.is_some();
    // A reader's keys are not even read: they may be there, and still encrypted.
    if let Some(client) = reader(&target.access, has_hosts).await? {
        return preview(&client, config).await;
    }
    let present = render::secrets(&config.settings)?;
    if !render::has_keys(&present) {
        match connect(&target.access).await {
            Ok(client) if !has_hosts || Revision::require(&client).await.is_ok() => {
                return preview(&client, config).await;
            }
            Err(error) if !has_hosts => return Err(error),
            _ => {}
        }
    }
    let mirror = config.settings.mirror.clone().filter(|place| mirror::is_path(place));
    let (assets, checkout) = &Rendered::new(config, present)?.outcome()?;
    let desk = &Desk::at(&target.asset_dir(), checkout.clone());
    compare(Site { assets, machines }, &mut target.access, desk, mirror).await
}

async fn connect(access: &Access) -> Result<Client> {
    k8s::greeted(access.config().await?).await
}

/// A client, if its user may read no Secrets. With a list of hosts, the API need not answer from here.
async fn reader(access: &Access, has_hosts: bool) -> Result<Option<Client>> {
    let limit = if has_hosts { DIRECT_TIMEOUT } else { Duration::MAX };
    match within(limit, connect(access)).await {
        Ok(client) => Ok((!Inventory::is_readable(&client).await).then_some(client)),
        Err(_) if has_hosts => Ok(None),
        Err(error) => Err(error),
    }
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

async fn compare(
    site: Site<'_>,
    access: &mut Access,
    desk: &Desk,
    local_mirror: Option<String>,
) -> Result<bool> {
    let provisions = &Provisions::of(site.assets, local_mirror, &Sources::default())?;
    let Some(client) = &site.reach(access, false).await? else {
        return say::data(Founding::plan(site).await?.text()).map(|()| true);
    };
    let hosts = site.compare(client, false).await?;
    let comparison =
        Comparison::of(client, &HelmClient(access), site.assets, provisions, hosts).await?;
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

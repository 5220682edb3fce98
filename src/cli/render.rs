//! `bootkube render`

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;

use super::config::RenderInput;
use crate::assets::charts::Release;
use crate::assets::{self, Assets, Checkout, Rewrite, render, secrets_dir};
use crate::config::{Cluster, Settings};
use crate::util::files::{self, Tree};
use crate::util::layout::{ENCRYPTION, asset};
use crate::util::say;
use crate::util::text::{join, shell_quote};
use crate::{migrate, pki};

/// A render that is checked, and not written yet.
pub struct Rendered {
    cluster: Cluster,
    /// The secrets that it builds on.
    present: Tree,
    tree: Tree,
    pub assets: Assets,
    checkout: Option<Checkout>,
}

pub fn run(config: RenderInput) -> Result<()> {
    let dir = shell_quote(&config.settings.asset_dir.to_string_lossy());
    let present = secrets(&config.settings)?;
    let rendered = Rendered::new(config, present)?;
    let may_be_running = pki::cluster_id(&files::subtree(&rendered.present, asset::TLS)).ok()
        == pki::cluster_id(&rendered.assets.tls).ok();
    let mut text = rendered.write()?;
    text += &format!("Next, as root on the first host: bootkube start --asset-dir {dir}\n");
    if may_be_running {
        text += &format!("Or, if the cluster runs already: bootkube apply --asset-dir {dir}\n");
    }
    say::data(text)
}

/// The secrets of earlier renders.
pub fn secrets(settings: &Settings) -> Result<Tree> {
    migrate::assets::convert(secrets_dir::read(settings)?)
}

/// Whether a render that builds on these secrets is of a cluster that there may be already.
pub fn has_keys(secrets: &Tree) -> bool {
    pki::cluster_id(&files::subtree(secrets, asset::TLS)).is_ok()
}

impl Rendered {
    pub fn new(RenderInput { settings, checkout }: RenderInput, present: Tree) -> Result<Self> {
        let cluster = Cluster::new(settings, render::defaults::read(&present)?)?;
        cluster.warnings.iter().for_each(say::warning);
        let tree = render::render(&cluster, &present, SystemTime::now())?;
        // An extra flag or a patch can contradict other settings. Find that out here, not on a host.
        let assets = Assets::parse(&tree)?;
        assets.releases.iter().try_for_each(Release::check_size)?;
        assets.warnings.iter().for_each(say::warning);
        assets.install_order().warnings.iter().for_each(say::warning);
        let checkout = checkout.map(|checkout| checkout.rendered_to(&tree));
        Ok(Self { cluster, present, tree, assets, checkout })
    }

    /// Returns a summary for the user.
    pub fn write(self) -> Result<String> {
        let Settings { asset_dir, secrets_dir, force, .. } = &self.cluster.settings;
        let new_keys = new_keys(&self.present, &self.tree);
        let secrets = secrets_dir.as_ref();
        let secrets = secrets
            .map(|dir| Rewrite::new(dir, secrets_dir::part_of(&self.tree), *force))
            .transpose()?;
        let rewrite = Rewrite::new(asset_dir, self.tree, *force)?;
        // The `secrets-dir` is written first, so that the assets never hold a key that it lacks.
        secrets.iter().chain([&rewrite]).try_for_each(Rewrite::carry_out)?;
        Checkout::save(self.checkout.as_ref(), asset_dir)?;
        assets::downloads::save_local_mirror(self.cluster.settings.mirror.as_ref(), asset_dir)?;

        let changed = match rewrite.changed {
            Some(paths) if paths.is_empty() => vec![("changed", "nothing".into())],
            paths => paths.unwrap_or_default(),
        };
        let news = new_keys.into_iter().map(|key| ("keys made", key));
        Ok(summary(&self.cluster, news.chain(changed)))
    }

    /// The assets as [`Self::write`] would leave them, with the files that the user has put among them.
    pub fn outcome(self) -> Result<(Assets, Option<Checkout>)> {
        let Settings { asset_dir, force, .. } = &self.cluster.settings;
        if !asset_dir.join(asset::MANIFESTS).is_dir() {
            return Ok((self.assets, self.checkout));
        }
        let tree =
            Rewrite::new(asset_dir, self.tree, *force)?.outcome(assets::read_files(asset_dir)?);
        Ok((Assets::parse(&tree)?, self.checkout.map(|checkout| checkout.with_assets(&tree))))
    }
}

fn new_keys(present: &Tree, rendered: &Tree) -> Vec<String> {
    let keys = |tree| -> BTreeSet<String> {
        let names = files::subtree(tree, asset::TLS).into_keys();
        names.filter(|name| name.ends_with(".key") || name == ENCRYPTION).collect()
    };
    match keys(present) {
        old if old.is_empty() => vec!["all, for a new cluster".into()],
        old => keys(rendered).difference(&old).map(|key| format!("{}/{key}", asset::TLS)).collect(),
    }
}

fn summary(cluster: &Cluster, news: impl Iterator<Item = (&'static str, String)>) -> String {
    let dir = cluster.settings.asset_dir.to_string_lossy();
    let services = &cluster.services;
    let pods = cluster
        .pods
        .ranges
        .iter()
        .map(|range| format!("{range} (/{} for each node)", cluster.pods.node_mask(range)));
    let etcd = services
        .etcd()
        .map_or_else(|| join(&cluster.external_etcd, ", "), |address| address.to_string());
    let reach = if cluster.endpoint.host.is_loopback() {
        " (on each host; for others, give --virtual-address or --api-servers)"
    } else {
        ""
    };
    let rows = [
        ("pod range", join(pods, ", ")),
        ("service range", join(services.ranges.iter(), ", ")),
        ("API address", services.api().to_string()),
        ("DNS address", services.dns().to_string()),
        ("etcd", etcd),
        ("endpoint", format!("{}{reach}", cluster.endpoint)),
        ("backups", cluster.backups.to_string()),
    ];
    let charts = cluster.settings.charts.iter();
    let rows = rows
        .into_iter()
        .chain(charts.map(|chart| ("release", format!("{} in {}", chart.name, chart.namespace))))
        .chain(news);
    format!(
        "Rendered Kubernetes {} to {dir}\n{}",
        cluster.version,
        join(rows.map(|(name, value)| format!("  {name:15}{value}\n")), ""),
    )
}

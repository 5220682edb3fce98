//! `bootkube render`

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;

use crate::assets::charts::Release;
use crate::assets::{Assets, Rewrite, render, secrets_dir};
use crate::config::{Cluster, Settings};
use crate::util::files::{self, Tree};
use crate::util::layout::{ENCRYPTION, asset};
use crate::util::say;
use crate::util::text::{join, shell_quote};
use crate::{migrate, pki};

pub fn run(settings: Settings) -> Result<()> {
    let present = migrate::assets::convert(secrets_dir::read(&settings)?)?;
    let cluster = Cluster::new(settings, render::defaults::read(&present)?)?;
    cluster.warnings.iter().for_each(say::warning);
    let dir = &cluster.settings.asset_dir;
    let force = cluster.settings.force;

    let rendered = render::render(&cluster, &present, SystemTime::now())?;
    // An extra flag or a patch can contradict other settings. Find that out here, not on a host.
    let parsed = Assets::parse(&rendered)?;
    parsed.releases.iter().try_for_each(Release::check_size)?;
    parsed.warnings.iter().for_each(say::warning);
    parsed.install_order().warnings.iter().for_each(say::warning);

    let new_keys = new_keys(&present, &rendered);
    let may_be_running = pki::cluster_id(&files::subtree(&present, asset::TLS)).ok()
        == pki::cluster_id(&parsed.tls).ok();
    let secrets = cluster.settings.secrets_dir.as_ref();
    let secrets =
        secrets.map(|dir| Rewrite::new(dir, secrets_dir::part_of(&rendered), force)).transpose()?;
    let rewrite = Rewrite::new(dir, rendered, force)?;
    // The `secrets-dir` is written first, so that the assets never hold a key that it lacks.
    secrets.iter().chain([&rewrite]).try_for_each(Rewrite::carry_out)?;

    let changed = match rewrite.changed {
        Some(paths) if paths.is_empty() => vec!["nothing".into()],
        paths => paths.unwrap_or_default(),
    };
    let news = new_keys.into_iter().map(|key| ("keys made", key));
    let news = news.chain(changed.into_iter().map(|path| ("changed", path)));
    let mut text = summary(&cluster, news);
    let dir = shell_quote(&dir.to_string_lossy());
    text += &format!("Next, as root on the first host: bootkube start --asset-dir {dir}\n");
    if may_be_running {
        text += &format!("Or, if the cluster runs already: bootkube apply --asset-dir {dir}\n");
    }
    say::data(text)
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

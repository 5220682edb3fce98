//! `bootkube render`

use std::time::SystemTime;

use anyhow::Result;

use crate::assets::charts::Release;
use crate::assets::{self, Assets, render};
use crate::config::{Cluster, Settings};
use crate::util::say;
use crate::util::text::{join, shell_quote};

pub fn run(settings: Settings) -> Result<()> {
    let cluster = Cluster::new(settings)?;
    cluster.warnings.iter().for_each(say::warning);
    let (dir, force) = (&cluster.settings.asset_dir, cluster.settings.force);

    let rendered = render::render(&cluster, &assets::read_secrets(dir)?, SystemTime::now())?;
    // An extra flag or a patch can contradict the rest. That is better learnt here than on a host.
    let parsed = Assets::parse(&rendered)?;
    parsed.releases.iter().try_for_each(Release::check_size)?;
    parsed.warnings.iter().for_each(say::warning);
    parsed.install_order().warnings.iter().for_each(say::warning);
    assets::write(dir, rendered, force)?;
    say::data(summary(&cluster))
}

fn summary(cluster: &Cluster) -> String {
    let (dir, services) = (cluster.settings.asset_dir.to_string_lossy(), &cluster.services);
    let pods = cluster
        .pods
        .ranges
        .iter()
        .map(|range| format!("{range} (/{} for each node)", cluster.pods.node_mask(range)));
    let etcd = services
        .etcd()
        .map_or_else(|| join(&cluster.external_etcd, ", "), |address| address.to_string());
    let reach = if cluster.endpoint.host.is_loopback() {
        " (one host only; --api-servers lets others join)"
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
    ];
    let releases = cluster.settings.charts.iter();
    let rows = rows
        .into_iter()
        .chain(releases.map(|it| ("release", format!("{} in {}", it.name, it.namespace))));
    format!(
        "Rendered Kubernetes {} to {dir}\n{}Next, as root on the first host: bootkube start --asset-dir {}\n",
        cluster.version,
        join(rows.map(|(name, value)| format!("  {name:15}{value}\n")), ""),
        shell_quote(&dir),
    )
}

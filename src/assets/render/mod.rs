//! Turns a checked cluster into the files of an asset directory, in memory.

mod fit;
mod flags;
mod merge;
mod patches;
mod secrets;
mod sources;
mod templates;

use std::time::SystemTime;

use anyhow::Result;

use crate::assets::charts;
use crate::config::Cluster;
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::yaml;

/// `present` holds the secrets of an earlier render, which are kept.
pub fn render(cluster: &Cluster, present: &Tree, now: SystemTime) -> Result<Tree> {
    let mut tree = secrets::make(cluster, present, now)?;
    let signer = flags::signer(&tree);
    tree.append(&mut templates::fill(cluster, signer)?);
    tree.append(&mut charts::render(cluster, present)?);
    patches::apply(&mut tree, &cluster.settings.patches)?;
    fit::apply(&mut tree, cluster, signer)?;
    tree.insert(asset::SETTINGS.into(), settings(cluster)?.into());
    Ok(tree)
}

/// The settings as a config file, less those that say where and how to write rather than what.
fn settings(cluster: &Cluster) -> Result<String> {
    let mut settings = serde_json::to_value(&cluster.settings)?;
    if let Some(keys) = settings.as_object_mut() {
        keys.retain(|key, _| key != "asset-dir" && key != "force");
    }
    yaml::to_string(&settings)
}

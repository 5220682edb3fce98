//! Turns a checked cluster into the files of an asset directory, in memory.

mod backups;
mod blame;
pub mod defaults;
mod downloads;
mod fix_up;
mod flags;
mod hosts;
pub(super) mod merge;
mod mistakes;
mod own;
mod patches;
mod pinned;
pub mod saved;
mod secrets;
pub mod sources;
mod templates;
pub mod throwaway;

use std::time::SystemTime;

use anyhow::Result;

use crate::assets::{Assets, charts};
use crate::config::Cluster;
use crate::util::files::Tree;
use crate::util::layout::asset;

/// `present` holds the secrets of an earlier render, which are kept.
pub fn render(cluster: &Cluster, present: &Tree, now: SystemTime) -> Result<Tree> {
    let mut tree = hosts::files(&cluster.settings)?;
    tree.append(&mut downloads::files(&cluster.settings, present)?);
    tree.append(&mut secrets::make(cluster, present, now)?);
    tree.append(&mut templates::fill(cluster)?);
    tree.append(&mut backups::files(cluster)?);
    tree.append(&mut charts::render(cluster, present)?);
    let mut own = own::read(&cluster.settings, &tree)?;
    // A patch for a file that is replaced must fail, rather than vanish.
    tree.retain(|path, _| !own.contains_key(path));
    let patched = patches::apply(&mut tree, &cluster.settings)?;
    mistakes::check(cluster, &tree, &patched, &own)?;
    tree.append(&mut own);
    fix_up::apply(&mut tree, cluster)?;
    tree.insert(asset::SETTINGS.into(), saved::text(&cluster.settings)?.into());
    tree.insert(asset::DEFAULTS.into(), defaults::text(&cluster.defaults)?.into());
    // Only here is it known which patch changed which file.
    if !patched.is_empty() {
        Assets::parse(&tree)
            .map_err(|error| blame::on_patches(error, &cluster.settings, &patched))?;
    }
    Ok(tree)
}

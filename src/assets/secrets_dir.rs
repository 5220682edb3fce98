//! `secrets-dir`: a separate folder for the assets that cannot be rendered again from the config.
//!
//! Its files have the same paths as in the assets, so the same code reads and writes both.

use std::path::Path;

use anyhow::Result;

use super::{charts, read_secrets};
use crate::config::Settings;
use crate::pki;
use crate::util::error::refuse;
use crate::util::files::{self, Tree};
use crate::util::layout::asset;

/// The secrets that a render builds on. The assets supply whatever the folder lacks, as when it is new.
pub fn read(settings: &Settings) -> Result<Tree> {
    let dir = &settings.asset_dir;
    let mut present = read_secrets(&settings.asset_dir)?;
    let Some(folder) = &settings.secrets_dir else { return Ok(present) };
    check_place(folder, dir)?;
    let mut kept = read_secrets(folder)?;
    let ids = [&present, &kept].map(|tree| pki::cluster_id(&files::subtree(tree, asset::TLS)));
    if let [Ok(ours), Ok(theirs)] = ids
        && ours != theirs
    {
        if !settings.force {
            refuse!(
                "{} and {} hold the keys of two clusters", dir.display(), folder.display();
                "render into a new directory, or give --force to lose the keys in {}", dir.display()
            );
        }
        present.clear();
    }
    present.append(&mut kept);
    Ok(present)
}

/// The files that the folder keeps. They include charts' output, for the passwords that charts generate.
pub fn part_of(rendered: &Tree) -> Tree {
    let is_kept = |path: &str| match path.split_once('/') {
        Some((asset::TLS | "auth", _)) => true,
        Some((charts::FOLDER, relative)) => charts::is_origin(relative),
        _ => path == asset::DEFAULTS,
    };
    let kept = rendered.iter().filter(|(path, _)| is_kept(path));
    kept.map(|(path, bytes)| (path.clone(), bytes.clone())).collect()
}

fn check_place(folder: &Path, assets: &Path) -> Result<()> {
    if files::overlap(folder, assets) || folder.join(asset::MANIFESTS).exists() || folder.is_file()
    {
        refuse!(
            "--secrets-dir {} is not a folder of its own", folder.display();
            "choose a new one beside the assets; it takes over the keys that those hold"
        );
    }
    Ok(())
}

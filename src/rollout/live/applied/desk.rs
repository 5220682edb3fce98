//! What one operator's assets know of the cluster's changes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::assets::Checkout;
use crate::util::files::{self, PRIVATE};
use crate::util::layout::asset;

#[derive(Default)]
pub struct Desk {
    /// `None` if the config is not in git.
    pub checkout: Option<Checkout>,
    /// By item: the id of the last change that these assets have made, or found as they want it.
    pub(super) seen: BTreeMap<String, String>,
    file: PathBuf,
}

impl Desk {
    /// A damaged file counts as empty, which can only make `apply` more careful.
    pub fn at(asset_dir: &Path, checkout: Option<Checkout>) -> Self {
        let file = asset_dir.join(asset::SEEN);
        let seen = files::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Self { checkout, seen: seen.unwrap_or_default(), file }
    }

    pub fn save(&self) -> Result<()> {
        if self.seen.is_empty() {
            return Ok(());
        }
        files::write(&self.file, serde_json::to_vec(&self.seen)?, PRIVATE).map(drop)
    }

    pub(super) fn exact_commit(&self) -> Option<&String> {
        self.checkout.as_ref().filter(|checkout| checkout.is_exact).map(|checkout| &checkout.commit)
    }

    pub(super) fn builds_on_any(&self, commits: &[String]) -> bool {
        self.checkout.iter().any(|checkout| commits.iter().any(|commit| checkout.builds_on(commit)))
    }

    /// What to do about assets that lack a change.
    pub fn cure(&self) -> &'static str {
        match &self.checkout {
            Some(checkout) if checkout.is_shallow => {
                "this clone is shallow: fetch its history with `git fetch --unshallow`, pull, and render again"
            }
            Some(_) => "pull that change, and render again",
            None => "pull that change into your config, and render again",
        }
    }
}

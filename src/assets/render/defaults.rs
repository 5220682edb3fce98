//! The record of a cluster's defaults, which is kept beside its keys.

use anyhow::{Context, Result};

use crate::config::Defaults;
use crate::pki;
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::yaml;

const HEADING: &str =
    "# What `bootkube render` keeps for this cluster, unless its config says otherwise.\n";

/// The defaults of the cluster whose secrets are `present`. `None` if this render makes a new one.
pub fn read(present: &Tree) -> Result<Option<Defaults>> {
    if pki::cluster_id(&files::subtree(present, asset::TLS)).is_err() {
        return Ok(None);
    }
    // Assets from before the record have the same keys among their saved settings.
    let record =
        [asset::DEFAULTS, asset::SETTINGS].into_iter().find(|&it| present.contains_key(it));
    match record {
        Some(path) => yaml::parse(&present[path]).context(path).map(Some),
        None => Ok(Some(Defaults::unrecorded())),
    }
}

pub fn text(defaults: &Defaults) -> Result<String> {
    Ok(HEADING.to_owned() + &yaml::to_string(defaults)?)
}

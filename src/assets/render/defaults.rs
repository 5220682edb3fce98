//! The file of a cluster's defaults, which is kept beside its keys.

use anyhow::{Context, Result};

use crate::config::Defaults;
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::yaml;

const HEADING: &str =
    "# What `bootkube render` keeps for this cluster, unless its config says otherwise.\n";

/// The defaults of the cluster whose secrets are `present`. `None` if this render makes a new one.
pub fn read(present: &Tree) -> Result<Option<Defaults>> {
    present
        .get(asset::DEFAULTS)
        .map(|bytes| yaml::parse(bytes).context(asset::DEFAULTS))
        .transpose()
}

pub fn text(defaults: &Defaults) -> Result<String> {
    Ok(HEADING.to_owned() + &yaml::to_string(defaults)?)
}

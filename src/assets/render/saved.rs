//! The settings, as the assets keep them.

use anyhow::Result;
use serde_json::Value;

use crate::config::Settings;
use crate::util::yaml;

/// Marks settings that had a `secrets-dir`, and so lack every path of the machine that rendered them.
const PARTIAL: &str = "paths-left-out";

/// A config file, less the settings that say where and how to write rather than what.
pub fn text(settings: &Settings) -> Result<String> {
    let is_partial = settings.secrets_dir.is_some();
    let is_path = |key: &str| {
        key.ends_with("-path") || ["secrets-dir", "manifests", "files", "charts"].contains(&key)
    };
    let mut saved = serde_json::to_value(settings)?;
    if let Some(keys) = saved.as_object_mut() {
        keys.retain(|key, _| key != "asset-dir" && key != "force" && !(is_partial && is_path(key)));
        keys.extend(is_partial.then(|| (PARTIAL.into(), true.into())));
    }
    yaml::to_string(&saved)
}

pub fn is_partial(saved: &Value) -> bool {
    saved[PARTIAL] == true
}

//! The settings, as the assets keep them.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::config::Settings;
use crate::util::layout::asset;
use crate::util::yaml;

/// Marks settings that had a `secrets-dir`, and so lack every path of the machine that rendered them.
const PARTIAL: &str = "paths-left-out";

/// The settings as a config file, without those that say where and how to write the assets.
pub fn text(settings: &Settings) -> Result<String> {
    let is_partial = settings.secrets_dir.is_some();
    let is_path = |key: &str| {
        key.ends_with("-path")
            || ["secrets-dir", "manifests", "files", "charts", "hosts", "registries", "mirror"]
                .contains(&key)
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

/// Whether this is the path of the settings in an asset directory.
pub fn is_at(path: &Path) -> bool {
    path.ends_with(asset::SETTINGS)
        && [asset::CHECKSUMS, asset::KUBELET_CONFIG]
            .iter()
            .all(|file| path.with_file_name(file).exists())
}

/// The keys of the saved settings that differ from their defaults.
pub fn chosen_keys(saved: &Value) -> Vec<&str> {
    let defaults = json!(Settings::default());
    let keys = saved.as_object().into_iter().flatten();
    keys.filter(|&(key, value)| defaults[key] != *value)
        .map(|(key, _)| key.as_str())
        .filter(|key| !["format", "from-config", PARTIAL].contains(key))
        .collect()
}

//! The secrets of an earlier render, from an asset directory or a `secrets-dir`.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::pki::{self, KEYS_APART};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::yaml;

/// Records a cluster's defaults, filling in those of the release that first rendered it.
pub fn convert(mut secrets: Tree) -> Result<Tree> {
    let tls = files::subtree(&secrets, asset::TLS);
    if pki::cluster_id(&tls).is_err() {
        // With no keys this is a new cluster, whatever else is left.
        secrets.remove(asset::DEFAULTS);
        return Ok(secrets);
    }
    let mut defaults = json!({
        "kubernetes-version": "v1.34.3",
        "network-provider": "flannel",
        "no-network-policies": true,
        "no-graceful-shutdown": true,
        // A different CPU request would stop a single host's etcd for a minute.
        "etcd-cpu": if tls.contains_key(KEYS_APART) { "150m" } else { "200m" },
    });
    // Before the defaults had a file of their own, the saved settings held the same keys.
    let record =
        [asset::DEFAULTS, asset::SETTINGS].into_iter().find(|&path| secrets.contains_key(path));
    if let Some(path) = record {
        let recorded: Map<String, Value> = yaml::parse(&secrets[path]).context(path)?;
        json_patch::merge(&mut defaults, &recorded.into());
    }
    secrets.insert(asset::DEFAULTS.into(), yaml::to_string(&defaults)?.into());
    Ok(secrets)
}

//! `cluster-id`, which pins a config to the keys of one cluster.

use anyhow::Result;

use crate::assets::write::is_cluster_key;
use crate::config::Settings;
use crate::pki::{self, CLUSTER_ID};
use crate::util::error::refuse;
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::text;

/// `before` and `after` are the `tls` folder as this render found it, and as it would leave it.
pub fn check(settings: &Settings, before: &Tree, after: &Tree) -> Result<()> {
    let Some(wanted) = &settings.cluster_id else { return Ok(()) };
    let wanted = wanted.trim().to_lowercase();
    let folder = settings.secrets_dir.as_ref().unwrap_or(&settings.asset_dir).display();
    let cure =
        format!("put that cluster's secrets in {folder}; for a new cluster, leave cluster-id out");
    // The value is not shown until it is known to be an id, and not a key pasted by mistake.
    if !matches!(hex::decode(&wanted).map(|bytes| bytes.len()), Ok(16 | 32)) {
        refuse!("cluster-id is not 32 or 64 hex digits"; "copy it from {folder}/{}/{CLUSTER_ID}", asset::TLS);
    }
    match pki::cluster_id(before) {
        Err(_) => refuse!("cluster-id is {wanted}, but {folder} holds no cluster's keys"; "{cure}"),
        Ok(found) if found != wanted => {
            refuse!("cluster-id is {wanted}, but {folder} holds the keys of the cluster {found}"; "{cure}")
        }
        Ok(_) => {}
    }
    // The id's file may be new: a cluster that is known by its CA's hash gets it only now.
    let is_made = |file: &&String| *file != CLUSTER_ID && !before.contains_key(*file);
    let made = after.keys().filter(|file| is_cluster_key(file)).filter(is_made);
    if let Some(files) = text::some_of(made.map(|file| format!("{}/{file}", asset::TLS))) {
        refuse!("{folder} lacks keys of the cluster {wanted}: {files}"; "{cure}");
    }
    if pki::cluster_id(after)? != wanted {
        refuse!(
            "with another CA, these assets would no longer belong to the cluster {wanted}, which cluster-id names";
            "change a cluster's CA with `bootkube rotate ca`; for a new cluster, leave cluster-id out"
        );
    }
    Ok(())
}

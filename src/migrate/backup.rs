//! Converts the record in a backup that an earlier release took.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::format_1::StoredSettings;
use crate::config::Endpoint;
use crate::fallback::Specs;
use crate::host::ControlPlane;
use crate::revision::parts::Part;
use crate::util::files::Tree;

/// Gives `record` a complete revision. `tls` and `files` are the backup's folders.
pub fn convert(record: &mut Value, tls: &Tree, files: &Tree) -> Result<()> {
    if record.get("revision").is_none() {
        let specs = Specs::deserialize(&record["specs"])?;
        let settings = StoredSettings::deserialize(&*record)?;
        let mut revision = settings.into_revision(&specs, tls.clone(), files.clone())?;
        let parts = revision.parts()?.into_keys();
        revision.adopted = parts.filter(|name| !Part::of(name).is_of_kubelet()).collect();
        record["revision"] = json!(revision.without_files());
    }
    // Format 2 wrote no endpoint on a host that was still of format 1.
    if record["revision"]["endpoint"].is_null() {
        let ControlPlane { port, .. } =
            Deserialize::deserialize(&record["revision"]["control_plane"])?;
        record["revision"]["endpoint"] = json!(Endpoint::local(port).to_string());
    }
    Ok(())
}

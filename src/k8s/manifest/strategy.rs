//! A workload's change from rolling updates to another strategy.
//!
//! The API fills in `rollingUpdate` by default. Nobody owns that field, so server-side apply leaves it,
//! and then refuses it beside the new type.

use serde_json::Value;

use super::Manifest;

/// The field of `spec` in which the manifest asks for a strategy other than rolling updates.
pub fn other_than_rolling(manifest: &Manifest) -> Option<&'static str> {
    let is_other = |strategy: &Value| {
        strategy["type"].as_str().is_some_and(|name| name != "RollingUpdate")
            && strategy["rollingUpdate"].is_null()
    };
    let mut fields = ["strategy", "updateStrategy"].into_iter();
    fields.find(|&field| manifest.group() == "apps" && is_other(&manifest.object["spec"][field]))
}

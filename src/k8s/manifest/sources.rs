//! Recognises the input files of kustomize and Helm, which are not manifests.

use anyhow::Result;
use serde_json::Value;

use crate::util::error::refuse;

/// Skipping such a file would be wrong: the manifests beside it would be applied without its changes.
pub fn refuse_source(file: &str, documents: &[Value]) -> Result<()> {
    let Some(first) = documents.first() else { return Ok(()) };
    // Flux has a Kustomization that is an object like any other.
    let is_of_kustomize =
        first["apiVersion"].as_str().is_none_or(|api| api.starts_with("kustomize.config.k8s.io/"));
    match file.rsplit('/').next() {
        Some("kustomization.yaml" | "kustomization.yml") if is_of_kustomize => refuse!(
            "it is input for kustomize, which bootkube does not run";
            "move it and the files that it names to a folder DIR outside the assets, and run in the assets: kubectl kustomize DIR > manifests/NAME.yaml"
        ),
        Some("Chart.yaml") if first["kind"].is_null() => refuse!(
            "it is part of a Helm chart";
            "move the chart out of the assets, and name it under `charts` in the --config file"
        ),
        _ => Ok(()),
    }
}

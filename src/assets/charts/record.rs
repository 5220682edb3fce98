//! Helm's record of a release: the Secret by which Helm recognises a release as its own.

use std::io::{Read, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::hook::Hook;
use super::{ORIGIN, Release, path};
use crate::k8s::manifest::Manifest;
use crate::util::error::refuse;
use crate::util::{text, yaml};

const SECRET_LIMIT: usize = 1 << 20;
/// An annotation on a record's Secret: the [`Release::digest`] of the assets that were applied.
pub const APPLIED: &str = "bootkube.io/applied";
/// A label of the records of a release that bootkube has installed.
pub const INSTALLED: &str = "bootkube.io/installed";
/// The end of the description of each Helm revision that bootkube makes.
pub const BY_US: &str = "by bootkube";

pub fn secret(release: &Release, now: SystemTime) -> Result<Manifest> {
    let name = &release.name;
    let encoded = encode(&record(release, now)?)?;
    if encoded.len() > SECRET_LIMIT {
        refuse!(
            "release {name} is too large for Helm: its record takes {} KiB, and a Secret holds {} KiB",
            encoded.len().div_ceil(1024), SECRET_LIMIT / 1024;
            "list the files that it does not need in the chart's .helmignore, or split the chart"
        );
    }
    let created = now.duration_since(UNIX_EPOCH)?.as_secs().to_string();
    let object = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "helm.sh/release.v1",
        "metadata": {
            "name": format!("sh.helm.release.v1.{name}.v1"),
            "namespace": release.namespace(),
            "labels": {"owner": "helm", "name": name, "status": "deployed", "version": "1", "createdAt": created, INSTALLED: "true"},
            "annotations": {APPLIED: release.digest()},
        },
        "data": {"release": BASE64_STANDARD.encode(encoded)},
    });
    Ok(Manifest { file: path(name, ORIGIN), object })
}

pub fn encode(record: &Value) -> Result<String> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::best());
    gzip.write_all(record.to_string().as_bytes())?;
    Ok(BASE64_STANDARD.encode(gzip.finish()?))
}

pub fn decode(encoded: &[u8]) -> Result<Value> {
    let mut json = Vec::new();
    GzDecoder::new(&BASE64_STANDARD.decode(encoded)?[..]).take(100 << 20).read_to_end(&mut json)?;
    serde_json::from_slice(&json).ok().context("it is not JSON")
}

/// The chart's version and the values that Helm was given.
pub fn inputs_of(record: &Value) -> (String, Value) {
    let version = record["chart"]["metadata"]["version"].as_str().unwrap_or_default();
    let values = record["config"].as_object().cloned().unwrap_or_default();
    (version.into(), values.into())
}

pub fn has_output_of(record: &Value, release: &Release) -> Result<bool> {
    let recorded = release.read(record["manifest"].as_str().unwrap_or_default())?;
    Ok(recorded == release.read(&without_hooks(&release.origin.output)?)?)
}

/// Selects the records of all revisions, since Helm prunes the oldest.
pub fn selector(release: &str) -> String {
    format!("owner=helm,name={release}")
}

/// Whether a live object has what [`marked`] adds.
pub fn is_marked(release: &Release, live: &Value) -> bool {
    let annotations = &live["metadata"]["annotations"];
    annotations["meta.helm.sh/release-name"] == release.name
        && annotations["meta.helm.sh/release-namespace"] == release.namespace()
}

/// Adds the label and annotations without which Helm refuses to touch an object.
pub fn marked(release: &Release, manifest: &Manifest) -> Manifest {
    let marks = json!({"metadata": {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {
            "meta.helm.sh/release-name": release.name,
            "meta.helm.sh/release-namespace": release.namespace(),
        },
    }});
    let mut marked = manifest.clone();
    json_patch::merge(&mut marked.object, &marks);
    marked
}

fn record(release: &Release, now: SystemTime) -> Result<Value> {
    let origin = &release.origin;
    let now = text::date(now);
    let hooks = release.hooks.iter().map(Hook).map(hook).collect::<Result<Vec<_>>>()?;
    Ok(json!({
        "name": release.name,
        "namespace": origin.namespace,
        "version": 1,
        "info": {"first_deployed": now, "last_deployed": now, "status": "deployed", "description": format!("Installed {BY_US}")},
        "chart": origin.chart,
        "config": origin.values,
        "manifest": without_hooks(&origin.output)?,
        "hooks": hooks,
        // Helm 4 then upgrades as Helm 3 does. Server-side, it would strip a network's pods of their
        // overrides, and stop at a conflict with any operator that has written to its resources.
        "apply_method": "csa",
    }))
}

fn hook(hook: Hook) -> Result<Value> {
    Ok(json!({
        "name": hook.0.name(),
        "kind": hook.0.kind(),
        "path": hook.0.file,
        "manifest": yaml::to_string(&hook.0.object)?,
        "events": hook.events(),
        "weight": hook.weight(),
        "delete_policies": hook.delete_policies(),
    }))
}

/// Helm's own text is kept, so that a diff against the next revision shows only what changed.
fn without_hooks(output: &str) -> Result<String> {
    let mut manifest = String::new();
    for document in output.strip_prefix("---\n").unwrap_or(output).split("\n---\n") {
        if !yaml::generated_documents(document.as_bytes())?.iter().any(Hook::is_hook) {
            manifest += &format!("---\n{document}\n");
        }
    }
    Ok(manifest)
}

//! Applies the config file's patches to the rendered files.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;

use super::merge;
use crate::assets::charts;
use crate::config::Patch;
use crate::k8s::manifest::Manifest;
use crate::util::error::{Hint, nearest, problem, refuse};
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::{text, yaml};

const FOLDERS: [&str; 5] =
    [asset::MANIFESTS, asset::STATIC_MANIFESTS, asset::FILES, "kubelet", charts::FOLDER];

/// A file that no patch matches keeps its bytes, comments and all.
pub fn apply(tree: &mut Tree, patches: &[Patch]) -> Result<()> {
    if patches.is_empty() {
        return Ok(());
    }
    let mut files = BTreeMap::new();
    for (path, bytes) in tree.iter().filter(|(path, _)| is_patchable(path)) {
        let of_file = |object| Manifest { file: path.clone(), object };
        let documents = yaml::documents(bytes).with_context(|| path.clone())?;
        files.insert(path.clone(), documents.into_iter().map(of_file).collect::<Vec<_>>());
    }
    let rendered = files.clone();
    for (number, patch) in (1..).zip(patches) {
        let documents = files.values_mut().flatten().filter(|doc| !doc.object.is_null());
        apply_one(patch, documents.collect()).with_context(|| format!("patch {number}"))?;
    }
    files.retain(|path, documents| rendered.get(path) != Some(documents));
    for (path, documents) in files {
        let left: Vec<_> =
            documents.iter().map(|doc| &doc.object).filter(|object| !object.is_null()).collect();
        // A release's files stay even if empty, as reading it back needs all of them.
        if left.is_empty() && !path.starts_with(charts::FOLDER) {
            tree.remove(&path);
        } else {
            tree.insert(path, yaml::to_documents(left)?.into());
        }
    }
    Ok(())
}

fn is_patchable(path: &str) -> bool {
    path.ends_with(".yaml") && path.split('/').next().is_some_and(|top| FOLDERS.contains(&top))
}

fn apply_one(patch: &Patch, documents: Vec<&mut Manifest>) -> Result<()> {
    let (targets, others): (Vec<_>, Vec<_>) = documents.into_iter().partition(|doc| {
        doc.kind() == patch.kind
            && doc.name() == patch.name.as_deref().unwrap_or_default()
            && patch.namespace.as_ref().is_none_or(|namespace| doc.namespace() == namespace)
    });
    if targets.is_empty() {
        return Err(no_match(patch, &others));
    }
    // Kustomize users give a patch as a block of text.
    let change = match &patch.patch {
        Value::String(text) => yaml::parse(text.as_bytes())?,
        change => change.clone(),
    };
    for target in targets {
        let described = format!("it cannot be applied to {target}");
        change_one(target, &change).context(described)?;
    }
    Ok(())
}

fn change_one(target: &mut Manifest, change: &Value) -> Result<()> {
    match change {
        _ if merge::deletes(change) => target.object = Value::Null,
        Value::Object(_) if target.is_built_in() => merge::strategic(&mut target.object, change)?,
        Value::Object(_) => json_patch::merge(&mut target.object, change),
        Value::Array(_) => {
            // serde's message could quote a secret value.
            let Ok(json_patch::Patch(operations)) = serde_json::from_value(change.clone()) else {
                refuse!("the list is no JSON patch"; "write each item like {{op: add, path: /metadata/labels/team, value: a}}");
            };
            json_patch::patch(&mut target.object, &operations).hint(format_args!(
                "compare the path with {}; a / in a key is written ~1",
                target.file
            ))?;
        }
        _ => {
            refuse!("`patch` is neither a mapping nor a list"; "give a mapping to merge, or a list of JSON patch operations")
        }
    }
    check_containers(target)
}

/// Catches a misspelt container name, which a merge takes for a new container.
fn check_containers(target: &Manifest) -> Result<()> {
    let containers = target.pod_spec().and_then(|pod| pod["containers"].as_array());
    let (whole, partial): (Vec<_>, Vec<_>) =
        containers.into_iter().flatten().partition(|container| container["image"].is_string());
    match partial.first() {
        Some(container) => refuse!(
            "container {} would have no image", container["name"];
            "give it one, or name a container that is there: {}", text::join(whole.iter().map(|other| &other["name"]), ", ")
        ),
        None => Ok(()),
    }
}

fn no_match(patch: &Patch, documents: &[&mut Manifest]) -> anyhow::Error {
    let kind = &patch.kind;
    let name = patch.name.as_deref().unwrap_or_default();
    let of_kind = || documents.iter().filter(|doc| doc.kind() == kind);
    match nearest(name, of_kind().map(|doc| doc.name())) {
        None => problem!(
            "nothing of the kind {kind} is rendered";
            "did you mean {}? Files of your own in the assets are not patched",
            nearest(kind, documents.iter().map(|doc| doc.kind())).unwrap_or_default()
        ),
        Some("") => problem!("{kind} has no name or namespace"; "give only `kind` and `patch`"),
        Some(_) if name.is_empty() => {
            problem!("it names no {kind}"; "give `name`, one of: {}", text::join(of_kind().map(|doc| doc.name()), ", "))
        }
        Some(found) if found == name => problem!(
            "{kind} {name} is not in the namespace {}", patch.namespace.as_deref().unwrap_or_default();
            "correct `namespace`, or leave it out"
        ),
        Some(other) => problem!("no {kind} {name} is rendered"; "did you mean {other}?"),
    }
}

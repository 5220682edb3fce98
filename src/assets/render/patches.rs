//! Applies the config file's patches to the rendered files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use json_patch::PatchOperation;
use json_patch::jsonptr::{Pointer, Token};
use serde_json::Value;

use super::merge;
use crate::assets::charts;
use crate::config::{Patch, Settings};
use crate::k8s::manifest::Manifest;
use crate::util::error::{problem, refuse};
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::{text, yaml};

const FOLDERS: [&str; 5] =
    [asset::MANIFESTS, asset::STATIC_MANIFESTS, asset::FILES, "kubelet", charts::FOLDER];

/// What one patch did to one object.
pub struct Patched {
    /// Which of the config's `patches` it is.
    pub index: usize,
    pub change: Value,
    pub before: Value,
    pub after: Manifest,
}

/// A file that no patch matches keeps its bytes, comments and all.
pub fn apply(tree: &mut Tree, settings: &Settings) -> Result<Vec<Patched>> {
    let mut patched = Vec::new();
    if settings.patches.is_empty() {
        return Ok(patched);
    }
    let mut files = BTreeMap::new();
    for (path, bytes) in tree.iter().filter(|(path, _)| is_patchable(path)) {
        let of_file = |object| Manifest { file: path.clone(), object };
        let documents = yaml::documents(bytes).with_context(|| path.clone())?;
        files.insert(path.clone(), documents.into_iter().map(of_file).collect::<Vec<_>>());
    }
    let rendered = files.clone();
    for index in 0..settings.patches.len() {
        let documents = files.values_mut().flatten().filter(|doc| !doc.object.is_null());
        patched.extend(apply_one(settings, index, documents.collect())?);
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
    Ok(patched)
}

/// The place in the config file of what is at `path` in a patch.
pub fn place(settings: &Settings, index: usize, path: &[String]) -> String {
    let start = ["patches".into(), index.to_string(), "patch".into()];
    let place = settings.source.place(&[&start, path].concat());
    place.unwrap_or_else(|| format!("patch {}", index + 1))
}

fn is_patchable(path: &str) -> bool {
    path.ends_with(".yaml") && path.split('/').next().is_some_and(|top| FOLDERS.contains(&top))
}

fn apply_one(
    settings: &Settings,
    index: usize,
    documents: Vec<&mut Manifest>,
) -> Result<Vec<Patched>> {
    let patch = &settings.patches[index];
    let label = format!("patch {}", index + 1);
    let (targets, others): (Vec<_>, Vec<_>) = documents.into_iter().partition(|doc| {
        doc.kind() == patch.kind
            && doc.name() == patch.name.as_deref().unwrap_or_default()
            && patch.namespace.as_ref().is_none_or(|namespace| doc.namespace() == namespace)
    });
    if targets.is_empty() {
        let place = settings.source.place(&["patches".into(), index.to_string()]);
        return Err(
            no_match(patch, &others).context(text::join(place.iter().chain([&label]), ": "))
        );
    }
    let failure = |path: &[String]| {
        let target = format!("{} {}", patch.kind, patch.name.as_deref().unwrap_or_default());
        format!(
            "{}: {label} cannot be applied to {}",
            place(settings, index, path),
            target.trim_end()
        )
    };
    // Kustomize users give a patch as a block of text.
    let change = match &patch.patch {
        Value::String(text) => yaml::parse(text.as_bytes())
            .with_context(|| format!("{}: in the text of {label}", place(settings, index, &[])))?,
        change => change.clone(),
    };
    let mut patched = Vec::new();
    for target in targets {
        let before = target.object.clone();
        match &change {
            Value::Array(operations) => {
                for (step, operation) in operations.iter().enumerate() {
                    operate(&mut target.object, operation)
                        .with_context(|| failure(&[step.to_string()]))?;
                }
            }
            _ => merge_into(target, &change).with_context(|| failure(&[]))?,
        }
        check_containers(target).with_context(|| failure(&[]))?;
        patched.push(Patched { index, change: change.clone(), before, after: target.clone() });
    }
    Ok(patched)
}

fn merge_into(target: &mut Manifest, change: &Value) -> Result<()> {
    match change {
        _ if merge::deletes(change) => target.object = Value::Null,
        Value::Object(_) if target.is_built_in() => merge::strategic(&mut target.object, change)?,
        Value::Object(_) => json_patch::merge(&mut target.object, change),
        _ => {
            refuse!("`patch` is neither a mapping nor a list"; "give a mapping to merge, or a list of JSON patch operations")
        }
    }
    Ok(())
}

/// Carries out one operation of a JSON patch.
fn operate(object: &mut Value, operation: &Value) -> Result<()> {
    // serde's message could quote a secret value.
    let Ok(operation) = serde_json::from_value::<PatchOperation>(operation.clone()) else {
        refuse!("the list is no JSON patch"; "write each item like {{op: add, path: /metadata/labels/team, value: a}}");
    };
    let Err(error) = json_patch::patch(object, std::slice::from_ref(&operation)) else {
        return Ok(());
    };
    let from = match &operation {
        PatchOperation::Move(moved) => lack(object, &moved.from),
        PatchOperation::Copy(copied) => lack(object, &copied.from),
        _ => None,
    };
    Err(from.or_else(|| lack(object, operation.path())).unwrap_or_else(
        || problem!("at {}, {}", operation.path(), error.kind; "correct that operation"),
    ))
}

/// The first step of `path` that `object` lacks, with what it has there.
fn lack(object: &Value, path: &Pointer) -> Option<anyhow::Error> {
    let mut reached = String::new();
    for step in path.tokens() {
        let parent = object.pointer(&reached)?;
        reached += &format!("/{}", step.encoded());
        let hint = match parent {
            _ if object.pointer(&reached).is_some() => continue,
            Value::Object(fields) => {
                match text::likely_meant(&step.decoded(), fields.keys().map(String::as_str)) {
                    Some(key) => format!("did you mean `{}`?", Token::new(key).encoded()),
                    None => format!(
                        "add it first, or name a key that is there: {}; a / in a key is written ~1",
                        text::some_of(fields.keys()).unwrap_or_else(|| "none".into())
                    ),
                }
            }
            Value::Array(items) => {
                format!("give a number below {}, or - to add an item", items.len())
            }
            _ => "shorten the path: it leads through a plain value".into(),
        };
        return Some(problem!("there is no {reached}"; "{hint}"));
    }
    None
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
    let of_kind = documents.iter().filter(|doc| doc.kind() == kind);
    let names: BTreeSet<_> = of_kind.map(|doc| doc.name()).collect();
    let offer = |key: &str, word: &str, choices: &BTreeSet<&str>| match text::likely_meant(
        word,
        choices.iter().copied(),
    ) {
        Some(choice) => format!("did you mean {choice}?"),
        None => format!("give `{key}`, one of: {}.", text::join(choices, ", ")),
    };
    if names.is_empty() {
        let kinds = documents.iter().map(|doc| doc.kind()).collect();
        problem!(
            "nothing of the kind {kind} is rendered";
            "{} Files of your own in the assets are not patched", offer("kind", kind, &kinds)
        )
    } else if names.contains("") {
        problem!("{kind} has no name or namespace"; "give only `kind` and `patch`")
    } else if name.is_empty() {
        problem!("it names no {kind}"; "{}", offer("name", name, &names))
    } else if names.contains(name) {
        problem!(
            "{kind} {name} is not in the namespace {}", patch.namespace.as_deref().unwrap_or_default();
            "correct `namespace`, or leave it out"
        )
    } else {
        problem!("no {kind} {name} is rendered"; "{}", offer("name", name, &names))
    }
}

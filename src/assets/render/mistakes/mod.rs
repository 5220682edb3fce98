//! Catches the unknown fields, wrong types and unknown flags in what the user wrote, with no cluster.

mod fields;
mod flags;
mod programs;
mod table;

use anyhow::{Context, Result};
use json_patch::jsonptr::Pointer;
use serde_json::{Value, json};

use self::fields::{Misfit, misfits, parts};
use self::programs::ProgramBuild;
use self::table::{FIELDS, Known};
use super::own;
use super::patches::{self, Patched};
use crate::config::flags::API_SERVER;
use crate::config::{Cluster, Settings, SourceFile};
use crate::k8s::manifest::Manifest;
use crate::util::error::{Problems, problem};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::{say, yaml};

/// The kinds that are checked under `files`, where anything else may be a template or a stranger's format.
const CONFIG_KINDS: [&str; 3] = ["AuthenticationConfiguration", "KubeletConfiguration", "Policy"];
/// The API server reads the files of these names, so they must be YAML.
const REPLACEMENTS: [&str; 2] = ["audit-policy.yaml", "authentication.yaml"];

#[derive(PartialEq)]
struct Mistake {
    place: String,
    cause: String,
    hint: String,
    /// Why the table may be wrong, which makes this a warning.
    doubt: Option<String>,
}

impl Mistake {
    fn of_field(place: String, misfit: Misfit, known: &Known) -> Self {
        Self { place, cause: misfit.cause, hint: misfit.hint, doubt: known.doubt.clone() }
    }
}

/// `tree` is what was rendered and patched, and `own` has the user's own files.
pub fn check(cluster: &Cluster, tree: &Tree, patched: &[Patched], own: &Tree) -> Result<()> {
    let settings = &cluster.settings;
    let own_files = files::subtree(own, asset::FILES);
    let mut mistakes = flags::mistakes(cluster, tree, patched);
    if !patched.is_empty() || !own_files.is_empty() || !settings.pools.is_empty() {
        let known = ProgramBuild::of(cluster, tree, API_SERVER).known_by(&FIELDS);
        mistakes.extend(patched.iter().flat_map(|patch| in_patch(&known, settings, patch)));
        mistakes.extend(in_pools(&known, settings));
        for (name, bytes) in &own_files {
            let file = SourceFile::new(&own::original(settings, name), bytes);
            mistakes.extend(in_file(&known, name, &file)?);
        }
    }

    let mut problems = Problems::default();
    for (number, mistake) in mistakes.iter().enumerate() {
        let Mistake { place, cause, hint, doubt } = mistake;
        match doubt {
            // One patch may match an object in each of several namespaces.
            _ if mistakes[..number].contains(mistake) => {}
            Some(doubt) => {
                say::warning(format_args!("{place}: {cause}; {hint} (not refused, as {doubt})"))
            }
            None => problems.0.push(problem!("{place}: {cause}"; "{hint}")),
        }
    }
    problems.finish()
}

/// Checks the patch rather than its result, so that each mistake has a line and a chart's own are not blamed on it.
fn in_patch(known: &Known, settings: &Settings, patch: &Patched) -> Vec<Mistake> {
    let Patched { index, change, before, after } = patch;
    let mut found = match change {
        Value::Array(_) => parts(change)
            .flat_map(|(number, operation)| in_operation(known, after, number, operation))
            .collect(),
        _ => Vec::from_iter(
            misfits(known, after, &[], change)
                .into_iter()
                .map(|misfit| (misfit.path.clone(), misfit)),
        ),
    };
    // A patch may change or remove an unknown field that the object came with.
    found.retain(|(_, misfit)| {
        let is_same = |old: &Misfit| old.is_unknown && old.path.last() == misfit.path.last();
        !misfit.is_unknown
            || before["apiVersion"] != after.api_version()
            || !misfits(known, after, &[], before).iter().any(is_same)
    });
    let placed =
        found.into_iter().map(|(path, misfit)| (patches::place(settings, *index, &path), misfit));
    placed.map(|(place, misfit)| Mistake::of_field(place, misfit, known)).collect()
}

fn in_pools(known: &Known, settings: &Settings) -> Vec<Mistake> {
    let object =
        json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"});
    let kubelet = Manifest { file: asset::KUBELET_CONFIG.into(), object };
    let mut mistakes = Vec::new();
    for (name, pool) in &settings.pools {
        for misfit in misfits(known, &kubelet, &[], &pool.kubelet.clone().into()) {
            let start = ["pools".into(), name.clone(), "kubelet".into()];
            let place = settings.source.place(&[&start, &misfit.path[..]].concat());
            mistakes.push(Mistake::of_field(
                place.unwrap_or(format!("pool {name}")),
                misfit,
                known,
            ));
        }
    }
    mistakes
}

/// The misfits of one operation of a JSON patch, each with its path in the patch.
fn in_operation(
    known: &Known,
    object: &Manifest,
    number: String,
    operation: &Value,
) -> Vec<(Vec<String>, Misfit)> {
    let pointer = operation["path"].as_str().and_then(|path| Pointer::parse(path).ok());
    let steps = pointer.into_iter().flat_map(Pointer::tokens);
    let path: Vec<_> = steps.map(|step| step.decoded().into_owned()).collect();
    let found = misfits(known, object, &path, &operation["value"]).into_iter();
    let in_patch = |misfit: &Misfit| match misfit.path.get(path.len()..) {
        Some(rest) if !rest.is_empty() || !misfit.is_unknown => {
            [&[number.clone(), "value".into()], rest].concat()
        }
        _ => vec![number.clone(), "path".into()],
    };
    found.map(|misfit| (in_patch(&misfit), misfit)).collect()
}

fn in_file(known: &Known, name: &str, file: &SourceFile) -> Result<Vec<Mistake>> {
    let documents = || yaml::generated_documents(file.text().as_bytes());
    let documents = if REPLACEMENTS.contains(&name) {
        documents().with_context(|| file.name.clone())?
    } else if CONFIG_KINDS.iter().any(|kind| file.text().contains(kind)) {
        documents().unwrap_or_default()
    } else {
        Vec::new()
    };
    let mut mistakes = Vec::new();
    let filled = documents.into_iter().filter(|document| parts(document).next().is_some());
    for (number, object) in filled.enumerate() {
        let document = Manifest { file: name.to_owned(), object };
        if CONFIG_KINDS.contains(&document.kind()) {
            for misfit in misfits(known, &document, &[], &document.object) {
                let place = file.place_in_document(number, &misfit.path);
                mistakes.push(Mistake::of_field(place.unwrap_or(file.name.clone()), misfit, known));
            }
        }
    }
    Ok(mistakes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_is_not_blamed_for_an_unknown_field_that_its_object_came_with() {
        let before = json!({"apiVersion": "v1", "kind": "Service", "spec": {"ofChart": 1}});
        let count = |change| {
            let after = Manifest { file: String::new(), object: before.clone() };
            let patch = Patched { index: 0, change, before: before.clone(), after };
            in_patch(&FIELDS.of([1, 34]), &Settings::default(), &patch).len()
        };
        assert_eq!(count(json!({"spec": {"ofChart": null}})), 0);
        assert_eq!(count(json!([{"op": "remove", "path": "/spec/ofChart"}])), 0);
        assert_eq!(count(json!({"spec": {"ofUser": null}})), 1);
    }
}

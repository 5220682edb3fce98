//! Reads kubeconfig files as kubectl does.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kube::config::Kubeconfig;
use serde_json::{Map, Value};

use crate::util::error::{Hint, problem, refuse};
use crate::util::{files, yaml};

const CURE: &str = "give a file such as assets/auth/kubeconfig";
/// The fields of a cluster or a user that name a file.
const PATHS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

/// The file is opened only once, so it may be a pipe.
pub fn read(path: &Path) -> Result<Kubeconfig> {
    let documents = yaml::documents(&files::read(path).hint(CURE)?)
        .with_context(|| path.display().to_string())?;
    let folder = std::path::absolute(files::folder_of(path))?;
    let parse = |mut document: Value| {
        normalise(&mut document, &folder);
        // The error itself would quote the value, which may be a key.
        serde_path_to_error::deserialize(document).map_err(|error| {
            let place = match error.path().iter().next() {
                Some(_) => format!(": check {}", error.path()),
                None => String::new(),
            };
            problem!("{} is not a kubeconfig{place}", path.display(); "{CURE}")
        })
    };
    merge(documents.into_iter().map(parse))
}

/// If two entries have the same name, the first wins.
pub fn merge(mut parts: impl Iterator<Item = Result<Kubeconfig>>) -> Result<Kubeconfig> {
    parts.try_fold(Kubeconfig::default(), |merged, part| merged.merge(part?).hint(CURE))
}

/// The files that `KUBECONFIG` lists and that are there, or else ~/.kube/config.
pub fn default_paths() -> Result<Vec<PathBuf>> {
    // Without the variable, `home_dir` would ask NSS, which crashes a static binary.
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    let paths = listed().unwrap_or_else(|| home.join(".kube/config").into());
    let is_present = |path: &PathBuf| path.exists() && !path.is_dir();
    let present: Vec<_> = std::env::split_paths(&paths).filter(is_present).collect();
    if present.is_empty() {
        refuse!("there is no kubeconfig at {}", paths.display(); "give one with --kubeconfig, such as assets/auth/kubeconfig");
    }
    Ok(present)
}

pub fn listed() -> Option<std::ffi::OsString> {
    std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty())
}

/// Normalises what kubectl accepts but the kube crate would refuse or read differently.
fn normalise(document: &mut Value, folder: &Path) {
    let Some(document) = document.as_object_mut() else { return };
    drop_empty(document);
    for context in entries(document, "contexts", "context") {
        drop_empty(context);
        context.entry("cluster").or_insert("".into());
    }
    for (list, kind) in [("clusters", "cluster"), ("users", "user")] {
        for entry in entries(document, list, kind) {
            drop_empty(entry);
            entry.iter_mut().for_each(|(field, value)| normalise_field(field, value, folder));
        }
    }
}

fn normalise_field(field: &str, value: &mut Value, folder: &Path) {
    match value {
        // `base64` wraps its lines.
        Value::String(data) if field.ends_with("-data") => data.retain(|c| !c.is_whitespace()),
        Value::String(path) if PATHS.contains(&field) => {
            *path = folder.join(&path).display().to_string();
        }
        Value::Object(plugin) if field == "exec" => {
            drop_empty(plugin);
            // A bare name is looked for in PATH.
            if let Some(Value::String(command)) = plugin.get_mut("command")
                && command.contains('/')
            {
                *command = folder.join(&command).display().to_string();
            }
        }
        Value::Object(provider) if field == "auth-provider" => drop_empty(provider),
        _ => {}
    }
}

fn entries<'a>(
    document: &'a mut Map<String, Value>,
    list: &str,
    kind: &'a str,
) -> impl Iterator<Item = &'a mut Map<String, Value>> {
    let named = document.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
    named.filter_map(move |entry| entry.get_mut(kind)?.as_object_mut())
}

/// kubectl treats an empty field as unset, and writes some fields that way.
fn drop_empty(fields: &mut Map<String, Value>) {
    fields.retain(|_, value| !value.is_null() && value != "");
}

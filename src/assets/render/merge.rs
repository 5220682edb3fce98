//! Kubernetes' strategic merge: a JSON merge in which some lists merge item by item.

use anyhow::Result;
use serde_json::{Value, json};

use crate::util::error::refuse;

pub const DIRECTIVE: &str = "$patch";

pub fn strategic(target: &mut Value, patch: &Value) -> Result<()> {
    merge(target, patch, "")
}

/// The key that tells the items of a list apart. A list that has none is replaced whole.
fn merge_key(field: &str, items: &[Value]) -> Option<&'static str> {
    match field {
        "containers" | "initContainers" | "env" | "volumes" | "imagePullSecrets" | "secrets"
        | "resourceClaims" | "schedulingGates" | "webhooks" | "matchConditions" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        "volumeDevices" => Some("devicePath"),
        "hostAliases" => Some("ip"),
        "topologySpreadConstraints" => Some("topologyKey"),
        "ownerReferences" => Some("uid"),
        "ports" if items.iter().any(|port| port.get("containerPort").is_some()) => {
            Some("containerPort")
        }
        "ports" => Some("port"),
        _ => None,
    }
}

fn merge(target: &mut Value, patch: &Value, field: &str) -> Result<()> {
    match (&mut *target, patch) {
        (Value::Object(fields), Value::Object(changes)) => {
            if directive(patch)? == Some("replace") {
                fields.clear();
            }
            for (key, change) in changes.iter().filter(|(key, _)| *key != DIRECTIVE) {
                if key.starts_with('$') {
                    refuse!("the directive {key} is not supported"; "use `{DIRECTIVE}: replace`, or a JSON patch");
                } else if change.is_null() || directive(change)? == Some("delete") {
                    fields.shift_remove(key);
                } else {
                    merge(fields.entry(key).or_insert(Value::Null), change, key)?;
                }
            }
        }
        (Value::Array(items), Value::Array(changes)) => match merge_key(field, changes) {
            Some(key) => merge_items(items, changes, field, key)?,
            None if field == "finalizers" => {
                items.retain(|item| !changes.contains(item));
                items.extend_from_slice(changes);
            }
            None => *items = changes.iter().filter(|item| !is_marker(item)).cloned().collect(),
        },
        // A new value is merged into an empty one, which strips its directives.
        (_, Value::Object(_) | Value::Array(_)) => {
            *target = if patch.is_object() { json!({}) } else { json!([]) };
            merge(target, patch, field)?;
        }
        _ => *target = patch.clone(),
    }
    Ok(())
}

fn merge_items(items: &mut Vec<Value>, changes: &[Value], field: &str, key: &str) -> Result<()> {
    if changes.iter().any(is_marker) {
        items.clear();
    }
    for change in changes.iter().filter(|item| !is_marker(item)) {
        let Some(identity) = change.get(key) else {
            refuse!("an item of `{field}` has no `{key}`"; "add it: it says which item to change");
        };
        // The protocol counts too, as DNS has port 53 for both TCP and UDP.
        let is_meant = |item: &Value| {
            let protocol = item["protocol"].as_str().unwrap_or("TCP");
            item[key] == *identity && change.get("protocol").is_none_or(|given| given == protocol)
        };
        if directive(change)? == Some("delete") {
            items.retain(|item| !is_meant(item));
        } else if let Some(item) = items.iter_mut().find(|item| is_meant(item)) {
            merge(item, change, "")?;
        } else {
            merge(items.push_mut(Value::Null), change, "")?;
        }
    }
    Ok(())
}

/// Whether `patch` deletes its whole target.
pub fn deletes(patch: &Value) -> bool {
    patch[DIRECTIVE] == "delete"
}

/// Whether `item` is the marker that asks for its list to be replaced.
pub fn is_marker(item: &Value) -> bool {
    *item == json!({DIRECTIVE: "replace"})
}

fn directive(patch: &Value) -> Result<Option<&str>> {
    match patch.get(DIRECTIVE).map(Value::as_str) {
        None => Ok(None),
        Some(known @ Some("replace" | "delete" | "merge")) => Ok(known),
        Some(_) => refuse!("`{DIRECTIVE}` has an unknown value"; "use replace or delete"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_directives_merge_as_in_kubernetes() {
        let cases = [
            ("{a: {b: 1, c: 2}}", "{a: {b: null, d: 3}}", "{a: {c: 2, d: 3}}"),
            ("{command: [a, b]}", "{command: [c]}", "{command: [c]}"),
            ("{finalizers: [a]}", "{finalizers: [b]}", "{finalizers: [a, b]}"),
            ("{a: {b: 1}}", "{a: {$patch: replace, c: 2}}", "{a: {c: 2}}"),
            ("{a: {b: 1}}", "{a: {$patch: delete}}", "{}"),
            ("{}", "{env: [{name: a, value: null}]}", "{env: [{name: a}]}"),
            (
                "{env: [{name: a, value: x}, {name: b}]}",
                "{env: [{name: c}, {name: a, value: z}, {name: b, $patch: delete}]}",
                "{env: [{name: a, value: z}, {name: c}]}",
            ),
            ("{env: [{name: a}]}", "{env: [{$patch: replace}, {name: b}]}", "{env: [{name: b}]}"),
            (
                "{ports: [{port: 53, protocol: UDP}, {port: 53}]}",
                "{ports: [{port: 53, protocol: TCP, name: a}]}",
                "{ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP, name: a}]}",
            ),
        ];
        let read = |text: &str| crate::util::yaml::parse::<Value>(text.as_bytes()).unwrap();
        for (target, patch, expected) in cases {
            let mut target = read(target);
            strategic(&mut target, &read(patch)).unwrap();
            assert_eq!(target, read(expected), "{patch}");
        }
    }
}

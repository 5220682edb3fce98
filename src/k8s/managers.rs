//! Who has set the fields of a live object, by its `managedFields`.

use json_patch::jsonptr::PointerBuf;
use serde_json::{Map, Value};

/// Kubernetes' controllers, which write their bookkeeping into objects that others own. The kubelet and the
/// API server are not listed, as they write to objects that they made themselves.
const CONTROLLERS: [&str; 2] = ["kube-controller-manager", "clusterrole-aggregation-controller"];

/// How the names of people's tools begin. A browser is `Mozilla`, and a client with no name `unknown`.
/// What they write is a hand edit. Any other manager is taken for a controller.
#[rustfmt::skip]
const TOOLS: [&str; 19] = [
    "kubectl", "bootkube", "helm", "k9s", "kubecolor", "dashboard", "headlamp", "lens", "freelens", "node-fetch", "mozilla",
    "curl", "wget", "python", "openapi-generator", "terraform", "hashicorp", "before-first-apply", "unknown",
];

/// A field of a manifest that a controller has taken from us, and set to another value.
#[derive(Debug, PartialEq)]
pub struct TakenField {
    pub pointer: PointerBuf,
    pub live: Value,
    pub manager: String,
    pub is_by_autoscaler: bool,
}

pub fn is_tool(manager: &str) -> bool {
    manager == "oc" || TOOLS.iter().any(|tool| manager.to_lowercase().starts_with(tool))
}

/// The fields of `wanted` that controllers own in `live`, and `manager` does not.
pub fn taken_fields(wanted: &Value, live: &Value, manager: &str) -> Vec<TakenField> {
    let owned = |write: &Value| {
        let mut found = Vec::new();
        find_fields(&write["fieldsV1"], [wanted, live], PointerBuf::new(), &mut found);
        found
    };
    let ours: Vec<_> =
        writes(live).filter(|write| write["manager"] == manager).flat_map(owned).collect();
    let mut taken = Vec::new();
    for write in writes(live).filter(|write| write["subresource"] != "status") {
        let Some(manager) = write["manager"].as_str().filter(|name| !is_tool(name)) else {
            continue;
        };
        for (pointer, live) in owned(write) {
            // An empty mapping is listed like a value, although others may own what it holds now.
            if !ours.iter().any(|(own, _)| own.starts_with(&pointer))
                && wanted.pointer(pointer.as_str()) != Some(&live)
            {
                let is_by_autoscaler = write["subresource"] == "scale";
                taken.push(TakenField { pointer, live, manager: manager.into(), is_by_autoscaler });
            }
        }
    }
    taken
}

/// Finds the fields of the set `fields` that two objects both have: where each is in the first, and its
/// value in the second.
fn find_fields(
    fields: &Value,
    pair: [&Value; 2],
    at: PointerBuf,
    found: &mut Vec<(PointerBuf, Value)>,
) {
    let [wanted, live] = pair;
    let Some(fields) = fields.as_object().filter(|_| !wanted.is_null()) else { return };
    if fields.is_empty() && !live.is_null() && !at.is_root() {
        return found.push((at, live.clone()));
    }
    for (field, inner) in fields {
        if let Some(name) = field.strip_prefix("f:") {
            find_fields(inner, [&wanted[name], &live[name]], at.with_trailing_token(name), found);
        } else if let Some(key) =
            field.strip_prefix("k:").and_then(|key| serde_json::from_str(key).ok())
            && let [Some(first), Some(second)] = pair.map(|list| position(list, &key))
        {
            find_fields(
                inner,
                [&wanted[first], &live[second]],
                at.with_trailing_token(first),
                found,
            );
        }
    }
}

/// A manifest may leave out a part of the key that has a default, such as a port's protocol.
fn position(list: &Value, key: &Map<String, Value>) -> Option<usize> {
    let fits = |item: &Value| {
        key.iter().all(|(name, value)| item.get(name).is_none_or(|own| own == value))
    };
    list.as_array()?.iter().position(fits)
}

pub fn writes(live: &Value) -> impl Iterator<Item = &Value> {
    live["metadata"]["managedFields"].as_array().into_iter().flatten()
}

pub fn is_apply_by(write: &Value, manager: &str) -> bool {
    write["manager"] == manager && write["operation"] == "Apply"
}

pub fn has_applied(live: &Value, manager: &str) -> bool {
    writes(live).any(|write| is_apply_by(write, manager))
}

/// Whether no other manager has set a field, controllers aside.
pub fn is_only_author(live: &Value, manager: &str) -> bool {
    writes(live).all(|write| write["manager"] == manager || is_by_controller(write))
}

/// Any other manager counts as a controller if it wrote only a status or finalizers.
fn is_by_controller(write: &Value) -> bool {
    let has_only = |fields: &Value, name: &str| {
        fields.as_object().is_some_and(|fields| fields.keys().all(|field| field == name))
    };
    let fields = &write["fieldsV1"];
    CONTROLLERS.iter().any(|name| write["manager"] == *name)
        || has_only(fields, "f:status")
        || write["subresource"] == "status"
        || (has_only(fields, "f:metadata") && has_only(&fields["f:metadata"], "f:finalizers"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_is_taken_if_a_controller_alone_owns_it_with_another_value() {
        let port = |name| json!({"port": 1, "name": name});
        let wanted = json!({"spec": {"replicas": 1, "a/b": 1, "same": 1, "limits": {"cpu": 1}, "ports": [{"port": 2}, port("old")]}});
        let taken = |manager: &str, subresource: &str, fields: Value| {
            let ours =
                json!({"manager": "us", "fieldsV1": {"f:spec": {"f:limits": {"f:cpu": {}}}}});
            let theirs = json!({"manager": manager, "subresource": subresource, "fieldsV1": {"f:spec": fields}});
            let spec = json!({"replicas": 3, "a/b": 2, "same": 1, "own": 1, "limits": {"cpu": 2}, "ports": [port("new")]});
            let live = json!({"metadata": {"managedFields": [ours, theirs]}, "spec": spec});
            let all = taken_fields(&wanted, &live, "us").into_iter();
            Vec::from_iter(
                all.map(|it| format!("{} {} {}", it.pointer, it.live, it.is_by_autoscaler)),
            )
        };
        let replicas = json!({"f:replicas": {}});
        assert_eq!(
            taken("kube-controller-manager", "scale", replicas.clone()),
            ["/spec/replicas 3 true"]
        );
        assert_eq!(taken("kubectl", "scale", replicas.clone()), [""; 0]);
        assert_eq!(taken("Mozilla", "", replicas), [""; 0]);
        let in_list = json!({r#"k:{"port":1,"protocol":"TCP"}"#: {".": {}, "f:name": {}}});
        let many =
            json!({"f:a/b": {}, "f:same": {}, "f:own": {}, "f:limits": {}, "f:ports": in_list});
        assert_eq!(
            taken("manager", "", many),
            ["/spec/a~1b 2 false", r#"/spec/ports/1/name "new" false"#]
        );
    }

    #[test]
    fn controllers_are_no_authors_and_everybody_else_is() {
        let labels = json!({"f:metadata": {"f:labels": {}}});
        for (manager, fields, is_alone) in [
            ("us", &labels, true),
            ("kube-controller-manager", &labels, true),
            ("an-operator", &json!({"f:status": {}}), true),
            ("an-operator", &json!({"f:metadata": {"f:finalizers": {}}}), true),
            ("an-operator", &json!({"f:status": {}, "f:spec": {}}), false),
            ("kubelet", &labels, false),
            ("kube-apiserver", &labels, false),
            ("kubectl-edit", &labels, false),
        ] {
            let live =
                json!({"metadata": {"managedFields": [{"manager": manager, "fieldsV1": fields}]}});
            assert_eq!(is_only_author(&live, "us"), is_alone, "{manager} {fields}");
        }
    }
}

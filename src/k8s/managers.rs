//! Who has set the fields of a live object, by its `managedFields`.

use serde_json::Value;

/// Kubernetes' controllers, which write their bookkeeping into objects that others own. The kubelet and the
/// API server are not listed, as they write to objects that they made themselves.
const CONTROLLERS: [&str; 2] = ["kube-controller-manager", "clusterrole-aggregation-controller"];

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

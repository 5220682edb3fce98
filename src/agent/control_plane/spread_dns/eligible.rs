//! Whether the scheduler could put a pod on a node, as far as the Pod and the Node show.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Pod, PodSpec, Taint, Toleration};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube_quantity::ParsedQuantity;

use crate::k8s::node;

/// A `PreferNoSchedule` taint counts too, because it outweighs the pod's preferred anti-affinity.
pub fn admits(node: &Node, pod: &PodSpec) -> bool {
    let spec = node.spec.clone().unwrap_or_default();
    let is_tolerated =
        |taint: &Taint| pod.tolerations.iter().flatten().any(|own| tolerates(own, taint));
    let has_label = |(key, value)| node.labels().get::<String>(key) == Some(value);
    node::is_ready(node)
        && spec.unschedulable != Some(true)
        && spec.taints.iter().flatten().all(is_tolerated)
        && pod.node_selector.iter().flatten().all(has_label)
}

/// Every pod tolerates a sick node for some minutes, which does not make that node a good place.
fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let covers = |field, value: &str| text(field).is_empty() || text(field) == value;
    toleration.toleration_seconds.is_none()
        && covers(&toleration.key, &taint.key)
        && covers(&toleration.effect, &taint.effect)
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

/// `present` are the pods that hold the node's resources now.
pub fn has_room(node: &Node, present: &[Pod], pod: &PodSpec) -> bool {
    let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
    let all = || present.iter().filter_map(|other| other.spec.as_ref()).chain([pod]);
    let suffices = |resource| {
        let requested: f64 = all().map(|spec| request(spec, resource)).sum();
        requested <= amount(allocatable, resource)
    };
    all().count() as f64 <= amount(allocatable, "pods") && suffices("cpu") && suffices("memory")
}

fn request(pod: &PodSpec, resource: &str) -> f64 {
    let needs = pod.containers.iter().filter_map(|container| container.resources.as_ref());
    needs.map(|needs| amount(needs.requests.as_ref(), resource)).sum()
}

/// Cores are counted in thousandths, so that sums are exact.
fn amount(resources: Option<&BTreeMap<String, Quantity>>, resource: &str) -> f64 {
    let parsed = || ParsedQuantity::try_from(resources?.get(resource)?).ok()?.to_bytes_f64();
    let scale = if resource == "cpu" { 1000.0 } else { 1.0 };
    (parsed().unwrap_or_default() * scale).round()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn node(spec: Value, ready: &str, os: &str) -> Node {
        let status = json!({
            "conditions": [{"type": "Ready", "status": ready}],
            "allocatable": {"cpu": "2", "memory": "1048576Ki", "pods": "3"},
        });
        from_value(json!({"metadata": {"labels": {"os": os}}, "spec": spec, "status": status}))
            .unwrap()
    }

    fn requesting(cpu: &str, memory: &str) -> PodSpec {
        let resources = json!({"requests": {"cpu": cpu, "memory": memory}});
        from_value(json!({"containers": [{"name": "a", "resources": resources}]})).unwrap()
    }

    #[test]
    fn a_node_admits_a_pod_unless_it_is_unready_cordoned_tainted_or_not_selected() {
        let pod =
            from_value(json!({"containers": [], "nodeSelector": {"os": "linux"}, "tolerations": [
                {"key": "control-plane", "operator": "Exists", "effect": "NoSchedule"},
                {"key": "team", "value": "dns"},
                {"key": "unreachable", "operator": "Exists", "tolerationSeconds": 300},
            ]}))
            .unwrap();
        let tainted = |key, value, effect| json!({"taints": [{"key": key, "value": value, "effect": effect}]});
        for (spec, is_admitted) in [
            (json!({}), true),
            (tainted("control-plane", "", "NoSchedule"), true),
            (tainted("team", "dns", "NoExecute"), true),
            (tainted("control-plane", "", "NoExecute"), false),
            (tainted("team", "db", "NoSchedule"), false),
            (tainted("slow", "", "PreferNoSchedule"), false),
            (tainted("unreachable", "", "NoExecute"), false),
            (json!({"unschedulable": true}), false),
        ] {
            assert_eq!(admits(&node(spec.clone(), "True", "linux"), &pod), is_admitted, "{spec}");
        }
        assert!(!admits(&node(json!({}), "False", "linux"), &pod));
        assert!(!admits(&node(json!({}), "True", "windows"), &pod));
    }

    #[test]
    fn a_node_has_room_until_its_cores_its_memory_or_its_pods_are_taken() {
        let fits = |count, cpu, memory| {
            let present = Pod { spec: Some(requesting(cpu, memory)), ..Pod::default() };
            let node = node(json!({}), "True", "linux");
            has_room(&node, &vec![present; count], &requesting("50m", "70Mi"))
        };
        assert!(fits(2, "975m", "477Mi"));
        assert!(!fits(2, "976m", "1M") && !fits(1, "0", "1Gi"));
        assert!(!fits(3, "0", "0"));
    }
}

//! `host-network`, `tolerations` and `node-selector`, put on every pod of a release.
//!
//! They are not in Helm's record, so an upgrade leaves them alone, as it would a `kubectl patch`,
//! unless the chart sets the same field.

use serde_json::{Value, json};

use crate::config::ChartSetting;
use crate::k8s::manifest::Manifest;

/// The fields of a pod's spec that the overrides set.
pub const FIELDS: [&str; 3] = ["hostNetwork", "tolerations", "nodeSelector"];

/// Returns the overrides that displace a value of the chart's own, which an upgrade would put back.
pub fn apply(chart: &ChartSetting, manifest: &mut Manifest) -> Vec<&'static str> {
    let mut displacing = Vec::new();
    let Some(pod) = manifest.pod_spec_mut() else { return displacing };
    let differs = |own: &Value, wanted: Value| !own.is_null() && *own != wanted;

    if let Some(wanted) = chart.host_network {
        displacing.extend(differs(&pod["hostNetwork"], wanted.into()).then_some("host-network"));
        json_patch::merge(pod, &json!({"hostNetwork": wanted}));
    }

    let own = pod["tolerations"].as_array().cloned();
    let wanted = chart.tolerations.iter().cloned().map(Value::Object);
    let added: Vec<_> = wanted.filter(|new| !own.iter().flatten().any(|own| own == new)).collect();
    if !added.is_empty() {
        displacing.extend(own.is_some().then_some("tolerations"));
        json_patch::merge(
            pod,
            &json!({"tolerations": ([own.unwrap_or_default(), added].concat())}),
        );
    }

    if !chart.node_selector.is_empty() {
        let mut labels = chart.node_selector.iter();
        let clashes = labels.any(|(key, value)| differs(&pod["nodeSelector"][key], json!(value)));
        displacing.extend(clashes.then_some("node-selector"));
        json_patch::merge(pod, &json!({"nodeSelector": chart.node_selector}));
    }
    displacing
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overridden(api_version: &str, kind: &str, spec: Value) -> (Value, Vec<&'static str>) {
        let chart = json!({"name": "a", "chart": "a", "host-network": true,
            "tolerations": [{"operator": "Exists"}], "node-selector": {"zone": "a"}});
        let object = json!({"apiVersion": api_version, "kind": kind, "spec": spec});
        let mut manifest = Manifest { file: String::new(), object };
        let displacing = apply(&serde_json::from_value(chart).unwrap(), &mut manifest);
        (manifest.object["spec"].take(), displacing)
    }

    #[test]
    fn pods_are_found_in_every_kind_of_workload_and_nowhere_else() {
        let pod = json!({"hostNetwork": true, "tolerations": [{"operator": "Exists"}], "nodeSelector": {"zone": "a"}});
        let template = |pod: &Value| json!({"template": {"spec": pod}});
        let cron = |pod: &Value| json!({"jobTemplate": {"spec": template(pod)}});
        let empty = json!({});
        assert_eq!(overridden("v1", "Pod", json!({})), (pod.clone(), vec![]));
        assert_eq!(overridden("apps/v1", "StatefulSet", template(&empty)).0, template(&pod));
        assert_eq!(overridden("batch/v1", "CronJob", cron(&empty)).0, cron(&pod));
        assert_eq!(overridden("example.com/v1", "Job", template(&empty)).0, template(&empty));
    }

    #[test]
    fn the_charts_own_settings_are_added_to_and_a_clash_is_reported() {
        let own = json!({"hostNetwork": false, "tolerations": [{"key": "a"}], "nodeSelector": {"os": "linux"}});
        let (pod, displacing) = overridden("v1", "Pod", own);
        assert_eq!(pod["tolerations"], json!([{"key": "a"}, {"operator": "Exists"}]));
        assert_eq!(pod["nodeSelector"], json!({"os": "linux", "zone": "a"}));
        assert_eq!(displacing, ["host-network", "tolerations"]);
    }
}

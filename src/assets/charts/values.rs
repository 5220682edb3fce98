//! A release's values: its files and its own, merged, with the cluster's addresses filled in.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::config::{ChartSetting, Cluster, Ranges};
use crate::util::error::{nearest, problem, refuse};
use crate::util::{files, text, yaml};

/// Braces would need quotes in YAML's flow style, and `{{` is taken by charts that call `tpl`.
const OPENING: &str = "$(bootkube.";

pub fn of(chart: &ChartSetting, cluster: &Cluster) -> Result<Value> {
    let mut values = json!({});
    for path in &chart.values_files {
        let bytes = files::read(path).map_err(
            |error| problem!("{error:#}"; "give `values-files` relative to the config file"),
        )?;
        for document in yaml::documents(&bytes).with_context(|| path.display().to_string())? {
            if !document.is_object() {
                refuse!("{} holds no mapping", path.display(); "write values as `key: value`");
            }
            merge(&mut values, document);
        }
    }
    merge(&mut values, chart.values.clone().into());
    fill(&mut values, &references(cluster))?;
    Ok(values)
}

/// Merges as Helm does its `--values`. A null stays, since it is what removes a chart's default.
fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

fn references(cluster: &Cluster) -> Vec<(&'static str, Value)> {
    let pods = &cluster.pods.ranges;
    let services = &cluster.services.ranges;
    let all = |ranges: &Ranges| json!(text::join(ranges.iter(), ","));
    let one = |ranges: &Ranges, ipv4| json!(text::join(ranges.of_family(ipv4), ""));
    vec![
        ("pod-cidr", all(pods)),
        ("pod-cidr-v4", one(pods, true)),
        ("pod-cidr-v6", one(pods, false)),
        ("service-cidr", all(services)),
        ("service-cidr-v4", one(services, true)),
        ("service-cidr-v6", one(services, false)),
        ("api-host", json!(cluster.endpoint.host.to_string())),
        ("api-port", json!(cluster.endpoint.port)),
        ("dns-address", json!(cluster.services.dns())),
        ("cluster-domain", json!(cluster.domain)),
    ]
}

fn fill(value: &mut Value, references: &[(&str, Value)]) -> Result<()> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| fill(item, references))?,
        Value::Object(map) => map.values_mut().try_for_each(|item| fill(item, references))?,
        Value::String(text) if text.contains(OPENING) => *value = expand(text, references)?,
        _ => {}
    }
    Ok(())
}

/// A reference that stands alone keeps its type, so a port is a number.
fn expand(text: &str, references: &[(&str, Value)]) -> Result<Value> {
    let mut text = text.to_owned();
    for (name, value) in references {
        let reference = format!("{OPENING}{name})");
        if text == reference {
            return Ok(value.clone());
        }
        let plain = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        text = text.replace(&reference, &plain);
    }
    if let Some((_, rest)) = text.split_once(OPENING) {
        let name: String =
            rest.chars().take_while(|&c| c.is_ascii_alphanumeric() || "-_".contains(c)).collect();
        let known = nearest(&name, references.iter().map(|(name, _)| *name)).unwrap_or_default();
        refuse!("the values have the unknown reference {OPENING}{name})"; "did you mean {OPENING}{known})?");
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    fn filled(mut values: Value) -> Result<Value> {
        let cluster = Cluster::new(Settings::default(), None)?;
        fill(&mut values, &references(&cluster)).map(|()| values)
    }

    #[test]
    fn references_are_filled_and_other_text_stays() {
        let script = "$(date) ${HOME} {{ .Release.Name }}";
        let values = json!({
            "port": "$(bootkube.api-port)",
            "url": "https://$(bootkube.api-host):$(bootkube.api-port)",
            "pools": [{"v4": "$(bootkube.pod-cidr-v4)", "v6": "$(bootkube.pod-cidr-v6)"}],
            "script": script,
        });
        let expected = json!({
            "port": 6443,
            "url": "https://127.0.0.1:6443",
            "pools": [{"v4": "10.2.0.0/16", "v6": ""}],
            "script": script,
        });
        assert_eq!(filled(values).unwrap(), expected);
    }

    #[test]
    fn a_misspelt_reference_is_refused_with_the_nearest() {
        let error = filled(json!({"a": "$(bootkube.api_port)"})).unwrap_err();
        assert_eq!(crate::util::error::hint_of(&error), Some("did you mean $(bootkube.api-port)?"));
    }

    #[test]
    fn later_values_win_key_by_key_and_a_null_is_kept_for_helm() {
        let mut values = json!({"image": {"name": "a", "tag": 1}, "list": [1, 2], "probe": {}});
        merge(&mut values, json!({"image": {"tag": 2}, "list": [3], "probe": null}));
        assert_eq!(values, json!({"image": {"name": "a", "tag": 2}, "list": [3], "probe": null}));
    }
}

//! What only the config file can ask for: patches and Helm charts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::dns_name;
use crate::util::error::refuse;

/// Helm's limit, which leaves room in the names that it derives.
const MAX_RELEASE_NAME: usize = 53;

/// A change to the rendered objects of one kind and name.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patch {
    /// The kind of an object or of a configuration file, such as DaemonSet or KubeletConfiguration.
    pub kind: String,
    /// Left out for configuration files, which have no name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// A mapping is a strategic-merge patch, and a list is a JSON patch.
    pub patch: Value,
}

/// One Helm release.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct ChartSetting {
    pub name: String,
    pub chart: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repo: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(default = "default_namespace")]
    pub namespace: String,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Map::is_empty")]
    pub values: Map<String, Value>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub values_files: Vec<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_network: Option<bool>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Map<String, Value>>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
}

impl ChartSetting {
    /// Whether `chart` is a folder or an archive, rather than something to download.
    pub fn is_local(&self) -> bool {
        self.repo.is_none() && !self.chart.contains("://")
    }

    pub fn check_all(charts: &[Self]) -> Result<()> {
        for (place, chart) in charts.iter().enumerate() {
            chart.check()?;
            if charts[..place].iter().any(|earlier| earlier.name == chart.name) {
                refuse!("two releases are named {}", chart.name; "rename one: each gets a folder of its name in the assets");
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let name = &self.name;
        let namespace = &self.namespace;
        let is_name = |text: &str| dns_name("", text).is_ok_and(|plain| plain == text);
        if !is_name(name) || name.len() > MAX_RELEASE_NAME {
            refuse!("{name:?} is not a release's name"; "use up to {MAX_RELEASE_NAME} lower-case letters, digits and inner hyphens");
        }
        if !is_name(namespace) || namespace.contains('.') {
            refuse!("the namespace {namespace:?} of release {name} is not a name"; "use up to 63 lower-case letters, digits and inner hyphens");
        }
        let mut urls = self.repo.iter().chain([&self.chart]).flat_map(|text| url::Url::parse(text));
        if urls.any(|url| url.password().is_some()) {
            refuse!(
                "release {name} has a password in a URL, which would end up in the assets and in errors";
                "use `helm registry login`, or `helm pull` the chart and give the .tgz"
            );
        }
        match (&self.repo, &self.version) {
            (Some(_), None) => {
                refuse!("release {name} has a `repo` but no `version`"; "add one, so that every render gets the same chart")
            }
            (None, Some(_)) if self.is_local() => refuse!(
                "release {name} has a `version`, but its chart is taken for a path";
                "add `repo` with the repository's URL, or leave `version` out"
            ),
            _ => Ok(()),
        }
    }
}

fn default_namespace() -> String {
    "default".to_owned()
}

/// A key whose items are all commented out is null.
pub(super) fn or_empty<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

//! One Kubernetes object, and the file that it came from.

mod phase;
pub mod secret;
mod sources;
pub mod strategy;

use std::fmt;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::phase::ApplyPhase;
use crate::util::error::{Hint, problem, refuse};
use crate::util::text::sha256;
use crate::util::yaml;

/// The built-in kinds that live in no namespace, beside those of [`CLUSTER_GROUPS`].
const CLUSTER_KINDS: [&str; 10] = [
    "ClusterRole",
    "ClusterRoleBinding",
    "CSIDriver",
    "IngressClass",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PriorityClass",
    "RuntimeClass",
    "StorageClass",
];
const CLUSTER_GROUPS: [&str; 4] = [
    "admissionregistration.k8s.io",
    "apiextensions.k8s.io",
    "apiregistration.k8s.io",
    "flowcontrol.apiserver.k8s.io",
];
const SERVERS_FIELDS: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Manifest {
    pub file: String,
    /// A mapping with an `apiVersion`, a `kind` and a `metadata.name`.
    pub object: Value,
}

impl Manifest {
    pub fn is_manifest(path: &str) -> bool {
        [".yaml", ".yml", ".json"].iter().any(|suffix| path.to_lowercase().ends_with(suffix))
    }

    /// The objects of a YAML or JSON file.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Vec<Self>> {
        let parse = || {
            let documents = yaml::documents(bytes)?;
            sources::refuse_source(file, &documents)?;
            Self::of(file, documents)
        };
        parse().with_context(|| file.to_owned())
    }

    /// Like [`Self::parse`], for a file that another tool generated.
    pub fn parse_generated(file: &str, bytes: &[u8]) -> Result<Vec<Self>> {
        yaml::generated_documents(bytes)
            .and_then(|documents| Self::of(file, documents))
            .with_context(|| file.to_owned())
    }

    /// Checks documents, and unpacks those that are lists.
    pub fn of(file: &str, documents: Vec<Value>) -> Result<Vec<Self>> {
        let mut manifests = Vec::new();
        for (number, mut object) in (1..).zip(documents) {
            if let Some(items) = take_items(&mut object) {
                manifests.extend(Self::of(file, items)?);
                continue;
            }
            for field in ["/apiVersion", "/kind", "/metadata/name"] {
                if object.pointer(field).and_then(Value::as_str).is_none_or(str::is_empty) {
                    refuse!(
                        "object {number} has no text in {}", field[1..].replace('/', ".");
                        "add it, or move the file elsewhere if it is no Kubernetes object"
                    );
                }
            }
            if !matches!(object["metadata"]["namespace"], Value::Null | Value::String(_)) {
                refuse!("the namespace of object {number} is not text"; "put it in quotes");
            }
            manifests.push(Self { file: file.to_owned(), object });
        }
        Ok(manifests)
    }

    pub fn api_version(&self) -> &str {
        self.object["apiVersion"].as_str().unwrap_or_default()
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        let given = self.object["metadata"]["namespace"].as_str();
        given.filter(|name| !name.is_empty()).unwrap_or("default")
    }

    /// The text at a JSON pointer, unless it is empty.
    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.object.pointer(pointer)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn is(&self, kind: &str, namespace: &str, name: &str) -> bool {
        (self.kind(), self.namespace(), self.name()) == (kind, namespace, name)
    }

    /// Group, kind, namespace and name, which together are unique in a cluster.
    pub fn identity(&self) -> [&str; 4] {
        let namespace = if self.is_cluster_wide() { "" } else { self.namespace() };
        [self.group(), self.kind(), namespace, self.name()]
    }

    /// The same object, with no field but those that name it.
    pub fn name_only(&self) -> Self {
        let mut metadata = json!({"name": self.name()});
        if let Some(namespace) = self.text("/metadata/namespace") {
            metadata["namespace"] = namespace.into();
        }
        let object =
            json!({"apiVersion": self.api_version(), "kind": self.kind(), "metadata": metadata});
        Self { file: self.file.clone(), object }
    }

    /// Drops what the API server had set, if the manifest was exported from a cluster.
    pub fn drop_servers_fields(&mut self) {
        if let Some(metadata) = self.object["metadata"].as_object_mut() {
            metadata.retain(|field, value| value.is_null() || !SERVERS_FIELDS.contains(&&**field));
        }
    }

    /// Whether Kubernetes deletes the object by itself, once it has served its purpose.
    pub fn expires(&self) -> bool {
        match (self.group(), self.kind()) {
            ("batch", "Job") => !self.object["spec"]["ttlSecondsAfterFinished"].is_null(),
            ("certificates.k8s.io", "CertificateSigningRequest")
            | ("" | "events.k8s.io", "Event") => true,
            _ => false,
        }
    }

    /// Its kind and name, as `diff` and the history give them.
    pub fn subject(&self) -> String {
        match self.identity() {
            [_, kind, "", name] => format!("{kind} {name}"),
            [_, kind, namespace, name] => format!("{kind} {namespace}/{name}"),
        }
    }

    /// The same for any order of its keys.
    pub fn checksum(&self) -> String {
        let mut sorted = self.object.clone();
        sorted.sort_all_objects();
        sha256(sorted.to_string())[..16].into()
    }

    /// Whether other objects, or stored data, would be deleted with it.
    pub fn holds_data(&self) -> bool {
        ["Namespace", "CustomResourceDefinition", "PersistentVolumeClaim", "PersistentVolume"]
            .contains(&self.kind())
    }

    /// Sets `namespace` if the object names none. The API ignores it for a cluster-wide custom kind.
    pub fn default_namespace(&mut self, namespace: &str) {
        if self.text("/metadata/namespace").is_none() && !self.is_cluster_wide() {
            json_patch::merge(&mut self.object, &json!({"metadata": {"namespace": namespace}}));
        }
    }

    fn is_cluster_wide(&self) -> bool {
        CLUSTER_GROUPS.contains(&self.group())
            || (self.is_built_in() && CLUSTER_KINDS.contains(&self.kind()))
    }

    /// Whether its group is named like one of Kubernetes' own.
    pub fn is_built_in(&self) -> bool {
        !self.group().contains('.') || self.group().ends_with(".k8s.io")
    }

    /// The group of the kind that a CRD defines.
    pub fn defined_group(&self) -> Option<&str> {
        if self.kind() == "CustomResourceDefinition" { self.text("/spec/group") } else { None }
    }

    /// The spec of a Pod, or of the pods that a workload makes.
    pub fn pod_spec(&self) -> Option<&Value> {
        self.object.pointer(self.pod_spec_pointer()?)
    }

    pub fn pod_spec_mut(&mut self) -> Option<&mut Value> {
        self.object.pointer_mut(self.pod_spec_pointer()?)
    }

    fn pod_spec_pointer(&self) -> Option<&'static str> {
        match (self.group(), self.kind()) {
            ("", "Pod") => Some("/spec"),
            ("batch", "CronJob") => Some("/spec/jobTemplate/spec/template/spec"),
            ("apps" | "batch", _) | ("", "ReplicationController") => Some("/spec/template/spec"),
            _ => None,
        }
    }

    /// The addresses that a Service asks for, as written.
    pub fn cluster_ips(&self) -> impl Iterator<Item = &str> {
        let pointers = ["/spec/clusterIP", "/spec/clusterIPs/0", "/spec/clusterIPs/1"];
        let is_service = (self.group(), self.kind()) == ("", "Service");
        pointers
            .into_iter()
            .filter(move |_| is_service)
            .filter_map(|at| self.text(at))
            .filter(|&ip| ip != "None")
    }

    /// The part at a JSON pointer, as its Kubernetes type.
    pub fn typed<T: DeserializeOwned>(&self, pointer: &str) -> Result<T> {
        let part = self.object.pointer(pointer).with_context(|| format!("{self} has no {pointer}"));
        serde_path_to_error::deserialize(part.hint("add it")?).map_err(|error| {
            // serde's message could quote a secret value.
            problem!("{self} has a value of the wrong type at {}", error.path(); "correct it; text that looks like a number needs quotes")
        })
    }
}

/// `None` if the document is not a list. A named `…List` may be a custom object, such as an AllowList.
fn take_items(document: &mut Value) -> Option<Vec<Value>> {
    let item_kind = document["kind"].as_str()?.strip_suffix("List").map(String::from);
    let version = document["apiVersion"].clone();
    let is_unnamed = document["metadata"]["name"].as_str().is_none_or(str::is_empty);
    let is_bare_list = document["kind"] == "List" && has_no_content(document);
    let mut items = match document.get_mut("items") {
        Some(Value::Array(items)) if is_unnamed || item_kind.is_some() => std::mem::take(items),
        Some(Value::Null) if is_unnamed => Vec::new(),
        None if is_bare_list => Vec::new(),
        _ => return None,
    };
    // The API names the kind only once in a list of one kind, such as a ConfigMapList.
    for item in items.iter_mut().filter(|item| item.is_object()) {
        if item["kind"].is_null() && item["apiVersion"].is_null() {
            json_patch::merge(item, &json!({"apiVersion": version, "kind": item_kind}));
        }
    }
    Some(items)
}

/// A list whose `items` is misspelt must not pass as empty, or `--prune` would delete its objects.
fn has_no_content(list: &Value) -> bool {
    let mut fields = list.as_object().into_iter().flatten();
    fields.all(|(field, _)| ["apiVersion", "kind", "metadata"].contains(&field.as_str()))
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            "" => write!(f, "{} in {}", self.kind(), self.file),
            name => write!(f, "{} {name} in {}", self.kind(), self.file),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<String>> {
        let manifests = Manifest::parse("f", text.as_bytes())?;
        Ok(manifests
            .iter()
            .map(|found| format!("{} {} {}", found.api_version(), found.kind(), found.name()))
            .collect())
    }

    #[test]
    fn lists_and_streams_read_as_kubectl_reads_them() {
        let a = r#"{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}}"#;
        let list = |kind, items: &str| format!("{{apiVersion: v1, kind: {kind}, {items}}}");
        for (text, count) in [
            (format!("{a}\n{a}\n"), 2),
            (format!("\u{feff}{a}{a} null\r\n{a}"), 3),
            (format!("{a}\n---\n{a}"), 2),
            (list("List", "items: null"), 0),
            (list("PodList", "items: []"), 0),
            (list("List", "metadata: {}"), 0),
            (list("PodList", "items: [{metadata: {name: a}}]"), 1),
            (list("Template", &format!("items: [{a}]")), 1),
            (list("List", &format!("items: [{a}, {}]", list("List", &format!("items: [{a}]")))), 2),
        ] {
            assert_eq!(read(&text).unwrap(), vec!["v1 Pod a"; count], "{text}");
        }
    }

    #[test]
    fn what_only_looks_like_an_empty_list_is_not_dropped() {
        let custom = "{apiVersion: a.test/v1, kind: AllowList, metadata: {name: a}, items: null}";
        assert_eq!(read(custom).unwrap(), ["a.test/v1 AllowList a"]);
        for fields in ["item: [{}]", "items: {a: b}", "items: [{metadata: {name: a}}]"] {
            assert!(
                read(&format!("{{apiVersion: v1, kind: List, {fields}}}")).is_err(),
                "{fields}"
            );
        }
    }
}

//! Carries overrides, patches and hand edits over to what Helm renders for an upgrade.
//!
//! That output may differ from the assets: only in an upgrade can a chart look up the passwords it generated.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Hook, POST_UPGRADE, PRE_UPGRADE, Release, overrides};
use crate::k8s::manifest::Manifest;
use crate::util::yaml;

const FILE: &str = "Helm's output";

#[derive(Serialize, Deserialize)]
pub struct Alterations {
    namespace: String,
    /// Each object that differs: as Helm made it, and as it is wanted.
    pairs: Vec<[Option<Value>; 2]>,
}

impl Alterations {
    /// From Helm's output for the release to `objects`.
    pub fn of(release: &Release, objects: Vec<Manifest>) -> Result<Self> {
        let mut plain = release.read(&release.origin.output)?;
        plain.retain(|made| !Hook::is_hook(&made.object));
        let mut pairs = Vec::new();
        for wanted in objects {
            let made = plain.extract_if(.., |made| made.identity() == wanted.identity()).next();
            pairs.push([made.map(|made| made.object), Some(wanted.object)]);
        }
        pairs.extend(plain.into_iter().map(|made| [Some(made.object), None]));
        pairs.retain(|[made, wanted]| made != wanted);
        Ok(Self { namespace: release.namespace().into(), pairs })
    }

    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    /// The alterations that undo these.
    pub fn reversed(&self) -> Self {
        let pairs = self.pairs.iter().cloned().map(|[from, to]| [to, from]).collect();
        Self { namespace: self.namespace.clone(), pairs }
    }

    pub fn carry(&self, text: &str) -> Result<String> {
        let mut all = read(text, &self.namespace)?;
        for [from, to] in &self.pairs {
            let object = from.as_ref().or(to.as_ref()).cloned().unwrap_or_default();
            let subject = Manifest { file: FILE.into(), object };
            let is_subject = |other: &Manifest| {
                other.identity() == subject.identity() && !Hook::is_hook(&other.object)
            };
            match (from, to, all.iter().position(is_subject)) {
                (Some(from), Some(to), Some(at)) => {
                    let patched =
                        json_patch::patch(&mut all[at].object, &json_patch::diff(from, to));
                    patched
                        .ok()
                        .with_context(|| format!("cannot apply the changes to {subject}"))?;
                }
                (_, None, Some(at)) => drop(all.remove(at)),
                (None, _, None) => all.push(subject),
                _ => {}
            }
        }
        yaml::to_documents(all.iter().map(|manifest| &manifest.object))
    }
}

/// Whether the assets' upgrade hooks differ from Helm's output. Helm 3 does not post-render hooks.
pub fn has_altered_hooks(release: &Release) -> Result<bool> {
    let plain = release.read(&release.origin.output)?;
    let objects = |hooks, event| {
        Hook::of_event(hooks, event).iter().map(|hook| &hook.0.object).collect::<Vec<_>>()
    };
    Ok([PRE_UPGRADE, POST_UPGRADE]
        .into_iter()
        .any(|event| objects(&plain, event) != objects(&release.hooks, event)))
}

pub fn read(text: &str, namespace: &str) -> Result<Vec<Manifest>> {
    let mut all = Manifest::parse_generated(FILE, text.as_bytes())?;
    all.iter_mut().for_each(|manifest| manifest.default_namespace(namespace));
    Ok(all)
}

/// Sets overrides that are no longer wanted to null. Helm's record lacks them, so only a null removes one.
pub fn drop_overrides(wanted: &mut Manifest, live: &Value) {
    let writes = live["metadata"]["managedFields"].as_array().into_iter().flatten();
    let by_others: String =
        writes.filter(|write| write["manager"] != "helm").map(Value::to_string).collect();
    let live = Manifest { file: String::new(), object: live.clone() };
    let Some((Value::Object(pod), was)) = wanted.pod_spec_mut().zip(live.pod_spec()) else {
        return;
    };
    for field in overrides::FIELDS {
        if !was[field].is_null() && !by_others.contains(&format!("\"f:{field}\"")) {
            pod.entry(field).or_insert(Value::Null);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn daemon_set(pod: Value) -> Value {
        let metadata = json!({"name": "net", "namespace": "ns"});
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": {"template": {"spec": pod}}})
    }

    #[test]
    fn an_override_reaches_what_helm_renders_anew_and_can_be_taken_out_of_it_again() {
        let mut release = Release::default();
        release.origin.namespace = "ns".into();
        release.origin.output = daemon_set(json!({"minted": 1})).to_string();
        let object = daemon_set(json!({"minted": 1, "hostNetwork": true}));
        let mut wanted = Manifest { file: String::new(), object };
        drop_overrides(&mut wanted, &daemon_set(json!({"nodeSelector": {"was": "overridden"}})));
        let alterations = Alterations::of(&release, vec![wanted]).unwrap();

        let anew = daemon_set(json!({"minted": 2}));
        let altered = alterations.carry(&anew.to_string()).unwrap();
        let parse = |text: &str| yaml::parse::<Value>(text.as_bytes()).unwrap();
        assert_eq!(
            parse(&altered),
            daemon_set(json!({"minted": 2, "hostNetwork": true, "nodeSelector": null}))
        );
        assert_eq!(parse(&alterations.reversed().carry(&altered).unwrap()), anew);
    }
}

//! A Secret's keys under server-side apply.
//!
//! The API moves `stringData` into `data` only after it has noted who owns which field. Such a key
//! of `data` has no owner, and would stay for ever. So Secrets are sent with `data` alone.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};

use super::Manifest;
use crate::k8s::managers;

const FIELDS: [&str; 2] = ["data", "stringData"];

/// Checked here, because the API's error would quote the value.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("its {0} is not a mapping of keys to values")]
    Field(&'static str),
    #[error("{0}.{1} is not text, and needs quotes")]
    Value(&'static str, String),
}

impl Manifest {
    pub fn is_secret(&self) -> bool {
        (self.group(), self.kind()) == ("", "Secret")
    }

    /// Whether a Secret has this key, in either field.
    pub fn has_key(&self, key: &str) -> bool {
        FIELDS.iter().any(|field| self.object[field].get(key).is_some())
    }
}

/// The Secret with its `stringData` merged into its `data`, as the API would merge them.
pub fn as_data(secret: &Manifest) -> Result<Value, Malformed> {
    let mut data = Map::new();
    for field in FIELDS {
        let given = &secret.object[field];
        if !given.is_object() && !given.is_null() {
            return Err(Malformed::Field(field));
        }
        for (key, value) in given.as_object().into_iter().flatten() {
            let text = value.as_str().or(value.is_null().then_some(""));
            let text = text.ok_or_else(|| Malformed::Value(field, key.clone()))?;
            let encoded = if field == "data" { text.into() } else { BASE64_STANDARD.encode(text) };
            data.insert(key.clone(), encoded.into());
        }
    }
    let mut object = secret.object.as_object().cloned().unwrap_or_default();
    object.retain(|field, _| !FIELDS.contains(&field.as_str()));
    if !data.is_empty() {
        object.insert("data".into(), data.into());
    }
    Ok(object.into())
}

/// Any manifest as the API gets it, unless it is malformed.
pub fn as_sent(manifest: &Manifest) -> Value {
    let sent = manifest.is_secret().then(|| as_data(manifest).ok());
    sent.flatten().unwrap_or_else(|| manifest.object.clone())
}

/// The keys that `manager` once applied as `stringData` and that `wanted` lacks, with their values.
///
/// `managedFields` lists only the last such apply, so every key that no other manager owns counts.
pub fn stranded_keys(live: &Value, wanted: &Manifest, manager: &str) -> Map<String, Value> {
    let is_own = |write: &Value| managers::is_apply_by(write, manager);
    let has_sent_string_data = managers::writes(live)
        .any(|write| is_own(write) && write["fieldsV1"].get("f:stringData").is_some());
    let is_of_another = |key: &str| {
        managers::writes(live).filter(|write| !is_own(write)).any(|write| {
            let lists = |field| write["fieldsV1"][format!("f:{field}")].get(format!("f:{key}"));
            FIELDS.into_iter().any(|field| lists(field).is_some())
        })
    };
    let mut keys = live["data"].as_object().cloned().unwrap_or_default();
    keys.retain(|key, _| has_sent_string_data && !wanted.has_key(key) && !is_of_another(key));
    keys
}

/// Takes keys out of a Secret as the API returned it.
pub fn remove_keys<'a>(secret: &mut Value, keys: impl IntoIterator<Item = &'a String>) {
    let Some(data) = secret.get_mut("data").and_then(Value::as_object_mut) else { return };
    for key in keys {
        data.shift_remove(key);
    }
    if data.is_empty() {
        json_patch::merge(secret, &serde_json::json!({"data": null}));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn secret(fields: &str) -> Manifest {
        let text = format!("{{apiVersion: v1, kind: Secret, metadata: {{name: a}}, {fields}}}");
        Manifest::parse("a.yaml", text.as_bytes()).unwrap().remove(0)
    }

    #[test]
    fn string_data_is_sent_as_data_and_wins_over_it() {
        let sent = as_data(&secret("stringData: {a: one, empty: null}, data: {a: eA==, b: eQ==}"));
        assert_eq!(sent.unwrap(), secret("data: {a: b25l, b: eQ==, empty: ''}").object);
        assert_eq!(as_data(&secret("stringData: {}")).unwrap(), secret("").object);
    }

    #[test]
    fn what_is_not_text_is_named_and_not_quoted() {
        for (fields, expected) in [
            ("stringData: {pin: 7305918264}", "stringData.pin is not text, and needs quotes"),
            ("data: {pin: [hunter2]}", "data.pin is not text, and needs quotes"),
            ("stringData: hunter2", "its stringData is not a mapping of keys to values"),
        ] {
            assert_eq!(as_data(&secret(fields)).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn a_key_is_stranded_if_it_came_from_our_string_data_and_nobody_else_has_it() {
        let stranded = |our_field: &str| {
            let writes = json!([
                {"manager": "us", "operation": "Apply", "fieldsV1": {our_field: {"f:kept": {}, "f:leaver": {}}}},
                {"manager": "operator", "operation": "Update", "fieldsV1": {"f:data": {"f:token": {}}}},
                {"manager": "kubectl", "operation": "Apply", "fieldsV1": {"f:stringData": {"f:note": {}}}},
            ]);
            let data = json!({"kept": "", "leaver": "", "earlier": "", "token": "", "note": ""});
            let live = json!({"metadata": {"managedFields": writes}, "data": data});
            let keys = stranded_keys(&live, &secret("stringData: {kept: a}"), "us");
            keys.keys().cloned().collect::<Vec<_>>()
        };
        assert_eq!(stranded("f:stringData"), ["leaver", "earlier"]);
        assert_eq!(stranded("f:data"), [""; 0]);
    }
}

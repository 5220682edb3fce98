//! The keys that encrypt Secrets in etcd, as the API server reads them.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::util::error::problem;
use crate::util::files::Tree;
use crate::util::layout::ENCRYPTION;
use crate::util::{random, yaml};

pub struct Encryption(Value);

impl Encryption {
    pub fn generate() -> Result<Self> {
        let secretbox = json!({"secretbox": {"keys": [Self::key("key1")?]}});
        Ok(Self(json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": [secretbox, {"identity": {}}]}],
        })))
    }

    pub fn of(tls: &Tree) -> Result<Self> {
        super::parse_file(tls, ENCRYPTION, yaml::parse).map(Self)
    }

    pub fn text(&self) -> Result<String> {
        yaml::to_string(&self.0)
    }

    pub fn key(name: &str) -> Result<Value> {
        Ok(json!({"name": name, "secret": BASE64_STANDARD.encode(random::bytes::<32>()?)}))
    }

    /// The first key is the one that encrypts.
    pub fn keys(&mut self) -> Result<&mut Vec<Value>> {
        let is_plain = self.0["resources"][0]["resources"] == json!(["secrets"])
            && self.0["resources"][1].is_null();
        let keys = self.0.pointer_mut("/resources/0/providers/0/secretbox/keys");
        keys.and_then(Value::as_array_mut).filter(|keys| is_plain && !keys.is_empty()).ok_or_else(
            || {
                problem!(
                    "tls/{ENCRYPTION} is not as rendered: Secrets alone, with secretbox";
                    "name the other keys to rotate, and change this one as Kubernetes' manual says"
                )
            },
        )
    }

    /// The prefixes of the values in etcd that can no longer be decrypted once `next` replaces these keys.
    pub fn lost_with(mut self, mut next: Self) -> Result<Vec<String>> {
        let kept = next.keys()?;
        let lost = self.keys()?.iter().filter(|key| !kept.contains(key));
        lost.map(|key| key["name"].as_str().context("a key has no name"))
            .map(|name| Ok(format!("k8s:enc:secretbox:v1:{}:", name?)))
            .collect()
    }
}

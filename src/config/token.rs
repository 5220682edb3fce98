//! Bootstrap tokens, with which a kubelet asks for its first certificate.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};

use super::KUBE_SYSTEM;
use crate::util::{random, text};

pub const SECRET_TYPE: &str = "bootstrap.kubernetes.io/token";
pub const SECRET_PREFIX: &str = "bootstrap-token-";
/// On a rendered token: its life, which `start` turns into an expiry.
pub const TTL_ANNOTATION: &str = "bootkube.io/ttl";

/// Has no `Debug` or `Display`, so that it cannot slip into a message.
pub struct Token {
    pub id: String,
    secret: String,
}

impl Token {
    pub fn generate() -> Result<Self> {
        Ok(Self { id: random_word(6)?, secret: random_word(16)? })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (id, secret) = text.split_once('.')?;
        (is_word(id, 6) && is_word(secret, 16))
            .then(|| Self { id: id.into(), secret: secret.into() })
    }

    pub fn expose(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }

    /// The Secret that makes the API server accept this token.
    pub fn secret(&self, description: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": format!("{SECRET_PREFIX}{}", self.id), "namespace": KUBE_SYSTEM},
            "type": SECRET_TYPE,
            "stringData": {
                "description": description,
                "token-id": self.id,
                "token-secret": self.secret,
                "usage-bootstrap-authentication": "true",
                "auth-extra-groups": "system:bootstrappers:bootkube",
            },
        })
    }
}

/// Makes a token's Secret expire `ttl` after `from`. Zero means never.
pub fn expire(secret: &mut Value, from: SystemTime, ttl: Duration) {
    if let (false, Some(data)) = (ttl.is_zero(), secret["stringData"].as_object_mut()) {
        data.insert("expiration".into(), text::date(from + ttl).into());
    }
}

pub fn is_word(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(is_allowed)
}

fn is_allowed(byte: u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

fn random_word(length: usize) -> Result<String> {
    let mut word = String::new();
    while word.len() < length {
        let bytes: [u8; 64] = random::bytes()?;
        word.extend(bytes.into_iter().filter(|&byte| is_allowed(byte)).map(char::from));
    }
    word.truncate(length);
    Ok(word)
}

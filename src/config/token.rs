//! Bootstrap tokens, with which a kubelet asks for its first certificate.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;
use serde_json::Value;

use super::KUBE_SYSTEM;
use super::pools::{CONTROL_PLANE_POOL, WORKER_POOL};
use crate::util::{random, text};

pub const SECRET_TYPE: &str = "bootstrap.kubernetes.io/token";
pub const GROUP: &str = "system:bootstrappers:bootkube";
/// A token for a pool other than `worker` has a second group: this, and the pool's name.
const POOL_GROUP: &str = "system:bootstrappers:bootkube:pool:";
pub const SECRET_PREFIX: &str = "bootstrap-token-";
/// On a rendered token: its lifetime, which `start` turns into an expiry.
pub const TTL_ANNOTATION: &str = "bootkube.io/ttl";
/// A rendered token lacks this key, so that applying its manifest again cannot revive the token.
pub const USAGE: &str = "usage-bootstrap-authentication";
const EXPIRATION: &str = "expiration";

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
    pub fn secret(&self, pool: &str, description: &str, expiry: Option<SystemTime>) -> Secret {
        let groups = match pool {
            WORKER_POOL => GROUP.into(),
            _ => format!("{GROUP},{POOL_GROUP}{pool}"),
        };
        let data = [
            ("description", description),
            ("token-id", &self.id),
            ("token-secret", &self.secret),
            (USAGE, "true"),
            ("auth-extra-groups", &groups),
        ];
        let data = data.into_iter().map(|(key, value)| (key.into(), value.into()));
        let expiration = expiry.map(|time| (EXPIRATION.into(), text::date(time)));
        Secret {
            metadata: ObjectMeta {
                name: Some(format!("{SECRET_PREFIX}{}", self.id)),
                namespace: Some(KUBE_SYSTEM.into()),
                ..ObjectMeta::default()
            },
            type_: Some(SECRET_TYPE.into()),
            string_data: Some(data.chain(expiration).collect()),
            ..Secret::default()
        }
    }
}

/// The pool that a token with these groups joins.
pub fn pool_of<'a>(groups: impl IntoIterator<Item = &'a str>) -> &'a str {
    let pool = groups.into_iter().find_map(|group| group.strip_prefix(POOL_GROUP));
    pool.filter(|&pool| pool != CONTROL_PLANE_POOL).unwrap_or(WORKER_POOL)
}

/// When a token expires. `None` if `ttl` is zero, which means never.
pub fn expiry(from: SystemTime, ttl: Duration) -> Option<SystemTime> {
    (!ttl.is_zero()).then(|| from + ttl)
}

/// Gives a token's manifest, which the user may have edited, its [`USAGE`] and its [`expiry`].
pub fn start(secret: &mut Value, from: SystemTime, ttl: Duration) {
    if let Some(data) = secret["stringData"].as_object_mut() {
        data.entry(USAGE).or_insert("true".into());
        data.extend(expiry(from, ttl).map(|time| (EXPIRATION.into(), text::date(time).into())));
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

//! Keeps secrets out of a support bundle: by field name, by pattern, and by known value.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use serde_json::Value;

use crate::fallback::Data;
use crate::k8s::mask::{self, SECRET_NAMES};

const HIDDEN: &str = "(hidden)";
/// A shorter value, such as `true`, would match too much other text.
const MIN_SECRET_LENGTH: usize = 6;
/// Fields that are left out, as each may hold a copy of any value.
const DROPPED: [&str; 3] =
    ["managedFields", "kubectl.kubernetes.io/last-applied-configuration", "contents"];

/// In each pattern, the first group is kept and the rest of the match is hidden.
const PATTERNS: [&str; 7] = [
    r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\z)",
    r"()LS0tLS1CRUdJT[\w+/=]*",
    r"()eyJ[\w-]+\.[\w-]+\.[\w-]*",
    r"()\b[a-z0-9]{6}\.[a-z0-9]{16}\b",
    r"()AGE-SECRET-KEY-[\w-]+",
    r"(?i)(bearer |authorization: basic )[\w.~+/=-]{16,}",
    r"(://)[^/\s:@]*:[^/\s@]*@",
];

#[derive(Default)]
pub struct Scrubber {
    known: BTreeSet<String>,
}

impl Scrubber {
    pub fn learn_secret(&mut self, data: &Data) {
        // The rest of a join token's Secret is names and dates, which logs are full of.
        let is_token = data.contains_key("token-secret");
        let is_secret =
            |key: &str| if is_token { key == "token-secret" } else { key != "namespace" };
        for (_, value) in data.iter().filter(|(key, _)| is_secret(key)) {
            self.learn(&BASE64_STANDARD.encode(&value.0));
            String::from_utf8_lossy(&value.0).lines().for_each(|line| self.learn(line));
            self.learn_file(&value.0);
        }
    }

    /// Learns each word or value in the file that might be a secret.
    pub fn learn_file(&mut self, bytes: &[u8]) {
        let text = String::from_utf8_lossy(bytes);
        let words = text.split(|c: char| c.is_whitespace() || "\"',=:".contains(c));
        let is_odd = |word: &&str| {
            word.len() >= 12 && !word.contains('.') && word.contains(|c: char| c.is_ascii_digit())
        };
        words.filter(is_odd).for_each(|word| self.learn(word));
        let values = text.lines().map(mask::split).filter(|(name, _)| mask::is_secret_name(name));
        values.for_each(|(_, value)| self.learn(value.trim_matches(['"', '\''])));
    }

    fn learn(&mut self, secret: &str) {
        let secret = secret.trim();
        if secret.len() >= MIN_SECRET_LENGTH {
            self.known.insert(secret.to_owned());
        }
    }

    /// Hides the value of every environment variable and HTTP header, and removes the [`DROPPED`] fields.
    pub fn prune(&mut self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.prune(item)),
            Value::Object(fields) => {
                fields.retain(|name, _| !DROPPED.contains(&name.as_str()));
                let lists =
                    fields.iter_mut().filter(|(key, _)| *key == "env" || *key == "httpHeaders");
                for variable in lists.filter_map(|(_, list)| list.as_array_mut()).flatten() {
                    let is_secret = variable["name"].as_str().is_some_and(mask::is_secret_name);
                    let Some(value) = variable.get_mut("value") else { continue };
                    if is_secret && let Some(secret) = value.as_str() {
                        self.learn(secret);
                    }
                    *value = HIDDEN.into();
                }
                fields.values_mut().for_each(|field| self.prune(field));
            }
            _ => {}
        }
    }

    pub fn finish(&self) -> Result<impl Fn(&str) -> String> {
        // Alone, `key` is the name of a label or a taint.
        let names =
            SECRET_NAMES.join("|").replace("|key|", r"|(?:api|access|private|secret)[-_]?key|");
        let named =
            format!(r#"(?i)((?:{names})\\?["']?(?:=|: ?| = ))(?:\\?"[^"\n]*"|'[^'\n]*'|[^\s,]+)"#);
        let patterns =
            PATTERNS.into_iter().chain([&*named]).map(Regex::new).collect::<Result<Vec<_>, _>>()?;
        let mut known = Vec::from_iter(&self.known);
        known.sort_by_key(|secret| Reverse(secret.len()));
        Ok(move |text: &str| {
            let hide = |text: String, pattern: &Regex| {
                pattern.replace_all(&text, format!("${{1}}{HIDDEN}")).into()
            };
            let text = patterns.iter().fold(text.to_owned(), hide);
            known.iter().fold(text, |text, secret| {
                if text.contains(*secret) { text.replace(*secret, HIDDEN) } else { text }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secret_is_hidden_by_its_looks_or_its_name_anywhere_in_a_line() {
        let scrubber = Scrubber::default();
        let scrub = scrubber.finish().unwrap();
        for text in [
            "I0101 FLAG: --oidc-client-secret=\"a hunter2\"",
            r#"{"msg":"login","password":"hunter2","n":1}"#,
            r#"err="{\"token\":\"hunter2\"}""#,
            "AWS_SECRET_ACCESS_KEY = hunter2",
            "got eyJhbGciOi.hunter2.c2ln from a pod",
            "join with abc123.hunter2hunter2hu now",
            "Authorization: Bearer hunter2hunter2hunter2",
            "proxy http://ada:hunter2@proxy:3128",
            "t F -----BEGIN EC PRIVATE KEY-----\nt F hunter2\nt F -----END EC PRIVATE KEY-----",
            "AGE-SECRET-KEY-1hunter2",
        ] {
            assert!(!scrub(text).contains("hunter2"), "{}", scrub(text));
        }
        let open =
            "- --tls-private-key-file=/k\n- key: zone\n  secretName: a\n  url: https://a:1/@b\n";
        assert_eq!(scrub(open), open);
    }

    #[test]
    fn a_secret_that_is_known_from_elsewhere_is_hidden_wherever_it_stands() {
        let mut scrubber = Scrubber::default();
        scrubber.learn_secret(&[("a".into(), ByteString("at dawn\n".into()))].into());
        scrubber.learn_file(b"0a1b2c3d4e5f,ada,1\npassword: 'swordfish'\n");
        let mut pod =
            json!({"env": [{"name": "DB_PASS", "value": "letmein"}, {"name": "A", "value": "b"}]});
        scrubber.prune(&mut pod);
        assert_eq!(pod["env"][1], json!({"name": "A", "value": HIDDEN}));
        let said = "ada: at dawn, YXQgZGF3bgo=, 0a1b2c3d4e5f, swordfish, letmein";
        assert_eq!(scrubber.finish().unwrap()(said), format!("ada: {}", [HIDDEN; 5].join(", ")));
    }
}

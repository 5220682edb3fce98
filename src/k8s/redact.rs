//! Takes secret values out of the error messages of the API and of Helm.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use serde_json::Value;

use super::manifest::Manifest;

const HIDDEN: &str = "(hidden)";
/// A shorter value is hidden only as a whole word, or it would match too much other text.
const MIN_SUBSTRING_LENGTH: usize = 6;
/// The fields of a Secret that hold no secret. Any other may be a misspelt `data`.
pub const OPEN_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "type", "immutable"];
/// A key, variable or flag has a secret value if its name ends in one of these.
pub const SECRET_NAMES: [&str; 9] = [
    "password",
    "passwd",
    "pass",
    "passphrase",
    "secret",
    "token",
    "key",
    "keydata",
    "credentials",
];

/// Matches where the API quotes a value or an object. Helm may have just generated it, so we cannot know it.
static QUOTATION: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(
        r#"(got )&.*|(Invalid value: )"(?:\{|map\[)(?:[^"\\]|\\.)*"?|(invalid character )'.+?'"#,
    )
    .ok()
});
/// A webhook or a policy sees the old and the new Secret, and may repeat them in any form.
static DENIAL: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"(?s)(denied the request|denied request|failed calling webhook \S+): .*").ok()
});

#[derive(Default)]
pub struct Redactor {
    /// Each secret value, in every form that it is known to be echoed in.
    echoes: BTreeSet<String>,
    has_secret: bool,
}

impl Redactor {
    /// Learns the values of the Secrets among `manifests`.
    pub fn of<'a>(manifests: impl IntoIterator<Item = &'a Manifest>) -> Self {
        let mut redactor = Self::default();
        for secret in manifests.into_iter().filter(|manifest| manifest.is_secret()) {
            redactor.has_secret = true;
            for (field, value) in secret.object.as_object().into_iter().flatten() {
                redactor.learn_all(value, !OPEN_FIELDS.contains(&field.as_str()));
            }
        }
        redactor
    }

    /// Also hides those of a chart's values that are named like secrets.
    pub fn with_values(mut self, values: &Value) -> Self {
        self.learn_all(values, false);
        self
    }

    pub fn hide(&self, said: &str) -> String {
        let replace = |pattern: &Option<Regex>, text: &str, with: &str| match pattern {
            Some(pattern) => pattern.replace_all(text, with).into_owned(),
            None => HIDDEN.into(),
        };
        let mut text = replace(&QUOTATION, said, &format!("${{1}}${{2}}${{3}}{HIDDEN}"));
        if self.has_secret {
            text = replace(&DENIAL, &text, "$1; its reason is hidden, as it may quote a Secret");
        }
        // Marked first and replaced at once, as the echoes may overlap.
        let mut is_hidden = vec![false; text.len()];
        for echo in &self.echoes {
            for (start, _) in text.match_indices(echo) {
                let end = start + echo.len();
                let is_in_word = text[..start].ends_with(char::is_alphanumeric)
                    || text[end..].starts_with(char::is_alphanumeric);
                if echo.len() >= MIN_SUBSTRING_LENGTH || !is_in_word {
                    is_hidden[start..end].fill(true);
                }
            }
        }
        let mut shown = String::new();
        for (at, character) in text.char_indices() {
            if !is_hidden[at] {
                shown.push(character);
            } else if at == 0 || !is_hidden[at - 1] {
                shown += HIDDEN;
            }
        }
        shown
    }

    fn learn_all(&mut self, value: &Value, is_secret: bool) {
        match value {
            Value::Object(fields) => fields
                .iter()
                .for_each(|(name, value)| self.learn_all(value, is_secret || is_secret_name(name))),
            Value::Array(items) => items.iter().for_each(|item| self.learn_all(item, is_secret)),
            Value::Number(number) if is_secret => self.learn(&number.to_string()),
            Value::String(text) if is_secret => {
                self.learn(text);
                let decoded = BASE64_STANDARD.decode(text).ok();
                if let Some(decoded) = decoded.and_then(|bytes| String::from_utf8(bytes).ok()) {
                    self.learn(&decoded);
                }
            }
            _ => {}
        }
    }

    fn learn(&mut self, value: &str) {
        let quoted = Value::from(value).to_string();
        let whole = [value, &quoted[1..quoted.len() - 1], &BASE64_STANDARD.encode(value)];
        let lines = value.lines().map(str::trim).filter(|line| line.len() >= MIN_SUBSTRING_LENGTH);
        let echoes = whole.into_iter().chain(lines).filter(|echo| !echo.trim().is_empty());
        self.echoes.extend(echoes.map(String::from));
    }
}

pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_', '"', '\''], "");
    SECRET_NAMES.iter().any(|end| name.ends_with(end))
        && !["topologykey", "automountserviceaccounttoken"].contains(&&*name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn redactor(kind: &str) -> Redactor {
        let object = json!({
            "apiVersion": "v1", "kind": kind, "metadata": {"name": "db"},
            "stringData": {"user": "app", "word": "hunter2", "file": "first line\nsecond \"line\""},
            "data": {"coded": "c3dvcmRmaXNo"},
            "stringdata": {"pin": 7305918264u64},
        });
        Redactor::of([&Manifest { file: String::new(), object }])
    }

    #[test]
    fn a_secrets_values_are_hidden_in_plain_in_base64_and_in_quotes() {
        let said = r#"db: app applies hunter2 aHVudGVyMg== xswordfish c3dvcmRmaXNo 7305918264 "first line\nsecond \"line\"" first line"#;
        assert_eq!(
            redactor("Secret").hide(said),
            r#"db: (hidden) applies (hidden) (hidden) x(hidden) (hidden) (hidden) "(hidden)" (hidden)"#
        );
        assert_eq!(redactor("ConfigMap").hide(said), said);
    }

    #[test]
    fn a_denial_of_a_secret_names_its_author_and_gives_no_reason() {
        for author in [
            r#"admission webhook "a.test" denied the request"#,
            "ValidatingAdmissionPolicy 'a' with binding 'b' denied request",
        ] {
            let said = format!("{author}: it is\n2RETNUH backwards");
            let shown = redactor("Secret").hide(&said);
            assert_eq!(shown, format!("{author}; its reason is hidden, as it may quote a Secret"));
            assert_eq!(redactor("ConfigMap").hide(&said), said);
        }
    }

    #[test]
    fn a_quoted_object_or_mistyped_value_is_hidden_even_if_it_is_not_known() {
        for (said, shown) in [
            (
                r#"patch: Invalid value: "{\"data\":{\"a\":\"minted\"}}": json: cannot unmarshal"#,
                "patch: Invalid value: (hidden): json: cannot unmarshal",
            ),
            (
                ".env[name=\"PIN\"].value: expected string, got &value.valueUnstructured{Value:42}\nnext",
                ".env[name=\"PIN\"].value: expected string, got (hidden)\nnext",
            ),
            ("invalid character 'h' looking for 'a'", "invalid character (hidden) looking for 'a'"),
            (r#"name: Invalid value: "A_b""#, r#"name: Invalid value: "A_b""#),
        ] {
            assert_eq!(Redactor::default().hide(said), shown);
        }
    }

    #[test]
    fn of_a_charts_values_only_those_named_like_secrets_are_hidden() {
        let values = json!({"db": {"rootPassword": "hunter2", "host": "db.test"}});
        let shown = Redactor::default().with_values(&values).hide("hunter2 at db.test");
        assert_eq!(shown, "(hidden) at db.test");
    }
}

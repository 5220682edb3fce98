//! Hides secrets in a diff. Each secret gets a number, so that a change to it still shows.

use crate::k8s::redact::OPEN_FIELDS;
pub use crate::k8s::redact::{SECRET_NAMES, is_secret_name};
use crate::util::layout::asset;
use crate::util::text;

/// The kinds in `files/` that hold no secret by design. The content of any other file is never shown.
const OPEN_KINDS: [&str; 8] = [
    "Policy",
    "BackupSchedule",
    "AdmissionConfiguration",
    "AuthenticationConfiguration",
    "AuthorizationConfiguration",
    "EgressSelectorConfiguration",
    "KubeSchedulerConfiguration",
    "TracingConfiguration",
];

pub const HIDDEN: &str = "(hidden)";

#[derive(Default)]
pub struct Mask(Vec<String>);

impl Mask {
    /// Masks both versions of a file. `None` if their content may not be shown at all.
    pub fn both(source: &str, old: &[u8], new: &[u8]) -> Option<[String; 2]> {
        let is_file = source.starts_with(&format!("{}/", asset::FILES));
        let mut mask = Self::default();
        let mut hide = |bytes: &[u8]| {
            let text = text::decode(bytes).ok()?;
            let is_open = !is_file
                || text.is_empty()
                || OPEN_KINDS.iter().any(|kind| is_of_kind(&text, kind));
            is_open.then(|| mask.hide(&text))
        };
        Some([hide(old)?, hide(new)?])
    }

    /// Masks a text that is kept, and compared with others later. Its secrets have no numbers.
    pub fn alone(source: &str, content: &[u8]) -> Option<String> {
        let [_, masked] = Self::both(source, b"", content)?;
        let plain = |line: &str| match line.rsplit_once("(hidden ") {
            Some((start, _)) => format!("{start}{HIDDEN}\n"),
            None => format!("{line}\n"),
        };
        Some(masked.lines().map(plain).collect())
    }

    fn hide(&mut self, text: &str) -> String {
        let is_secret = is_of_kind(text, "Secret");
        let mut shown = String::new();
        let mut lines = text.lines().peekable();
        let mut is_in_data = false;
        let mut last_name = "";
        while let Some(line) = lines.next() {
            let depth = |line: &str| line.len() - line.trim_start_matches([' ', '-']).len();
            let (name, mut value) = split(line);
            if depth(line) == 0 {
                is_in_data = is_secret && !OPEN_FIELDS.contains(&name);
            }
            // A list in a Secret's data is a mistake, but each of its items may still be a secret.
            if is_in_data && line.trim_start().starts_with("- ") {
                value = &line[depth(line)..];
            }
            let is_variable = name == "value" && is_secret_name(last_name);
            last_name = if name == "name" { value } else { "" };
            let mut hidden = String::new();
            let mut start = &line[..line.len() - value.len()];
            if line.contains("PRIVATE KEY-----") || line.contains("LS0tLS1CRUdJT") {
                (start, hidden) =
                    (&line[..line.find("-----").or(line.find("LS0t")).unwrap_or(0)], line.into());
                while hidden.contains("-----BEGIN") && !hidden.contains("-----END") {
                    let Some(more) = lines.next() else { break };
                    hidden += more;
                }
            } else if !value.is_empty()
                && (is_in_data
                    || is_variable
                    || (is_secret_name(name) && name != "key" && !is_switch(value)))
            {
                hidden = value.into();
                // Also hide the continuation lines of a block or of a long value.
                while let Some(more) = lines.next_if(|next| {
                    next.trim().is_empty() || next.len() - next.trim_start().len() > depth(line)
                }) {
                    hidden += more;
                }
            } else if let Some((head, login)) =
                line.split_once("://").filter(|(_, rest)| has_password(rest))
            {
                (start, hidden) = (&line[..head.len() + 3], login.into());
            }
            shown += &if hidden.is_empty() {
                format!("{line}\n")
            } else {
                format!("{start}(hidden {})\n", self.number(hidden))
            };
        }
        shown
    }

    fn number(&mut self, secret: String) -> usize {
        if let Some(index) = self.0.iter().position(|known| *known == secret) {
            return index + 1;
        }
        self.0.push(secret);
        self.0.len()
    }
}

/// `name: value` or `name=value`, in a list or not.
pub fn split(line: &str) -> (&str, &str) {
    let (name, value) = line.split_once([':', '=']).unwrap_or((line, ""));
    (name.trim_matches([' ', '-', '"', '\'']), value.trim_start())
}

fn is_switch(value: &str) -> bool {
    matches!(value, "true" | "false")
}

fn has_password(after_scheme: &str) -> bool {
    let authority = after_scheme.split(['/', ' ']).next().unwrap_or_default();
    authority.split_once('@').is_some_and(|(login, _)| login.contains(':'))
}

fn is_of_kind(text: &str, kind: &str) -> bool {
    text.lines().any(|line| {
        line.strip_prefix("kind:").is_some_and(|rest| rest.trim().trim_matches(['"', '\'']) == kind)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(source: &str, text: &str) -> Option<String> {
        Mask::both(source, b"", text.as_bytes()).map(|[_, new]| new)
    }

    #[test]
    fn no_secret_is_shown_wherever_it_stands() {
        for text in [
            "data:\n  a: hunter2\nkind: Secret\n",
            "kind: Secret\nstringData:\n  config: |\n    one\n\n    - hunter2\n  b: c\n",
            "kind: Secret\nstringData: hunter2\n",
            "kind: Secret\nstringData:\n- hunter2\n",
            "kind: Secret\nstringdata:\n  a: hunter2\n",
            "env:\n- name: DB_PASSWORD\n  value: hunter2\n",
            "args:\n- --oidc-client-secret=hunter2\n",
            "data:\n  app.ini: |\n    api_key = hunter2\n",
            "data:\n  tls.key: |\n    hunter2\n",
            "x: |\n  -----BEGIN EC PRIVATE KEY-----\n  hunter2\n  -----END EC PRIVATE KEY-----\ny: z\n",
            "x: \"-----BEGIN PRIVATE KEY-----\\nhunter2\\n-----END PRIVATE KEY-----\"\n",
            "pem: LS0tLS1CRUdJThunter2\n",
            "url: postgres://ada:hunter2@db/app\n",
        ] {
            let shown = shown("manifests/a.yaml", text).unwrap();
            assert!(!shown.contains("hunter2") && shown.contains("(hidden 1)"), "{shown}");
        }
    }

    #[test]
    fn all_else_is_shown_and_a_changed_secret_is_seen_to_change() {
        let open = "automountServiceAccountToken: false\n- --tls-private-key-file=/k\n- key: zone\n  secretName: a\n  topologyKey: b\nsecret:\n  url: https://a:1/@b\n";
        assert_eq!(shown("manifests/a.yaml", open).unwrap(), open);
        let secret = |b: &str| format!("data:\n  a: same\n  b: {b}\nkind: Secret\n");
        let [old, new] =
            Mask::both("s", secret("old").as_bytes(), secret("new").as_bytes()).unwrap();
        assert_eq!(new, old.replace("(hidden 2)", "(hidden 3)"));
        assert!(new.ends_with("kind: Secret\n"));
    }

    #[test]
    fn of_files_only_the_kinds_that_hold_no_secret_are_shown() {
        assert!(shown("files/audit.yaml", "kind: Policy\nrules: [\n").is_some());
        for text in ["hunter2,ada,1\n", "kind: Config\n", "kind: EncryptionConfiguration\n"] {
            assert_eq!(shown("files/a", text), None);
        }
    }
}

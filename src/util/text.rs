//! Text in and out of other formats: decoding what editors save, and quoting what users wrote.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::SystemTime;

use anyhow::Result;

use crate::util::error::{nearest, refuse};

/// Reads UTF-8, or the UTF-16 that PowerShell writes, without byte-order mark or CRLF line ends.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        refuse!("it is not UTF-8 text"; "save the file as UTF-8");
    }
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        text
    })
}

pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// One YAML scalar that reads back as exactly `text`.
pub fn yaml_quote(text: &str) -> String {
    // Writing a string to a string cannot fail.
    let line = serde_saphyr::to_string(&serde_saphyr::DoubleQuoted(text)).unwrap_or_default();
    line.trim_end().to_owned()
}

/// One word of a shell line, or a value in an `EnvironmentFile=` of systemd's.
pub fn shell_quote(text: &str) -> String {
    // shlex would quote `=` and `,` too.
    if is_plain(text) {
        return text.to_owned();
    }
    // shlex refuses only a NUL, which is allowed here.
    let quoted = shlex::Quoter::new().allow_nul(true).quote(text).unwrap_or_default();
    match quoted.split_once('\'') {
        // shlex writes `a'^b'`, but systemd reads quotes only in a value that starts with one.
        Some((bare, rest)) if !quoted.starts_with(['\'', '"']) => format!("'{bare}''{rest}"),
        _ => quoted.into_owned(),
    }
}

/// One word of a systemd `ExecStart=` line, where `%` and `$` would otherwise expand.
pub fn unit_quote(text: &str) -> String {
    if is_plain(text) {
        return text.to_owned();
    }
    let escapes =
        [("\\", r"\\"), ("\"", "\\\""), ("\n", r"\n"), ("\r", r"\r"), ("%", "%%"), ("$", "$$")];
    format!(
        "\"{}\"",
        escapes.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
    )
}

fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=,@+".contains(c))
}

/// RFC 3339, in whole seconds.
pub fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Lists the first 20 items, and counts the rest. `None` if there are no items.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> Option<String> {
    let mut items = items.into_iter();
    let first = join(items.by_ref().take(20), ", ");
    match items.count() {
        0 => Some(first).filter(|list| !list.is_empty()),
        more => Some(format!("{first} and {more} more")),
    }
}

/// The nearest of `choices`, if `word` could be a slip for it: a few letters differ, or a part is left out.
pub fn likely_meant<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters = |text: &str| text.to_lowercase().replace(['-', '_'], "");
    let written = letters(word);
    let is_close = |choice: &&str| {
        let choice = letters(choice);
        let is_part = written.len() * 3 > choice.len() && choice.contains(&written);
        is_part || strsim::osa_distance(&written, &choice) <= written.len().div_ceil(4)
    };
    nearest(word, choices.into_iter().filter(is_close))
}

/// The name that `word` starts with. What follows may be a secret, as in `password:hunter2`.
pub fn leading_name(word: &str) -> &str {
    word.split(|c: char| !c.is_alphanumeric() && !"-_./".contains(c)).next().unwrap_or_default()
}

/// Blanks control characters in untrusted text, such as a worker's status.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes.as_ref()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn files_read_the_same_however_they_were_saved() {
        let utf16: Vec<u8> = "\u{feff}a: é\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["a: é\n".as_bytes(), "\u{feff}a: é\r\n".as_bytes(), &utf16] {
            assert_eq!(decode(saved).unwrap(), "a: é\n");
        }
        assert!(decode(b"a: \xe9").is_err());
    }

    #[test]
    fn only_a_close_word_is_offered() {
        let keys = ["etcd-ca-path", "image-registry", "kubernetes-version", "pod-cidr", "kind"];
        let offered = ["podCIDR", "knid", "version", "registry-auth", "id", ""];
        assert_eq!(
            offered.map(|word| likely_meant(word, keys)),
            [Some("pod-cidr"), Some("kind"), Some("kubernetes-version"), None, None, None]
        );
    }

    #[test]
    fn a_plain_word_stays_bare_and_any_other_starts_with_a_quote() {
        assert_eq!(shell_quote("--ip=192.0.2.1,::1"), "--ip=192.0.2.1,::1");
        assert_eq!(shell_quote("my assets"), "'my assets'");
        assert_eq!(shell_quote("http://a:b^c@proxy"), "'http://a:b''^c@proxy'");
    }

    #[test]
    fn systemd_expands_nothing_in_a_quoted_word() {
        assert_eq!(unit_quote("--v=2"), "--v=2");
        assert_eq!(unit_quote("5% \"$HOME\"\n\\"), r#""5%% \"$$HOME\"\n\\""#);
    }

    proptest! {
        #![proptest_config(crate::util::testing::seeded(64))]

        #[test]
        fn yaml_reads_back_what_was_quoted(text in any::<Vec<char>>().prop_map(String::from_iter)) {
            let read: serde_json::Value = crate::util::yaml::parse(yaml_quote(&text).as_bytes()).unwrap();
            prop_assert_eq!(read, text);
        }

        #[test]
        fn a_shell_reads_back_what_was_quoted(text in "[ -~\n]*") {
            let line = format!("printf %s {}", shell_quote(&text));
            let output = std::process::Command::new("sh").args(["-c", &line]).output().unwrap();
            prop_assert_eq!(output.stdout, text.as_bytes());
        }
    }
}

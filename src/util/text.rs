//! Text in and out of other formats: decoding what editors save, and quoting what users wrote.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::time::SystemTime;

use anyhow::Result;

use crate::util::error::refuse;

/// Reads UTF-8, or the UTF-16 that PowerShell writes, without byte-order mark or CRLF line ends.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().map(Cow::Owned)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Cow::Borrowed),
    };
    match text {
        Some(text) if text.contains('\r') => {
            Ok(text.replace("\r\n", "\n").replace('\r', "\n").into())
        }
        Some(text) => Ok(text),
        None => refuse!("it is not UTF-8 text"; "save the file as UTF-8"),
    }
}

pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// One YAML scalar that reads back as exactly `text`.
pub fn yaml_quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        let _ = match c {
            '"' | '\\' => write!(quoted, "\\{c}"),
            ' '..='~' => write!(quoted, "{c}"),
            _ => write!(quoted, "\\U{:08X}", u32::from(c)),
        };
    }
    quoted + "\""
}

/// One word of a shell line.
pub fn shell_quote(text: &str) -> String {
    if is_plain(text) { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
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

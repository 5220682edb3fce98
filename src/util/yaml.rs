//! YAML as kubectl reads it, within limits.
//!
//! serde-saphyr reads `0644` and `yes` as kubectl does, limits depth and aliases, and can keep a file's content
//! out of errors.

mod lines;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Options};

pub use self::lines::line_of;
use crate::util::error::{Hint, problem};
use crate::util::text;

fn options() -> Options {
    serde_saphyr::options! {
        // `defaultMode: 0644` is 420.
        legacy_octal_numbers: true,
        // A snippet could show a key.
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: 100,
            max_documents: 100_000,
            max_nodes: 5_000_000,
            max_events: 10_000_000,
            max_aliases: 10_000,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 250_000 },
    }
}

/// Parses a file of one document. Empty documents, as after a closing `---`, are ignored.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = text::decode(bytes)?;
    let explain = |error| explain(&error, &text);
    let documents: Vec<Option<T>> =
        serde_saphyr::from_str_multiple_with_options(&text, options()).map_err(explain)?;
    match <[T; 1]>::try_from(documents.into_iter().flatten().collect::<Vec<_>>()) {
        Ok([only]) => Ok(only),
        // The single-document parser's error says what is missing, or where a second document starts.
        Err(_) => serde_saphyr::from_str_with_options(&text, options()).map_err(explain),
    }
}

/// The documents of a file that are not empty.
pub fn documents(bytes: &[u8]) -> Result<Vec<Value>> {
    split(bytes, options())
}

/// Like [`documents`], for generated YAML that the user cannot correct: a repeated key's last value wins.
pub fn generated_documents(bytes: &[u8]) -> Result<Vec<Value>> {
    let mut options = options();
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    split(bytes, options)
}

fn split(bytes: &[u8], options: Options) -> Result<Vec<Value>> {
    let text = text::decode(bytes)?;
    let mut documents =
        serde_saphyr::from_str_multiple_with_options(&text, options).or_else(|error| {
            json_stream(&text, &error).unwrap_or_else(|| Err(explain(&error, &text)))
        })?;
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// Parses concatenated JSON objects, as `jq` prints them, which are not YAML. `None` for other text.
fn json_stream(text: &str, as_yaml: &serde_saphyr::Error) -> Option<Result<Vec<Value>>> {
    use serde_saphyr::Error::{Budget, DuplicateMappingKey};
    if matches!(as_yaml, Budget { .. } | DuplicateMappingKey { .. }) || text.contains("\n---") {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let first = stream.next()?.ok().filter(Value::is_object)?;
    let all: Result<_, _> = [Ok(first)].into_iter().chain(stream).collect();
    Some(all.map_err(|error| problem!("{error}"; "{}", cure(text, error.line() as u64))))
}

pub fn to_string(value: &impl Serialize) -> Result<String> {
    let options =
        serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX, compact_list_indent: true };
    serde_saphyr::to_string_with_options(value, options).hint("report this as a bug in bootkube")
}

/// One file of several documents.
pub fn to_documents<'a>(documents: impl IntoIterator<Item = &'a Value>) -> Result<String> {
    Ok(documents.into_iter().map(to_string).collect::<Result<Vec<_>>>()?.join("---\n"))
}

fn explain(error: &serde_saphyr::Error, text: &str) -> anyhow::Error {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget, SerdeUnknownField};
    let line = error.location().map_or(0, |location| location.line());
    match error {
        AliasError { error, .. } => explain(error, text),
        SerdeUnknownField { field, expected, .. } => {
            let hint = match text::likely_meant(field, expected.iter().copied()) {
                Some(key) => format!("did you mean `{key}`?"),
                None => "remove it, or check its indentation".into(),
            };
            problem!("line {line}: unknown key `{}`", text::leading_name(field); "{hint}")
        }
        // The parser's message quotes the value, and a password in hex can look like such a number.
        serde_saphyr::Error::NonFiniteFloat { .. } => {
            problem!("line {line}: a value reads as a number that is not finite"; "put it in quotes")
        }
        Budget { .. } | AliasReplayLimitExceeded { .. } => problem!(
            "the YAML is past a limit: {error}";
            "a file may nest 100 deep and use 10,000 aliases that expand to 250,000 nodes in all"
        ),
        _ => {
            problem!("{}", error.render_with_formatter(&serde_saphyr::UserMessageFormatter); "{}", cure(text, line))
        }
    }
}

/// The hint for a syntax error. It names an invisible character on or next to the failing line.
fn cure(text: &str, line: u64) -> String {
    let mut near = (1u64..).zip(text.lines()).filter(|(number, _)| number.abs_diff(line) <= 1);
    let unseen = near.find_map(|(number, text)| {
        if text.contains('\u{a0}') {
            Some(format!("replace the no-break space in line {number} with a plain one"))
        } else if text.trim_start_matches(' ').starts_with('\t') {
            Some(format!("indent line {number} with spaces, not tabs"))
        } else {
            None
        }
    });
    unseen.unwrap_or_else(|| format!("correct line {line} of the file"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn scalars_read_as_kubectl_reads_them() {
        let read =
            documents(b"mode: 0644\nflag: yes\ntext: '0644'\n---\n# nothing\n---\n").unwrap();
        assert_eq!(read, [json!({"mode": 420, "flag": true, "text": "0644"})]);
    }

    #[test]
    fn alias_bombs_and_deep_nesting_are_refused() {
        let level = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(10));
        let bomb = "a0: &a0 x\n".to_owned() + &(1..12).map(level).collect::<String>();
        for text in [bomb, "[".repeat(200) + &"]".repeat(200)] {
            // The stack of the main thread, where files are read. A test's own is a quarter of it.
            let main = std::thread::Builder::new().stack_size(8 << 20);
            let read = main.spawn(move || documents(text.as_bytes())).unwrap();
            let error = read.join().unwrap().unwrap_err().to_string();
            assert!(error.contains("limit"), "{error}");
        }
    }

    #[test]
    fn an_error_quotes_no_content() {
        let error = documents(b"key: hunter2\n  broken: [\n").unwrap_err();
        assert!(!format!("{error:?}").contains("hunter2"));
        let error = documents(b"key: 7305e918264\n").unwrap_err();
        assert!(!format!("{error:?}").contains("7305"));
    }

    #[test]
    fn a_broken_stream_of_json_is_refused_at_the_line_of_its_fault() {
        let error =
            documents(b"{\"a\": 1}\n{\"a\": 2}\n{\"a\": hunter2}\n").unwrap_err().to_string();
        assert!(error.contains("line 3") && !error.contains("hunter2"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::util::testing::seeded(512))]

        #[test]
        fn text_is_written_as_text(text in "yes|No|y|~|null|0644|1e3|0x1F|1_000|[ -~\n\t]{0,30}|\\PC{0,8}") {
            let value = json!({"key": text, "list": [text]});
            prop_assert_eq!(parse::<Value>(to_string(&value).unwrap().as_bytes()).unwrap(), value);
        }
    }
}

//! Finds the line of a value in YAML text. Only an error needs one, so the text is read again for it.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

/// The line of the key or item at `path`, or of the last step of `path` that is there.
///
/// `document` counts those that are not empty. A path may lead on into a block of text that is YAML itself.
pub fn line_of(text: &str, document: usize, path: &[String]) -> Option<usize> {
    let mut options = super::options();
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    let documents: Vec<Outline> =
        serde_saphyr::from_str_multiple_with_options(text, options).ok()?;
    let mut outline = documents.iter().filter(|root| !root.parts.is_empty()).nth(document)?;
    let mut line = None;
    for (depth, step) in path.iter().enumerate() {
        let Some(part) = outline.parts.iter().rfind(|part| part.step == *step) else {
            return line_in_block(text, line?, &outline.text, &path[depth..]).or(line);
        };
        line = Some(part.line);
        outline = &part.outline;
    }
    line
}

/// `None` unless the block's lines are those after `key_line`, which they are not in a quoted text.
fn line_in_block(text: &str, key_line: usize, block: &str, path: &[String]) -> Option<usize> {
    let inner = line_of(block, 0, path)?;
    let is_same = text.lines().nth(key_line + inner - 1)?.ends_with(block.lines().nth(inner - 1)?);
    is_same.then_some(key_line + inner)
}

/// A mapping's or a list's parts, or a text.
#[derive(Default)]
struct Outline {
    parts: Vec<OutlinePart>,
    text: String,
}

struct OutlinePart {
    /// A key, or the number of an item.
    step: String,
    line: usize,
    outline: Outline,
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, outline)) = map.next_entry::<Spanned<String>, _>()? {
            let line = key.defined.line() as usize;
            self.parts.push(OutlinePart { step: key.value, line, outline });
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(item) = list.next_element::<Spanned<Self>>()? {
            let step = self.parts.len().to_string();
            let line = item.defined.line() as usize;
            self.parts.push(OutlinePart { step, line, outline: item.value });
        }
        Ok(self)
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self { text: text.to_owned(), ..self })
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_none<E>(self) -> Result<Self, E> {
        Ok(self)
    }
}

//! A YAML file that the user wrote, kept so that an error can name a line of it.

use std::path::Path;

use crate::util::{text, yaml};

/// The default is no file, in which nothing has a place.
#[derive(Clone, Debug, Default)]
pub struct SourceFile {
    pub name: String,
    text: String,
    overridden: Vec<String>,
}

impl SourceFile {
    pub fn new(path: &Path, bytes: &[u8]) -> Self {
        let text = text::decode(bytes).unwrap_or_default().into_owned();
        Self { name: path.display().to_string(), text, overridden: Vec::new() }
    }

    /// Notes the keys whose values come from the command line instead.
    pub fn overridden_by(self, keys: Vec<String>) -> Self {
        Self { overridden: keys, ..self }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// `FILE: line N` for a path of keys and item numbers. `None` if the value is not from this file.
    pub fn place(&self, path: &[String]) -> Option<String> {
        self.place_in_document(0, path)
    }

    pub fn place_in_document(&self, document: usize, path: &[String]) -> Option<String> {
        if self.overridden.contains(path.first()?) {
            return None;
        }
        let line = yaml::line_of(&self.text, document, path)?;
        Some(format!("{}: line {line}", self.name))
    }
}

//! The user's own keys and certificates, or the assets' copies once the originals are gone.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::pki::{Certificate, Key, Pair};
use crate::util::error::Hint;
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::{say, yaml};

/// A file that a setting names.
pub struct OwnFile<'a> {
    path: &'a Path,
    bytes: Vec<u8>,
}

impl<'a> OwnFile<'a> {
    /// If `path` is gone, reads `copy` in `tls/`, but only if the last render imported it from that path.
    pub fn read(setting: &str, path: &'a Path, copy: &str, present: &Tree) -> Result<Self> {
        let was_imported = || {
            let earlier =
                present.get(asset::SETTINGS).and_then(|bytes| yaml::parse::<Value>(bytes).ok());
            earlier.is_some_and(|settings| settings[setting].as_str() == path.to_str())
        };
        let copy = format!("{}/{copy}", asset::TLS);
        let bytes = match present.get(&copy) {
            Some(bytes) if !path.exists() && was_imported() => {
                say::note(format_args!("{} is gone, so its copy {copy} is kept", path.display()));
                bytes.clone()
            }
            _ => files::read(path).hint("give the path of a PEM file that you may read")?,
        };
        Ok(Self { path, bytes })
    }

    pub fn certificates(&self) -> Result<Vec<Certificate>> {
        Certificate::parse_all(&self.bytes).with_context(|| self.path.display().to_string())
    }

    /// Pairs `key` with its certificate in this file, and returns all of the file's certificates too.
    pub fn pair_with(&self, key: &Self) -> Result<(Pair, Vec<Certificate>)> {
        let mut chain = self.certificates()?;
        let private = Key::parse(&key.bytes).with_context(|| key.path.display().to_string())?;
        chain.sort_by_key(|certificate| !certificate.belongs_to(&private));
        let pair = Pair::new(chain[0].clone(), private)
            .with_context(|| format!("{} and {}", key.path.display(), self.path.display()))?;
        Ok((pair, chain))
    }
}

//! One file of containerd's configuration, in whichever version it is written.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use crate::util::{files, text};

pub struct File {
    pub path: PathBuf,
    document: DocumentMut,
    version: i64,
    /// A short description of each change, for the user.
    pub changes: Vec<String>,
}

/// A CRI setting, whose key depends on the file's version.
#[derive(Clone, Copy)]
pub enum Setting<'a> {
    /// The path of a setting within the runtime's table.
    Runtime(&'a [&'a str]),
    /// The path of a setting within the table `registry`.
    Registry(&'a [&'a str]),
    PauseImage,
}

impl File {
    /// An imported file that names no version inherits the version of `main`.
    pub fn read(path: &Path, main: Option<&Self>) -> Result<Self> {
        let bytes = files::read_if_present(path)?.unwrap_or_default();
        // The parser's full error would quote a line, which may hold a registry's password.
        let parse = || {
            text::decode(&bytes)?
                .parse()
                .map_err(|error: toml_edit::TomlError| anyhow!("{}", error.message()))
        };
        let document: DocumentMut = parse().with_context(|| path.display().to_string())?;
        let named = document.get("version").and_then(Item::as_integer);
        let version = named.or(main.map(|main| main.version)).unwrap_or(1);
        Ok(Self { path: path.into(), document, version, changes: Vec::new() })
    }

    pub fn text(&self) -> String {
        self.document.to_string()
    }

    /// The imported files, in containerd's order.
    pub fn imports(&self) -> Result<Vec<PathBuf>> {
        let listed = self.document.get("imports").and_then(Item::as_array).into_iter().flatten();
        let mut imports = Vec::new();
        for import in listed.filter_map(Value::as_str) {
            let path = files::folder_of(&self.path).join(import);
            if import.contains('*') {
                let matches = glob::glob(&path.to_string_lossy());
                imports.extend(matches.with_context(|| format!("the import {import}"))?.flatten());
            } else {
                imports.push(path);
            }
        }
        Ok(imports)
    }

    pub fn turn_cri_on(&mut self) {
        let Some(disabled) = self.document.get_mut("disabled_plugins").and_then(Item::as_array_mut)
        else {
            return;
        };
        let is_cri = |name: &str| name.split('.').any(|word| word == "cri");
        let count = disabled.len();
        disabled.retain(|name| !name.as_str().is_some_and(is_cri));
        if disabled.len() < count {
            self.changes.push("CRI is on".into());
        }
    }

    /// Whether the file has no key whose meaning depends on the version.
    pub fn suits_any_version(&self) -> bool {
        let is_set = |item: &Item| item.as_array().is_none_or(|list| !list.is_empty());
        let keys = ["version", "plugins", "disabled_plugins", "required_plugins"];
        !keys.iter().any(|key| self.document.get(key).is_some_and(is_set))
    }

    pub fn version(&self) -> i64 {
        self.version
    }

    pub fn set_version(&mut self, version: i64) {
        self.version = version;
        self.document.insert("version", toml_edit::value(version));
    }

    pub fn get(&self, setting: Setting) -> Option<&Item> {
        self.key_path(setting).iter().try_fold(self.document.as_item(), |item, key| item.get(key))
    }

    pub fn set(&mut self, setting: Setting, mut value: Value) -> Result<()> {
        let path = self.key_path(setting);
        let (key, parents) = path.split_last().context("a setting has a name")?;
        self.changes.push(format!("{key} = {value}"));
        let item = self.table(parents)?.entry(key).or_insert(Item::None);
        // A comment at the end of the line belongs to the old value.
        let comments = item.as_value().map(|old| old.decor().clone()).unwrap_or_default();
        *value.decor_mut() = comments;
        *item = value.into();
        Ok(())
    }

    pub fn remove(&mut self, setting: Setting) -> Result<()> {
        let path = self.key_path(setting);
        if let Some((key, parents)) = path.split_last().filter(|_| self.get(setting).is_some()) {
            self.table(parents)?.remove(key);
            self.changes.push(format!("{key} is gone"));
        }
        Ok(())
    }

    /// Creates any missing table on the path.
    fn table(&mut self, path: &[&str]) -> Result<&mut dyn TableLike> {
        let mut table: &mut dyn TableLike = self.document.as_table_mut();
        for key in path {
            if !table.contains_key(key) {
                let mut empty = Table::new();
                empty.set_implicit(true);
                table.insert(key, empty.into());
            }
            let child = table.get_mut(key).and_then(Item::as_table_like_mut);
            table = child
                .with_context(|| format!("{key} in {} is not a table", self.path.display()))?;
        }
        Ok(table)
    }

    fn key_path<'a>(&self, setting: Setting<'a>) -> Vec<&'a str> {
        let plugin = match self.version {
            ..=1 => "cri",
            2 => "io.containerd.grpc.v1.cri",
            _ => "io.containerd.cri.v1.runtime",
        };
        match setting {
            Setting::Runtime(path) => [&["plugins", plugin], path].concat(),
            Setting::Registry(path) if self.version <= 2 => {
                [&["plugins", plugin, "registry"], path].concat()
            }
            Setting::Registry(path) => {
                [&["plugins", "io.containerd.cri.v1.images", "registry"], path].concat()
            }
            Setting::PauseImage if self.version <= 2 => vec!["plugins", plugin, "sandbox_image"],
            Setting::PauseImage => {
                vec!["plugins", "io.containerd.cri.v1.images", "pinned_images", "sandbox"]
            }
        }
    }
}

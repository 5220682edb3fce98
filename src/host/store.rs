//! The records in /var/lib/bootkube: versioned, checksummed, and each kept twice.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use walkdir::WalkDir;

use crate::util::error::refuse;
use crate::util::files::{self, PRIVATE};
use crate::util::layout::host::STATE;
use crate::util::wait::off_thread;
use crate::util::{format, text};

/// The format in which a record last changed its shape. Later ones have only added records.
const RECORD_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    sha256: String,
    data: Value,
}

#[derive(Clone)]
pub struct Store(pub PathBuf);

impl Store {
    pub fn host() -> Self {
        Self(STATE.into())
    }

    /// Runs changes one at a time on another thread: the agent's only thread must not wait for a disk.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        static WRITER: Mutex<()> = Mutex::new(());
        let store = self.clone();
        off_thread(move || {
            let _only_writer = WRITER.lock();
            change(&store)
        })
        .await
    }

    /// The intact record of that name, or `None` if none was ever saved.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let paths = self.paths(name);
        let mut failure = None;
        for path in &paths {
            match files::read_if_present(path) {
                Ok(bytes) => {
                    if let Some(data) = open(path, bytes)? {
                        return serde_json::from_value(data)
                            .with_context(|| format!("cannot read {}", path.display()));
                    }
                }
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if let Some(error) = failure {
            return Err(error);
        }
        match paths.iter().find(|path| path.exists()) {
            Some(path) => refuse!(
                "{} is damaged, and so is its second copy", path.display();
                "start bootkube-agent, which rebuilds it"
            ),
            None => Ok(None),
        }
    }

    /// Returns whether the record changed.
    pub fn save(&self, name: &str, record: &impl Serialize) -> Result<bool> {
        let [current, previous] = self.paths(name);
        let data = serde_json::to_value(record)?;
        // An unreadable record is replaced, like a damaged one.
        if open(&current, files::read(&current).ok())?.as_ref() == Some(&data) {
            return Ok(false);
        }
        write(&current, data.clone())?;
        write(&previous, data)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o700))?;
        Ok(true)
    }

    /// Makes the two copies of each record alike again. Returns the names of those with no intact copy.
    pub fn mend(&self) -> Result<Vec<String>> {
        let paths = WalkDir::new(&self.0).max_depth(2).into_iter().flatten();
        let name_of = |path: &Path| {
            let name = path.strip_prefix(&self.0).ok()?.to_str()?.strip_suffix(".json")?;
            Some(name.trim_end_matches(".previous").to_owned())
        };
        let mut lost = Vec::new();
        for name in paths.filter_map(|entry| name_of(entry.path())).collect::<BTreeSet<_>>() {
            let copies = self.paths(&name);
            let [current, previous] =
                copies.each_ref().map(|path| open(path, files::read(path).ok()));
            let found = [current?, previous?];
            let Some(intact) = found.iter().flatten().next() else {
                // A disk that fails to read may do better next time.
                copies.iter().try_for_each(|path| files::read_if_present(path).map(drop))?;
                lost.push(name);
                continue;
            };
            for (path, _) in
                copies.iter().zip(&found).filter(|(_, data)| data.as_ref() != Some(intact))
            {
                write(path, intact.clone())?;
                tracing::info!("wrote {} anew, from the other copy", path.display());
            }
        }
        Ok(lost)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        self.paths(name).iter().rev().try_for_each(files::remove)
    }

    fn paths(&self, name: &str) -> [PathBuf; 2] {
        ["json", "previous.json"].map(|suffix| self.0.join(format!("{name}.{suffix}")))
    }
}

/// `None` if the file is missing or damaged.
fn open(path: &Path, bytes: Option<Vec<u8>>) -> Result<Option<Value>> {
    let envelope = bytes.and_then(|bytes| serde_json::from_slice::<Envelope>(&bytes).ok());
    let intact = envelope.filter(|found| found.sha256 == checksum(found.format, &found.data));
    let Some(envelope) = intact else { return Ok(None) };
    format::check(path.display(), Some(envelope.format.into()))?;
    Ok(Some(envelope.data))
}

fn write(path: &Path, data: Value) -> Result<bool> {
    let envelope = Envelope { format: RECORD_FORMAT, sha256: checksum(RECORD_FORMAT, &data), data };
    files::write(path, serde_json::to_vec_pretty(&envelope)?, PRIVATE)
}

fn checksum(format: u32, data: &Value) -> String {
    text::sha256(format!("{format}\n{data}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_cannot_be_read_falls_back_to_its_second_copy() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store(dir.path().into());
        assert!(store.save("spec", &"old").unwrap() && store.save("spec", &"new").unwrap());
        let [current, previous] = store.paths("spec");
        // Reading a folder fails, even for root.
        fs::remove_file(&current).unwrap();
        fs::create_dir(&current).unwrap();
        assert_eq!(store.load::<String>("spec").unwrap().unwrap(), "new");

        fs::remove_file(previous).unwrap();
        assert!(store.load::<String>("spec").unwrap_err().is::<std::io::Error>());
    }

    #[test]
    fn any_damage_to_a_record_falls_back_to_its_second_copy() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store(dir.path().into());
        let path = dir.path().join("spec.json");
        assert_eq!(store.load::<String>("spec").unwrap(), None);
        assert!(store.save("spec", &"old").unwrap() && store.save("spec", &"new").unwrap());
        assert!(!store.save("spec", &"new").unwrap());
        assert_eq!(store.load::<String>("spec").unwrap().unwrap(), "new");

        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x04;
            for damaged in [&whole[..at], &flipped] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(store.load::<String>("spec").unwrap().unwrap(), "new", "at byte {at}");
            }
        }
        fs::write(dir.path().join("spec.previous.json"), "").unwrap();
        assert!(store.load::<String>("spec").unwrap_err().to_string().contains("damaged"));
    }

    #[test]
    fn either_copy_is_mended_from_the_other_and_a_record_with_neither_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store(dir.path().into());
        store.save("specs/a", &"kept").unwrap();
        for path in store.paths("specs/a").iter().cycle().take(3) {
            fs::write(path, "").unwrap();
            assert!(store.mend().unwrap().is_empty());
        }
        assert_eq!(store.load::<String>("specs/a").unwrap().unwrap(), "kept");
        store.paths("specs/a").iter().for_each(|path| fs::write(path, "{}").unwrap());
        assert_eq!(store.mend().unwrap(), ["specs/a"]);
    }
}

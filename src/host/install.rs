//! Puts files on this host in a way that `reset` can undo.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Host;
use crate::assets;
use crate::files::{self, Tree};
use crate::layout::host::{PROGRAM, STATE};

#[derive(Default)]
pub struct Install(BTreeMap<PathBuf, (Vec<u8>, u32)>);

impl Install {
    pub fn add(&mut self, path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>, mode: u32) {
        self.0.insert(path.into(), (bytes.into(), mode));
    }

    pub fn add_tree(&mut self, folder: &str, tree: &Tree) {
        for (path, bytes) in tree {
            self.add(format!("{folder}/{path}"), bytes.clone(), assets::mode(path));
        }
    }

    /// Writes the files and this program, and says whether that changed any.
    pub fn commit(self, host: &mut Host) -> Result<bool> {
        let (this, program) = (Path::new("/proc/self/exe"), Path::new(PROGRAM));
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let is_in_place = identity(this) == identity(program);
        for path in self.0.keys().map(PathBuf::as_path).chain((!is_in_place).then_some(program)) {
            if host.installed.insert(path.to_owned()) && path.is_file() {
                copy(path, &displaced(path))?;
            }
        }
        // The record comes first, so that no file is ever on the host without being in it.
        host.save()?;
        fs::create_dir_all(&host.static_pod_dir)?;
        let mut changed =
            !is_in_place && !same_content(this, program) && copy(this, program).map(|()| true)?;
        for (path, (bytes, mode)) in self.0 {
            changed |= files::write(path, bytes, mode)?;
        }
        Ok(changed)
    }
}

/// Removes an installed file, and puts back the operator's file that it had replaced.
pub fn undo(path: &Path) -> Result<()> {
    if displaced(path).exists() { copy(&displaced(path), path) } else { files::remove(path) }
}

fn displaced(path: &Path) -> PathBuf {
    format!("{STATE}/displaced{}", path.display()).into()
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from)?;
    let mode = source.metadata()?.permissions().mode() & 0o777;
    files::write_with(to, mode, |file| Ok(std::io::copy(&mut source, file).map(drop)?))
}

fn same_content(a: &Path, b: &Path) -> bool {
    fs::read(b).is_ok_and(|b| fs::read(a).is_ok_and(|a| a == b))
}

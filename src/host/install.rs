//! Puts files on this host in a way that `reset` can undo.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{Access, access};
use walkdir::WalkDir;

use super::agent::THIS_PROGRAM;
use super::{LocalHost, preserve, selinux};
use crate::assets;
use crate::util::files::{self, EXECUTABLE, Tree};
use crate::util::layout::host::{PROGRAM, STATE};

#[derive(Default)]
pub struct Install(BTreeMap<PathBuf, (Vec<u8>, u32)>);

impl Install {
    pub fn add(&mut self, path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>, mode: u32) {
        self.0.insert(path.into(), (bytes.into(), mode));
    }

    pub fn add_tree(&mut self, folder: &str, tree: &Tree) {
        for (path, bytes) in tree {
            self.add(format!("{folder}/{path}"), bytes.clone(), assets::mode(path, bytes));
        }
    }

    /// Writes the files, and says whether that changed any.
    pub fn commit(self, host: &mut LocalHost) -> Result<bool> {
        claim(host, self.0.keys().map(PathBuf::as_path))?;
        let mut changed = false;
        for (path, (bytes, mode)) in self.0 {
            changed |= files::write(path, bytes, mode)?;
        }
        Ok(changed)
    }
}

/// Records these files as bootkube's, and keeps a copy of any that the operator had there.
pub fn claim<'a>(host: &mut LocalHost, paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    for path in paths {
        if host.installed.insert(path.to_owned()) && is_file_or_link(path) {
            // The original may be protected only by its folder's mode.
            files::create_folder(STATE.as_ref())?;
            fs::set_permissions(STATE, Permissions::from_mode(0o700))?;
            preserve::copy(path, &displaced(path))?;
        }
    }
    host.save()
}

/// Like [`claim`], for a file that [`preserve::rewrite`] will change. A link's target is claimed too.
pub fn claim_for_rewrite(host: &mut LocalHost, path: &Path) -> Result<()> {
    claim(host, [path, &preserve::behind_link(path)])
}

/// Installs the running program where the units and the bridge network run it.
pub fn this_program(host: &mut LocalHost) -> Result<()> {
    let program = Path::new(PROGRAM);
    if !is_this_program() {
        claim(host, [program])?;
        let mut running = File::open(THIS_PROGRAM)?;
        files::write_with(program, EXECUTABLE, |file| Ok(io::copy(&mut running, file)?))?;
    }
    selinux::label_as_program(program);
    Ok(())
}

/// Lets an operator who logs in run `bootkube`, unless the host has one or, as on Flatcar, /usr is read-only.
pub fn link_onto_path(host: &mut LocalHost) -> Result<()> {
    let link = Path::new("/usr/local/bin/bootkube");
    if !is_file_or_link(link) && access(files::folder_of(link), Access::WRITE_OK).is_ok() {
        claim(host, [link])?;
        symlink(PROGRAM, link)?;
    }
    Ok(())
}

/// Whether the file that the units run is the one that this process was started from.
pub fn is_this_program() -> bool {
    let identity =
        |path: &str| Path::new(path).metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(THIS_PROGRAM) == identity(PROGRAM)
}

/// Removes an installed file, and puts back the operator's file that it had replaced.
pub fn undo(path: &Path) -> Result<()> {
    let kept = displaced(path);
    if is_file_or_link(&kept) { preserve::copy(&kept, path) } else { files::remove(path) }
}

/// The paths at which bootkube has replaced a file of the operator's.
pub fn all_displaced() -> impl Iterator<Item = PathBuf> {
    let folder = displaced("/".as_ref());
    let kept =
        WalkDir::new(&folder).into_iter().flatten().filter(|entry| !entry.file_type().is_dir());
    kept.filter_map(move |entry| {
        Some(Path::new("/").join(entry.path().strip_prefix(&folder).ok()?))
    })
}

fn displaced(path: &Path) -> PathBuf {
    format!("{STATE}/displaced{}", path.display()).into()
}

fn is_file_or_link(path: &Path) -> bool {
    path.is_file() || path.is_symlink()
}

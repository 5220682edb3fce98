//! Reading files within a limit, and writing them so that a power cut leaves the old or the new.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use walkdir::WalkDir;

use crate::util::error::{Hint, refuse};

/// The contents of a folder, by relative path.
pub type Tree = BTreeMap<String, Vec<u8>>;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;
pub const EXECUTABLE: u32 = 0o755;

pub const MAX_MEGABYTES: u64 = 32;

pub fn read(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    let path = path.as_ref();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((MAX_MEGABYTES << 20) + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    if bytes.len() as u64 > MAX_MEGABYTES << 20 {
        refuse!("{} is larger than {MAX_MEGABYTES} MiB", path.display(); "split it into several files");
    }
    bytes.shrink_to_fit();
    Ok(bytes)
}

pub fn read_if_present(path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
    match read(path) {
        Err(error) if error.downcast_ref().is_some_and(is_absent) => Ok(None),
        result => result.map(Some),
    }
}

/// Reads the `wanted` files under `root`, leaving out hidden files and editors' backups.
pub fn read_tree(root: impl AsRef<Path>, wanted: impl Fn(&str) -> bool) -> Result<Tree> {
    let root = root.as_ref();
    let mut tree = Tree::new();
    if !root.exists() {
        return Ok(tree);
    }
    let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).display().to_string();
    // Skips dangling links that nobody wants, such as an editor's lock file.
    let is_ignored_link = |path: &Path| {
        path.is_symlink() && !path.exists() && (is_litter(path) || !wanted(&relative(path)))
    };
    let walk = WalkDir::new(root).follow_links(true).into_iter();
    for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_litter(entry.path())) {
        let entry = match entry {
            Err(error) if error.path().is_some_and(is_ignored_link) => continue,
            entry => entry
                .with_context(|| format!("cannot read {}", root.display()))
                .hint("make that path readable, or remove it")?,
        };
        let path = relative(entry.path());
        if entry.file_type().is_file() && wanted(&path) {
            tree.insert(path, read(entry.path())?);
        }
    }
    Ok(tree)
}

pub fn is_litter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '#']) || name.ends_with('~')
}

/// The part of `tree` under `folder`, relative to it.
pub fn subtree(tree: &Tree, folder: &str) -> Tree {
    let relative = |path: &str| Some(path.strip_prefix(folder)?.strip_prefix('/')?.to_owned());
    tree.iter().filter_map(|(path, bytes)| Some((relative(path)?, bytes.clone()))).collect()
}

/// `tree`, moved into `folder`.
pub fn nested(folder: &str, tree: Tree) -> impl Iterator<Item = (String, Vec<u8>)> {
    tree.into_iter().map(move |(path, bytes)| (format!("{folder}/{path}"), bytes))
}

/// Replaces a file durably, and says whether that changed it.
pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>, mode: u32) -> Result<bool> {
    let path = path.as_ref();
    let bytes = bytes.as_ref();
    if fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(false);
    }
    write_with(path, mode, |file| Ok(file.write_all(bytes)?))?;
    Ok(true)
}

/// Replaces a file durably with what `fill` writes.
pub fn write_with<T>(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> Result<T>,
) -> Result<T> {
    let replace = || {
        create_folder(folder_of(path))?;
        // The file is 0600 until it is complete, and its name starts with a dot, so a kubelet skips it.
        let mut staged = NamedTempFile::new_in(folder_of(path))?;
        let filled = fill(staged.as_file_mut())?;
        staged.as_file().set_permissions(Permissions::from_mode(mode))?;
        staged.as_file().sync_all()?;
        // Writes are cached in large blocks, which a program run from this file would map whole.
        let _ = rustix::fs::fadvise(&staged, 0, None, rustix::fs::Advice::DontNeed);
        staged.persist(path).map_err(|failure| failure.error)?;
        sync(folder_of(path))?;
        anyhow::Ok(filled)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file or a whole folder durably, if it is there.
pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    let removed = fs::symlink_metadata(path).and_then(|found| {
        if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    });
    match removed.and_then(|()| sync(folder_of(path))) {
        Err(error) if is_absent(&error) => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Removes what is in a folder, but not the folder, which may be a mount point.
pub fn empty_folder(folder: impl AsRef<Path>) -> Result<()> {
    fs::read_dir(folder).into_iter().flatten().try_for_each(|entry| remove(entry?.path()))
}

pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let from = from.as_ref();
    let to = to.as_ref();
    fs::rename(from, to)
        .and_then(|()| sync(folder_of(to)))
        .with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether the paths are the same, or one is inside the other. Neither has to exist.
pub fn overlap(one: &Path, other: &Path) -> bool {
    let real = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        path.ancestors()
            .find_map(|part| Some(part.canonicalize().ok()?.join(path.strip_prefix(part).ok()?)))
    };
    real(one).zip(real(other)).is_some_and(|(a, b)| a.starts_with(&b) || b.starts_with(&a))
}

/// A new folder survives a power cut only once its parent is synced.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() || folder == Path::new(".") {
        return Ok(());
    }
    create_folder(folder_of(folder))?;
    fs::create_dir_all(folder)?;
    sync(folder_of(folder))
}

/// Makes a file's content, or a folder's entries, survive a power cut.
pub fn sync(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some file systems, such as the kernel's own, have nothing to sync and say so.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

fn is_absent(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

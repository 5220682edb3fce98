//! Writes an asset directory, and never over a hand edit.
//!
//! A new directory appears whole, by one rename. In an existing one, all files are staged first and
//! then renamed one by one: a crash can leave some old and some new, which the next render completes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};

use crate::pki::table::{CA, ETCD_CA, FRONT_PROXY_CA, SERVICE_ACCOUNT};
use crate::pki::{CA_SIGNER, CLUSTER_ID};
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, PRIVATE, PUBLIC, Tree};
use crate::util::layout::{ENCRYPTION, asset};
use crate::util::text::{self, sha256};

type Checksums = BTreeMap<String, String>;

/// The writes and removals that bring a folder up to date with a render. The user's own files stay.
pub struct Rewrite<'a> {
    dir: &'a Path,
    writes: Tree,
    obsolete: Vec<String>,
    /// Each path that is "changed", "added" or "removed". `None` if this is the folder's first render.
    pub changed: Option<Vec<(&'static str, String)>>,
}

impl<'a> Rewrite<'a> {
    pub fn new(dir: &'a Path, mut rendered: Tree, force: bool) -> Result<Self> {
        let earlier = read_checksums(dir)?;
        let checksums: Checksums =
            rendered.iter().map(|(path, bytes)| (path.clone(), sha256(bytes))).collect();
        let [mut edited, mut lost, mut obsolete] = Default::default();
        let mut changed = Vec::new();
        for path in checksums.keys().chain(earlier.keys()).collect::<BTreeSet<_>>() {
            let present = files::read_if_present(dir.join(path))?.map(sha256);
            let note = |list: &mut Vec<String>| list.push(path.clone());
            match (earlier.get(path), present.as_ref(), checksums.get(path)) {
                (_, present, wanted) if present == wanted => {
                    if rendered.get(path).is_some_and(|bytes| !is_exposed(dir, path, bytes)) {
                        rendered.remove(path);
                    }
                    continue;
                }
                (Some(old), None, Some(new)) if old != new && is_irreplaceable(path) && !force => {
                    note(&mut lost)
                }
                (old, Some(present), _) if old != Some(present) && !force => note(&mut edited),
                (_, _, None) => note(&mut obsolete),
                _ => {}
            }
            let verb = match (present, checksums.get(path)) {
                (None, _) => "added",
                (_, None) => "removed",
                _ => "changed",
            };
            changed.push((verb, path.clone()));
        }
        if !lost.is_empty() {
            refuse!(
                "an earlier render made {} in {}, which a cluster cannot do without", text::join(lost, ", "), dir.display();
                "put back what is missing: a control-plane host has it in /etc/kubernetes/tls; for a new cluster, give --force"
            );
        }
        if !edited.is_empty() {
            refuse!(
                "this would overwrite hand edits in {}: {}", dir.display(), text::join(edited, ", ");
                "keep an edit as a patch in the --config file, or give --force to discard it"
            );
        }
        if checksums != earlier {
            rendered.insert(asset::CHECKSUMS.into(), format_checksums(&checksums));
        }
        let changed = (!earlier.is_empty()).then_some(changed);
        Ok(Self { dir, writes: rendered, obsolete, changed })
    }

    /// What carrying it out would make of the folder's files.
    pub fn outcome(mut self, mut present: Tree) -> Tree {
        present.retain(|path, _| !self.obsolete.contains(path));
        present.append(&mut self.writes);
        present
    }

    pub fn carry_out(&self) -> Result<()> {
        commit(self.dir, &self.writes)?;
        for path in self.obsolete.iter().map(|path| self.dir.join(path)) {
            files::remove(&path)?;
            // Removes the folders that are now empty, and stops at the first that is not.
            let _ = path.ancestors().skip(1).try_for_each(fs::remove_dir);
        }
        Ok(())
    }
}

/// Replaces some files and their checksums, so that the next render does not take them for hand edits.
pub fn update(dir: &Path, changed: Tree) -> Result<()> {
    update_and_remove(dir, changed, &[])
}

pub fn update_and_remove(dir: &Path, mut changed: Tree, gone: &[String]) -> Result<()> {
    let mut checksums = read_checksums(dir)?;
    checksums.retain(|path, _| !gone.contains(path));
    checksums.extend(changed.iter().map(|(path, bytes)| (path.clone(), sha256(bytes))));
    changed.insert(asset::CHECKSUMS.into(), format_checksums(&checksums));
    commit(dir, &changed)?;
    gone.iter().try_for_each(|path| files::remove(dir.join(path)))
}

/// Only what is known to hold no secret is readable by others.
pub fn mode(path: &str, bytes: &[u8]) -> u32 {
    let is_in = |folder: &str| path.starts_with(&format!("{folder}/"));
    let is_public = [".crt", ".pub", CA_SIGNER].iter().any(|suffix| path.ends_with(suffix))
        || [asset::MANIFESTS, asset::STATIC_MANIFESTS, "kubelet"].into_iter().any(is_in);
    let may_be_secret = |text: &str| text.contains("Secret") || text.contains("PRIVATE KEY");
    if is_public && text::decode(bytes).is_ok_and(|text| !may_be_secret(&text)) {
        PUBLIC
    } else {
        PRIVATE
    }
}

/// The files as a tar archive that is the same for the same files, with root as their owner.
pub fn archive<'a>(files: impl IntoIterator<Item = (&'a String, &'a Vec<u8>)>) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(mode(path, bytes));
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path, bytes.as_slice())?;
    }
    Ok(archive.into_inner()?)
}

/// Whether anyone may read a private file, as after a copy that dropped the modes.
fn is_exposed(dir: &Path, path: &str, bytes: &[u8]) -> bool {
    mode(path, bytes) == PRIVATE
        && fs::metadata(dir.join(path)).is_ok_and(|found| found.mode() & 0o004 != 0)
}

fn commit(dir: &Path, tree: &Tree) -> Result<()> {
    if tree.is_empty() {
        return Ok(());
    }
    let result = if dir.exists() { replace_files(dir, tree) } else { create(dir, tree) };
    result
        .with_context(|| format!("cannot write to {}", dir.display()))
        .hint("choose a folder that you may write to, on a disk with free space")
}

fn create(dir: &Path, tree: &Tree) -> Result<()> {
    // Nothing can be renamed to a path that ends in `/.`, which this drops.
    let dir = dir.components().as_path();
    fs::create_dir_all(files::folder_of(dir))?;
    let staged = stage(files::folder_of(dir), tree, false)?;
    let root = staged.path().join("assets");
    // A sync is slow, so only the files that a second render could not make again get one.
    let precious = tree.keys().filter(|path| is_irreplaceable(path));
    let with_folders: BTreeSet<_> = precious.flat_map(|path| Path::new(path).ancestors()).collect();
    with_folders.iter().rev().try_for_each(|path| files::sync(&root.join(path)))?;
    files::rename(root, dir)
}

fn is_irreplaceable(path: &str) -> bool {
    matches!(path.split_once('/'), Some((asset::TLS, file)) if is_cluster_key(file))
}

/// Whether a cluster cannot do without this file of a `tls` folder.
pub fn is_cluster_key(file: &str) -> bool {
    matches!(file, ENCRYPTION | CLUSTER_ID)
        || matches!(
            file.strip_suffix(".key"),
            Some(CA | FRONT_PROXY_CA | ETCD_CA | SERVICE_ACCOUNT)
        )
}

fn replace_files(dir: &Path, tree: &Tree) -> Result<()> {
    let staged = stage(dir, tree, true)?;
    for path in tree.keys() {
        let folder = files::folder_of(&dir.join(path)).to_owned();
        fs::create_dir_all(&folder)?;
        rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK)
            .with_context(|| folder.display().to_string())?;
    }
    // The checksums sort first, so they are renamed last: until then a retry knows the old files as ours.
    for path in tree.keys().rev() {
        fs::rename(staged.path().join("assets").join(path), dir.join(path))?;
    }
    let mut keys = tree.keys().filter(|path| is_irreplaceable(path)).map(|path| dir.join(path));
    Ok(keys.try_for_each(|path| files::sync(files::folder_of(&path)))?)
}

/// Writes `tree` to `assets` in a hidden folder under `parent`, which is removed when dropped.
fn stage(parent: &Path, tree: &Tree, sync: bool) -> Result<tempfile::TempDir> {
    let staged = tempfile::Builder::new().prefix(".bootkube-").tempdir_in(parent)?;
    let mut made = None;
    for (path, bytes) in tree {
        let target = staged.path().join("assets").join(path);
        let folder = Some(files::folder_of(&target).to_owned());
        if made != folder {
            DirBuilder::new().recursive(true).mode(0o755).create(files::folder_of(&target))?;
            made = folder;
        }
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(mode(path, bytes))
            .open(&target)?;
        file.write_all(bytes)?;
        if sync {
            file.sync_all()?;
        }
    }
    Ok(staged)
}

/// In the format of `sha256sum`, so that `sha256sum --check .rendered` lists the hand edits.
fn format_checksums(checksums: &Checksums) -> Vec<u8> {
    checksums.iter().map(|(path, sum)| format!("{sum}  {path}\n")).collect::<String>().into()
}

fn read_checksums(dir: &Path) -> Result<Checksums> {
    let bytes = files::read_if_present(dir.join(asset::CHECKSUMS))?.unwrap_or_default();
    let is_inside = |path: &str| {
        Path::new(path).components().all(|part| matches!(part, std::path::Component::Normal(_)))
    };
    let text = String::from_utf8_lossy(&bytes);
    let entries =
        text.lines().filter_map(|line| line.split_once("  ")).filter(|(_, path)| is_inside(path));
    Ok(entries.map(|(sum, path)| (path.to_owned(), sum.to_owned())).collect())
}

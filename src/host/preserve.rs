//! Rewrites and copies files that may be the operator's, without changing who can read them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, fchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};

use crate::util::files;

const ACCESS_LIST: &str = "system.posix_acl_access";
const SELINUX_LABEL: &str = "security.selinux";
/// The kernel's limit for the value of an extended attribute.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// Gives a file new content, and keeps its mode, its owner and a symbolic link that leads to it.
pub fn rewrite(path: &Path, bytes: impl AsRef<[u8]>, mode_if_new: u32) -> Result<()> {
    let bytes = bytes.as_ref();
    let file = behind_link(path);
    if !file.is_file() {
        return files::write(path, bytes, mode_if_new).map(drop);
    }
    if fs::read(&file).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    write_like(&file, &file, bytes)
}

/// Copies a file with its mode and owner, or a symbolic link as a link.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let Ok(target) = fs::read_link(from) else {
        let content = File::open(from).with_context(|| format!("cannot read {}", from.display()));
        return write_like(from, to, content?);
    };
    let folder = files::folder_of(to);
    files::create_folder(folder)?;
    let link = tempfile::Builder::new().make_in(folder, |staged| symlink(&target, staged))?;
    link.persist(to).with_context(|| format!("cannot write {}", to.display()))?;
    Ok(files::sync(folder)?)
}

/// The file that [`rewrite`] changes. A link to anything but a file, such as /dev/null, is not followed.
pub fn behind_link(path: &Path) -> PathBuf {
    let leads_to_file = path.is_symlink() && path.is_file();
    path.canonicalize().ok().filter(|_| leads_to_file).unwrap_or_else(|| path.to_owned())
}

fn write_like(model: &Path, path: &Path, mut content: impl Read) -> Result<()> {
    let metadata = model.metadata()?;
    files::write_with(path, metadata.mode() & 0o7777, |file| {
        io::copy(&mut content, file)?;
        fchown(&*file, Some(metadata.uid()), Some(metadata.gid()))?;
        match attribute(model, ACCESS_LIST) {
            Some(list) => fsetxattr(&*file, ACCESS_LIST, &list, XattrFlags::empty())?,
            // A new file inherits its folder's default ACL, if there is one.
            None => drop(fremovexattr(&*file, ACCESS_LIST)),
        }
        if let Some(label) = attribute(model, SELINUX_LABEL) {
            // Where the policy forbids this, the file has the label that the policy gives it.
            let _ = fsetxattr(&*file, SELINUX_LABEL, &label, XattrFlags::empty());
        }
        Ok(())
    })
}

fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = vec![0; MAX_ATTRIBUTE];
    let length = getxattr(path, name, &mut value[..]).ok()?;
    value.truncate(length);
    Some(value)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::chown;

    use rustix::fs::setxattr;

    use super::*;
    use crate::host::is_root;
    use crate::util::files::PUBLIC;

    fn access(path: &Path) -> (u32, u32, u32, Option<Vec<u8>>) {
        let found = path.metadata().unwrap();
        (found.mode(), found.uid(), found.gid(), attribute(path, ACCESS_LIST))
    }

    /// In the kernel's form: the owner writes, user 7 reads, and the group may do nothing.
    fn access_list() -> Vec<u8> {
        let entries: [(u16, u16, i32); 5] =
            [(0x01, 6, -1), (0x02, 4, 7), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)];
        let entries = entries.iter().flat_map(|(tag, rights, id)| {
            [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
        });
        2u32.to_le_bytes().into_iter().chain(entries).collect()
    }

    #[test]
    fn a_rewritten_file_and_its_copy_have_the_readers_of_the_original() {
        let dir = tempfile::tempdir().unwrap();
        let [file, link, kept] = ["file", "link", "kept/file"].map(|name| dir.path().join(name));
        files::write(&file, "old", 0o640).unwrap();
        if is_root() {
            chown(&file, Some(12), Some(34)).unwrap();
        }
        symlink("file", &link).unwrap();
        let check = |content: &str| {
            let before = access(&file);
            rewrite(&link, content, PUBLIC).unwrap();
            copy(&file, &kept).unwrap();
            assert_eq!(fs::read_link(&link).unwrap(), Path::new("file"));
            assert_eq!(fs::read_to_string(&kept).unwrap(), content);
            assert_eq!([access(&file), access(&kept)], [before.clone(), before]);
        };
        check("new");
        // Not every file system has access lists.
        if setxattr(&file, ACCESS_LIST, &access_list(), XattrFlags::empty()).is_ok() {
            check("newer");
        }
    }

    #[test]
    fn a_link_that_leads_to_no_file_is_copied_as_it_is_and_never_written_through() {
        let dir = tempfile::tempdir().unwrap();
        let [link, kept] = ["link", "kept"].map(|name| dir.path().join(name));
        symlink("absent", &link).unwrap();
        copy(&link, &kept).unwrap();
        rewrite(&link, "ours", PUBLIC).unwrap();
        assert!(!link.is_symlink() && !dir.path().join("absent").exists());
        copy(&kept, &link).unwrap();
        assert_eq!(fs::read_link(&link).unwrap(), Path::new("absent"));
    }
}

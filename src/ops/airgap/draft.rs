//! The air-gap file while it is written.
//!
//! The manifests give each layer's size, so each has its slot in the archive before its first byte comes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};

use crate::host::site::{blob_path, entry_header};
use crate::util::files::{self, PRIVATE};
use crate::util::hashing::Hashing;
use crate::util::text::sha256;

const TAR_BLOCK: u64 = 512;
/// A slot is read back in pieces of this size.
const PIECE: u64 = 1 << 20;
/// The disk is told to begin writing after each of these, so that little is left for the last sync.
const WRITE_BACK: u64 = 16 << 20;

pub struct Draft {
    path: PathBuf,
    file: Arc<File>,
    /// The offset and the size of each layer, by its digest.
    slots: BTreeMap<String, (u64, u64)>,
    end: u64,
}

/// One layer's place, filled from its start.
pub struct Slot {
    file: Arc<File>,
    offset: u64,
    size: u64,
    pub filled: u64,
    hashed: Hashing<io::Sink>,
}

impl Draft {
    /// Takes up the draft that an earlier run has left of these layers. `sizes` is by digest.
    pub fn open(folder: &Path, sizes: &BTreeMap<String, u64>) -> Result<Self> {
        let path = folder.join(format!("{}.tar", sha256(serde_json::to_vec(sizes)?)));
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .mode(PRIVATE)
            .truncate(false)
            .open(&path)?;
        let (mut slots, mut end) = (BTreeMap::new(), 0);
        for (digest, &size) in sizes {
            let mut header = entry_header(size);
            header.set_path(blob_path(digest))?;
            header.set_cksum();
            file.write_all_at(header.as_bytes(), end)?;
            slots.insert(digest.clone(), (end + TAR_BLOCK, size));
            end += TAR_BLOCK + size.next_multiple_of(TAR_BLOCK);
        }
        file.set_len(end)?;
        Ok(Self { path, file: file.into(), slots, end })
    }

    pub fn empty_slot(&self, digest: &str) -> Slot {
        let (offset, size) = self.slots[digest];
        Slot { file: self.file.clone(), offset, size, filled: 0, hashed: Hashing::new(io::sink()) }
    }

    /// Lets `append` write the rest of the archive, and moves the whole to `output`. It blocks.
    pub fn finish(self, output: &Path, append: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let whole = || {
            (&*self.file).seek(SeekFrom::Start(self.end))?;
            append(&self.file)?;
            anyhow::Ok(self.file.sync_all()?)
        };
        whole().with_context(|| format!("cannot write {}", output.display()))?;
        files::rename(&self.path, output)
    }
}

impl Slot {
    /// Counts what an earlier run has written as filled. What it never reached reads as zeros.
    pub fn resume(mut self) -> Result<Self> {
        while !self.is_full() {
            let mut piece = vec![0; PIECE.min(self.size - self.filled) as usize];
            self.file.read_exact_at(&mut piece, self.offset + self.filled)?;
            if piece.ends_with(&[0; 4]) {
                break;
            }
            self.count(&piece)?;
        }
        Ok(self)
    }

    pub fn is_full(&self) -> bool {
        self.filled == self.size
    }

    pub fn add(mut self, bytes: &[u8]) -> Result<Self> {
        let before = self.filled;
        ensure!(before + bytes.len() as u64 <= self.size, "it is larger than its manifest says");
        self.file.write_all_at(bytes, self.offset + before)?;
        self.count(bytes)?;
        if before / WRITE_BACK != self.filled / WRITE_BACK {
            let _ = fadvise(&self.file, self.offset, self.filled.try_into().ok(), Advice::DontNeed);
        }
        Ok(self)
    }

    /// A slot with other content is marked as empty, so that the next run fetches all of it.
    pub fn check(self, digest: &str) -> Result<()> {
        let is_right = self.is_full() && digest == format!("sha256:{}", self.hashed.sha256());
        if !is_right {
            self.file.write_all_at(&vec![0; PIECE.min(self.size) as usize], self.offset)?;
        }
        ensure!(is_right, "it is damaged");
        Ok(())
    }

    fn count(&mut self, bytes: &[u8]) -> Result<()> {
        self.filled += bytes.len() as u64;
        Ok(self.hashed.write_all(bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn layer(size: u64) -> (String, Vec<u8>) {
        let bytes: Vec<_> = (0..size).map(|at| (at % 251) as u8 + 1).collect();
        (format!("sha256:{}", sha256(&bytes)), bytes)
    }

    #[test]
    fn a_draft_goes_on_where_it_was_cut_and_ends_as_an_archive_of_its_layers() {
        let folder = tempfile::tempdir().unwrap();
        let layers = BTreeMap::from([layer(3 * PIECE + 7), layer(50)]);
        let sizes = layers.iter().map(|(digest, it)| (digest.clone(), it.len() as u64)).collect();
        let open = || Draft::open(folder.path(), &sizes).unwrap();
        for (digest, bytes) in &layers {
            let cut = bytes.len() / 2;
            open().empty_slot(digest).add(&bytes[..cut]).unwrap();
            let slot = open().empty_slot(digest).resume().unwrap();
            let kept = slot.filled as usize;
            assert_eq!(kept, cut - cut % PIECE as usize);
            slot.add(&bytes[kept..]).unwrap().check(digest).unwrap();
            assert!(open().empty_slot(digest).resume().unwrap().is_full());
        }

        let output = folder.path().join("site.tar");
        open().finish(&output, |file| Ok(tar::Builder::new(file).finish()?)).unwrap();
        let mut archive = tar::Archive::new(File::open(output).unwrap());
        for (entry, (digest, bytes)) in archive.entries().unwrap().zip(&layers) {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            assert_eq!(entry.path().unwrap(), Path::new(&blob_path(digest)));
            assert!(content == *bytes);
        }
    }

    #[test]
    fn a_damaged_layer_is_fetched_anew_and_a_long_one_spares_its_neighbour() {
        let folder = tempfile::tempdir().unwrap();
        let (digest, mut bytes) = layer(2 * PIECE);
        let draft = Draft::open(folder.path(), &[(digest.clone(), 2 * PIECE)].into()).unwrap();
        bytes[PIECE as usize + 9] ^= 1;
        let slot = draft.empty_slot(&digest).add(&bytes).unwrap();
        assert!(slot.check(&digest).is_err());
        assert_eq!(draft.empty_slot(&digest).resume().unwrap().filled, 0);
        assert!(draft.empty_slot(&digest).add(&bytes).unwrap().add(b"more").is_err());
    }
}

//! An air-gap file, as `bootkube airgap` writes it, or a folder with the same content.
//!
//! It is a tar archive: an OCI image layout, the programs under the paths of their releases, and an index.

mod import;
mod index;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

pub use self::import::{import, last_imported};
pub use self::index::{INDEX, SiteImage, SiteIndex, blob_path};
use crate::util::error::{Hint, refuse};
use crate::util::files::Tree;
use crate::util::format;
use crate::util::hashing::Hashing;
use crate::util::text::some_of;

const BUFFER: usize = 1 << 20;
const MAX_INDEX: u64 = 32 << 20;
const COPY_AGAIN: &str = "copy it again, or write it anew with `bootkube airgap`";

#[derive(Clone)]
pub struct SiteFile {
    pub name: String,
    content: Arc<SiteContent>,
    /// `None` for a folder that only mirrors the official sites.
    pub index: Option<Arc<SiteIndex>>,
}

enum SiteContent {
    Folder(PathBuf),
    /// With the offset and the size of each entry.
    Archive(File, BTreeMap<String, (u64, u64)>),
}

impl SiteFile {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        if path.is_dir() {
            return Self::with(name, SiteContent::Folder(path.into()));
        }
        let file = File::open(path).with_context(|| format!("cannot read the mirror {name}"));
        Self::of_archive(
            name,
            file.hint("give --mirror a URL, a folder, or a file that `bootkube airgap` wrote")?,
        )
    }

    pub fn of_archive(name: String, file: File) -> Result<Self> {
        let length = file.metadata()?.len();
        let mut entries = BTreeMap::new();
        for entry in tar::Archive::new(&file).entries_with_seek()? {
            let Ok(entry) = entry else {
                refuse!("{name} is damaged, or is no air-gap file"; "{COPY_AGAIN}")
            };
            let path = entry.path()?.to_string_lossy().trim_start_matches("./").to_owned();
            if entry.raw_file_position().saturating_add(entry.size()) > length {
                refuse!("{name} is cut off, in {path}"; "{COPY_AGAIN}");
            }
            entries.insert(path, (entry.raw_file_position(), entry.size()));
        }
        if !entries.contains_key(INDEX) {
            refuse!("{name} is cut off, or is no air-gap file: it has no {INDEX}"; "{COPY_AGAIN}");
        }
        Self::with(name, SiteContent::Archive(file, entries))
    }

    fn with(name: String, content: SiteContent) -> Result<Self> {
        let mut site = Self { name, content: content.into(), index: None };
        if site.has(INDEX) {
            let read = serde_json::from_reader::<_, SiteIndex>(BufReader::new(
                site.read(INDEX)?.1.take(MAX_INDEX),
            ));
            let index = read
                .with_context(|| format!("{INDEX} in {} is damaged", site.name))
                .hint(COPY_AGAIN)?;
            format::check(&site.name, Some(index.format.into()))?;
            site.index = Some(index.into());
        }
        Ok(site)
    }

    pub fn has(&self, path: &str) -> bool {
        match &*self.content {
            SiteContent::Folder(folder) => folder.join(path).is_file(),
            SiteContent::Archive(_, entries) => entries.contains_key(path),
        }
    }

    /// The size and the content of an entry.
    pub fn read(&self, path: &str) -> Result<(u64, Box<dyn Read + '_>)> {
        if !self.has(path) {
            refuse!("{} lacks {path}", self.name; "write it anew with `bootkube airgap`, from this config and for this architecture");
        }
        Ok(match &*self.content {
            SiteContent::Folder(folder) => {
                let file = File::open(folder.join(path))
                    .with_context(|| format!("cannot read {path} in {}", self.name))?;
                (file.metadata()?.len(), Box::new(file))
            }
            SiteContent::Archive(file, entries) => {
                let (offset, size) = entries[path];
                (size, Box::new(ReadAt(file, offset).take(size)))
            }
        })
    }

    /// Refuses a file that lacks one of these images or programs, or in which one is damaged. It blocks.
    pub fn verify(
        &self,
        architectures: &BTreeSet<&str>,
        images: &BTreeSet<String>,
        programs: &[String],
    ) -> Result<()> {
        let Some(index) = &self.index else { return Ok(()) };
        let cure = "write it anew with `bootkube airgap`, from this config and with each --architecture of the hosts";
        if let Some(other) =
            some_of(architectures.iter().filter(|&&it| !index.architectures.contains(it)))
        {
            refuse!("{} has nothing for {other}", self.name; "{cure}");
        }
        let lacking = images.iter().filter(|&image| !index.images.contains_key(image));
        if let Some(lacking) = some_of(
            lacking.chain(programs.iter().filter(|&path| !index.programs.contains_key(path))),
        ) {
            refuse!("{} lacks {lacking}", self.name; "{cure}");
        }
        let mut entries: BTreeMap<_, _> = programs
            .iter()
            .map(|path| (path.clone(), (path, index.programs[path].as_str())))
            .collect();
        for (image, digest) in
            architectures.iter().flat_map(|architecture| index.blobs(architecture))
        {
            entries.insert(blob_path(digest), (image, digest.trim_start_matches("sha256:")));
        }
        for (path, (owner, expected)) in
            entries.into_iter().filter(|(path, _)| !index.is_partial || self.has(path))
        {
            let mut hashed = Hashing::new(io::sink());
            io::copy(
                &mut BufReader::with_capacity(
                    BUFFER,
                    self.read(&path).with_context(|| owner.clone())?.1,
                ),
                &mut hashed,
            )?;
            if hashed.sha256() != expected {
                refuse!("{} is damaged, in {owner}", self.name; "{COPY_AGAIN}");
            }
        }
        Ok(())
    }

    /// Writes a tar archive of these entries, and then of `extra`. It blocks.
    pub fn write_archive(
        &self,
        paths: impl IntoIterator<Item = String>,
        extra: &Tree,
        out: impl Write,
    ) -> Result<()> {
        let mut archive = tar::Builder::new(BufWriter::with_capacity(BUFFER, out));
        let mut add = |path: &str, size, content: &mut dyn Read| {
            let content = BufReader::with_capacity(BUFFER, content);
            archive.append_data(&mut entry_header(size), path, content)
        };
        for path in paths {
            let (size, mut content) = self.read(&path)?;
            add(&path, size, &mut content)?;
        }
        for (path, bytes) in extra {
            add(path, bytes.len() as u64, &mut &bytes[..])?;
        }
        Ok(archive.into_inner()?.flush()?)
    }

    /// Writes what one host lacks: these programs, and the blobs for its architecture that are not `present`.
    pub fn write_part(
        &self,
        architecture: &str,
        programs: &[String],
        present: &BTreeSet<String>,
        out: impl Write,
    ) -> Result<()> {
        let Some(index) = &self.index else {
            let sums = programs.iter().flat_map(|path| self.published_beside(path));
            return self.write_archive(programs.iter().cloned().chain(sums), &Tree::new(), out);
        };
        let blobs: BTreeSet<_> = index
            .blobs(architecture)
            .map(|(_, digest)| digest)
            .filter(|&it| !present.contains(it))
            .collect();
        let partial = SiteIndex { is_partial: true, ..SiteIndex::clone(index) };
        let paths =
            programs.iter().cloned().chain(blobs.into_iter().map(|digest| blob_path(digest)));
        self.write_archive(paths, &Tree::from([(INDEX.into(), serde_json::to_vec(&partial)?)]), out)
    }

    /// The checksum files that a plain mirror has for a program.
    fn published_beside(&self, path: &str) -> Vec<String> {
        let of_all = Path::new(path).with_extension("sha256sum").to_string_lossy().into();
        let names = BTreeSet::from([format!("{path}.sha256"), format!("{path}.sha256sum"), of_all]);
        names.into_iter().filter(|name| self.has(name)).collect()
    }
}

/// It says nothing of this machine, so the same content gives the same file.
pub fn entry_header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// Reads from an offset of its own, so that several threads can share the file.
struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read_at(buffer, self.1)?;
        self.1 += length as u64;
        Ok(length)
    }
}

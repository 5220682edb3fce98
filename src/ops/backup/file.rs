//! The backup file: a gzipped tar of `bootkube.json`, `tls/`, `files/` and, last, `etcd.db`.

use std::fmt::Display;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::{bufread::GzDecoder, write::GzEncoder};
use serde::{Deserialize, Serialize};

use crate::etcd::snapshot::Verified;
use crate::fallback::Specs;
use crate::host::LocalHost;
use crate::host::membership::Membership;
use crate::host::store::Store;
use crate::k8s::pod::flags;
use crate::migrate;
use crate::pki::Policy;
use crate::revision::{Leaves, Private, RevisionData};
use crate::util::error::Hint;
use crate::util::files::{self, MAX_MEGABYTES, PRIVATE, Tree};
use crate::util::format::{self, FORMAT};
use crate::util::layout::asset;
use crate::util::layout::host::TLS;

const RECORD: &str = "bootkube.json";
const SNAPSHOT: &str = "etcd.db";

#[derive(Serialize)]
pub struct Backup {
    format: u32,
    pub created: String,
    /// The address of every control-plane host when the backup was taken.
    pub addresses: Vec<IpAddr>,
    /// The revision's keys and files are separate entries of the archive, so that `tar` can extract them.
    #[serde(serialize_with = "without_files")]
    pub revision: RevisionData,
    pub specs: Specs,
    /// Zero until the backup has been read.
    #[serde(skip)]
    pub snapshot_bytes: u64,
}

fn without_files<S: serde::Serializer>(revision: &RevisionData, to: S) -> Result<S::Ok, S::Error> {
    revision.without_files().serialize(to)
}

impl Backup {
    pub fn of(store: &Store, host: &LocalHost) -> Result<Self> {
        migrate::host::add_revision(host)?;
        let mut revision = RevisionData::installed(store, host)?;
        if let Some(private) = &mut revision.private {
            // Keep this host's own names: clients may use them, and they can move to its replacement.
            private.leaves = Leaves::of(&Policy::of(&private.tls)?);
        }
        let backup = Self {
            format: FORMAT,
            created: humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string(),
            addresses: [&[host.node.address], &Membership::load(store).peers[..]].concat(),
            revision,
            specs: Specs::load(store)?,
            snapshot_bytes: 0,
        };
        backup.check_keys().context("a backup of this host could not be recovered")?;
        Ok(backup)
    }

    /// Fails unless the snapshot, which comes with its size, matches its own checksum.
    pub fn write(&self, out: impl Write, snapshot: Option<(u64, impl Read)>) -> Result<()> {
        let mut archive =
            tar::Builder::new(GzEncoder::new(BufWriter::new(out), Compression::fast()));
        let header = |size| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(PRIVATE);
            header
        };
        let private = self.revision.private()?;
        let entries = [(RECORD.to_owned(), serde_json::to_vec_pretty(self)?)]
            .into_iter()
            .chain(files::nested(asset::FILES, private.files.clone()))
            .chain(files::nested(asset::TLS, private.tls.clone()));
        for (name, bytes) in entries {
            archive.append_data(&mut header(bytes.len() as u64), name, &bytes[..])?;
        }
        if let Some((size, snapshot)) = snapshot {
            archive.append_data(&mut header(size), SNAPSHOT, Verified::new(snapshot, size)?)?;
        }
        Ok(archive.into_inner()?.finish()?.flush()?)
    }

    pub(super) fn read(
        name: impl Display,
        file: impl Read,
        snapshot: &mut impl Write,
    ) -> Result<Self> {
        let damaged = || format!("{name} is damaged, or is not a backup");
        let (mut tree, snapshot_bytes) = unpack(file, snapshot)
            .with_context(damaged)
            .hint("use another copy, or an older backup")?;
        let record: serde_json::Value =
            serde_json::from_slice(&tree.remove(RECORD).unwrap_or_default()).unwrap_or_default();
        format::check(&name, record["format"].as_u64())?;
        let is_whole = |backup: &Self| {
            let private = backup.revision.private();
            private.is_ok_and(|private| private.etcd.is_some() == (snapshot_bytes > 0))
        };
        // serde's error is dropped, as it could quote a Secret.
        let backup = Self::parse(record, &tree).ok().filter(is_whole).with_context(damaged);
        let checked =
            backup.and_then(|backup| backup.check_keys().map(|()| backup).with_context(damaged));
        let backup = checked.hint("give a file that `bootkube backup` wrote")?;
        Ok(Self { snapshot_bytes, ..backup })
    }

    /// A repacked archive has a valid checksum even if keys are missing from it.
    fn check_keys(&self) -> Result<()> {
        let tls = self.revision.private()?.current_tls()?;
        let containers = self.specs.0.values().flat_map(|spec| &spec.pod.containers);
        let words = containers
            .flat_map(|container| container.command.iter().chain(&container.args).flatten());
        for (_, value) in flags(words) {
            let name = value.strip_prefix(TLS).and_then(|rest| rest.strip_prefix('/'));
            if let Some(name) = name.filter(|name| !tls.contains_key(*name) && !name.contains(','))
            {
                bail!("it lacks {}/{name}", asset::TLS);
            }
        }
        Ok(())
    }

    fn parse(mut record: serde_json::Value, tree: &Tree) -> Result<Self> {
        let tls = files::subtree(tree, asset::TLS);
        let files = files::subtree(tree, asset::FILES);
        ensure!(record.is_object(), "it has no record");
        migrate::backup::convert(&mut record, &tls, &files)?;
        let mut revision = RevisionData::deserialize(&record["revision"])?;
        revision.private = Some(Private { tls, files, ..revision.private()?.clone() });
        Ok(Self {
            format: FORMAT,
            created: Deserialize::deserialize(&record["created"])?,
            addresses: Deserialize::deserialize(&record["addresses"])?,
            revision,
            specs: Deserialize::deserialize(&record["specs"])?,
            snapshot_bytes: 0,
        })
    }
}

/// Returns the small files, and the snapshot's size, which is 0 if there is none.
fn unpack(file: impl Read, snapshot: &mut impl Write) -> Result<(Tree, u64)> {
    let mut archive = tar::Archive::new(GzDecoder::new(BufReader::new(file)));
    let mut tree = Tree::new();
    let mut snapshot_bytes = 0;
    let mut room = (2 * MAX_MEGABYTES) << 20;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.to_string_lossy().into_owned();
        let size = entry.size();
        if name == SNAPSHOT {
            io::copy(&mut Verified::new(&mut entry, size)?, snapshot)?;
            snapshot_bytes = size;
        } else if entry.header().entry_type().is_file() {
            ensure!(
                !name.split('/').any(|part| ["", ".."].contains(&part)),
                "a path in it leaves its folder"
            );
            room = room.checked_sub(size).context("its files are too large")?;
            entry.read_to_end(tree.entry(name).or_default())?;
        }
    }
    // The checksums of gzip and of age are at the very end, past where tar stops reading.
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    io::copy(&mut rest.into_inner(), &mut io::sink())?;
    Ok((tree, snapshot_bytes))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::error::hint_of;
    use crate::util::testing::{fixture, format_1, seeded};

    fn read(bytes: &[u8]) -> Result<(Backup, Vec<u8>)> {
        let mut snapshot = Vec::new();
        Ok((Backup::read("it", bytes, &mut snapshot)?, snapshot))
    }

    fn released(format: u32) -> (Backup, Vec<u8>) {
        read(&files::read(fixture(format, "backup.tar.gz")).unwrap()).unwrap()
    }

    fn written(backup: &Backup, snapshot: &[u8]) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        backup.write(&mut file, Some((snapshot.len() as u64, snapshot))).map(|()| file)
    }

    #[test]
    fn a_backup_of_each_format_opens_whole_and_is_written_back_the_same() {
        for (backup, snapshot) in (1..=FORMAT).map(released) {
            let private = backup.revision.private().unwrap();
            assert_eq!(backup.specs.version().unwrap().to_string(), "v1.34.3");
            assert_eq!(backup.specs.0.len(), 3);
            assert!(private.etcd.is_some());
            assert!(private.current_tls().unwrap().contains_key("encryption.yaml"));

            let copy = read(&written(&backup, &snapshot).unwrap()).unwrap();
            assert!((copy.0.revision, copy.1) == (backup.revision, snapshot));
        }
    }

    #[test]
    fn a_backup_that_was_repacked_without_a_key_is_refused() {
        for key in ["encryption.yaml", "ca.key"] {
            let (mut backup, snapshot) = released(1);
            backup.revision.private.as_mut().unwrap().tls.remove(key).unwrap();
            let error = read(&written(&backup, &snapshot).unwrap()).err().unwrap();
            assert!(crate::util::error::describe(&error).contains(key), "{error:#}");
        }
    }

    #[test]
    fn a_snapshot_that_fails_its_checksum_or_ends_early_is_never_written() {
        let (backup, whole) = released(1);
        assert!(written(&backup, &[0; 512 + 32]).is_err());
        for missing in [1, 32, 600] {
            let cut = (whole.len() as u64, &whole[..whole.len() - missing]);
            assert!(backup.write(io::sink(), Some(cut)).is_err());
        }
    }

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn a_cut_or_changed_backup_is_refused(at: prop::sample::Index, flip in 1..=255u8) {
            const GZIP_HEADER: usize = 10;
            let mut bytes = files::read(format_1("backup.tar.gz")).unwrap();
            let cut = read(&bytes[..at.index(bytes.len())]).err();
            *at.get_mut(&mut bytes[GZIP_HEADER..]) ^= flip;
            for error in [cut, read(&bytes).err()] {
                prop_assert!(error.is_some_and(|error| hint_of(&error).is_some()));
            }
        }
    }
}

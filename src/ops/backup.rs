//! The backup file: a gzipped tar of `bootkube.json`, `tls/`, `files/` and, last, `etcd.db`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use flate2::Compression;
use flate2::{bufread::GzDecoder, write::GzEncoder};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use crate::assets::{KubeletFiles, NetworkNeeds};
use crate::config::Component;
use crate::etcd;
use crate::fallback::Spec;
use crate::host::store::Store;
use crate::host::{self, ControlPlane, Host};
use crate::ops::boot::{Blueprint, Shared};
use crate::pki::Plan;
use crate::util::error::Hint;
use crate::util::files::{self, MAX_MEGABYTES, PRIVATE, Tree};
use crate::util::format::{self, FORMAT};
use crate::util::layout::{self, asset};

const RECORD: &str = "bootkube.json";
const SNAPSHOT: &str = "etcd.db";
const HASH_LENGTH: u64 = 32;

pub struct Backup {
    pub record: Record,
    /// `tls/` and `files/`.
    tree: Tree,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub created: String,
    /// Of every control-plane host at that time.
    pub addresses: Vec<IpAddr>,
    port: u16,
    network: NetworkNeeds,
    shared: Shared,
    /// `None` if etcd is external, and then there is no snapshot.
    etcd: Option<Pod>,
    specs: BTreeMap<Component, Spec>,
}

impl Backup {
    pub fn of(host: &Host, plane: ControlPlane, peers: &[IpAddr]) -> Result<Self> {
        let store = Store::host();
        let spec = |it| {
            anyhow::Ok((
                it,
                Spec::load(&store, it)?
                    .with_context(|| format!("this host has no spec of {it}"))?,
            ))
        };
        let record = Record {
            format: FORMAT,
            created: humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string(),
            addresses: [&[host.node.address], peers].concat(),
            port: plane.port,
            network: host.network.clone(),
            shared: Shared::load(&store)?,
            etcd: plane.runs_etcd.then(|| etcd::pod::installed(host)).transpose()?,
            specs: Component::ALL.into_iter().map(spec).collect::<Result<_>>()?,
        };
        let extra = files::read_tree(layout::host::FILES, |_| true)?;
        Ok(Self {
            record,
            tree: files::nested(asset::TLS, host::read_tls()?)
                .chain(files::nested(asset::FILES, extra))
                .collect(),
        })
    }

    /// Verifies the snapshot, and writes the file whole or not at all.
    pub fn write(&self, path: &Path, snapshot: Option<File>) -> Result<()> {
        files::write_with(path, PRIVATE, |file| {
            let mut archive =
                tar::Builder::new(GzEncoder::new(BufWriter::new(file), Compression::fast()));
            let mut add = |name: &str, size: u64, content: &mut dyn Read| {
                let mut header = tar::Header::new_gnu();
                header.set_size(size);
                header.set_mode(PRIVATE);
                archive.append_data(&mut header, name, content)
            };
            let record = (RECORD.to_owned(), serde_json::to_vec_pretty(&self.record)?);
            for (name, bytes) in [(&record.0, &record.1)].into_iter().chain(&self.tree) {
                add(name, bytes.len() as u64, &mut &bytes[..])?;
            }
            if let Some(mut snapshot) = snapshot {
                let size = snapshot.metadata()?.len();
                snapshot.rewind()?;
                copy_snapshot(&mut snapshot, size, &mut io::sink())?;
                snapshot.rewind()?;
                add(SNAPSHOT, size, &mut snapshot)?;
            }
            Ok(archive.into_inner()?.finish()?.flush()?)
        })
    }

    /// Reads and verifies the whole file. The snapshot goes to `snapshot`, and is never held in memory.
    pub fn read(path: &Path, snapshot: &mut impl Write) -> Result<Self> {
        let file = File::open(path)
            .with_context(|| format!("cannot read {}", path.display()))
            .hint("give the file with --from")?;
        let damaged = || format!("{} is damaged, or is not a backup", path.display());
        let (mut tree, has_snapshot) = unpack(file, snapshot)
            .with_context(damaged)
            .hint("use another copy, or an older backup")?;
        let record: serde_json::Value =
            serde_json::from_slice(&tree.remove(RECORD).unwrap_or_default()).unwrap_or_default();
        format::check(path.display(), record["format"].as_u64())?;
        let record = serde_json::from_value::<Record>(record)
            .ok()
            .filter(|record| record.etcd.is_some() == has_snapshot);
        Ok(Self {
            record: record
                .with_context(damaged)
                .hint("give a file that `bootkube backup` wrote")?,
            tree,
        })
    }

    pub fn blueprint(&self) -> Result<Blueprint> {
        let (record, tls) = (&self.record, files::subtree(&self.tree, asset::TLS));
        let version = record
            .specs
            .get(&Component::ApiServer)
            .and_then(|spec| spec.version(Component::ApiServer));
        Ok(Blueprint {
            version: version.context("the API server's image in the backup names no version")?,
            port: record.port,
            network: record.network.clone(),
            plan: Plan::of(&tls)?,
            files: files::subtree(&self.tree, asset::FILES),
            kubelet: KubeletFiles::new(
                record.shared.kubelet_config.clone(),
                record.shared.kubelet_unit.clone(),
            )?,
            etcd: record.etcd.clone(),
            static_pods: record.shared.static_pods.clone(),
            specs: record.specs.clone(),
            tls,
        })
    }
}

/// Returns the small files, and whether there was a snapshot.
fn unpack(file: File, snapshot: &mut impl Write) -> Result<(Tree, bool)> {
    let mut archive = tar::Archive::new(GzDecoder::new(BufReader::new(file)));
    let (mut tree, mut has_snapshot, mut room) = (Tree::new(), false, (2 * MAX_MEGABYTES) << 20);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (name, size) = (entry.path()?.to_string_lossy().into_owned(), entry.size());
        if name == SNAPSHOT {
            copy_snapshot(&mut entry, size, snapshot)?;
            has_snapshot = true;
        } else if entry.header().entry_type().is_file() {
            ensure!(
                !name.split('/').any(|part| ["", ".."].contains(&part)),
                "a path in it leaves its folder"
            );
            room = room.checked_sub(size).context("its files are too large")?;
            entry.read_to_end(tree.entry(name).or_default())?;
        }
    }
    // gzip's checksum is at the very end, past where tar stops reading.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok((tree, has_snapshot))
}

/// Copies a snapshot of `size` bytes, and checks it against the SHA-256 that it ends in.
fn copy_snapshot(from: &mut impl Read, size: u64, to: &mut impl Write) -> Result<()> {
    if size % 512 != HASH_LENGTH {
        bail!("the etcd snapshot is cut short");
    }
    let (mut hash, mut buffer, mut database) =
        (digest::Context::new(&digest::SHA256), vec![0; 1 << 16], from.take(size - HASH_LENGTH));
    while let length @ 1.. = database.read(&mut buffer)? {
        hash.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
    }
    let mut stated = [0; HASH_LENGTH as usize];
    from.read_exact(&mut stated).context("the etcd snapshot is cut short")?;
    ensure!(hash.finish().as_ref() == stated, "the etcd snapshot does not match its checksum");
    Ok(to.write_all(&stated)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::error::hint_of;
    use crate::util::testing::{format_1, seeded};

    fn read(bytes: &[u8]) -> Result<(Tree, Vec<u8>)> {
        let (mut file, mut snapshot) = (tempfile::NamedTempFile::new()?, Vec::new());
        file.write_all(bytes)?;
        Ok((Backup::read(file.path(), &mut snapshot)?.tree, snapshot))
    }

    #[test]
    fn a_backup_of_format_1_opens_whole_and_is_written_back_the_same() {
        let mut snapshot = tempfile::tempfile().unwrap();
        let backup = Backup::read(&format_1("backup.tar.gz"), &mut snapshot).unwrap();
        let blueprint = backup.blueprint().unwrap();
        assert_eq!((blueprint.version.to_string(), blueprint.specs.len()), ("v1.34.3".into(), 3));
        assert!(
            blueprint.etcd.is_some()
                && blueprint.current_tls().unwrap().contains_key("encryption.yaml")
        );

        let copy = tempfile::NamedTempFile::new().unwrap();
        backup.write(copy.path(), Some(snapshot)).unwrap();
        let [copy, original] = [copy.path(), &format_1("backup.tar.gz")]
            .map(|path| read(&files::read(path).unwrap()).unwrap());
        assert!(copy == original);
    }

    #[test]
    fn a_snapshot_that_fails_its_checksum_is_never_written() {
        let (dir, mut snapshot) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        snapshot.write_all(&[0; 512 + 32]).unwrap();
        let backup = Backup::read(&format_1("backup.tar.gz"), &mut io::sink()).unwrap();
        assert!(backup.write(&dir.path().join("backup"), Some(snapshot)).is_err());
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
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

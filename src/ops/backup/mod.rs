//! NewBackup a backup: to a file, or to where the schedule says, which is then pruned.
//!
//! The snapshot streams from etcd to its destination, so it needs neither memory nor temporary disk space.

mod bucket;
mod file;
mod place;
mod source;

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tokio_util::io::{StreamReader, SyncIoBridge};

pub use self::file::Backup;
use self::place::Place;
pub use self::source::{BackupAccess, StoredBackup};
use crate::config::backups::{Location, Recipient};
use crate::etcd::{self, Etcd};
use crate::host::backups::{self, names};
use crate::host::store::Store;
use crate::host::{self, LocalHost};
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, PRIVATE};
use crate::util::hashing::Hashing;
use crate::util::say;
use crate::util::wait::off_thread;

/// A backup that has begun: its snapshot's stream is open, and nothing is written yet.
struct NewBackup {
    backup: Backup,
    snapshot: Option<(u64, Box<dyn Read + Send>)>,
    recipients: Vec<Recipient>,
}

/// The file is not encrypted, whatever the schedule says.
pub async fn to_file(path: &Path) -> Result<()> {
    let (host, _) = LocalHost::load_control_plane()?;
    let _only_one = host::await_lock(backups::LOCK).await?;
    NewBackup::begin(&host, Vec::new()).await?.write_file(&host, path).await.map(drop)
}

/// Returns the new backup's location.
pub async fn as_scheduled() -> Result<Location> {
    let (host, _) = LocalHost::load_control_plane()?;
    let schedule = backups::schedule()?.context("this cluster has no place for backups");
    let schedule = schedule.hint("give --output FILE, or render and apply the assets again")?;
    let credentials = match schedule.to {
        Location::Bucket { .. } => backups::credentials()?,
        Location::Disk(_) => None,
    };
    schedule.check(credentials.is_some())?;
    let _only_one = host::await_lock(backups::LOCK).await?;

    let place = Place::new(&schedule.to, credentials)?;
    let present = place.list().await?;
    let name = names::new(&host.cluster, SystemTime::now(), !schedule.recipients.is_empty());
    place.put(&name, &host, NewBackup::begin(&host, schedule.recipients).await?).await?;
    for old in names::surplus(&present, &name, schedule.keep) {
        place.remove(old).await.context("the backup is taken, but an old one stays")?;
    }
    Ok(schedule.to.join(&name))
}

impl NewBackup {
    async fn begin(host: &LocalHost, recipients: Vec<Recipient>) -> Result<Self> {
        let backup = Backup::of(&Store::host(), host)?;
        if backup.revision.private()?.etcd.is_none() {
            say::warning(
                "etcd is external, so its data is not in this backup: back it up with its own tools",
            );
            return Ok(Self { backup, snapshot: None, recipients });
        }
        let snapshot = Etcd::new(&host::read_tls()?, backup.addresses.clone())?.snapshot().await;
        let (size, stream) =
            snapshot.context("cannot take a snapshot").hint("see `bootkube status`")?;
        let reader = Box::new(SyncIoBridge::new(StreamReader::new(stream)));
        Ok(Self { backup, snapshot: Some((size, reader)), recipients })
    }

    /// Writes the file whole or not at all, and returns its SHA-256.
    async fn write_file(self, host: &LocalHost, path: &Path) -> Result<String> {
        if let Some((size, _)) = &self.snapshot {
            check_room(path, &etcd::pod::data_dir(&etcd::pod::installed(host)?), *size)?;
        }
        let path = path.to_owned();
        let write = move || files::write_with(&path, PRIVATE, |file| self.write(file));
        let written = off_thread(write).await;
        written.hint("see `bootkube status`, and check that folder and its disk's free space")
    }

    /// Blocks, and returns the SHA-256 of all that it wrote.
    fn write(self, out: impl Write) -> Result<String> {
        let mut out = Hashing::new(out);
        let keys = self.recipients.iter().map(Recipient::key).collect::<Result<Vec<_>>>()?;
        if keys.is_empty() {
            self.backup.write(&mut out, self.snapshot)?;
        } else {
            let encryptor = age::Encryptor::with_recipients(keys.iter().map(|key| &**key as _))?;
            let mut sealed = encryptor.wrap_output(&mut out)?;
            self.backup.write(&mut sealed, self.snapshot)?;
            sealed.finish()?;
        }
        out.flush()?;
        Ok(out.sha256())
    }
}

/// Leaves etcd the disk space to defragment. The whole `size` counts, as encrypted Secrets do not compress.
fn check_room(path: &Path, data: &Path, size: u64) -> Result<()> {
    let device = |path: &Path| Some(path.metadata().ok()?.dev());
    let needed = size + etcd::quota::spare_disk(size);
    let free = host::free_space(data)?;
    if std::path::absolute(path)?.ancestors().find_map(device) == device(data) && free < needed {
        refuse!(
            "{} is on etcd's disk, which has {} MiB free, and would need {}",
            files::folder_of(path).display(), free >> 20, needed >> 20;
            "free some of it, or back up to another disk or to a bucket"
        );
    }
    Ok(())
}

fn check_same(written: &str, read: Hashing<impl Write>) -> Result<()> {
    ensure!(written == read.sha256(), "the backup does not read back as it was written");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_leaves_etcd_room_and_is_not_held_to_that_on_another_disk() {
        let data = tempfile::tempdir().unwrap();
        let beside = data.path().join("new/folder/backup");
        let half = host::free_space(data.path()).unwrap() / 2;
        check_room(&beside, data.path(), 1).unwrap();
        assert!(check_room(&beside, data.path(), half).is_err());
        check_room("/dev/backup".as_ref(), data.path(), half).unwrap();
    }
}

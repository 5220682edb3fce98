//! A folder of backups, on a disk or in a bucket.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::bucket::Bucket;
use super::{NewBackup, check_same};
use crate::config::backups::Location;
use crate::config::credentials::BucketCredentials;
use crate::host::LocalHost;
use crate::util::error::Hint;
use crate::util::files;
use crate::util::hashing::Hashing;

pub enum Place {
    Disk(PathBuf),
    Bucket(Bucket),
}

impl Place {
    pub fn new(location: &Location, credentials: Option<BucketCredentials>) -> Result<Self> {
        Ok(match location {
            Location::Disk(folder) => Self::Disk(folder.clone()),
            Location::Bucket { name, path } => {
                let credentials = credentials.context("a bucket needs credentials")?;
                Self::Bucket(Bucket::new(name, path, credentials)?)
            }
        })
    }

    pub async fn list(&self) -> Result<Vec<String>> {
        match self {
            Self::Bucket(bucket) => bucket.list().await,
            Self::Disk(folder) if !folder.exists() => Ok(Vec::new()),
            Self::Disk(folder) => fs::read_dir(folder)
                .and_then(|dir| {
                    dir.map(|file| Ok(file?.file_name().display().to_string())).collect()
                })
                .with_context(|| format!("cannot list {}", folder.display()))
                .hint("make that a folder, or give another"),
        }
    }

    /// Writes the backup and reads it back. A backup that does not read back the same is deleted.
    pub(super) async fn put(&self, name: &str, host: &LocalHost, backup: NewBackup) -> Result<()> {
        let mut read = Hashing::new(io::sink());
        match self {
            Self::Bucket(bucket) => {
                let written = bucket.put(name, |out| backup.write(out)).await?;
                let outcome = bucket.get(name, &mut read).await;
                let outcome = outcome.and_then(|()| check_same(&written, read));
                if outcome.is_err() {
                    let _ = bucket.remove(name).await;
                }
                outcome
            }
            Self::Disk(folder) => {
                // Hosts may share the folder, so each clears only its own leftovers from a power cut.
                let work =
                    folder.join(format!(".unfinished-{:.12}-{}", host.cluster, host.node.name));
                files::remove(&work)?;
                let put = async {
                    let written = backup.write_file(host, &work.join(name)).await?;
                    io::copy(&mut File::open(work.join(name))?, &mut read)?;
                    check_same(&written, read)?;
                    files::rename(work.join(name), folder.join(name))
                };
                put.await.and(files::remove(&work))
            }
        }
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        match self {
            Self::Bucket(bucket) => bucket.remove(name).await,
            Self::Disk(folder) => files::remove(folder.join(name)),
        }
    }
}

//! A backup to be read, wherever it is and whether or not it is encrypted.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use age::{DecryptError, Decryptor, Identity, IdentityFile};
use anyhow::{Context, Result};

use super::Backup;
use super::place::Place;
use crate::config::backups::Location;
use crate::config::credentials::{BucketCredentials, Environment};
use crate::host::backups::names;
use crate::util::error::{Hint, problem, refuse};
use crate::util::{files, say, text};

/// Where a backup is downloaded to. Unlike /tmp, this is on a disk.
const STAGING: &str = "/var/tmp";
const AGE: &[u8] = b"age-encryption.org/";

#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
#[group(id = "access-to-backups")]
pub struct BackupAccess {
    /// The secret key of an encrypted backup, as `age-keygen` wrote it
    #[arg(long, short, value_name = "FILE")]
    identity: Option<PathBuf>,

    /// The bucket's credentials [default: $AWS_ACCESS_KEY_ID and the like, or ~/.aws]
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
}

pub struct StoredBackup {
    pub location: Location,
    file: File,
    identities: Vec<Box<dyn Identity + Send + Sync>>,
}

impl StoredBackup {
    /// A folder stands for its newest backup.
    pub async fn open(given: &Path, access: &BackupAccess) -> Result<Self> {
        let identities = access.identity.as_deref().map(identities).transpose()?;
        let location = match given.to_str() {
            Some(text) => text.to_owned().try_into()?,
            None => Location::Disk(given.into()),
        };
        let is_bucket = matches!(location, Location::Bucket { .. });
        let place = Place::new(&location, is_bucket.then(|| access.credentials()).transpose()?)?;
        let present = match &place {
            Place::Disk(path) if !path.is_dir() => Vec::new(),
            _ => place.list().await?,
        };
        let newest = names::newest(&present).with_context(|| location.to_string())?;
        let location = newest.map_or(location.clone(), |name| location.join(name));
        let file = match &place {
            Place::Bucket(bucket) => {
                say::step(format_args!("downloading {location}"));
                let mut file = tempfile::tempfile_in(STAGING).context(STAGING)?;
                bucket.get(newest.map_or("", String::as_str), &mut file).await?;
                file
            }
            Place::Disk(path) => open_file(&newest.map_or(path.clone(), |name| path.join(name)))?,
        };
        Ok(Self { location, file, identities: identities.unwrap_or_default() })
    }

    /// Reads and verifies the whole backup. The snapshot streams to `snapshot`, and is never held in memory.
    pub fn read(&self, snapshot: &mut impl Write) -> Result<Backup> {
        let Self { location, identities, .. } = self;
        let mut file = BufReader::new(&self.file);
        file.rewind()?;
        if !file.fill_buf()?.starts_with(AGE) {
            return Backup::read(location, file, snapshot);
        }
        let keys = identities.iter().map(|identity| &**identity as _);
        match Decryptor::new_buffered(file).and_then(|sealed| sealed.decrypt(keys)) {
            Ok(plain) => Backup::read(location, plain, snapshot),
            Err(DecryptError::NoMatchingKeys) => refuse!(
                "{location} is encrypted{}", if identities.is_empty() { "" } else { " to another key" };
                "give --identity the secret key of its `backup-recipient`"
            ),
            Err(error) => {
                refuse!("{location} is damaged: {error}"; "use another copy, or an older backup")
            }
        }
    }
}

impl BackupAccess {
    fn credentials(&self) -> Result<BucketCredentials> {
        let environment = Environment::current();
        match &self.credentials {
            Some(path) => {
                BucketCredentials::read(path, Some(environment.profile_or_default()), &environment)
            }
            None => BucketCredentials::find(&environment).context("with no --credentials"),
        }
    }
}

fn open_file(path: &Path) -> Result<File> {
    if path.is_dir() {
        refuse!("{} holds no scheduled backup", path.display(); "name the backup's own file");
    }
    File::open(path)
        .with_context(|| format!("cannot read {}", path.display()))
        .hint("give a backup's file or URL")
}

fn identities(path: &Path) -> Result<Vec<Box<dyn Identity + Send + Sync>>> {
    let bytes = files::read(path).hint("give --identity a file that you may read")?;
    let parse = || {
        let lines = text::join(text::decode(&bytes).ok()?.lines().map(str::trim), "\n");
        IdentityFile::from_buffer(lines.as_bytes()).ok()?.into_identities().ok()
    };
    parse().filter(|keys| !keys.is_empty()).ok_or_else(
        || problem!("{} is not a secret key of age", path.display(); "give the file that `age-keygen` wrote, with no passphrase"),
    )
}

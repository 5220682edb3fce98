//! When the cluster backs itself up, and to where.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Settings;
use crate::util::error::{problem, refuse};
use crate::util::layout::host::BACKUPS;
use crate::util::span::Span;

/// File names in `files/`, which only control-plane hosts get.
pub const SCHEDULE: &str = "bootkube-backups.yaml";
pub const CREDENTIALS: &str = "bootkube-backup-credentials";

const MIN_INTERVAL: Span = Span(Duration::from_secs(10));

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename = "BackupSchedule")]
pub struct Schedule {
    /// 0 for never.
    pub every: Span,
    pub keep: u16,
    pub to: Location,
    #[serde(default)]
    pub recipients: Vec<Recipient>,
}

/// Where a backup is, or the folder that holds backups.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Location {
    Disk(PathBuf),
    Bucket { name: String, path: String },
}

/// A public key of `age`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Recipient(String);

impl Schedule {
    pub fn new(settings: &Settings) -> Result<Self> {
        let keys = settings.backup_recipient.iter().filter(|key| !key.is_empty());
        let schedule = Self {
            every: settings.backup_every,
            keep: settings.backup_keep,
            to: settings.backup_to.as_deref().unwrap_or(BACKUPS).to_owned().try_into()?,
            recipients: keys.cloned().map(Recipient::try_from).collect::<Result<_>>()?,
        };
        schedule.check(settings.backup_credentials_path.is_some())?;
        Ok(schedule)
    }

    pub fn check(&self, has_credentials: bool) -> Result<()> {
        if self.interval().is_some_and(|every| every < MIN_INTERVAL.0) {
            refuse!("--backup-every {} is too short", self.every; "use {MIN_INTERVAL} or more, or 0 for no backups");
        }
        if self.keep == 0 {
            refuse!("--backup-keep 0 would delete each backup"; "keep 1 or more, or give --backup-every 0 for no backups");
        }
        if self.recipients.iter().any(|key| key.is_hybrid() != self.recipients[0].is_hybrid()) {
            refuse!("--backup-recipient mixes post-quantum keys with others, which age does not allow"; "give keys of one kind");
        }
        match &self.to {
            Location::Disk(folder) if !folder.is_absolute() => {
                refuse!("--backup-to {} is a relative path", self.to; "give a folder of the control-plane hosts such as {BACKUPS}, or s3://BUCKET/FOLDER")
            }
            Location::Disk(folder) if folder.starts_with("/etc/kubernetes") => {
                refuse!("--backup-to {} is among the files that a backup holds", self.to; "give a folder such as {BACKUPS}")
            }
            Location::Disk(_) if has_credentials => {
                refuse!("--backup-credentials-path is for a bucket, but backups go to {}", self.to; "give --backup-to s3://BUCKET/FOLDER too")
            }
            Location::Bucket { .. } if self.recipients.is_empty() => {
                refuse!("a backup holds every key, so none goes to a bucket unencrypted"; "make a key with `age-keygen`, and give its public half as --backup-recipient")
            }
            Location::Bucket { .. } if !has_credentials => {
                refuse!("--backup-to {} needs credentials", self.to; "give --backup-credentials-path a file with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION")
            }
            _ => Ok(()),
        }
    }

    pub fn interval(&self) -> Option<Duration> {
        Some(self.every.0).filter(|every| !every.is_zero())
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.interval() {
            Some(_) => write!(f, "every {} to {}, keeping {}", self.every, self.to, self.keep),
            None => f.write_str("none"),
        }
    }
}

impl Location {
    pub fn join(&self, file: &str) -> Self {
        match self.clone() {
            Self::Disk(folder) => Self::Disk(folder.join(file)),
            Self::Bucket { name, path } => {
                Self::Bucket { name, path: format!("{path}/{file}").trim_matches('/').into() }
            }
        }
    }
}

impl TryFrom<String> for Location {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let Some((scheme, rest)) = text.trim().split_once("://") else {
            return Ok(Self::Disk(text.into()));
        };
        let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let path = object_store::path::Path::parse(path);
        match (scheme.to_lowercase().as_str(), path) {
            ("file", _) if name.is_empty() => Ok(Self::Disk(rest.into())),
            ("s3", Ok(path)) if !name.is_empty() && name.chars().all(is_plain) => {
                Ok(Self::Bucket { name: name.into(), path: path.into() })
            }
            // The URL is not shown: it may hold a password or a signature.
            _ => refuse!(
                "the URL of the backups is not of the form s3://BUCKET/FOLDER";
                "give that or a path; a server's own URL goes into the credentials, as AWS_ENDPOINT_URL"
            ),
        }
    }
}

impl From<Location> for String {
    fn from(location: Location) -> Self {
        location.to_string()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disk(path) => path.display().fmt(f),
            Self::Bucket { name, path } => write!(f, "s3://{name}/{path}"),
        }
    }
}

impl Recipient {
    #[expect(deprecated, reason = "Debian's age-keygen makes no other kind of key")]
    pub fn key(&self) -> Result<Box<dyn age::Recipient + Send>> {
        let parsed = match self.is_hybrid() {
            true => self.0.parse().ok().map(|key: age::pq::Recipient| Box::new(key) as _),
            false => self.0.parse().ok().map(|key: age::x25519::Recipient| Box::new(key) as _),
        };
        // The value is not shown: it may be the secret key.
        parsed.ok_or_else(|| problem!("--backup-recipient is not a public key of age"; "give the age1… that `age-keygen -y FILE` prints"))
    }

    fn is_hybrid(&self) -> bool {
        self.0.starts_with("age1pq1")
    }
}

impl TryFrom<String> for Recipient {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let recipient = Self(text.trim().into());
        recipient.key().map(|_| recipient)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_a_path_or_a_buckets_url_however_it_is_typed() {
        let read = |text: &str| Location::try_from(text.to_owned()).map(|it| it.join("f"));
        for (typed, file) in [
            ("/mnt/my backups/", "/mnt/my backups/f"),
            ("file:///mnt", "/mnt/f"),
            ("s3://b", "s3://b/f"),
            (" S3://b/", "s3://b/f"),
            ("s3://b/a b/c/", "s3://b/a b/c/f"),
        ] {
            assert_eq!(read(typed).unwrap().to_string(), file);
        }
        for typed in ["s3://", "s3://ada:hunter2@b", "https://b/?hunter2", "s3://b/../c"] {
            assert!(!format!("{:?}", read(typed).unwrap_err()).contains("hunter2"));
        }
    }
}

//! Keeps [`Applied`] in the cluster, as a blob that the history names.

use std::collections::BTreeSet;
use std::io::{BufReader, BufWriter};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use kube::Client;

use super::Applied;
use crate::cluster::blob::Blob;
use crate::cluster::history::{Entry, History};
use crate::util::error::Hint;
use crate::util::wait::Deadline;

impl Applied {
    /// Empty if nothing is recorded yet.
    pub async fn load(client: &Client) -> Result<Self> {
        let mut history = History::fetch(client).await?.spec;
        loop {
            let Some(blob) = &history.applied else { return Ok(Self::default()) };
            let read = Self::read(client, blob).await;
            // An `apply` may have replaced the blob meanwhile.
            if read.is_err() {
                let now = History::fetch(client).await?.spec;
                if now.applied != history.applied {
                    history = now;
                    continue;
                }
            }
            let mut applied = read.context("cannot read what was last applied").hint(
                r#"if it is damaged, drop it: kubectl patch history current --type merge -p '{"spec":{"applied":null}}'"#,
            )?;
            let recent: BTreeSet<_> = history.entries.iter().map(|entry| &entry.id).collect();
            applied.forget_removed(|change| recent.contains(change));
            applied.cut_short = history.entries.pop().filter(Entry::is_anothers_unfinished_apply);
            return Ok(applied);
        }
    }

    /// Only the holder of the lock on changes may save.
    pub async fn save(&self, admin: &Client, deadline: Deadline) -> Result<()> {
        let mut gzip = BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
        serde_json::to_writer(&mut gzip, self)?;
        let bytes = gzip.into_inner().map_err(|error| error.into_error())?.finish()?;
        let blob = Some(Blob::of(&bytes));
        let upload = async || {
            let before = History::fetch(admin).await?.spec.applied;
            if before != blob {
                Blob::put(admin, &bytes).await?;
            }
            Ok(before)
        };
        let before = deadline.patiently("the record of what is applied", upload).await?;
        if before != blob {
            History::change(admin, |history| history.applied.clone_from(&blob)).await?;
            if let Some(unused) = before {
                // If this fails, it only leaves chunks that nobody reads.
                let _ = unused.delete(admin).await;
            }
        }
        Ok(())
    }

    async fn read(client: &Client, blob: &Blob) -> Result<Self> {
        let mut bytes = Vec::new();
        blob.get(client, &mut bytes).await?;
        Ok(serde_json::from_reader(BufReader::new(GzDecoder::new(&bytes[..])))?)
    }
}

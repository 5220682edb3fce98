//! A snapshot as a stream: etcd's database, and then the SHA-256 of that.

use std::io::{self, Read, Take};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use k8s_openapi::ByteString;
use serde::Deserialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, Lines};
use tokio_util::io::StreamReader;

use crate::util::error::describe;
use crate::util::wait::within;

const HASH_LENGTH: u64 = SHA256_OUTPUT_LEN as u64;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

pub type Stream = BoxStream<'static, io::Result<Bytes>>;

#[derive(Deserialize)]
struct Message {
    result: Option<SnapshotPart>,
    #[serde(default)]
    error: serde_json::Value,
}

#[derive(Deserialize)]
struct SnapshotPart {
    blob: ByteString,
    /// Counts the database only, not the hash.
    remaining_bytes: Option<String>,
}

/// Reads the gateway's answer, one part to a line. The first part gives the total size.
pub(super) async fn open(answer: Incoming) -> Result<(u64, Stream)> {
    let mut lines = StreamReader::new(answer.into_data_stream().map_err(io::Error::other)).lines();
    let first = next(&mut lines).await?.context("etcd has sent no snapshot")?;
    let remaining: u64 = first.remaining_bytes.as_deref().unwrap_or("0").parse()?;
    let size = first.blob.0.len() as u64 + remaining + HASH_LENGTH;
    let rest = stream::try_unfold(lines, |mut lines| async {
        Ok(next(&mut lines).await?.map(|part| (part, lines)))
    });
    let parts = stream::iter([Ok(first)]).chain(rest).map_ok(|part| part.blob.0.into());
    Ok((size, parts.map_err(|error| io::Error::other(describe(&error))).boxed()))
}

async fn next(lines: &mut Lines<impl AsyncBufRead + Unpin>) -> Result<Option<SnapshotPart>> {
    let line =
        within(STALL_TIMEOUT, lines.next_line()).await.context("etcd's snapshot has broken off")?;
    let Some(line) = line else { return Ok(None) };
    let Message { result, error } = serde_json::from_str(&line)?;
    result.map(Some).with_context(|| format!("etcd: {error}"))
}

/// A reader that passes a snapshot on, and fails before its end if the checksum is wrong.
pub struct Verified<R> {
    /// The database, and then the hash.
    snapshot: Take<R>,
    hash: Option<digest::Context>,
    end: io::Cursor<Vec<u8>>,
}

impl<R: Read> Verified<R> {
    pub fn new(snapshot: R, size: u64) -> Result<Self> {
        ensure!(size % 512 == HASH_LENGTH, "the etcd snapshot is cut short");
        let hash = Some(digest::Context::new(&SHA256));
        Ok(Self { snapshot: snapshot.take(size - HASH_LENGTH), hash, end: io::Cursor::default() })
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(hash) = &mut self.hash
            && let length @ 1.. = self.snapshot.read(buffer)?
        {
            hash.update(&buffer[..length]);
            return Ok(length);
        }
        if let Some(hash) = self.hash.take_if(|_| !buffer.is_empty()) {
            self.snapshot.set_limit(HASH_LENGTH);
            self.snapshot.read_to_end(self.end.get_mut())?;
            if hash.finish().as_ref() != self.end.get_ref() {
                return Err(io::Error::other("the etcd snapshot does not match its checksum"));
            }
        }
        self.end.read(buffer)
    }
}

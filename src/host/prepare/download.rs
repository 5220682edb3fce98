//! Downloads a file, and checks it before anything may use it.

use std::fs::File;
use std::io::{Seek, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, Response};

use super::sources::checksum;
use crate::util::error::{Hint, problem};
use crate::util::hashing::Hashing;
use crate::util::{dns, say};

const MAX_MEGABYTES: u64 = 1024;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// Unlike /tmp, this folder is on a disk.
const STAGING: &str = "/var/lib";

pub struct Download {
    pub url: String,
    /// `None` means the checksum that is published beside the file.
    pub sha256: Option<String>,
}

/// A type of its own, because retrying cannot help.
#[derive(Debug, thiserror::Error)]
#[error("wrong checksum: {url} has the SHA-256 {found}, not {expected}")]
pub struct WrongChecksum {
    url: String,
    found: String,
    expected: String,
}

impl Download {
    /// Returns a file that has no name, so nothing is left of it if the command is killed.
    pub async fn fetch(&self) -> Result<File> {
        say::step(format_args!("downloading {}", self.url));
        let expected = match &self.sha256 {
            Some(given) => given.clone(),
            None => published_checksum(&format!("{}.sha256", self.url)).await?,
        };
        let mut file = tempfile::tempfile_in(STAGING)?;
        let found = get(&self.url, &mut file, MAX_MEGABYTES << 20).await?;
        if found != expected {
            let wrong = WrongChecksum { url: self.url.clone(), found, expected };
            return Err(wrong).hint("correct the file or the checksum, and run the command again");
        }
        file.rewind()?;
        Ok(file)
    }
}

async fn published_checksum(url: &str) -> Result<String> {
    let mut text = Vec::new();
    get(url, &mut text, 1 << 20).await?;
    let text = String::from_utf8_lossy(&text);
    checksum(text.split_whitespace().next().unwrap_or_default())
        .map_err(|_| problem!("{url} holds no checksum"; "correct that file, or give the checksum by its flag"))
}

/// Returns the SHA-256 of what it wrote.
async fn get(url: &str, out: &mut impl Write, limit: u64) -> Result<String> {
    let receive =
        async { save(client()?.get(url).send().await?.error_for_status()?, out, limit).await };
    receive.await.with_context(|| format!("cannot download {url}")).hint(
        "check that this host reaches it and has CA certificates, or give --mirror; https_proxy is followed",
    )
}

async fn save(mut response: Response, out: &mut impl Write, limit: u64) -> Result<String> {
    let size = response.content_length();
    let mut out = Hashing::new(out);
    let mut received = 0;
    let mut last_report = Instant::now();
    while let Some(chunk) = response.chunk().await? {
        received += chunk.len() as u64;
        ensure!(size.unwrap_or(received) <= limit, "it is larger than {} MiB", limit >> 20);
        out.write_all(&chunk)?;
        let is_complete = size == Some(received) && received >> 20 > 0;
        if last_report.elapsed() > PROGRESS_INTERVAL || is_complete {
            let of_all = size.map(|size| format!(" of {}", size >> 20)).unwrap_or_default();
            say::step(format_args!("  {}{of_all} MiB", received >> 20));
            last_report = Instant::now();
        }
    }
    Ok(out.sha256())
}

fn client() -> reqwest::Result<Client> {
    let builder = || {
        let builder = Client::builder().dns_resolver(DownloadResolver);
        builder.connect_timeout(STALL_TIMEOUT).read_timeout(STALL_TIMEOUT)
    };
    // A host with no CA certificates can still use a mirror over http.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}

struct DownloadResolver;

impl Resolve for DownloadResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let found = dns::resolve(name.as_str().to_owned());
        Box::pin(async { Ok(Box::new(found.await?) as Addrs) })
    }
}

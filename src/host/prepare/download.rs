//! Downloads a file, and checks it before anything may use it.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, Response};

use url::Url;

use super::sources::flag_name;
use crate::config::mirror::Mirror;
use crate::config::programs::{ProgramRelease, Supply, checksum};
use crate::host::site::SiteFile;
use crate::util::error::{Hint, problem};
use crate::util::hashing::Hashing;
use crate::util::wait::off_thread;
use crate::util::{dns, say};

const MAX_MEGABYTES: u64 = 1024;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// Unlike /tmp, this folder is on a disk.
const STAGING: &str = "/var/lib";

/// A mirror that is open.
pub enum Depot {
    /// With no URL, the official sites.
    Web(Option<Url>),
    Site(SiteFile),
}

/// A type of its own, because retrying cannot help.
#[derive(Debug, thiserror::Error)]
#[error("wrong checksum: {url} has the SHA-256 {found}, not {expected}")]
pub struct WrongChecksum {
    url: String,
    found: String,
    expected: String,
}

impl Depot {
    pub async fn open(mirror: &Mirror) -> Result<Self> {
        Ok(match mirror {
            Mirror::Official => Self::Web(None),
            Mirror::Web(url) => Self::Web(Some(url.clone())),
            Mirror::Local(path) => Self::Site(SiteFile::open(path)?),
            Mirror::WebFile(url) => {
                say::step(format_args!("downloading {url}"));
                let mut file = scratch_file()?;
                get(url.as_str(), &mut file, u64::MAX).await?;
                file.rewind()?;
                Self::Site(SiteFile::of_archive(url.to_string(), file)?)
            }
        })
    }

    pub fn site(&self) -> Option<&SiteFile> {
        if let Self::Site(site) = self { Some(site) } else { None }
    }

    /// Returns the SHA-256 of what it wrote. After an error, that must not be used.
    pub async fn fetch(
        &self,
        release: &ProgramRelease,
        architecture: &str,
        supply: &Supply,
        out: &mut File,
    ) -> Result<String> {
        let path = &release.path(architecture);
        let url = self.place(release, path);
        say::step(format_args!(
            "{} {url}",
            if self.site().is_some() { "reading" } else { "downloading" }
        ));
        let mut expected = supply.checksums(release, architecture);
        let is_official = supply.own_checksums(release.program).is_empty() && !expected.is_empty();
        if expected.is_empty() {
            expected.push(self.published_checksum(release, architecture).await?);
        }
        let found = self.copy(release, path, out.try_clone()?, MAX_MEGABYTES << 20).await?;
        if !expected.contains(&found) {
            let cure = match is_official {
                true => format!(
                    "serve the official release; for a build of your own, give --{}-sha256, or its `sha256` under `programs`",
                    flag_name(release.program)
                ),
                false => "correct the file or the checksum, and run the command again".into(),
            };
            return Err(WrongChecksum { url, found, expected: expected.join(" or ") }).hint(cure);
        }
        out.rewind()?;
        Ok(found)
    }

    async fn published_checksum(
        &self,
        release: &ProgramRelease,
        architecture: &str,
    ) -> Result<String> {
        let path = release.path(architecture);
        if let Some(listed) = self.site().and_then(|site| site.index.as_ref()?.programs.get(&path))
        {
            return Ok(listed.clone());
        }
        if matches!(self, Self::Web(Some(url)) if url.scheme() == "http") {
            let flag = flag_name(release.program);
            say::warning(format_args!(
                "over http, whoever can change {release} can change its published checksum: give --{flag}-sha256"
            ));
        }
        let sums = &release.checksum_path(architecture);
        let mut file = tempfile::tempfile()?;
        self.copy(release, sums, file.try_clone()?, 1 << 20).await?;
        file.rewind()?;
        let text = io::read_to_string(file).unwrap_or_default();
        // One file may list the checksums of several, each before its name.
        let is_for_it = |line: &&str| {
            line.split_whitespace().nth(1).is_none_or(|name| {
                path.ends_with(name.trim_start_matches('*')) || text.lines().count() == 1
            })
        };
        let sum = text
            .lines()
            .filter(is_for_it)
            .find_map(|line| checksum(line.split_whitespace().next()?).ok());
        sum.ok_or_else(|| problem!("{} holds no checksum", self.place(release, sums); "correct that file, or give the checksum by its flag"))
    }

    async fn copy(
        &self,
        release: &ProgramRelease,
        path: &str,
        mut out: File,
        limit: u64,
    ) -> Result<String> {
        let Some(site) = self.site().cloned() else {
            return get(&self.place(release, path), &mut out, limit).await;
        };
        let path = path.to_owned();
        off_thread(move || {
            let mut out = Hashing::new(BufWriter::new(out));
            io::copy(&mut site.read(&path)?.1.take(limit), &mut out)?;
            out.flush()?;
            Ok(out.sha256())
        })
        .await
    }

    fn place(&self, release: &ProgramRelease, path: &str) -> String {
        match self {
            Self::Web(url) => format!(
                "{}/{path}",
                url.as_ref().map_or(release.official_site(), Url::as_str).trim_end_matches('/')
            ),
            Self::Site(site) => format!("{path} in {}", site.name),
        }
    }
}

/// A file that has no name, so nothing is left of it if the command is killed.
pub fn scratch_file() -> Result<File> {
    Ok(tempfile::tempfile_in(STAGING)?)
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

//! Pulls an image's manifests and blobs into a folder, byte for byte as its registry serves them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use oci_client::client::{
    BlobResponse, Certificate, CertificateEncoding, ClientConfig, ClientProtocol,
};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::assets::downloads::AssetDownloads;
use crate::config::images::{ImageName, server_of};
use crate::config::programs::checksum;
use crate::config::registries::{self, PullSource};
use crate::host::site::{SiteImage, blob_path};
use crate::pki;
use crate::util::error::{Hint, describe};
use crate::util::files::{self, PRIVATE};
use crate::util::hashing::Hashing;
use crate::util::text::{join, sha256};
use crate::util::{progress, say};

const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const BLOBS_AT_ONCE: usize = 3;

pub struct Puller<'a> {
    downloads: &'a AssetDownloads,
    folder: &'a Path,
    architectures: &'a BTreeSet<String>,
    /// By digest. Images share layers, and only one of them may write each.
    writers: RefCell<BTreeMap<String, Rc<Mutex<()>>>>,
}

/// One image's repository, at its registry or at a mirror.
struct Repository {
    client: Client,
    auth: RegistryAuth,
    server: String,
    path: String,
}

impl<'a> Puller<'a> {
    pub fn new(
        downloads: &'a AssetDownloads,
        folder: &'a Path,
        architectures: &'a BTreeSet<String>,
    ) -> Self {
        Self { downloads, folder, architectures, writers: RefCell::default() }
    }

    /// Tries each mirror in order, as the hosts would.
    pub async fn pull(&self, name: &ImageName) -> Result<SiteImage> {
        let mut failures = Vec::new();
        for source in registries::sources(&name.registry, &self.downloads.registries)? {
            match async { self.pull_from(&self.repository(&source, name)?, name).await }.await {
                Ok(image) => return Ok(image),
                Err(error) => failures.push(describe(&error).replace('\n', " ")),
            }
        }
        Err(anyhow!("cannot pull {name}: {}", join(failures, "; ")))
            .hint("check the name, and `registries` in the config; then run the command again, and it goes on from here")
    }

    fn repository(&self, source: &PullSource, name: &ImageName) -> Result<Repository> {
        let ca = self
            .downloads
            .registries
            .get(&source.registry)
            .and_then(|registry| registry.ca.as_ref());
        let cas = ca
            .map(|pem| pki::Certificate::parse_all(pem.as_bytes()))
            .transpose()?
            .unwrap_or_default();
        let config = ClientConfig {
            protocol: if source.url.scheme() == "http" {
                ClientProtocol::Http
            } else {
                ClientProtocol::Https
            },
            extra_root_certificates: cas
                .into_iter()
                .map(|ca| Certificate { encoding: CertificateEncoding::Der, data: ca.der })
                .collect(),
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(STALL_TIMEOUT),
            ..ClientConfig::default()
        };
        let login = self
            .downloads
            .logins
            .as_ref()
            .and_then(|logins| logins.by_registry.get(&source.registry).cloned());
        Ok(Repository {
            client: Client::try_from(config)?,
            auth: login.map_or(RegistryAuth::Anonymous, |it| {
                RegistryAuth::Basic(it.username, it.password)
            }),
            server: server_of(&source.registry).into(),
            path: format!("{}{}", source.prefix, name.repository),
        })
    }

    async fn pull_from(&self, repository: &Repository, name: &ImageName) -> Result<SiteImage> {
        let (top, digest, size) = self.manifest(repository, &name.suffix).await?;
        let mut sizes = BTreeMap::new();
        let of_architecture = async |architecture: &String| {
            let Some(listed) = top["manifests"].as_array() else {
                return anyhow::Ok((architecture.clone(), top.clone(), digest.clone()));
            };
            let is_for_it = |entry: &&Value| {
                entry["platform"]["os"] == "linux"
                    && entry["platform"]["architecture"] == **architecture
            };
            let entry = listed
                .iter()
                .find(is_for_it)
                .with_context(|| format!("it has no build for {architecture}"))?;
            let (manifest, digest, _) =
                self.manifest(repository, &format!("@{}", digest_of(entry)?)).await?;
            Ok((architecture.clone(), manifest, digest))
        };
        let manifests = try_join_all(self.architectures.iter().map(of_architecture)).await?;
        let mut blobs = BTreeMap::new();
        for (architecture, manifest, own) in &manifests {
            let mut digests = BTreeSet::from([digest.clone(), own.clone()]);
            for blob in
                manifest["layers"].as_array().into_iter().flatten().chain([&manifest["config"]])
            {
                sizes.insert(
                    digest_of(blob)?,
                    blob["size"].as_u64().context("its manifest gives no size")?,
                );
                digests.insert(digest_of(blob)?.into());
            }
            blobs.insert(architecture.clone(), digests);
        }

        let progress = &Transfer::new(name.to_string(), sizes.values().sum());
        let each =
            sizes.into_iter().map(|(digest, size)| self.blob(repository, digest, size, progress));
        stream::iter(each).buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        for (architecture, manifest, _) in &manifests {
            let config: Value = serde_json::from_slice(&files::read(
                self.folder.join(blob_path(digest_of(&manifest["config"])?)),
            )?)?;
            ensure!(
                config["architecture"].as_str().is_none_or(|built| built == architecture),
                "it has no build for {architecture}"
            );
        }
        progress.show();
        let implied = if top["manifests"].is_array() {
            OCI_IMAGE_INDEX_MEDIA_TYPE
        } else {
            OCI_IMAGE_MEDIA_TYPE
        };
        Ok(SiteImage {
            media_type: top["mediaType"].as_str().unwrap_or(implied).into(),
            digest,
            size,
            blobs,
        })
    }

    /// Stores a manifest, and returns it with its digest and its size.
    async fn manifest(
        &self,
        repository: &Repository,
        suffix: &str,
    ) -> Result<(Value, String, usize)> {
        let (bytes, _) = repository
            .client
            .pull_manifest_raw(&repository.reference(suffix), &repository.auth, &MANIFESTS)
            .await?;
        let digest = format!("sha256:{}", sha256(&bytes));
        ensure!(
            suffix.strip_prefix('@').is_none_or(|asked| asked == digest),
            "its manifest has another digest"
        );
        files::write(self.folder.join(blob_path(&digest)), &bytes, PRIVATE)?;
        Ok((
            serde_json::from_slice(&bytes).context("its manifest is not JSON")?,
            digest,
            bytes.len(),
        ))
    }

    /// Goes on from what an earlier run has left of the blob.
    async fn blob(
        &self,
        repository: &Repository,
        digest: &str,
        size: u64,
        progress: &Transfer,
    ) -> Result<()> {
        let writer = self.writers.borrow_mut().entry(digest.into()).or_default().clone();
        let _only_writer = writer.lock().await;
        let path = self.folder.join(blob_path(digest));
        files::create_folder(files::folder_of(&path))?;
        let mut file = File::options().read(true).append(true).create(true).open(&path)?;
        let mut hashed = Hashing::new(io::sink());
        let mut length = io::copy(&mut file, &mut hashed)?;
        if length < size {
            let mut chunks = match repository
                .client
                .pull_blob_stream_partial(&repository.reference(""), digest, length, None)
                .await?
            {
                BlobResponse::Partial(rest) => rest.stream,
                BlobResponse::Full(whole) => {
                    file.set_len(0)?;
                    (hashed, length) = (Hashing::new(io::sink()), 0);
                    whole.stream
                }
            };
            progress.add(length);
            while let Some(chunk) = chunks.try_next().await? {
                length += chunk.len() as u64;
                ensure!(length <= size, "its blob {digest} is larger than its manifest says");
                file.write_all(&chunk)?;
                hashed.write_all(&chunk)?;
                progress.add(chunk.len() as u64);
            }
        } else {
            progress.add(size);
        }
        if digest != format!("sha256:{}", hashed.sha256()) {
            files::remove(path)?;
            return Err(anyhow!("its blob {digest} is damaged"));
        }
        Ok(())
    }
}

impl Repository {
    fn reference(&self, suffix: &str) -> Reference {
        let (server, path) = (self.server.clone(), self.path.clone());
        match suffix.split_at_checked(1) {
            Some(("@", digest)) => Reference::with_digest(server, path, digest.into()),
            tag => Reference::with_tag(server, path, tag.map_or("latest", |(_, tag)| tag).into()),
        }
    }
}

/// A digest becomes a path, so nothing else may pass for one.
fn digest_of(descriptor: &Value) -> Result<&str> {
    let is_sha256 =
        |digest: &&str| digest.strip_prefix("sha256:").is_some_and(|hex| checksum(hex).is_ok());
    descriptor["digest"]
        .as_str()
        .filter(is_sha256)
        .context("its manifest has a digest that is no SHA-256")
}

/// How much of one image has come.
struct Transfer {
    name: String,
    total: u64,
    done: Cell<u64>,
    shown: Cell<Instant>,
}

impl Transfer {
    fn new(name: String, total: u64) -> Self {
        Self { name, total, done: Cell::new(0), shown: Cell::new(Instant::now()) }
    }

    fn add(&self, bytes: u64) {
        self.done.set(self.done.get() + bytes);
        if self.shown.get().elapsed() > progress::interval() {
            self.show();
        }
    }

    fn show(&self) {
        self.shown.set(Instant::now());
        say::step_of(
            &self.name,
            format_args!("{} of {} MiB", self.done.get() >> 20, self.total >> 20),
        );
    }
}

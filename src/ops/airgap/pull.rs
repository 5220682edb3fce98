//! Pulls an image byte for byte as its registry serves it: its manifests into a folder, and its layers into a draft.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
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

use super::draft::Draft;
use crate::assets::downloads::AssetDownloads;
use crate::config::images::{ImageName, server_of};
use crate::config::programs::checksum;
use crate::config::registries::{self, PullSource};
use crate::host::site::{SiteImage, blob_path};
use crate::pki;
use crate::util::error::{Hint, describe};
use crate::util::files::{self, PRIVATE};
use crate::util::text::{join, sha256};
use crate::util::wait::off_thread;
use crate::util::{progress, say};

const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const LAYERS_AT_ONCE: usize = 3;
const MAX_LAYER: u64 = 1 << 40;

pub struct Puller<'a> {
    downloads: &'a AssetDownloads,
    folder: &'a Path,
    architectures: &'a BTreeSet<String>,
    /// By digest. Images share layers, so each has one writer at a time, who notes when it is whole.
    writers: RefCell<BTreeMap<String, Rc<Mutex<bool>>>>,
}

/// An image whose manifests have come.
pub struct FoundImage {
    pub name: ImageName,
    pub image: SiteImage,
    /// The size of each, by its digest.
    pub layers: BTreeMap<String, u64>,
    /// The source that had it, and those after that one.
    repositories: Vec<Repository>,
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

    pub async fn find(&self, name: ImageName) -> Result<FoundImage> {
        let sources = registries::sources(&name.registry, &self.downloads.registries)?;
        let each = sources.iter().map(|source| self.repository(source, &name));
        let mut repositories = each.collect::<Result<Vec<_>>>()?;
        let find = async |repository: &Repository| self.find_in(repository, &name).await;
        let (failed, (image, layers)) = first_that_works(&name, &repositories, find).await?;
        repositories.drain(..failed);
        Ok(FoundImage { name, image, layers, repositories })
    }

    pub async fn pull(&self, image: &FoundImage, draft: &Draft) -> Result<()> {
        let pull = async |repository: &Repository| {
            repository.client.store_auth_if_needed(&repository.server, &repository.auth).await;
            let progress = &Transfer::new(image.name.to_string(), image.layers.values().sum());
            let each = image.layers.iter().map(async |(digest, &size)| {
                let writer = self.writers.borrow_mut().entry(digest.into()).or_default().clone();
                let mut is_whole = writer.lock().await;
                if *is_whole {
                    progress.add(size);
                } else {
                    let pulled = repository.layer(digest, draft, progress).await;
                    *is_whole =
                        pulled.map(|()| true).with_context(|| format!("its layer {digest}"))?;
                }
                anyhow::Ok(())
            });
            stream::iter(each).buffer_unordered(LAYERS_AT_ONCE).try_collect::<()>().await?;
            progress.show();
            Ok(())
        };
        first_that_works(&image.name, &image.repositories, pull).await.map(drop)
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

    async fn find_in(
        &self,
        repository: &Repository,
        name: &ImageName,
    ) -> Result<(SiteImage, BTreeMap<String, u64>)> {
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
            let config = digest_of(&manifest["config"])?;
            let built_for = &self.config(repository, config).await?["architecture"];
            ensure!(
                built_for.as_str().is_none_or(|built_for| built_for == architecture),
                "it has no build for {architecture}"
            );
            let mut digests = BTreeSet::from([digest.clone(), own.clone(), config.into()]);
            for layer in manifest["layers"].as_array().into_iter().flatten() {
                let size = layer["size"].as_u64().filter(|&size| size < MAX_LAYER);
                sizes.insert(digest_of(layer)?.into(), size.context("its manifest gives no size")?);
                digests.insert(digest_of(layer)?.into());
            }
            blobs.insert(architecture.clone(), digests);
        }
        let implied = if top["manifests"].is_array() {
            OCI_IMAGE_INDEX_MEDIA_TYPE
        } else {
            OCI_IMAGE_MEDIA_TYPE
        };
        let media_type = top["mediaType"].as_str().unwrap_or(implied).into();
        Ok((SiteImage { media_type, digest, size, blobs }, sizes))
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

    /// Stores an image's configuration, and returns it.
    async fn config(&self, repository: &Repository, digest: &str) -> Result<Value> {
        let mut bytes = Vec::new();
        repository.client.pull_blob(&repository.reference(""), digest, &mut bytes).await?;
        files::write(self.folder.join(blob_path(digest)), &bytes, PRIVATE)?;
        serde_json::from_slice(&bytes).context("its configuration is not JSON")
    }
}

/// Tries each mirror in order, as the hosts would. Also returns how many have failed.
async fn first_that_works<T>(
    name: &ImageName,
    repositories: &[Repository],
    attempt: impl AsyncFn(&Repository) -> Result<T>,
) -> Result<(usize, T)> {
    let mut failures = Vec::new();
    for repository in repositories {
        match attempt(repository).await {
            Ok(outcome) => return Ok((failures.len(), outcome)),
            Err(error) => failures.push(describe(&error).replace('\n', " ")),
        }
    }
    Err(anyhow!("cannot pull {name}: {}", join(failures, "; ")))
        .hint("check the name, and `registries` in the config; then run the command again, and it goes on from here")
}

impl Repository {
    /// Goes on from what an earlier run has left of it.
    async fn layer(&self, digest: &str, draft: &Draft, progress: &Transfer) -> Result<()> {
        let slot = draft.empty_slot(digest);
        let mut slot = off_thread(|| slot.resume()).await?;
        if slot.is_full() {
            progress.add(slot.filled);
            return slot.check(digest);
        }
        let reference = self.reference("");
        let rest = self.client.pull_blob_stream_partial(&reference, digest, slot.filled, None);
        let mut chunks = match rest.await? {
            BlobResponse::Partial(rest) => rest.stream,
            BlobResponse::Full(whole) => {
                slot = draft.empty_slot(digest);
                whole.stream
            }
        };
        progress.add(slot.filled);
        while let Some(chunk) = chunks.try_next().await? {
            progress.add(chunk.len() as u64);
            slot = off_thread(move || slot.add(&chunk)).await?;
        }
        slot.check(digest)
    }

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

//! A folder in an S3 bucket.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::buffered::BufWriter;
use object_store::client::{DnsFuture, DnsResolver};
use object_store::path::Path;
use object_store::{Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio_util::io::SyncIoBridge;

use crate::config::credentials::{BucketCredentials, ENDPOINT, KEY_ID, REGION, SECRET, TOKEN};
use crate::util::dns;
use crate::util::error::{describe, problem};

/// Three parts are in memory at once: two uploading, one filling. S3 allows 10,000 parts per object.
const PART_SIZE: usize = 8 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Bucket {
    name: String,
    store: Arc<dyn ObjectStore>,
    folder: Path,
    credentials: BucketCredentials,
}

impl Bucket {
    pub fn new(name: &str, folder: &str, credentials: BucketCredentials) -> Result<Self> {
        let store = Arc::new(builder(name, &credentials)?.build()?);
        Ok(Self { name: name.into(), store, folder: Path::parse(folder)?, credentials })
    }

    pub async fn list(&self) -> Result<Vec<String>> {
        let list = async { Ok(self.store.list_with_delimiter(Some(&self.folder)).await?.objects) };
        let objects = self.call("list", list).await?;
        Ok(objects.iter().filter_map(|file| file.location.filename().map(String::from)).collect())
    }

    /// `fill` may block. The object appears whole or not at all.
    pub async fn put<T: Send + 'static>(
        &self,
        file: &str,
        fill: impl FnOnce(&mut dyn Write) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let upload = BufWriter::with_capacity(self.store.clone(), self.path(file), PART_SIZE);
        let mut out = SyncIoBridge::new(upload.with_max_concurrency(2));
        let (filled, mut upload) =
            tokio::task::spawn_blocking(move || (fill(&mut out), out.into_inner())).await?;
        let finish = async {
            match filled {
                Ok(_) => tokio::io::AsyncWriteExt::shutdown(&mut upload).await?,
                Err(_) => drop(upload.abort().await),
            }
            filled
        };
        self.call("write to", finish).await
    }

    /// With no `file`, the folder's own path names the object.
    pub async fn get(&self, file: &str, out: &mut impl Write) -> Result<()> {
        let download = async {
            let mut parts = self.store.get(&self.path(file)).await?.into_stream();
            while let Some(part) = parts.try_next().await? {
                out.write_all(&part)?;
            }
            Ok(())
        };
        self.call("read from", download).await
    }

    pub async fn remove(&self, file: &str) -> Result<()> {
        self.call("delete from", async { Ok(self.store.delete(&self.path(file)).await?) }).await
    }

    fn path(&self, file: &str) -> Path {
        self.folder.parts().chain(Path::from(file).parts()).collect()
    }

    /// Hides the credentials in any error, as a server may quote the request.
    async fn call<T>(&self, verb: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
        call.await.map_err(|error| {
            let hide = |text: String, secret: &str| text.replace(secret, "(hidden)");
            let cause = self.credentials.secrets().fold(describe(&error), hide);
            let cure = if cause.contains("invalid peer certificate") {
                "name the server's CA in the credentials, as AWS_CA_BUNDLE; the server's own certificate must hold its name, and must not be a CA"
            } else {
                "check the URL and the region, that this host reaches the server, and that the credentials may list, read, write and delete"
            };
            problem!("cannot {verb} the bucket {}: {:.600}", self.name, cause.replace(char::is_control, " "); "{cure}")
        })
    }
}

fn builder(bucket: &str, credentials: &BucketCredentials) -> Result<AmazonS3Builder> {
    let is_plain = credentials.get(ENDPOINT).is_some_and(|url| url.starts_with("http://"));
    let own_cas = Certificate::from_pem_bundle(&credentials.ca_bundle()?.unwrap_or_default())?;
    let options = ClientOptions::new()
        .with_allow_http(is_plain)
        .with_no_system_certificates(is_plain || !own_cas.is_empty())
        .with_timeout_disabled()
        .with_read_timeout(READ_TIMEOUT)
        .with_dns_resolver(Arc::new(BucketResolver));
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_client_options(
            own_cas.into_iter().fold(options, ClientOptions::with_root_certificate),
        )
        .with_disable_bulk_delete(true)
        .with_retry(RetryConfig { max_retries: 4, retry_timeout: RETRY_TIMEOUT, ..<_>::default() });
    for name in [KEY_ID, SECRET, TOKEN, ENDPOINT, REGION] {
        if let Some(value) = credentials.get(name) {
            builder = builder.with_config(name.parse()?, value);
        }
    }
    if credentials.wants_checksums() {
        builder = builder.with_checksum_algorithm(Checksum::SHA256);
    }
    Ok(builder)
}

#[derive(Debug)]
struct BucketResolver;

impl DnsResolver for BucketResolver {
    fn resolve(&self, name: &str) -> DnsFuture {
        let found = dns::resolve(name.to_owned());
        Box::pin(async { Ok(found.await?.map(|address| address.ip()).collect()) })
    }
}

#[cfg(test)]
mod tests {
    use object_store::aws::AmazonS3ConfigKey;

    use super::*;

    /// No client is built, so nothing can be sent.
    #[test]
    fn uploads_to_aws_have_the_checksum_that_object_lock_needs() {
        let checksum = |more: &str| {
            let stored = format!("AWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=b\n{more}");
            let builder = builder("backups", &BucketCredentials::parse(stored.as_bytes()).unwrap());
            builder.unwrap().get_config_value(&AmazonS3ConfigKey::Checksum)
        };
        assert_eq!(checksum("").as_deref(), Some("sha256"));
        assert_eq!(checksum("AWS_ENDPOINT_URL=https://s3.example.test"), None);
    }
}

//! This host's images: pulling them, and keeping the kubelet from collecting them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use futures::future::join_all;
use prost::Message;

use super::cri::Cri;
use super::kubelet;
use crate::config::images::ImageName;
use crate::util::error::{Hint, describe};
use crate::util::say;
use crate::util::text::{join, printable};
use crate::util::wait::telling;

const IMAGE_SERVICE: &str = "runtime.v1.ImageService";
const CONTAINERDS_IMAGES: &str = "containerd.services.images.v1.Images";

/// With this label, containerd tells the kubelet never to collect an image.
const PINNED: &str = "io.cri-containerd.pinned";
/// Each of these labels is a reason for the pin. This has the last day on which the control plane needed it.
const NEEDED_ON: &str = "bootkube.io/needed-on";
/// The id of the last air-gap file that had it.
const FROM_SITE: &str = "bootkube.io/site";

/// An undo may need an image for a while after its spec has gone.
const GRACE_DAYS: u64 = 2;
const DAY: Duration = Duration::from_secs(24 * 3600);

/// The words by which a registry's refusal of a login, or ours of its certificate, shows.
const REFUSALS: [&str; 7] = [
    "401 Unauthorized",
    "403 Forbidden",
    "authorization failed",
    "access denied",
    "no basic auth",
    "x509:",
    "tls:",
];

pub struct HostImages(Cri);

/// An image as containerd itself has it, under one name.
#[derive(Clone, Message)]
pub struct StoredImage {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(map = "string, string", tag = "2")]
    labels: HashMap<String, String>,
    #[prost(message, optional, tag = "3")]
    target: Option<ImageTarget>,
}

#[derive(Clone, Message)]
struct ImageTarget {
    #[prost(string, tag = "2")]
    digest: String,
}

#[derive(Message)]
struct StoredImages {
    #[prost(message, repeated, tag = "1")]
    items: Vec<StoredImage>,
}

#[derive(Message)]
struct ImageUpdate {
    #[prost(message, optional, tag = "1")]
    image: Option<StoredImage>,
    #[prost(message, optional, tag = "2")]
    mask: Option<FieldMask>,
}

#[derive(Message)]
struct FieldMask {
    #[prost(string, repeated, tag = "1")]
    paths: Vec<String>,
}

/// CRI's requests to pull an image and for its status, and the answer to that, all start like this.
#[derive(Message)]
struct AboutImage {
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
}

#[derive(Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    name: String,
}

impl StoredImage {
    pub fn digest(&self) -> &str {
        self.target.as_ref().map_or("", |target| &target.digest)
    }
}

impl HostImages {
    pub async fn at(socket: &str) -> Result<Self> {
        Cri::connect(socket).await.map(Self)
    }

    pub async fn of_kubelet() -> Result<Self> {
        Self::at(&kubelet::runtime_socket()).await
    }

    /// Only containerd answers this.
    pub async fn list(&self) -> Result<Vec<StoredImage>> {
        Ok(self.0.call_at::<StoredImages>(CONTAINERDS_IMAGES, "List", &()).await?.items)
    }

    pub async fn missing<'a>(&self, images: &'a BTreeSet<String>) -> Result<Vec<&'a String>> {
        let mut missing = Vec::new();
        for image in images {
            let found: AboutImage =
                self.0.call_at(IMAGE_SERVICE, "ImageStatus", &about(image)).await?;
            missing.extend(found.image.is_none().then_some(image));
        }
        Ok(missing)
    }

    /// The error is one line, which names the image and the cause.
    pub async fn pull(&self, image: &str) -> Result<()> {
        let pulled = self.0.call_at_length::<()>(IMAGE_SERVICE, "PullImage", &about(image)).await;
        pulled.map_err(|error| anyhow!("cannot pull {image}: {}", cause(&describe(&error))))
    }

    /// Pulls side by side, and fails with the first image that cannot be had.
    pub async fn pull_missing(&self, images: &BTreeSet<String>) -> Result<()> {
        let missing = self.missing(images).await?;
        if missing.is_empty() {
            return Ok(());
        }
        say::step(format_args!("pulling {} images", missing.len()));
        let pulls = futures::future::try_join_all(missing.iter().map(|image| self.pull(image)));
        let pulled = telling(|| format!("still pulling {}", join(&missing, ", ")), pulls).await;
        pulled.map(drop).hint("check the name, and that this host reaches that registry; `registries` in the config takes mirrors, CAs and credentials")
    }

    /// Pins what the control plane needs, and lets go of what it has not needed for a while.
    pub async fn pin_needed(&self, needed: &BTreeSet<String>) -> Result<()> {
        let needed: BTreeSet<_> =
            needed.iter().map(|image| ImageName::parse(image).to_string()).collect();
        let today = UNIX_EPOCH.elapsed()?.as_secs() / DAY.as_secs();
        self.relabel(NEEDED_ON, |image, day| match needed.contains(&image.name) {
            true => Some(today.to_string()),
            false => day.filter(|day| day.parse().is_ok_and(|day: u64| today <= day + GRACE_DAYS)),
        })
        .await
    }

    /// No registry could give these back. Those of the file before stay pinned too, for an undo.
    pub async fn pin_site<T>(
        &self,
        images: &BTreeMap<String, T>,
        id: &str,
        previous: Option<&str>,
    ) -> Result<()> {
        self.relabel(FROM_SITE, |image, site| match images.contains_key(&image.name) {
            true => Some(id.into()),
            false => site.filter(|site| Some(site.as_str()) == previous),
        })
        .await
    }

    /// Gives each image the value of `reason` that `decide` returns, and pins it for as long as it has any reason.
    async fn relabel(
        &self,
        reason: &str,
        decide: impl Fn(&StoredImage, Option<String>) -> Option<String>,
    ) -> Result<()> {
        let changed = |mut image: StoredImage| {
            let before = image.labels.remove(reason);
            let after = decide(&image, before.clone());
            let is_right =
                before == after && (after.is_none() || image.labels.contains_key(PINNED));
            image.labels.extend(after.map(|value| (reason.into(), value)));
            match [NEEDED_ON, FROM_SITE].iter().any(|reason| image.labels.contains_key(*reason)) {
                true => image.labels.insert(PINNED.into(), "pinned".into()),
                false => image.labels.remove(PINNED),
            };
            (!is_right).then_some(image)
        };
        let update = async |image| {
            let mask =
                FieldMask { paths: [reason, PINNED].map(|label| format!("labels.{label}")).into() };
            self.0
                .call_at::<()>(
                    CONTAINERDS_IMAGES,
                    "Update",
                    &ImageUpdate { image: Some(image), mask: Some(mask) },
                )
                .await
        };
        join_all(self.list().await?.into_iter().filter_map(changed).map(update))
            .await
            .into_iter()
            .collect()
    }
}

/// Whether a pull has failed over a login or a certificate, as against a name or the network.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    REFUSALS.iter().any(|words| error.to_string().contains(words))
}

fn about(image: &str) -> AboutImage {
    AboutImage { image: Some(ImageSpec { name: image.into() }) }
}

/// The runtime repeats the image's name in each layer of its error.
fn cause(error: &str) -> String {
    let is_wrapper = |part: &&str| {
        part.starts_with("failed to ")
            || part.starts_with("rpc error")
            || *part == "PullImage"
            || part.starts_with("Head \"")
    };
    let parts: Vec<_> = error.split(": ").skip_while(is_wrapper).collect();
    printable(&if parts.is_empty() { error.into() } else { parts.join(": ") }).replace('\n', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pulls_cause_is_what_is_left_without_the_runtimes_wrappers() {
        let said = "PullImage: failed to pull and unpack image \"r.test/a:1\": failed to resolve reference \"r.test/a:1\": \
            failed to do request: Head \"https://r.test/v2/a/manifests/1\": tls: failed to verify certificate";
        assert_eq!(cause(said), "tls: failed to verify certificate");
        assert!(
            is_refusal(&anyhow!(cause(said))) && !is_refusal(&anyhow!("r.test/a:1: not found"))
        );
    }
}

//! Where a host finds what its image lacks.

use anyhow::{Context, Result};
use serde_json::Value;
use url::Url;

use super::Boot;
use crate::assets::Assets;
use crate::cluster::Version;
use crate::error::{Hint, refuse};
use crate::files::Tree;
use crate::layout::asset::SETTINGS;
use crate::yaml;

const KUBELET_HOST: &str = "https://dl.k8s.io";
const CNI_HOST: &str = "https://github.com";
const CNI_RELEASE: &str = "containernetworking/plugins/releases/download/v1.8.0";
const PAUSE: &str = "pause:3.10.1";

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "For an image that lacks a program")]
pub struct Downloads {
    /// Where to download bootkube
    #[arg(long, value_name = "URL", requires = "bootkube_sha256")]
    bootkube_url: Option<String>,

    /// The checksum of that file
    #[arg(long, value_name = "HEX", value_parser = checksum, requires = "bootkube_url")]
    bootkube_sha256: Option<String>,

    /// Download the kubelet and the CNI plugins from here, under the paths of their releases
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,

    /// The kubelet's version [default: that of the API server in the assets]
    #[arg(long, value_name = "VERSION")]
    kubelet_version: Option<Version>,

    /// The kubelet's checksum [default: the one published beside it]
    #[arg(long, value_name = "HEX", value_parser = checksum)]
    kubelet_sha256: Option<String>,

    /// The checksum of the CNI plugins' archive [default: the one published beside it]
    #[arg(long, value_name = "HEX", value_parser = checksum)]
    cni_sha256: Option<String>,
}

impl Downloads {
    pub fn add_to(&self, boot: &mut Boot, cluster: &Version) -> Result<()> {
        let bootkube = self.bootkube_url.as_ref().map(|url| web_url("--bootkube-url", url));
        let mirror = self.mirror()?;
        let from = |official| mirror.as_ref().map_or(official, Url::as_str).trim_end_matches('/');
        let version = self.kubelet_version.as_ref().unwrap_or(cluster);
        boot.set("BOOTKUBE_URL", bootkube.transpose()?.as_ref().map_or("", Url::as_str));
        boot.set("BOOTKUBE_SHA256", self.bootkube_sha256.as_deref().unwrap_or_default());
        boot.set("KUBELET_RELEASE", &format!("{}/release/{version}", from(KUBELET_HOST)));
        boot.set("KUBELET_SHA256", self.kubelet_sha256.as_deref().unwrap_or_default());
        boot.set("CNI_RELEASE", &format!("{}/{CNI_RELEASE}", from(CNI_HOST)));
        boot.set("CNI_SHA256", self.cni_sha256.as_deref().unwrap_or_default());
        Ok(())
    }

    pub fn warnings(&self, cluster: &Version) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.bootkube_url.is_none() {
            warnings.push("without --bootkube-url, the host's image must have bootkube".into());
        }
        let is_pinned = self.kubelet_sha256.is_some() && self.cni_sha256.is_some();
        if !is_pinned && self.mirror().ok().flatten().is_some_and(|url| url.scheme() == "http") {
            warnings.push(
                "over http, whoever can change a download can change its published checksum: give --kubelet-sha256 and --cni-sha256".into(),
            );
        }
        // The cluster may have been upgraded since the assets were rendered.
        if let Some(version) =
            self.kubelet_version.as_ref().filter(|it| !it.may_serve_under(cluster))
        {
            warnings
                .push(format!("a kubelet of {version} may not run under the assets' {cluster}"));
        }
        warnings
    }

    fn mirror(&self) -> Result<Option<Url>> {
        let mirror = self.mirror.as_ref().map(|url| web_url("--mirror", url)).transpose()?;
        if mirror.as_ref().is_some_and(|url| url.query().is_some() || url.fragment().is_some()) {
            refuse!("--mirror has a ? or a #, so no path can be added to it"; "give the URL of a folder");
        }
        Ok(mirror)
    }
}

/// What a containerd of ours starts pods with. `None` if the kubelet uses another runtime.
pub fn pause_image(tree: &Tree, assets: &Assets) -> Result<Option<String>> {
    if !assets.kubelet.parsed.runtime_socket().contains("containerd") {
        return Ok(None);
    }
    // No manifest names this image, so only the settings can tell.
    let settings = tree.get(SETTINGS).map(|bytes| yaml::parse::<Value>(bytes));
    let settings = settings.transpose().context(SETTINGS)?.unwrap_or_default();
    let registry = settings["image-registry"].as_str().unwrap_or("registry.k8s.io");
    Ok(Some(format!("{}/{PAUSE}", registry.trim_end_matches('/'))))
}

/// The URL may be signed, so no error repeats it.
pub fn web_url(flag: &str, text: &str) -> Result<Url> {
    let cure = "write https://HOST/PATH";
    let url = Url::parse(text).with_context(|| format!("{flag} is not a URL")).hint(cure)?;
    if !["http", "https"].contains(&url.scheme()) {
        refuse!("{flag} is not an http or https URL"; "{cure}");
    }
    if !url.username().is_empty() || url.password().is_some() {
        refuse!("{flag} has a user name or password, which the host would log"; "use a signed URL, or a server that only the hosts can reach");
    }
    Ok(url)
}

fn checksum(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then(|| text.to_lowercase()).ok_or("give the 64 hex digits that `sha256sum` prints")
}

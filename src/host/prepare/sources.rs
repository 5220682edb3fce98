//! Where a host finds the programs that it lacks.

use anyhow::{Context, Result};
use url::Url;

use super::download::Download;
use crate::config::Version;
use crate::host::store::Store;
use crate::util::error::{Hint, refuse};

const MIRROR_RECORD: &str = "mirror";
const KUBELET_HOST: &str = "https://dl.k8s.io";
const CNI_HOST: &str = "https://github.com";
const CNI_VERSION: &str = "v1.8.0";

#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct Sources {
    /// Download the kubelet and the CNI plugins from here, under the paths of their releases
    #[arg(long, value_name = "URL")]
    pub mirror: Option<String>,

    /// The kubelet's version [default: that of the API server]
    #[arg(long, value_name = "VERSION")]
    pub kubelet_version: Option<Version>,

    /// The kubelet's checksum [default: the one published beside it]
    #[arg(long, value_name = "HEX", value_parser = checksum)]
    pub kubelet_sha256: Option<String>,

    /// The checksum of the CNI plugins' archive [default: the one published beside it]
    #[arg(long, value_name = "HEX", value_parser = checksum)]
    pub cni_sha256: Option<String>,

    /// The image that containerd starts pods with [default: pause, from the control plane's registry]
    #[arg(long, value_name = "IMAGE")]
    pub pause_image: Option<String>,
}

impl Sources {
    pub fn mirror(&self) -> Result<Option<Url>> {
        let mirror = self.mirror.as_ref().map(|url| web_url("--mirror", url)).transpose()?;
        if mirror.as_ref().is_some_and(|url| url.query().is_some() || url.fragment().is_some()) {
            refuse!("--mirror has a ? or a #, so no path can be added to it"; "give the URL of a folder");
        }
        Ok(mirror)
    }

    /// The mirror is stored only on this host, as any join token can read the cluster's revision.
    pub(super) fn remember_mirror(&self) -> Result<()> {
        let Some(mirror) = self.mirror()? else { return Ok(()) };
        Store::host().save(MIRROR_RECORD, &mirror.as_str()).map(drop)
    }

    pub fn warning(&self) -> Option<&'static str> {
        let is_pinned = self.kubelet_sha256.is_some() && self.cni_sha256.is_some();
        let is_plain = self.mirror().ok().flatten().is_some_and(|url| url.scheme() == "http");
        (is_plain && !is_pinned).then_some(
            "over http, whoever can change a download can change its published checksum: give --kubelet-sha256 and --cni-sha256",
        )
    }

    pub(super) fn kubelet(&self, version: &Version) -> Result<Download> {
        let path = format!("release/{version}/bin/linux/{}/kubelet", architecture());
        self.download(KUBELET_HOST, &path, &self.kubelet_sha256)
    }

    pub(super) fn plugins(&self) -> Result<Download> {
        let file = format!("cni-plugins-linux-{}-{CNI_VERSION}.tgz", architecture());
        let path = format!("containernetworking/plugins/releases/download/{CNI_VERSION}/{file}");
        self.download(CNI_HOST, &path, &self.cni_sha256)
    }

    fn download(&self, official: &str, path: &str, sha256: &Option<String>) -> Result<Download> {
        let mirror = self.mirror()?;
        let host = mirror.as_ref().map_or(official, Url::as_str).trim_end_matches('/');
        Ok(Download { url: format!("{host}/{path}"), sha256: sha256.clone() })
    }
}

/// The `--mirror` that this host was installed with.
pub fn remembered_mirror() -> Result<Option<String>> {
    Store::host().load(MIRROR_RECORD)
}

/// This host's architecture, as Go names it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        same => same,
    }
}

/// The URL may be signed, so no error repeats it.
pub fn web_url(flag: &str, text: &str) -> Result<Url> {
    let cure = "write https://HOST/PATH";
    let url = Url::parse(text).with_context(|| format!("{flag} is not a URL")).hint(cure)?;
    if !["http", "https"].contains(&url.scheme()) {
        refuse!("{flag} is not an http or https URL"; "{cure}");
    }
    if !url.username().is_empty() || url.password().is_some() {
        refuse!("{flag} has a user name or password, which the host would log"; "use a server that only the hosts can reach or, for a single file, a signed URL");
    }
    Ok(url)
}

pub fn checksum(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then(|| text.to_lowercase()).ok_or("give the 64 hex digits that `sha256sum` prints")
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_with_a_secret_is_refused_without_being_repeated() {
        for url in [
            "https://ada:hunter2@a.test",
            "https://hunter2@a.test",
            "https://a.test/?key=hunter2",
            "ada:hunter2@a.test",
        ] {
            let error =
                Sources { mirror: Some(url.into()), ..Sources::default() }.mirror().unwrap_err();
            assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
        }
    }

    #[test]
    fn a_mirror_replaces_the_official_hosts_and_keeps_their_paths() {
        let version = "1.33.4".parse().unwrap();
        let kubelet = "release/v1.33.4/bin/linux/amd64/kubelet";
        let official = Sources::default();
        assert_eq!(official.kubelet(&version).unwrap().url, format!("https://dl.k8s.io/{kubelet}"));

        let mirror = Sources { mirror: Some("http://files.test/k8s/".into()), ..official };
        assert_eq!(
            mirror.kubelet(&version).unwrap().url,
            format!("http://files.test/k8s/{kubelet}")
        );
        assert_eq!(
            mirror.plugins().unwrap().url,
            "http://files.test/k8s/containernetworking/plugins/releases/download/v1.8.0/cni-plugins-linux-amd64-v1.8.0.tgz"
        );
    }
}

//! Where a host finds what its image lacks, and through which proxy.

use anyhow::{Context, Result};
use serde_json::Value;
use url::Url;

use super::Boot;
use crate::assets::Assets;
use crate::config::mirror::{self, Mirror, web_url};
use crate::config::programs::{HostProgram, ProgramRelease, checksum};
use crate::config::{Version, releases};
use crate::host::prepare::Sources;
use crate::util::error::refuse;
use crate::util::files::Tree;
use crate::util::layout::asset::SETTINGS;
use crate::util::text::join;
use crate::util::yaml;

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "For an image that lacks a program")]
pub struct Downloads {
    /// Where to download bootkube
    #[arg(long, value_name = "URL", requires = "bootkube_sha256")]
    bootkube_url: Option<String>,

    /// The checksum of that file
    #[arg(long, value_name = "HEX", value_parser = checksum, requires = "bootkube_url")]
    bootkube_sha256: Option<String>,

    #[command(flatten)]
    sources: Sources,
    /// The kubelet's version [default: that of the API server]
    #[arg(long, value_name = "VERSION")]
    kubelet_version: Option<Version>,
    /// The image that containerd starts pods with [default: pause, from the control plane's registry]
    #[arg(long, value_name = "IMAGE")]
    pause_image: Option<String>,

    /// The proxy for the host's downloads, packages and images
    #[arg(long, value_name = "URL")]
    http_proxy: Option<String>,

    /// Hosts, domains and ranges to reach without that proxy, beside the cluster's own
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "http_proxy")]
    no_proxy: Vec<String>,
}

impl Downloads {
    /// The flags for the host's command, but for those that its script makes from `boot.env`.
    pub fn flags(&self) -> Result<Vec<String>> {
        let mut flags = Sources::flags(&self.sources.supply()?);
        flags.retain(|flag| {
            !["--mirror=", "--kubelet-sha256=", "--cni-sha256="]
                .iter()
                .any(|name| flag.starts_with(name))
        });
        Ok(flags)
    }

    /// `assets` are those that `tree` parses to.
    pub fn add_to(&self, boot: &mut Boot, tree: &Tree, assets: &Assets) -> Result<()> {
        let sources = &self.sources;
        if sources
            .mirror
            .as_ref()
            .is_some_and(|place| mirror::is_path(place) && !place.starts_with('/'))
        {
            refuse!("--mirror is not a URL, nor a whole path on the host"; "write https://HOST/PATH, such as that of a file that `bootkube airgap` wrote");
        }
        let bootkube = self.bootkube_url.as_ref().map(|url| web_url("--bootkube-url", url));
        let version = self.kubelet_version.as_ref().unwrap_or(&assets.facts.version);
        let pause_image = match &self.pause_image {
            Some(given) => given.clone(),
            None => releases::pause_image(registry(tree)?.as_deref()),
        };
        boot.set("BOOTKUBE_URL", bootkube.transpose()?.as_ref().map_or("", Url::as_str));
        boot.set("BOOTKUBE_SHA256", self.bootkube_sha256.as_deref().unwrap_or_default());
        boot.set("MIRROR", &sources.supply()?.mirror.unwrap_or_default());
        boot.set("KUBELET_VERSION", &version.to_string());
        boot.set("KUBELET_SHA256", &sources.kubelet_sha256.join(","));
        boot.set("CNI_SHA256", &sources.cni_sha256.join(","));
        boot.set("PAUSE_IMAGE", &pause_image);
        if let Some(proxy) = self.proxy()? {
            let own =
                ["localhost".into(), "127.0.0.1".into(), assets.facts.endpoint.host.to_string()];
            let direct = own.iter().chain(&self.no_proxy).map(|name| name.trim());
            boot.set("http_proxy", proxy);
            boot.set("https_proxy", proxy);
            boot.set("no_proxy", &join(direct.filter(|name| !name.is_empty()), ","));
        }
        Ok(())
    }

    pub fn warnings(&self, cluster: &Version) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.bootkube_url.is_none() {
            warnings.push("without --bootkube-url, the host's image must have bootkube".into());
        }
        let supply = self.sources.supply().unwrap_or_default();
        let kubelet = ProgramRelease::new(
            HostProgram::Kubelet,
            self.kubelet_version.as_ref().unwrap_or(cluster),
        );
        let is_plain =
            Mirror::parse(supply.mirror.as_deref()).is_ok_and(|mirror| mirror.is_plain_http());
        if is_plain && supply.checksums(&kubelet, "amd64").is_empty() {
            warnings.push(format!("over http, whoever can change {kubelet} can change its published checksum: give --kubelet-sha256"));
        }
        // The cluster may have been upgraded since the assets were rendered.
        if let Some(version) = &self.kubelet_version
            && !version.may_serve_under(cluster)
        {
            warnings
                .push(format!("a kubelet of {version} may not run under the assets' {cluster}"));
        }
        warnings
    }

    /// The URL may hold a password, so no error quotes it.
    fn proxy(&self) -> Result<Option<&str>> {
        let Some(text) = self.http_proxy.as_deref().map(str::trim) else { return Ok(None) };
        let is_proxy = |url: Url| ["http", "https"].contains(&url.scheme()) && url.path() == "/";
        if !Url::parse(text).is_ok_and(is_proxy) || text.contains(char::is_whitespace) {
            refuse!("--http-proxy is not a proxy's URL"; "write http://HOST:PORT, with USER:PASSWORD@ before the host if it needs them");
        }
        Ok(Some(text))
    }
}

fn registry(tree: &Tree) -> Result<Option<String>> {
    let settings = tree.get(SETTINGS).map(|bytes| yaml::parse::<Value>(bytes));
    let settings = settings.transpose().context(SETTINGS)?.unwrap_or_default();
    Ok(settings["image-registry"].as_str().map(String::from))
}

//! Where hosts get their programs, and at a site with no network their images too.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use url::Url;

use crate::util::error::{Hint, refuse};

/// The mirror that stands for the official sites, to go back to those from one that is remembered.
const OFFICIAL: &str = "https://dl.k8s.io/";

#[derive(Clone, Debug, PartialEq)]
pub enum Mirror {
    Official,
    /// A folder with the paths of the official sites.
    Web(Url),
    /// What `bootkube airgap` wrote.
    WebFile(Url),
    /// That file, or a folder of either kind.
    Local(PathBuf),
}

impl Mirror {
    pub fn parse(text: Option<&str>) -> Result<Self> {
        let Some(text) = text else { return Ok(Self::Official) };
        if is_path(text) {
            return Ok(Self::Local(std::path::absolute(text).context("--mirror")?));
        }
        let url = web_url("--mirror", text)?;
        if url.query().is_some() || url.fragment().is_some() {
            refuse!("--mirror has a ? or a #, so no path can be added to it"; "give the URL of a folder, or of a file that needs no signature");
        }
        Ok(match url.as_str() {
            OFFICIAL => Self::Official,
            other if other.ends_with(".tar") => Self::WebFile(url),
            _ => Self::Web(url),
        })
    }

    /// Whether it is meant for hosts that reach no network.
    pub fn is_offline(&self) -> bool {
        matches!(self, Self::WebFile(_) | Self::Local(_))
    }

    pub fn is_plain_http(&self) -> bool {
        matches!(self, Self::Web(url) | Self::WebFile(url) if url.scheme() == "http")
    }
}

/// Text with a password before an `@` is taken for a URL, so that no error repeats it.
pub fn is_path(text: &str) -> bool {
    !text.contains("://")
        && !text.split('/').next().is_some_and(|start| start.contains(':') && start.contains('@'))
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Official => f.write_str(OFFICIAL),
            Self::Web(url) | Self::WebFile(url) => url.fmt(f),
            Self::Local(path) => path.display().fmt(f),
        }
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

#[cfg(test)]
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
            let error = Mirror::parse(Some(url)).unwrap_err();
            assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
        }
    }

    #[test]
    fn a_file_or_a_folder_is_for_a_site_with_no_network() {
        let is_offline = |text| Mirror::parse(Some(text)).unwrap().is_offline();
        assert_eq!(
            ["site.tar", "/srv/a@b", "http://a.test/site.tar", "http://a.test/k8s"].map(is_offline),
            [true, true, true, false]
        );
        assert_eq!(Mirror::parse(Some("https://dl.k8s.io")).unwrap(), Mirror::Official);
    }
}

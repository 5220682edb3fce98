//! Kubernetes versions and their skew rules.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::releases::{KubernetesRelease, NEWEST, OLDEST};
use crate::util::error::{problem, refuse};

/// A release `v1.MINOR.PATCH`, with any suffix such as `-rc.1`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    pub minor: u16,
    pub patch: u16,
    suffix: String,
}

impl Version {
    /// The version in an image's tag.
    pub fn of_image(image: &str) -> Option<Self> {
        split_image(image).1?.parse().ok()
    }

    /// The version as an image tag, which may not contain `+`.
    pub fn tag(&self) -> String {
        self.to_string().replace('+', "_")
    }

    /// Whether it is a candidate, or a distribution's build.
    pub fn has_suffix(&self) -> bool {
        !self.suffix.is_empty()
    }

    pub fn release(&self) -> &'static KubernetesRelease {
        KubernetesRelease::of(self.minor)
    }

    /// Refuses a version that is too old, and returns a warning for one that is risky.
    pub fn check_supported(&self) -> Result<Option<String>> {
        if self.minor < OLDEST.minor {
            refuse!("--kubernetes-version {self} is too old"; "use v1.{}.0 or newer", OLDEST.minor);
        }
        if self.minor > NEWEST.minor {
            let newest = format!("1.{}, the newest that bootkube supports", NEWEST.minor);
            return Ok(Some(format!("Kubernetes {self} is newer than {newest}")));
        }
        Ok(self.release().warning(SystemTime::now()))
    }

    /// Compares only the numbers, as a distribution's build of a release has a suffix of its own.
    pub fn is_behind(&self, other: &Self) -> bool {
        (self.minor, self.patch) < (other.minor, other.patch)
    }

    pub fn release_is(&self, other: &Self) -> bool {
        (self.minor, self.patch) == (other.minor, other.patch)
    }

    /// Whether the skew policy lets a kubelet of this version use an API server of version `api`.
    pub fn may_serve_under(&self, api: &Self) -> bool {
        (api.minor.saturating_sub(3)..=api.minor).contains(&self.minor)
    }
}

/// An image's repository and tag, without any digest.
pub fn split_image(image: &str) -> (&str, Option<&str>) {
    let image = image.split_once('@').map_or(image, |(name, _)| name);
    match image.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (image, None),
    }
}

/// The three numbers of a tag such as `3.6.14-0` or `v1.14.7`.
pub fn image_numbers(image: &str) -> Option<[u32; 3]> {
    let numbers = split_image(image).1?.trim_start_matches('v').split(['.', '-', '_']).take(3);
    numbers.map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

impl TryFrom<String> for Version {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl Ord for Version {
    /// A candidate such as `-rc.1` comes before its release.
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |v: &Self| (v.minor, v.patch, !v.suffix.starts_with('-'), v.suffix.clone());
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (minor, rest) =
                text.trim().trim_start_matches('v').strip_prefix("1.")?.split_once('.')?;
            let (patch, suffix) = rest.split_at(rest.find(['-', '+', '_']).unwrap_or(rest.len()));
            if !suffix.chars().all(|c| c.is_ascii_alphanumeric() || "-+_.".contains(c)) {
                return None;
            }
            Some(Self {
                minor: minor.parse().ok()?,
                patch: patch.parse().ok()?,
                suffix: suffix.replace('_', "+"),
            })
        };
        parse().ok_or_else(|| problem!("{text:?} is not a Kubernetes version"; "give all three numbers, as in v1.34.3"))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v1.{}.{}{}", self.minor, self.patch, self.suffix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_found_in_any_image_reference() {
        let version = |image| Version::of_image(image).map(|version| version.to_string());
        assert_eq!(
            version("mirror.test:5000/kube-apiserver:v1.34.3@sha256:ab").unwrap(),
            "v1.34.3"
        );
        assert_eq!(version("kube-apiserver:v1.35.0-rc.1").unwrap(), "v1.35.0-rc.1");
        assert_eq!(version("mirror.test:5000/kube-apiserver"), None);
    }

    #[test]
    fn a_build_suffix_survives_an_image_tag() {
        let version: Version = "v1.33.4+fips.0".parse().unwrap();
        assert_eq!(version.tag(), "v1.33.4_fips.0");
        assert_eq!(Version::of_image("kube-proxy:v1.33.4_fips.0"), Some(version));
    }

    #[test]
    fn a_candidate_comes_before_its_release() {
        let versions = ["1.33.9", "1.34.0-beta.0", "1.34.0-rc.1", "1.34.0", "1.34.0+fips.0"];
        assert!(versions.map(|text| text.parse::<Version>().unwrap()).is_sorted());
    }

    #[test]
    fn a_kubelet_may_be_three_minors_older_and_none_newer() {
        let allowed = |minor| {
            Version { minor, patch: 9, suffix: String::new() }
                .may_serve_under(&"1.34.0".parse().unwrap())
        };
        assert_eq!([30, 31, 34, 35].map(allowed), [false, true, true, false]);
    }
}

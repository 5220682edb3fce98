//! The programs of a host: which release of each, where it is published, and its checksum.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::settings::comma_list;
use crate::util::error::refuse;
use crate::util::text::join;

/// Each line is a program, a version, an architecture and a SHA-256.
const CHECKSUMS: &str = include_str!("checksums.txt");

/// What a new host gets, and what an upgrade goes to. The kubelet has Kubernetes' version.
const CURRENT: [(HostProgram, Numbers); 3] = [
    (HostProgram::Containerd, Numbers([2, 3, 4])),
    (HostProgram::Runc, Numbers([1, 4, 3])),
    (HostProgram::CniPlugins, Numbers([1, 8, 0])),
];

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum HostProgram {
    Kubelet,
    Containerd,
    Runc,
    CniPlugins,
}

/// The version of a program other than the kubelet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Numbers([u16; 3]);

pub type Versions = BTreeMap<HostProgram, Numbers>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProgramSetting {
    /// Stay at this version [default: the one that this bootkube knows]
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub version: Option<Numbers>,
    /// Take only a download with one of these checksums [default: the official one]
    #[serde(deserialize_with = "comma_list", skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("type" = ["array", "string", "null"]))]
    pub sha256: Vec<String>,
}

/// Which programs hosts get, and from where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Supply {
    /// `None` means the mirror that each host was installed with, or else the official sites.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub programs: BTreeMap<HostProgram, ProgramSetting>,
    /// The versions that `apply` or `upgrade` has taken hosts to.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub upgraded_to: Versions,
}

/// One version of one program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramRelease {
    pub program: HostProgram,
    /// With no leading `v`.
    pub version: String,
}

impl Supply {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whatever `other` sets wins.
    pub fn overlaid(mut self, other: &Self) -> Self {
        self.mirror = other.mirror.clone().or(self.mirror);
        for (&program, theirs) in &other.programs {
            let ours = self.programs.entry(program).or_default();
            ours.version = theirs.version.or(ours.version);
            if !theirs.sha256.is_empty() {
                ours.sha256.clone_from(&theirs.sha256);
            }
        }
        self
    }

    /// The version of each program but the kubelet, for a new host or an upgrade.
    pub fn wanted(&self) -> Versions {
        let choose = |(program, current): (HostProgram, Numbers)| {
            let newest = self.upgraded_to.get(&program).map_or(current, |&last| last.max(current));
            (program, self.programs.get(&program).and_then(|it| it.version).unwrap_or(newest))
        };
        CURRENT.into_iter().map(choose).collect()
    }

    pub fn own_checksums(&self, program: HostProgram) -> &[String] {
        self.programs.get(&program).map_or(&[], |setting| &setting.sha256)
    }

    /// Empty if only the file that is published beside the download can tell.
    pub fn checksums(&self, release: &ProgramRelease, architecture: &str) -> Vec<String> {
        match self.own_checksums(release.program) {
            [] => Vec::from_iter(release.official_checksum(architecture).map(String::from)),
            own => own.iter().map(|sum| sum.to_lowercase()).collect(),
        }
    }

    pub fn check(&self) -> Result<()> {
        for (program, setting) in &self.programs {
            if *program == HostProgram::Kubelet && setting.version.is_some() {
                refuse!("the kubelet has a `version` in `programs`"; "leave it out: the kubelet has `kubernetes-version`");
            }
            if let Some(cure) = setting.sha256.iter().find_map(|sum| checksum(sum).err()) {
                refuse!("a `sha256` of {program} is no checksum"; "{cure}");
            }
        }
        Ok(())
    }
}

/// The programs of `installed` that are older than `wanted` has them. None ever goes back a version.
pub fn due(installed: &Versions, wanted: &Versions) -> Versions {
    let is_behind = |program: &HostProgram, to: &mut Numbers| {
        installed.get(program).is_some_and(|from| from < to)
    };
    let mut due = wanted.clone();
    due.retain(is_behind);
    due
}

pub fn releases(versions: &Versions) -> impl Iterator<Item = ProgramRelease> {
    versions.iter().map(|(&program, version)| ProgramRelease::new(program, version))
}

impl ProgramRelease {
    pub fn new(program: HostProgram, version: impl ToString) -> Self {
        Self { program, version: version.to_string().trim_start_matches('v').into() }
    }

    pub fn official_site(&self) -> &'static str {
        if self.program == HostProgram::Kubelet {
            "https://dl.k8s.io"
        } else {
            "https://github.com"
        }
    }

    /// Its path on the official site, which a mirror keeps.
    pub fn path(&self, architecture: &str) -> String {
        let Self { program, version } = self;
        let on_github =
            |repository, file| format!("{repository}/releases/download/v{version}/{file}");
        match program {
            HostProgram::Kubelet => format!("release/v{version}/bin/linux/{architecture}/kubelet"),
            HostProgram::Containerd => on_github(
                "containerd/containerd",
                format!("containerd-static-{version}-linux-{architecture}.tar.gz"),
            ),
            HostProgram::Runc => on_github("opencontainers/runc", format!("runc.{architecture}")),
            HostProgram::CniPlugins => on_github(
                "containernetworking/plugins",
                format!("cni-plugins-linux-{architecture}-v{version}.tgz"),
            ),
        }
    }

    /// The path of the checksum that is published with it.
    pub fn checksum_path(&self, architecture: &str) -> String {
        match self.program {
            HostProgram::Kubelet | HostProgram::CniPlugins => self.path(architecture) + ".sha256",
            HostProgram::Containerd => self.path(architecture) + ".sha256sum",
            HostProgram::Runc => self.path("sha256sum"),
        }
    }

    fn official_checksum(&self, architecture: &str) -> Option<&'static str> {
        let start = format!("{} {} {architecture} ", self.program, self.version);
        CHECKSUMS.lines().find_map(|line| line.strip_prefix(&start))
    }
}

/// An architecture as `uname -m` or Rust names it, in the spelling of releases and images.
pub fn go_architecture(name: &str) -> &str {
    match name {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        same => same,
    }
}

pub fn this_architecture() -> &'static str {
    go_architecture(std::env::consts::ARCH)
}

pub fn checksum(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then(|| text.to_lowercase()).ok_or("give the 64 hex digits that `sha256sum` prints")
}

impl fmt::Display for HostProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kubelet => "kubelet",
            Self::Containerd => "containerd",
            Self::Runc => "runc",
            Self::CniPlugins => "cni-plugins",
        })
    }
}

impl fmt::Display for ProgramRelease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.program {
            HostProgram::Kubelet => write!(f, "the kubelet v{}", self.version),
            HostProgram::CniPlugins => write!(f, "the CNI plugins {}", self.version),
            program => write!(f, "{program} {}", self.version),
        }
    }
}

impl fmt::Display for Numbers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join(self.0, "."))
    }
}

impl FromStr for Numbers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.trim().trim_start_matches('v').split('.');
        let numbers: Option<Vec<_>> = parts.map(|part| part.parse().ok()).collect();
        numbers
            .and_then(|all| all.try_into().ok())
            .map(Self)
            .ok_or("write a version of three numbers, such as 2.3.4")
    }
}

impl TryFrom<String> for Numbers {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Numbers> for String {
    fn from(numbers: Numbers) -> Self {
        numbers.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_new_host_gets_has_a_checksum_for_both_architectures_unless_one_is_given() {
        let supply = Supply::default();
        for release in
            releases(&supply.wanted()).chain([ProgramRelease::new(HostProgram::Kubelet, "v1.34.3")])
        {
            let [one, other] =
                ["amd64", "arm64"].map(|architecture| supply.checksums(&release, architecture));
            assert!(one.len() == 1 && other.len() == 1 && one != other, "{release}");
            let setting = ProgramSetting { version: None, sha256: vec!["AB".into()] };
            let own = Supply { programs: [(release.program, setting)].into(), ..Supply::default() };
            assert_eq!(own.checksums(&release, "amd64"), ["ab"]);
        }
        assert!(
            supply.checksums(&ProgramRelease::new(HostProgram::Runc, "9.9.9"), "amd64").is_empty()
        );
    }

    #[test]
    fn only_a_program_that_bootkube_installed_is_due_and_none_goes_back() {
        let versions = |pairs: &[(HostProgram, &str)]| {
            pairs.iter().map(|(it, text)| (*it, text.parse().unwrap())).collect()
        };
        let installed =
            versions(&[(HostProgram::Containerd, "1.7.24"), (HostProgram::Runc, "1.10.0")]);
        assert_eq!(
            due(&installed, &Supply::default().wanted()),
            versions(&[(HostProgram::Containerd, "2.3.4")])
        );
    }

    #[test]
    fn a_release_has_the_path_of_its_official_site() {
        let wanted = Supply::default().wanted();
        let paths = releases(&wanted).map(|release| release.path("arm64"));
        assert_eq!(
            paths.collect::<Vec<_>>(),
            [
                "containerd/containerd/releases/download/v2.3.4/containerd-static-2.3.4-linux-arm64.tar.gz",
                "opencontainers/runc/releases/download/v1.4.3/runc.arm64",
                "containernetworking/plugins/releases/download/v1.8.0/cni-plugins-linux-arm64-v1.8.0.tgz",
            ]
        );
    }
}

//! A new kubelet, kept beside this host's own until it has proved itself or failed.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::programs::{install_kubelet, write_program};
use super::{Sources, remembered_mirror};
use crate::config::Version;
use crate::host::{LocalHost, kubelet, selinux};
use crate::util::files;
use crate::util::wait::off_thread;

/// The file is named `kubelet`, because its process is found by that name.
pub const PATH: &str = "/opt/bin/.next/kubelet";

/// A kubelet, and where a host gets it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeletRelease {
    pub version: Version,
    /// `None` means the mirror that each host was installed with, or else the official site.
    pub mirror: Option<String>,
    pub sha256: Option<String>,
}

/// Downloads the kubelet, and checks that it runs on this host.
pub async fn fetch(release: &KubeletRelease) -> Result<()> {
    let KubeletRelease { version, mirror, sha256 } = release.clone();
    let mirror = if mirror.is_some() { mirror } else { remembered_mirror()? };
    let sources = Sources { mirror, kubelet_sha256: sha256, ..Sources::default() };
    let mut file = sources.kubelet(&version)?.fetch().await?;
    let place = move || {
        write_program(PATH.as_ref(), &mut file)?;
        selinux::label_as_program(PATH.as_ref());
        let found = kubelet::version(PATH.as_ref()).context("the new kubelet does not run here")?;
        ensure!(found.release_is(&version), "the kubelet published as {version} is {found}");
        Ok(())
    };
    off_thread(place).await.or_else(|error| discard().and(Err(error)))
}

pub async fn is(version: &Version) -> bool {
    off_thread(|| kubelet::version(PATH.as_ref()))
        .await
        .is_ok_and(|found| found.release_is(version))
}

/// Installs the new kubelet as the host's own. Safe to repeat after any failure.
pub async fn keep(mut host: LocalHost) -> Result<()> {
    let install = move || {
        if Path::new(PATH).exists() {
            let path = install_kubelet(&mut host, &mut File::open(PATH)?)?;
            files::write(kubelet::ENVIRONMENT, kubelet::environment_with(&path)?, files::PUBLIC)?;
        }
        discard()
    };
    off_thread(install).await
}

pub fn discard() -> Result<()> {
    files::remove(files::folder_of(PATH.as_ref()))
}

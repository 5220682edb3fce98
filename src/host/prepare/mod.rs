//! Gives a host that has passed its checks what a node needs, before any of the cluster is put on it.

mod containerd;
mod download;
pub(super) mod lacking;
mod packages;
pub mod programs;
mod proxy;
mod sources;

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;

pub use self::containerd::restart as restart_containerd;
pub use self::download::{Depot, WrongChecksum};
pub use self::programs::KubeletRelease;
pub use self::sources::{Sources, remembered_mirror};
use super::install::Install;
use super::preflight::{self, Needs, NodeOptions};
use super::{LocalHost, install, kernel, resolver, site};
use crate::config::mirror::Mirror;
use crate::config::programs::{ProgramRelease, Supply, this_architecture};
use crate::util::say;
use crate::util::wait::off_thread;

pub async fn run(options: &NodeOptions, needs: &Needs<'_>, host: &mut LocalHost) -> Result<()> {
    if options.prepare_host {
        let supply = &options.supply(needs)?;
        let releases = &lacking::releases_for(options, needs, host.own_kubelet, supply)?;
        // All is fetched and checked first, so that a failure leaves the host as it was.
        let depot = match fetch(supply, releases, &needs.offline_images).await {
            Ok(depot) => depot,
            Err(error) => return programs::discard().and(Err(error)),
        };
        let is_new_runtime = lacking::lacks_runtime(needs);
        packages::install(&lacking::packages(needs))?;
        for release in releases {
            programs::install_first(host, release)?;
            say::step(format_args!(
                "installed {release} in {}",
                programs::home(release.program).display()
            ));
        }
        programs::discard()?;
        lacking::copy_packaged_plugins()?;
        if needs.kubelet.uses_containerd() {
            containerd::set_up(host, needs, &options.pause_image(needs), is_new_runtime).await?;
        }
        preflight::check_programs(needs, host.own_kubelet, true).await.finish()?;
        if let Some(file) = depot.site() {
            site::import(file, needs.kubelet.runtime_socket()).await?;
        }
        if options.is_offline(needs) && resolver::has_none() {
            let mut install = Install::default();
            resolver::add_stand_in(&mut install);
            install.commit(host)?;
        }
        supply.mirror.as_deref().map_or(Ok(()), sources::remember_mirror)?;
    }
    install::this_program(host)?;
    fs::create_dir_all(&host.static_pod_dir)?;
    kernel::set_up(host)?;
    if options.prepare_host {
        say::step("forwarding and the kernel's modules are on, now and at every boot");
    }
    Ok(())
}

/// Fetches these releases beside the programs that run. An air-gap file must be whole, and have `images`.
pub async fn fetch(
    supply: &Supply,
    releases: &[ProgramRelease],
    images: &BTreeSet<String>,
) -> Result<Depot> {
    let mirror = if supply.mirror.is_some() { supply.mirror.clone() } else { remembered_mirror()? };
    let depot = Depot::open(&Mirror::parse(mirror.as_deref())?).await?;
    if let Some(file) = depot.site().cloned() {
        let paths: Vec<_> =
            releases.iter().map(|release| release.path(this_architecture())).collect();
        let images = images.clone();
        off_thread(move || file.verify(&[this_architecture()].into(), &images, &paths)).await?;
    }
    for release in releases {
        programs::fetch(&depot, release, supply).await?;
    }
    Ok(depot)
}

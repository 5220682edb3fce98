//! Gives a host that has passed its checks what a node needs, before any of the cluster is put on it.

mod containerd;
mod download;
pub mod next_kubelet;
mod packages;
mod programs;
mod proxy;
mod sources;

use std::fs;

use anyhow::Result;

pub use self::download::WrongChecksum;
pub use self::next_kubelet::KubeletRelease;
use self::programs::Programs;
pub use self::sources::{Sources, checksum, remembered_mirror, web_url};
use super::preflight::{self, Needs, NodeOptions};
use super::{LocalHost, install, kernel};
use crate::config::releases;
use crate::util::say;

pub async fn run(options: &NodeOptions, needs: &Needs<'_>, host: &mut LocalHost) -> Result<()> {
    if options.prepare_host {
        let sources = &options.sources;
        sources.warning().into_iter().for_each(say::warning);
        // Download first, so that a failed download leaves the host as it was.
        let programs = Programs::fetch(sources, host, needs.version).await?;
        if needs.kubelet.uses_containerd() {
            let pause_image = sources
                .pause_image
                .clone()
                .unwrap_or_else(|| releases::pause_image(needs.registry));
            containerd::set_up(host, needs, &pause_image).await?;
        }
        if needs.lacks_nft() {
            packages::install(&["nftables"])?;
        }
        programs.install(host)?;
        preflight::check_programs(needs, host.own_kubelet, true).await.finish()?;
    }
    install::this_program(host)?;
    fs::create_dir_all(&host.static_pod_dir)?;
    kernel::set_up(host)?;
    options.sources.remember_mirror()?;
    if options.prepare_host {
        say::step("forwarding and the kernel's modules are on, now and at every boot");
    }
    Ok(())
}

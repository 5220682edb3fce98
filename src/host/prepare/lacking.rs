//! The programs that a new host lacks.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};

use super::programs::{self, write_program};
use crate::config::programs::{HostProgram, ProgramRelease, Supply, releases};
use crate::host::preflight::{Needs, NodeOptions};
use crate::host::runtime::{LOOPBACK_PLUGIN, NETWORK_PLUGINS, PACKAGED_PLUGIN_DIRS, PLUGIN_DIR};
use crate::host::{kubelet, program, systemd};
use crate::util::error::refuse;
use crate::util::layout::host::UNITS;
use crate::util::say;

pub fn releases_for(
    options: &NodeOptions,
    needs: &Needs,
    own_kubelet: bool,
    supply: &Supply,
) -> Result<Vec<ProgramRelease>> {
    let api = needs.version;
    let mut wanted = supply.wanted();
    wanted.retain(|program, _| match program {
        HostProgram::CniPlugins => !has_plugins(PLUGIN_DIR) && packaged_plugins().is_none(),
        _ => lacks_runtime(needs),
    });
    let present = kubelet::find_program().and_then(|program| kubelet::version(&program));
    let version = options.kubelet_version.as_ref().unwrap_or(api);
    let lacks_kubelet = own_kubelet && !present.is_ok_and(|version| version.may_serve_under(api));
    if lacks_kubelet && !version.may_serve_under(api) {
        refuse!("--kubelet-version {version} may not run under a control plane of {api}"; "give {api}");
    }
    let kubelet = lacks_kubelet.then(|| ProgramRelease::new(HostProgram::Kubelet, version));
    Ok(kubelet.into_iter().chain(releases(&wanted)).collect())
}

/// Also true of a host on which our own installation of containerd was cut short.
pub fn lacks_runtime(needs: &Needs) -> bool {
    let is_ours =
        programs::installed().is_ok_and(|ours| ours.contains_key(&HostProgram::Containerd));
    let is_absent = match is_ours {
        true => !Path::new(UNITS).join(systemd::CONTAINERD).exists(),
        false => {
            program::find("containerd").is_none()
                && !Path::new(needs.kubelet.runtime_socket()).exists()
        }
    };
    needs.kubelet.uses_containerd() && is_absent
}

/// The packages of the distribution that this host must get. The portmap plugin runs iptables, and `reset` runs nft.
pub fn packages(needs: &Needs) -> Vec<&'static str> {
    let lacks = |name: &str| {
        ["/usr/sbin", "/usr/bin", "/sbin"].iter().all(|dir| !Path::new(dir).join(name).exists())
    };
    let is_new = lacks_runtime(needs);
    let wanted = [
        ("iptables", is_new && lacks("iptables")),
        ("nftables", needs.lacks_nft() || (is_new && lacks("nft"))),
    ];
    wanted.into_iter().filter_map(|(package, is_lacking)| is_lacking.then_some(package)).collect()
}

/// Copies the distribution's plugins to where pod networks put theirs.
pub fn copy_packaged_plugins() -> Result<()> {
    let Some(dir) = packaged_plugins().filter(|_| !has_plugins(PLUGIN_DIR)) else { return Ok(()) };
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_file()) {
        let path = Path::new(PLUGIN_DIR).join(entry.file_name());
        if !path.exists() {
            write_program(&path, &mut File::open(entry.path())?)
                .context("cannot install the CNI plugins")?;
        }
    }
    say::step(format_args!("installed the CNI plugins in {PLUGIN_DIR}"));
    Ok(())
}

fn packaged_plugins() -> Option<&'static str> {
    PACKAGED_PLUGIN_DIRS.into_iter().find(|dir| has_plugins(dir))
}

fn has_plugins(dir: &str) -> bool {
    NETWORK_PLUGINS.iter().chain([&LOOPBACK_PLUGIN]).all(|name| Path::new(dir).join(name).exists())
}

//! Installs containerd if there is none, and corrects the settings that a kubelet cannot work with.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

use super::containerd_config::{Changes, edit};
use super::proxy;
use crate::host::cri::Unimplemented;
use crate::host::preflight::Needs;
use crate::host::process::Process;
use crate::host::runtime::{PACKAGED_PLUGIN_DIRS, PLUGIN_DIR, Runtime};
use crate::host::systemd::{self, CONTAINERD};
use crate::host::{Host, install, program};
use crate::k8s::pod::find_flag;
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, PUBLIC};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

const CONFIG: &str = "/etc/containerd/config.toml";
/// The portmap plugin runs iptables, and `reset` runs nft.
const PACKAGES: [&str; 3] = ["containerd", "iptables", "nftables"];
const START: Span = Span(Duration::from_secs(120));

pub async fn set_up(host: &mut Host, needs: &Needs<'_>, pause_image: &str) -> Result<()> {
    let socket = needs.kubelet.runtime_socket();
    let is_new = program::find("containerd").is_none() && !Path::new(socket).exists();
    if is_new {
        say::step(format_args!("installing the packages {}", PACKAGES.join(", ")));
        install_packages()?;
    }
    if !Path::new(socket).exists() || is_new {
        systemd::enable(&[CONTAINERD])?;
        say::step("started containerd, which now starts at every boot");
    }

    let runtime = answer(socket).await?;
    let driver = host.own_kubelet.then(|| needs.kubelet.uses_systemd_cgroups());
    let mut changes = needed(runtime.as_ref(), driver);
    let mut is_changed = proxy::pass_on(host, needs)?;
    if is_new || changes != Changes::default() {
        changes.handler = runtime.map(|runtime| runtime.default_handler);
        changes.pause_image = Some(pause_image.to_owned());
        changes.keep_oom_scores = !may_lower_oom_scores();
        changes.withhold_devices = !has_all_devices();
        let path = config_path();
        // A package that we installed has no file of the operator's to put back.
        if !is_new {
            install::claim(host, [path.as_path()])?;
        }
        change(&path, &changes)?;
        is_changed = true;
    }
    if is_changed {
        systemd::reload()?;
        systemd::enable(&[CONTAINERD])?;
        answer(socket).await?;
    }
    Ok(())
}

/// `None` if it runs with CRI turned off.
async fn answer(socket: &str) -> Result<Option<Runtime>> {
    let ask = async || match Runtime::ask(socket).await {
        Err(error) if error.is::<Unimplemented>() => Ok(None),
        answer => answer.map(Some).hint("see `journalctl -u containerd`"),
    };
    Deadline::after(START).until("containerd", ask).await
}

/// A plugin folder other than a distribution's is the operator's choice, and stays.
fn needed(runtime: Option<&Runtime>, systemd_cgroups: Option<bool>) -> Changes {
    let Some(runtime) = runtime else {
        return Changes { cri: true, systemd_cgroups, plugin_dir: true, ..Changes::default() };
    };
    let is_packaged = PACKAGED_PLUGIN_DIRS.iter().any(|dir| runtime.looks_in(dir.as_ref()));
    Changes {
        systemd_cgroups: systemd_cgroups.filter(|&ours| runtime.systemd_cgroups == Some(!ours)),
        plugin_dir: is_packaged && !runtime.looks_in(PLUGIN_DIR.as_ref()),
        ..Changes::default()
    }
}

fn change(path: &Path, changes: &Changes) -> Result<()> {
    let present = String::from_utf8(files::read_if_present(path)?.unwrap_or_default());
    let (config, made) = edit(&present?, changes)
        .with_context(|| path.display().to_string())
        .hint("correct that file, or move it away")?;
    files::write(path, config, PUBLIC).hint("set containerd up by hand: see docs/hosts.md")?;
    say::step(format_args!("changed {}: {}", path.display(), made.join(", ")));
    Ok(())
}

fn config_path() -> PathBuf {
    let arguments = Process::daemon("containerd").map(Process::arguments).unwrap_or_default();
    let given = find_flag(&arguments, "--config").or(find_flag(&arguments, "-c"));
    given.unwrap_or(CONFIG).into()
}

fn install_packages() -> Result<()> {
    let commands: &[&[&str]] = if program::find("apt-get").is_some() {
        let install = ["apt-get", "install", "-qy", "--no-install-recommends"];
        // A first boot's own upgrades may hold the lock.
        let options = ["-oDpkg::Options::=--force-confold", "-oDPkg::Lock::Timeout=300"];
        &[&["apt-get", "-q", "update"], &[&install[..], &options, &PACKAGES].concat()]
    } else if program::find("dnf").is_some() {
        &[&[&["dnf", "-y", "install"][..], &PACKAGES].concat()]
    } else {
        refuse!("this host has no containerd, and neither apt-get nor dnf"; "install containerd");
    };
    // apt refuses to work after an install that a power cut ended.
    let _ = program::run("dpkg", &["--force-confold", "--configure", "--pending"]);
    for words in commands {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env("DEBIAN_FRONTEND", "noninteractive");
        program::output(&mut command).hint("check this host's package sources")?;
    }
    Ok(())
}

/// A host that is itself a container may lack this right, and the one below.
fn may_lower_oom_scores() -> bool {
    capability_is_in_bounding_set(CapabilitySet::SYS_RESOURCE).unwrap_or(true)
}

fn has_all_devices() -> bool {
    let allowed = fs::read_to_string("/sys/fs/cgroup/devices/devices.list");
    allowed.map_or(true, |allowed| allowed.starts_with("a *:*"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_wrong_is_changed() {
        let needed = |systemd, dir: &str, ours| {
            let plugin_dirs = vec![dir.into()];
            let runtime = Runtime { systemd_cgroups: systemd, plugin_dirs, ..Runtime::default() };
            let changes = needed(Some(&runtime), ours);
            (changes.systemd_cgroups, changes.plugin_dir)
        };
        assert_eq!(needed(Some(false), "/usr/lib/cni", Some(true)), (Some(true), true));
        assert_eq!(needed(Some(true), "/opt/cni/bin", Some(true)), (None, false));
        assert_eq!(needed(None, "/srv/plugins", Some(true)), (None, false));
        assert_eq!(needed(Some(false), "/usr/libexec/cni", None), (None, true));
    }
}

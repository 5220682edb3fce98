//! Undoes a host. It removes what bootkube and its pods made, each by name, and nothing else.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::mount::{UnmountFlags, unmount};

use super::{leave, network};
use crate::config::Component;
use crate::etcd::pod::RESTORE_MANIFEST;
use crate::fallback::CopyPod;
use crate::host::cri::Cri;
use crate::host::prepare::programs;
use crate::host::virtual_address::Link;
use crate::host::{LocalHost, agent, install, kubelet, systemd};
use crate::util::error::Hint;
use crate::util::layout::host::{
    AUDIT_LOGS, KEYS, KUBELET_CONFIG, POD_LOGS, PODS_KUBECONFIG, RUN, SENT_SITE, STATE,
};
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{files, say};

/// The runtime refuses to remove a container that it is still starting.
const POD_REMOVAL_TIMEOUT: Span = Span(Duration::from_secs(60));

/// With this, a kubelet lets itself delay a shutdown.
const KUBELETS_LOGIND_SETTING: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";
/// What a kubelet makes in its folder. An operator's registry credentials may lie beside them.
const KUBELET_MADE: [&str; 12] = [
    "pods",
    "pki",
    "plugins",
    "plugins_registry",
    "device-plugins",
    "pod-resources",
    "checkpoints",
    "cpu_manager_state",
    "memory_manager_state",
    "dra_manager_state",
    "allocated_pods_state",
    "actuated_pods_state",
];

/// Stops the units, and then every pod.
pub async fn stop(host: &LocalHost) -> Result<()> {
    systemd::disable(systemd::AGENT)?;
    systemd::stop(systemd::DOOR)?;
    if let Some(link) = leave::virtual_address().and_then(|address| Link::of(address).ok()) {
        link.release().await?;
    }
    if host.own_kubelet {
        if !host.installed.contains(Path::new(KUBELET_CONFIG)) {
            // The host was never prepared to the end, and may have no runtime.
            return Ok(());
        }
        systemd::disable(systemd::KUBELET)?;
    }
    let runtime = Cri::connect(&kubelet::runtime_socket()).await;
    let runtime = runtime.hint("start the container runtime, and run the command again")?;
    let remove = async || runtime.remove_pods().await.hint("see the container runtime's log");
    let removed = Deadline::after(POD_REMOVAL_TIMEOUT).until("removing the pods", remove).await?;
    say::step(format_args!("removed {removed} pods"));
    Ok(())
}

/// The host's record goes last, so a reset that fails can be run again.
pub async fn remove(host: &LocalHost, audit_logs: bool) -> Result<()> {
    network::remove().await?;
    say::step("removed the routes, links and packet rules");
    if host.own_kubelet {
        for entry in KUBELET_MADE.map(|name| Path::new(kubelet::ROOT).join(name)) {
            unmount_under(&entry)?;
            files::remove(entry)?;
        }
        files::remove(KUBELETS_LOGIND_SETTING)?;
        [POD_LOGS, "/var/log/containers"].into_iter().try_for_each(files::empty_folder)?;
    }
    remove_copies(host)?;
    agent::end_trial()?;
    programs::discard()?;
    files::remove(host.static_pod_dir.join(RESTORE_MANIFEST))?;
    files::remove(KEYS)?;
    host.installed.iter().try_for_each(|path| install::undo(path))?;
    let parents = host.installed.iter().flat_map(|path| path.ancestors().skip(1));
    for folder in parents.filter(|folder| folder.starts_with("/etc/kubernetes")) {
        // This fails, as it should, if the folder is not empty.
        let _ = fs::remove_dir(folder);
    }
    if host.own_kubelet {
        let _ = host
            .static_pod_dir
            .ancestors()
            .take_while(|folder| folder.starts_with("/etc/kubernetes"))
            .try_for_each(fs::remove_dir);
    }
    systemd::reload()?;
    // containerd's configuration, and the files that it imports, may be in any folder.
    let is_of_containerd = |path: &PathBuf| {
        path.to_string_lossy().contains("containerd") || path.extension() == Some("toml".as_ref())
    };
    if host.installed.iter().any(is_of_containerd) {
        systemd::restart(systemd::CONTAINERD)?;
        say::step("containerd has its earlier settings again");
    }
    if audit_logs {
        files::remove(AUDIT_LOGS)?;
    }
    [PODS_KUBECONFIG, SENT_SITE, STATE, RUN].into_iter().try_for_each(files::remove)
}

pub fn remove_copies(host: &LocalHost) -> Result<()> {
    Component::ALL.into_iter().try_for_each(|component| CopyPod { host, component }.remove())
}

/// Deleting through a volume that is still mounted would delete the volume's data.
fn unmount_under(folder: &Path) -> Result<()> {
    let Ok(folder) = folder.canonicalize() else { return Ok(()) };
    let mounts = procfs::process::Process::myself()?.mountinfo()?;
    let unescaped = |path: PathBuf| PathBuf::from(path.to_string_lossy().replace(r"\040", " "));
    let mut points: Vec<_> = mounts
        .into_iter()
        .map(|mount| unescaped(mount.mount_point))
        .filter(|point| point.starts_with(&folder))
        .collect();
    points.sort();
    for point in points.iter().rev() {
        match unmount(point, UnmountFlags::DETACH) {
            // EINVAL: a shared mount was already unmounted together with its peer.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(error) => {
                return Err(error)
                    .context(format!("cannot unmount {}", point.display()))
                    .hint("unmount it, and run the command again");
            }
        }
    }
    Ok(())
}

//! What this host knows with no API.

use anyhow::Result;

use super::{LOG_LINES, SupportBundle};
use crate::cluster::record::HostStatus;
use crate::config::flags::ETCD;
use crate::config::{Component, KUBE_SYSTEM};
use crate::etcd;
use crate::fallback::History;
use crate::host::store::Store;
use crate::host::systemd::{AGENT, BOOT, CONTAINERD, DOOR, KUBELET};
use crate::host::{self, LocalHost, logs, program};
use crate::revision::RevisionData;
use crate::util::files;
use crate::util::layout::host::FILES;

const COMMANDS: [(&str, &[&str]); 5] = [
    ("uname", &["-a"]),
    ("containerd", &["--version"]),
    ("df", &["-hl", "-x", "overlay", "-x", "tmpfs"]),
    ("ip", &["address"]),
    ("systemctl", &["--failed", "--no-pager"]),
];

pub fn collect(bundle: &mut SupportBundle, here: &LocalHost) {
    let store = &Store::host();
    let learnt = learn_secrets(bundle);
    bundle.or_missing("this host's secrets to hide", learnt);
    bundle.add_yaml("host/host", Ok(here));
    bundle.add_yaml("host/agent", HostStatus::read_local());
    let revision = RevisionData::load(store).map(|found| found.map(|revision| revision.public()));
    bundle.add_yaml("host/revision", revision);
    bundle.add_yaml("host/kubelet-version", host::kubelet::own_version(here));
    for (name, arguments) in COMMANDS {
        bundle.add(&format!("host/{name}.txt"), program::run(name, arguments));
    }
    for unit in [AGENT, DOOR, BOOT, KUBELET, CONTAINERD] {
        let last =
            ["--unit", unit, "--lines", &LOG_LINES.to_string(), "--output=short-iso-precise"];
        bundle.add(&format!("host/logs/{unit}.log"), program::run("journalctl", &last));
    }
    for (name, path) in logs::last_runs(KUBE_SYSTEM) {
        let components = Component::ALL.map(Component::name);
        if components.iter().chain(&[ETCD]).any(|component| name.contains(component)) {
            bundle.add(&format!("host/logs/{name}"), logs::tail(&path, LOG_LINES.into()));
        }
    }
    let Some(plane) = here.control_plane else { return };
    for component in Component::ALL {
        let specs = History { store, component }.fallback_specs();
        let secrets = specs.iter().flatten().flat_map(|spec| spec.secrets.values());
        secrets.for_each(|data| bundle.scrubber.learn_secret(data));
        let pods = specs.map(|all| all.into_iter().map(|spec| spec.pod).collect::<Vec<_>>());
        bundle.add_yaml(&format!("host/specs/{component}"), pods);
    }
    if plane.runs_etcd {
        bundle.add_yaml("host/specs/etcd", etcd::pod::installed(here));
    }
}

fn learn_secrets(bundle: &mut SupportBundle) -> Result<()> {
    let is_public = |name: &str| name.ends_with(".crt") || name.ends_with(".id");
    let keys = host::read_tls()?.into_iter().filter(|(name, _)| !is_public(name));
    for (_, bytes) in keys.chain(files::read_tree(FILES, |_| true)?) {
        bundle.scrubber.learn_file(&bytes);
    }
    Ok(())
}

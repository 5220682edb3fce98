//! What a host must have before it can run a kubelet for the cluster.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use procfs::Current;

use crate::assets::{KubeletConfig, NetworkNeeds};
use crate::config::{
    Component, ETCD_CLIENT_PORT, ETCD_METRICS_PORT, ETCD_PEER_PORT, KUBELET_PORT, Version,
};
use crate::host::kubelet::{self, Running};
use crate::host::{ControlPlane, addresses};
use crate::pki::Certificate;
use crate::util::error::refuse;

pub fn systemd() -> Result<()> {
    if !Path::new("/run/systemd/system").is_dir() {
        refuse!("this host does not run systemd"; "use a host that does: it keeps the kubelet and the agent running");
    }
    Ok(())
}

/// Returns the kubelet's version.
pub fn kubelet(running: Option<&Running>, api: &Version) -> Result<Version> {
    let program =
        running.map_or_else(kubelet::find_program, |kubelet| Ok(kubelet.program.clone()))?;
    let version = kubelet::version(&program)?;
    ensure!(
        version.may_serve_under(api),
        "the kubelet is {version}, which may not run under a control plane of {api}"
    );
    Ok(version)
}

pub fn cgroups(has_v2: bool, kubelet: &Version, config: &KubeletConfig) -> Result<()> {
    if !has_v2 && config.fail_cgroup_v1.unwrap_or(kubelet.release().refuses_cgroup_v1) {
        refuse!(
            "this host has cgroup v1, on which the kubelet {kubelet} would refuse to start";
            "boot it with systemd.unified_cgroup_hierarchy=1, or set failCgroupV1: false in kubelet/config.yaml"
        );
    }
    Ok(())
}

pub fn clock(trust: &str) -> Result<()> {
    let checked = Certificate::parse_all(trust.as_bytes())?.into_iter();
    let checked = checked.map(|ca| ca.check_valid(SystemTime::now())).reduce(Result::or);
    checked.unwrap_or(Ok(())).context("the cluster's CA")
}

pub fn no_old_identity() -> Result<()> {
    if [kubelet::CLIENT_CERTIFICATE, kubelet::SERVING_CERTIFICATE]
        .iter()
        .any(|path| Path::new(path).exists())
    {
        refuse!(
            "{}/pki holds a kubelet's certificates from an earlier cluster", kubelet::ROOT;
            "undo that cluster on this host with the tool that made it, or delete that folder"
        );
    }
    Ok(())
}

pub fn swap(config: &KubeletConfig) -> Result<()> {
    if config.fail_swap_on != Some(false) && procfs::Meminfo::current()?.swap_total > 0 {
        refuse!("swap is on, and the kubelet would refuse to start"; "run `swapoff -a` and remove it from /etc/fstab, or set failSwapOn: false in kubelet/config.yaml");
    }
    Ok(())
}

pub fn ports(control_plane: Option<ControlPlane>, own_kubelet: bool) -> impl Iterator<Item = u16> {
    let components = control_plane.map(|plane| {
        [
            plane.port,
            Component::ControllerManager.default_port(),
            Component::Scheduler.default_port(),
        ]
    });
    let etcd = control_plane
        .filter(|plane| plane.runs_etcd)
        .map(|_| [ETCD_CLIENT_PORT, ETCD_PEER_PORT, ETCD_METRICS_PORT]);
    components.into_iter().chain(etcd).flatten().chain(own_kubelet.then_some(KUBELET_PORT))
}

pub fn is_free(port: u16) -> Result<()> {
    if TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_err() {
        refuse!("port {port} is in use"; "stop what holds it: `ss -ltnp sport = :{port}` names it");
    }
    Ok(())
}

pub fn ranges(network: &NetworkNeeds) -> Result<()> {
    for interface in addresses::all()? {
        if let Some(range) = network.ranges.iter().find(|range| range.contains(interface.ip())) {
            refuse!(
                "the cluster's range {range} contains {}, this host's address on {}", interface.ip(), interface.name;
                "render again with a --pod-cidr and a --service-cidr apart from the hosts' networks"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_1_35_a_kubelet_takes_cgroup_v1_only_if_it_is_told_to() {
        let passes = |has_v2, version: &str, config: &str| {
            let config = crate::util::yaml::parse(config.as_bytes()).unwrap();
            cgroups(has_v2, &version.parse().unwrap(), &config).is_ok()
        };
        assert!(passes(false, "1.34.3", "{}") && passes(true, "1.35.0", "{}"));
        assert!(!passes(false, "1.35.0", "{}") && !passes(false, "1.38.0", "{}"));
        assert!(passes(false, "1.35.0", "failCgroupV1: false"));
    }
}

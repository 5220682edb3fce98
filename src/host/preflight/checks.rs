//! What a host must have before it can run a kubelet for the cluster.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use crate::assets::KubeletConfig;
use crate::config::{
    Component, ETCD_CLIENT_PORT, ETCD_METRICS_PORT, ETCD_PEER_PORT, KUBELET_PORT, PRE_STOP_PORT,
    Version,
};
use crate::host::ControlPlane;
use crate::host::kubelet::{self, RunningKubelet};
use crate::pki::Certificate;
use crate::util::error::refuse;
use crate::util::text::join;

pub fn systemd() -> Result<()> {
    if !Path::new("/run/systemd/system").is_dir() {
        refuse!("this host does not run systemd"; "use a host that does: it keeps the kubelet and the agent running");
    }
    Ok(())
}

/// Returns the kubelet's version.
pub fn kubelet(running: Option<&RunningKubelet>, api: &Version) -> Result<Version> {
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
    let certificates = [kubelet::CLIENT_CERTIFICATE, kubelet::SERVING_CERTIFICATE];
    if certificates.iter().any(|path| Path::new(path).exists()) {
        refuse!(
            "{}/pki holds a kubelet's certificates from an earlier cluster", kubelet::ROOT;
            "undo that cluster on this host with the tool that made it, or delete that folder"
        );
    }
    Ok(())
}

pub fn swap(config: &KubeletConfig) -> Result<()> {
    if config.fail_swap_on == Some(false) {
        return Ok(());
    }
    // A kernel without swap has no such file.
    swap_in(&fs::read_to_string("/proc/swaps").unwrap_or_default())?;
    let is_masked = fs::read_link("/etc/systemd/system/swap.target")
        .is_ok_and(|it| it == Path::new("/dev/null"));
    if is_masked {
        Ok(())
    } else {
        swap_at_boot(&fs::read_to_string("/etc/fstab").unwrap_or_default())
    }
}

/// `swapoff` alone leaves a host that works until its first reboot.
fn swap_at_boot(fstab: &str) -> Result<()> {
    for line in fstab.lines() {
        if let [area, _, "swap", ref rest @ ..] = Vec::from_iter(line.split_whitespace())[..]
            && !area.starts_with('#')
            && !rest.first().is_some_and(|options| options.split(',').any(|it| it == "noauto"))
        {
            refuse!(
                "/etc/fstab turns swap on at the next boot, at {area}, and the kubelet would then refuse to start";
                "remove that line, or set failSwapOn: false in kubelet/config.yaml"
            );
        }
    }
    Ok(())
}

fn swap_in(table: &str) -> Result<()> {
    let areas: Vec<_> =
        table.lines().skip(1).filter_map(|row| row.split_whitespace().next()).collect();
    if areas.is_empty() {
        return Ok(());
    }
    let (zram, others): (Vec<&str>, Vec<&str>) =
        areas.iter().partition(|area| area.starts_with("/dev/zram"));
    let lasting_cures = [
        others.first().map(|_| "remove it from /etc/fstab"),
        zram.first().map(|_| "turn zram-generator off with an empty /etc/systemd/zram-generator.conf (or remove zram-tools)"),
    ];
    refuse!(
        "swap is on, at {}, and the kubelet would refuse to start", areas.join(", ");
        "run `swapoff -a` and, so that it stays off after a reboot, {}; or set failSwapOn: false in kubelet/config.yaml",
        join(lasting_cures.into_iter().flatten(), " and ")
    )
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
    let on_any_host = [PRE_STOP_PORT].into_iter().chain(own_kubelet.then_some(KUBELET_PORT));
    components.into_iter().chain(etcd).flatten().chain(on_any_host)
}

pub fn is_free(port: u16) -> Result<()> {
    if TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_err() {
        refuse!("port {port} is in use"; "stop what holds it: `ss -ltnp sport = :{port}` names it");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_swap_gets_the_cure_that_outlasts_a_reboot() {
        let cure = |lines: &str| {
            let refusal =
                swap_in(&format!("Filename\tType\tSize\tUsed\tPriority\n{lines}")).err()?;
            crate::util::error::hint_of(&refusal).map(String::from)
        };
        assert_eq!(cure(""), None);
        let zram = cure("/dev/zram0  partition\t8388604\t0\t100\n").unwrap();
        assert!(zram.contains("zram-generator") && !zram.contains("fstab"));
        let file = cure("/swap.img  file\t2097148\t0\t-2\n").unwrap();
        assert!(file.contains("fstab") && !file.contains("zram"));
    }

    #[test]
    fn swap_that_would_return_at_the_next_boot_is_refused() {
        for on in [
            "/swap.img\tnone\tswap\tsw\t0\t0",
            "UUID=1 / ext4 defaults\r\n  /dev/sda2 swap swap\r\n",
        ] {
            assert!(swap_at_boot(on).unwrap_err().to_string().contains("at the next boot, at /"));
        }
        for off in [
            "",
            "#/swap.img none swap sw",
            "# on swap was",
            "# /a none swap",
            "/a none swap sw,noauto 0 0",
            "/a /swap ext4",
        ] {
            assert!(swap_at_boot(off).is_ok(), "{off}");
        }
    }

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

//! What a node needs of its kernel: a few modules, and forwarding.

use std::fs;

use anyhow::Result;

use super::install::Install;
use super::{LocalHost, addresses, nft_queue, program};
use crate::util::files::PUBLIC;
use crate::util::say;

const MODULES: [&str; 2] = ["overlay", "br_netfilter"];
const MODULES_FILE: &str = "/etc/modules-load.d/bootkube.conf";
/// The last file wins, and hardened images turn forwarding off in one whose name starts with 99.
const SETTINGS_FILE: &str = "/etc/sysctl.d/zz-bootkube.conf";

/// Loads the modules and sets the sysctls, now and at every boot.
pub fn set_up(host: &mut LocalHost) -> Result<()> {
    let has_family = |ipv4| host.network.ranges.iter().any(|range| range.is_ipv4() == ipv4);
    let settings = settings(has_family(true), has_family(false), &autoconfigured_links(host)?);
    let lines = settings.iter().map(|(key, value)| format!("{key} = {value}\n"));
    let queue: &[&str] = if host.network.nftables_queue { &nft_queue::MODULES } else { &[] };
    let modules = [&MODULES, queue].concat();
    let mut install = Install::default();
    install.add(SETTINGS_FILE, lines.collect::<String>(), PUBLIC);
    install.add(MODULES_FILE, modules.join("\n") + "\n", PUBLIC);
    install.commit(host)?;

    // A host that is a container cannot load modules, but its kernel may have them already.
    let _ = program::run("modprobe", &[&["--all"], &modules[..]].concat());
    for (key, value) in settings {
        let path = format!("/proc/sys/{key}");
        let is_set = fs::read_to_string(&path).is_ok_and(|present| present.trim() == value);
        if !is_set && let Err(error) = fs::write(&path, value) {
            say::warning(format_args!("cannot set {path} to {value}, as pods need: {error}"));
        }
    }
    Ok(())
}

/// The sysctl keys use slashes, so that a dot in a link's name is not read as a separator.
fn settings(ipv4: bool, ipv6: bool, autoconfigured: &[String]) -> Vec<(String, &'static str)> {
    let mut settings = Vec::new();
    if ipv4 {
        settings.push(("net/ipv4/ip_forward".into(), "1"));
    }
    if ipv6 {
        // A kernel that forwards ignores routers' advertisements, and would lose its default route.
        let keep = |link| (format!("net/ipv6/conf/{link}/accept_ra"), "2");
        settings.extend(autoconfigured.iter().map(keep));
        settings.push(("net/ipv6/conf/all/forwarding".into(), "1"));
    }
    settings
}

/// The links of the node's IPv6 addresses on which the kernel accepts router advertisements.
fn autoconfigured_links(host: &LocalHost) -> Result<Vec<String>> {
    let mut links = addresses::all()?;
    links.retain(|link| link.ip().is_ipv6() && host.node.addresses().contains(&link.ip()));
    let accepts_ra = |name: &String| {
        fs::read_to_string(format!("/proc/sys/net/ipv6/conf/{name}/accept_ra"))
            .is_ok_and(|setting| setting.trim() != "0")
    };
    Ok(links.into_iter().map(|link| link.name).filter(accepts_ra).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clusters_families_are_forwarded_and_ipv6_keeps_its_routers() {
        let keys = |ipv4, ipv6| -> Vec<String> {
            settings(ipv4, ipv6, &["eth0.7".into()]).into_iter().map(|(key, _)| key).collect()
        };
        assert_eq!(keys(true, false), ["net/ipv4/ip_forward"]);
        assert_eq!(
            keys(false, true),
            ["net/ipv6/conf/eth0.7/accept_ra", "net/ipv6/conf/all/forwarding"]
        );
    }
}

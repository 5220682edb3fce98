//! What the cluster's network asks of a host's kernel, firewall and links.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

use super::Needs;
use crate::assets::NetworkNeeds;
use crate::config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, KUBELET_PORT};
use crate::host::{LocalNode, addresses, nft_queue, systemd};
use crate::util::error::refuse;
use crate::util::text::join;

const FLANNEL_VXLAN_PORT: u16 = 8472;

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

pub fn nftables_queue() -> Result<()> {
    if let Err(error) = nft_queue::probe() {
        refuse!(
            "this host's kernel lacks nftables' `queue`, with which kube-network-policies enforces NetworkPolicies (a test rule failed: {error})";
            "install the package that has the running kernel's modules {}, such as linux-modules-$(uname -r) or kernel-modules; \
            or render the cluster with --no-network-policies; \
            or give --skip-checks nftables-queue, and have no policy enforced on this host", nft_queue::MODULES.join(" and ")
        );
    }
    Ok(())
}

/// The pod that runs `nft` sees the host's /usr, and has an image's usual PATH.
pub fn has_nft() -> bool {
    let folders = ["/usr/sbin", "/usr/bin", "/usr/local/sbin", "/usr/local/bin"];
    folders.iter().any(|folder| Path::new(folder).join("nft").exists())
}

/// Checks a host that has joined already. Without `queue` the add-on's pod is ready, but enforces nothing.
pub fn check_new_needs(before: &NetworkNeeds, after: &NetworkNeeds) -> Result<()> {
    if after.nftables_queue && !before.nftables_queue && nft_queue::probe().is_err() {
        bail!(
            "its kernel lacks nftables' `queue`, so NetworkPolicies would not be enforced; install its modules {}, or keep no-network-policies",
            nft_queue::MODULES.join(" and ")
        );
    }
    Ok(())
}

/// Warns of what may cut this node off from the others, although it works by itself.
pub fn warnings(node: &LocalNode, needs: &Needs) -> impl Iterator<Item = String> {
    let firewall = active_firewall().map(|name| firewall_warning(name, needs));
    let link_of = |address| {
        let mut links = addresses::all().ok()?.into_iter();
        links.find(|link| link.ip() == address).map(|link| link.name)
    };
    let links: Vec<_> = node.addresses().into_iter().filter_map(link_of).collect();
    firewall.into_iter().chain(flannel_warning(&links, needs.network))
}

fn active_firewall() -> Option<&'static str> {
    if systemd::is_active("firewalld.service") {
        return Some("firewalld");
    }
    // The unit of ufw is active even while ufw is turned off.
    let ufw = fs::read_to_string("/etc/ufw/ufw.conf").unwrap_or_default();
    ufw.lines().any(|line| line.replace(['"', '\''], "").trim() == "ENABLED=yes").then_some("ufw")
}

fn firewall_warning(firewall: &str, needs: &Needs) -> String {
    let api = needs.control_plane.map(|plane| plane.port);
    let runs_etcd = needs.control_plane.is_some_and(|plane| plane.runs_etcd);
    let etcd = [ETCD_CLIENT_PORT, ETCD_PEER_PORT].into_iter().filter(|_| runs_etcd);
    let tcp = api.into_iter().chain(etcd).chain([KUBELET_PORT]).map(|port| format!("{port}/tcp"));
    let vxlan = needs.network.flannel_dir.as_ref().map(|_| format!("{FLANNEL_VXLAN_PORT}/udp"));
    format!(
        "{firewall} is on: have it allow {} from the other hosts, and accept and forward all from {}",
        join(tcp.chain(vxlan), ", "),
        join(&needs.network.ranges, ", ")
    )
}

/// flannel is told the primary address, and takes the other family's from the same link.
fn flannel_warning(links_of_node: &[String], network: &NetworkNeeds) -> Option<String> {
    let [primary, second] = links_of_node else { return None };
    (network.flannel_dir.is_some() && primary != second).then(|| {
        format!(
            "this node's addresses are on {primary} and on {second}, but flannel uses {primary} for both families: \
            give --node-ip two addresses of one link"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::revision::tests::sample;

    #[test]
    fn a_firewall_is_told_the_ports_of_the_hosts_role_and_network() {
        let mut revision = sample();
        revision.network.flannel_dir = Some("/opt/cni/bin".into());
        let version = "1.34.3".parse().unwrap();
        let warning = |role| {
            firewall_warning("ufw", &revision.needs(&version, crate::config::pools::of_role(role)))
        };
        assert!(
            warning(true).contains("allow 6443/tcp, 2379/tcp, 2380/tcp, 10250/tcp, 8472/udp from")
        );
        assert!(warning(false).contains("allow 10250/tcp, 8472/udp from"));
    }

    #[test]
    fn only_flannel_needs_both_addresses_on_one_link() {
        let warns = |links: &[&str], flannel: bool| {
            let links: Vec<_> = links.iter().map(ToString::to_string).collect();
            let flannel_dir = flannel.then(|| "/opt/cni/bin".into());
            flannel_warning(&links, &NetworkNeeds { flannel_dir, ..NetworkNeeds::default() })
                .is_some()
        };
        assert!(warns(&["eth0", "eth1"], true));
        assert!(!warns(&["eth0", "eth1"], false));
        assert!(!warns(&["eth0", "eth0"], true) && !warns(&["eth0"], true));
    }
}

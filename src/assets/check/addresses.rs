//! Checks that every asset has the same ranges, DNS address and domain.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::Result;

use crate::assets::facts::Program;
use crate::assets::{Assets, find};
use crate::config::ranges::family;
use crate::config::{Component, Ranges};
use crate::k8s::manifest::Manifest;
use crate::k8s::pod::Flags;
use crate::util::error::{problem, refuse};
use crate::util::layout::asset;
use crate::util::text::join;

pub fn ranges_agree(assets: &Assets) -> Result<()> {
    let api = &assets.daemon_set(Component::ApiServer)?.file;
    let manager = Program::of(assets.daemon_set(Component::ControllerManager)?)?;
    let services = &assets.facts.services.ranges;
    let manager_file = &manager.manifest.file;
    if let Some(other) =
        manager.ranges("--service-cluster-ip-range")?.filter(|other| other != services)
    {
        refuse!("the service range is {services} in {api}, but {other} in {manager_file}"; "give both the same range");
    }
    let Some(pods) = &assets.facts.pods else { return Ok(()) };
    if let Some((pods, services)) = pods.overlap(services) {
        refuse!("the pod range {pods} in {manager_file} overlaps the service range {services} in {api}"; "move one of them");
    }
    for manifest in &assets.manifests {
        if let Some(other) =
            pod_ranges_in(manifest)?.filter(|other| other.clone().ordered_like(pods) != *pods)
        {
            refuse!("the pod range is {pods} in {manager_file}, but {other} in {}", manifest.file; "give both the same range");
        }
    }
    Ok(())
}

/// The pod ranges that the proxy or a network of ours is set up with.
fn pod_ranges_in(manifest: &Manifest) -> Result<Option<Ranges>> {
    let config = match (manifest.kind(), manifest.name()) {
        ("DaemonSet", "kube-proxy") => return Program::of(manifest)?.ranges("--cluster-cidr"),
        ("ConfigMap", "flannel") => manifest.text("/data/net-conf.json"),
        ("ConfigMap", "bridge") => manifest.text("/data/masquerade.nft"),
        _ => None,
    };
    let words: Vec<&str> = config
        .unwrap_or_default()
        .split([' ', '\n', '"', ','])
        .filter(|word| !word.is_empty() && *word != ":")
        .collect();
    let named =
        words.windows(2).filter(|pair| ["Network", "IPv6Network", "saddr"].contains(&pair[0]));
    let ranges = join(named.map(|pair| pair[1]), ",");
    Ok(Ranges::parse("", &ranges, &mut Vec::new()).ok())
}

pub fn nodes_fit(assets: &Assets) -> Result<()> {
    let manager = Program::of(assets.daemon_set(Component::ControllerManager)?)?;
    if manager.container.flag("--allocate-node-cidrs") != Some("true") {
        return Ok(());
    }
    for (ipv4, flag) in
        [(true, "--node-cidr-mask-size-ipv4"), (false, "--node-cidr-mask-size-ipv6")]
    {
        let is_absent =
            assets.facts.pods.as_ref().is_some_and(|pods| pods.of_family(ipv4).is_none());
        if is_absent && manager.container.flag(flag).is_some_and(|mask| mask != "0") {
            refuse!("{} has {flag}, but no {} pod range", manager.manifest.file, family(ipv4); "remove that flag");
        }
    }
    for range in assets.facts.pods.iter().flat_map(Ranges::iter) {
        let flag = format!("--node-cidr-mask-size-{}", family(range.is_ipv4()).to_lowercase());
        let mask = manager.container.flag(&flag).and_then(|text| text.parse::<u8>().ok());
        if let Some(mask) = mask.filter(|&mask| mask < range.prefix()) {
            refuse!(
                "the pod range {range} in {} is narrower than one node's /{mask}", manager.manifest.file;
                "widen it, or raise {flag}"
            );
        }
    }
    Ok(())
}

pub fn services_fit(assets: &Assets) -> Result<()> {
    let api = assets.daemon_set(Component::ApiServer)?;
    let services = &assets.facts.services;
    let mut owners = HashMap::from([(services.api(), api)]);
    for service in &assets.manifests {
        for text in service.cluster_ips() {
            let address: IpAddr = text.parse().map_err(
                |_| problem!("{service} has the clusterIP {text:?}"; "give it an IP address"),
            )?;
            if services.ranges.containing(address).is_none() {
                refuse!(
                    "{service} has the address {address}, outside the service range {} in {}", services.ranges, api.file;
                    "change one of them; in that range DNS would be {}", services.dns()
                );
            }
            let earlier = owners.insert(address, service);
            if let Some(other) = earlier.filter(|other| other.object != service.object) {
                refuse!("{service} and {other} both take the address {address}"; "give the first another, or none");
            }
        }
    }
    Ok(())
}

pub fn dns_agrees(assets: &Assets) -> Result<()> {
    let kubelet = &assets.kubelet.parsed;
    let kubelet_file = asset::KUBELET_CONFIG;
    if let Some(service) = find(&assets.manifests, "Service", "kube-dns")
        && let Some(Ok(address)) = service.cluster_ips().next().map(str::parse::<IpAddr>)
        // A cache on each node listens on a link-local address.
        && !kubelet.cluster_dns.iter().any(|&ip| ip == address || matches!(ip, IpAddr::V4(ip) if ip.is_link_local()))
    {
        refuse!(
            "DNS is at {address} in {}, but clusterDNS in {kubelet_file} does not name it", service.file;
            "give both the same address"
        );
    }
    if let Some(config) = find(&assets.manifests, "ConfigMap", "coredns")
        && let Some(corefile) = config.text("/data/Corefile")
        && !corefile
            .split([' ', '\n', ':'])
            .any(|word| word.trim_end_matches('.') == kubelet.cluster_domain)
    {
        refuse!(
            "the cluster domain is {} in {kubelet_file}, but {} does not serve it", kubelet.cluster_domain, config.file;
            "give both the same domain"
        );
    }
    Ok(())
}

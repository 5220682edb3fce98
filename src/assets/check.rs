//! Finds where assets contradict each other, or the handover, before any host is touched.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::facts::Program;
use super::{Assets, etcd, find};
use crate::cluster::ranges::family;
use crate::cluster::{Component, ETCD_CLIENT_PORT, LOCAL, Ranges};
use crate::error::{Problems, problem, refuse};
use crate::layout::{ENCRYPTION, asset, host};
use crate::manifest::Manifest;
use crate::pki::table::{CA, ETCD_CA, FRONT_PROXY_CA};
use crate::pki::{self, Pair};
use crate::pod::Flags;

pub fn all(assets: &Assets) -> Result<()> {
    let checks = [
        ranges_agree,
        nodes_fit,
        services_fit,
        dns_agrees,
        handover_is_possible,
        storage_is_there,
        files_are_there,
        keys_are_there,
        nothing_is_twice,
    ];
    Problems(checks.iter().filter_map(|check| check(assets).err()).collect()).finish()
}

fn ranges_agree(assets: &Assets) -> Result<()> {
    let api = &assets.daemon_set(Component::ApiServer)?.file;
    let manager = Program::of(assets.daemon_set(Component::ControllerManager)?)?;
    let (services, manager_file) = (&assets.facts.services.ranges, &manager.manifest.file);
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
    let ranges = crate::text::join(named.map(|pair| pair[1]), ",");
    Ok(Ranges::parse("", &ranges, &mut Vec::new()).ok())
}

fn nodes_fit(assets: &Assets) -> Result<()> {
    let manager = Program::of(assets.daemon_set(Component::ControllerManager)?)?;
    if manager.container.flag("--allocate-node-cidrs") != Some("true") {
        return Ok(());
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

fn services_fit(assets: &Assets) -> Result<()> {
    let (api, services) = (assets.daemon_set(Component::ApiServer)?, &assets.facts.services);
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

fn dns_agrees(assets: &Assets) -> Result<()> {
    let (kubelet, kubelet_file) = (&assets.kubelet.parsed, asset::KUBELET_CONFIG);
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

fn handover_is_possible(assets: &Assets) -> Result<()> {
    for component in Component::ALL {
        let program = Program::of(assets.daemon_set(component)?)?;
        let (file, container, port) =
            (&program.manifest.file, &program.container, program.port(component)?);
        if program.pod.host_network != Some(true) {
            refuse!("{file} is not on the host network, which it needs before there is a pod network"; "set hostNetwork: true");
        }
        let probes =
            [&container.startup_probe, &container.readiness_probe, &container.liveness_probe];
        let mut probed =
            probes.into_iter().filter_map(|probe| Some(&probe.as_ref()?.http_get.as_ref()?.port));
        if let Some(IntOrString::Int(other)) =
            probed.find(|&probed| *probed != IntOrString::Int(port.into()))
        {
            refuse!("{file} listens on port {port}, but probes port {other}"; "give both the same port; --api-servers sets the API server's");
        }
        let is_api = component == Component::ApiServer;
        let reachable = |ip: IpAddr| ip.is_unspecified() || (!is_api && ip == LOCAL);
        if container.flag("--bind-address").is_some_and(|text| !text.parse().is_ok_and(reachable)) {
            refuse!("--bind-address in {file} keeps bootkube from asking whether {component} is healthy"; "use 0.0.0.0");
        }
        if is_api && container.flag("--permit-port-sharing") != Some("true") {
            refuse!("{file} does not share its port, so it cannot take over from its temporary copy"; "add --permit-port-sharing=true");
        }
        let clash = ["--oidc-issuer-url", "--anonymous-auth"]
            .into_iter()
            .find(|flag| container.flag(flag).is_some());
        if let (Some(flag), Some(config)) = (clash, container.flag("--authentication-config"))
            && config == format!("{}/authentication.yaml", host::FILES)
        {
            refuse!(
                "{file} has {flag}, which Kubernetes refuses beside --authentication-config";
                "set it in {}/authentication.yaml, by a patch of the kind AuthenticationConfiguration", asset::FILES
            );
        }
    }
    let (endpoint, port) = (&assets.facts.endpoint, assets.facts.port);
    if endpoint.host.is_loopback() && endpoint.port != port {
        let api = &assets.daemon_set(Component::ApiServer)?.file;
        refuse!("{} names {endpoint}, but {api} listens on port {port}", asset::JOIN_KUBECONFIG; "render again with --api-servers");
    }
    Ok(())
}

fn storage_is_there(assets: &Assets) -> Result<()> {
    let api = Program::of(assets.daemon_set(Component::ApiServer)?)?;
    let file = &api.manifest.file;
    for manifest in &assets.static_pods {
        if manifest.kind() != "Pod" {
            refuse!("{manifest} is no Pod, and a kubelet runs nothing else"; "move it to {}/", asset::MANIFESTS);
        }
        if manifest.typed::<Pod>("")?.spec.is_none() {
            refuse!("{manifest} has no spec"; "add one");
        }
    }
    // An external etcd at that address has a CA that is not ours.
    let dials_ours = api.container.flag("--etcd-servers")
        == Some(&format!("https://{LOCAL}:{ETCD_CLIENT_PORT}"))
        && assets.tls.contains_key("etcd/ca.crt");
    if dials_ours && etcd(&assets.static_pods).is_none() {
        refuse!("{file} uses this host's etcd, but {}/ has no Pod etcd", asset::STATIC_MANIFESTS; "put etcd.yaml back, or run `bootkube render` again");
    }
    Ok(())
}

/// Only the rendered ones: the user may bring a file of their own to the host in another way.
fn files_are_there(assets: &Assets) -> Result<()> {
    let api = Program::of(assets.daemon_set(Component::ApiServer)?)?;
    let (tls, files) =
        ((host::TLS, asset::TLS, &assets.tls), (host::FILES, asset::FILES, &assets.files));
    for (flag, (on_host, folder, tree), name) in [
        ("--encryption-provider-config", tls, ENCRYPTION),
        ("--audit-policy-file", files, "audit-policy.yaml"),
        ("--authentication-config", files, "authentication.yaml"),
    ] {
        if api.container.flag(flag) == Some(&format!("{on_host}/{name}"))
            && !tree.contains_key(name)
        {
            refuse!("{} needs {folder}/{name}, which is missing", api.manifest.file; "put it back, or run `bootkube render` again");
        }
    }
    Ok(())
}

/// A host would fail late without these keys, or make new ones that the assets know nothing of.
fn keys_are_there(assets: &Assets) -> Result<()> {
    let tls = &assets.tls;
    for name in [CA, FRONT_PROXY_CA].into_iter().chain(etcd(&assets.static_pods).map(|_| ETCD_CA)) {
        Pair::new(pki::certificate(tls, name)?, pki::key(tls, name)?)
            .with_context(|| format!("{0}/{name}.key and {0}/{name}.crt", asset::TLS))?;
    }
    pki::key(tls, "service-account").map(drop)
}

fn nothing_is_twice(assets: &Assets) -> Result<()> {
    for manifests in [&assets.manifests, &assets.static_pods] {
        let mut seen = HashMap::new();
        for manifest in manifests {
            let identity =
                (manifest.group(), manifest.kind(), manifest.namespace(), manifest.name());
            if let Some(first) =
                seen.insert(identity, manifest).filter(|first| first.object != manifest.object)
            {
                refuse!("{first} is defined again, differently, in {}", manifest.file; "keep one of them");
            }
        }
    }
    Ok(())
}

//! What the manifests say of the cluster.
//!
//! They are the only truth, so `render` and `start` cannot disagree.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::Not;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{daemon_set, etcd, find};
use crate::config::{self, Component, Endpoint, POLICY_ADD_ON, Ranges, ServiceRanges, Version};
use crate::k8s::manifest::Manifest;
use crate::k8s::pod::{Flags, main_container};
use crate::util::error::{Hint, problem};

/// An annotation on the API server's DaemonSet.
const VIRTUAL_ADDRESS: &str = "bootkube.io/virtual-address";
/// The DaemonSets of ours that run on every node.
const NODE_ADD_ONS: [&str; 4] = ["bridge", "flannel", "kube-proxy", POLICY_ADD_ON];

pub struct Facts {
    pub version: Version,
    pub endpoint: Endpoint,
    pub virtual_address: Option<IpAddr>,
    /// Where API servers listen. A load balancer at the endpoint may use another port.
    pub port: u16,
    pub services: ServiceRanges,
    /// `None` if the network hands out pod addresses by itself.
    pub pods: Option<Ranges>,
    /// `None` if etcd is external.
    pub etcd_address: Option<IpAddr>,
    /// Without the ranges, which `network` adds.
    add_on_needs: NetworkNeeds,
}

/// What the cluster's network asks of a host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NetworkNeeds {
    /// The service ranges, the primary first, and then the pod ranges.
    pub ranges: Vec<IpNetwork>,
    /// Whether the pod network is one of ours, which use the standard CNI plugins.
    pub cni_plugins: bool,
    /// Where flannel puts its plugin, if it is the network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flannel_dir: Option<PathBuf>,
    /// The host's TCP ports on which add-ons listen.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub ports: BTreeSet<u16>,
    /// Whether NetworkPolicies are enforced through the kernel's `queue`.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub nftables_queue: bool,
    /// Whether the bridge network loads its rules with the host's own `nft`.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub runs_hosts_nft: bool,
    /// Whether the cluster's DNS works without the name servers of the host.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub ignores_resolv_conf: bool,
}

impl NetworkNeeds {
    fn of_add_ons(manifests: &[Manifest]) -> Self {
        let daemon_sets = |names: &'static [&str]| {
            let is_named = |found: &&Manifest| names.contains(&found.name());
            manifests.iter().filter(|found| found.kind() == "DaemonSet").filter(is_named)
        };
        let corefile =
            find(manifests, "ConfigMap", "coredns").and_then(|map| map.text("/data/Corefile"));
        Self {
            ranges: Vec::new(),
            cni_plugins: daemon_sets(&["bridge", "flannel"]).next().is_some(),
            flannel_dir: manifests.iter().find_map(flannel_dir),
            ports: daemon_sets(&NODE_ADD_ONS)
                .filter_map(Manifest::pod_spec)
                .flat_map(host_ports)
                .collect(),
            nftables_queue: find(manifests, "DaemonSet", POLICY_ADD_ON).is_some(),
            runs_hosts_nft: daemon_sets(&["bridge"])
                .filter_map(Manifest::pod_spec)
                .any(runs_hosts_nft),
            ignores_resolv_conf: !corefile.is_some_and(|text| text.contains("/etc/resolv.conf")),
        }
    }
}

impl Facts {
    pub(super) fn gather(
        manifests: &[Manifest],
        static_pods: &[Manifest],
        endpoint: Endpoint,
    ) -> Result<Self> {
        let api = Program::of(daemon_set(manifests, Component::ApiServer)?)?;
        let file = &api.manifest.file;
        let version = api.container.image.as_deref().and_then(Version::of_image).ok_or_else(
            || problem!("the image in {file} names no Kubernetes version"; "give it a tag such as v1.34.3, before any digest"),
        )?;
        let flag = "--service-cluster-ip-range";
        let services = api
            .ranges(flag)?
            .with_context(|| format!("{file} has no {flag}"))
            .hint("add that flag")?;
        let etcd_service = etcd(static_pods).and(find(manifests, "Service", "kube-etcd"));
        let address = api.manifest.object["metadata"]["annotations"][VIRTUAL_ADDRESS].as_str();
        let address = address.map(config::virtual_address).transpose();
        Ok(Self {
            virtual_address: address.with_context(|| format!("{VIRTUAL_ADDRESS} in {file}"))?,
            port: api.port(Component::ApiServer)?,
            services: ServiceRanges::new(flag, services, &version, false)
                .with_context(|| file.clone())?,
            pods: Program::of(daemon_set(manifests, Component::ControllerManager)?)?
                .ranges("--cluster-cidr")?,
            etcd_address: etcd_service
                .and_then(|service| service.cluster_ips().next()?.parse().ok()),
            add_on_needs: NetworkNeeds::of_add_ons(manifests),
            version,
            endpoint,
        })
    }

    pub fn network(&self) -> NetworkNeeds {
        let pods = self.pods.iter().flat_map(Ranges::iter);
        NetworkNeeds {
            ranges: self.services.ranges.iter().chain(pods).collect(),
            ..self.add_on_needs.clone()
        }
    }
}

fn flannel_dir(manifest: &Manifest) -> Option<PathBuf> {
    let pod = manifest.pod_spec().filter(|_| manifest.name() == "flannel")?;
    let volume = pod["volumes"].as_array()?.iter().find(|vol| vol["name"] == "cni-plugins")?;
    volume["hostPath"]["path"].as_str().map(PathBuf::from)
}

/// Whether a container has both the masquerading rules and the host's programs.
fn runs_hosts_nft(pod: &Value) -> bool {
    let lists = ["initContainers", "containers"].map(|list| pod[list].as_array());
    lists.into_iter().flatten().flatten().any(|container| {
        let mounts = || container["volumeMounts"].as_array().into_iter().flatten();
        ["/etc/bridge", "/usr"].iter().all(|path| mounts().any(|it| it["mountPath"] == *path))
    })
}

/// The TCP ports that a pod on the host's network declares, or is probed at.
fn host_ports(pod: &Value) -> Vec<u16> {
    let containers = pod["containers"].as_array().filter(|_| pod["hostNetwork"] == true);
    let mut ports = Vec::new();
    for container in containers.into_iter().flatten() {
        let declared = container["ports"].as_array().into_iter().flatten();
        let tcp = declared.filter(|port| port["protocol"].as_str().unwrap_or("TCP") == "TCP");
        ports.extend(tcp.map(|port| &port["containerPort"]));
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
            let probe = &container[probe];
            ports.extend(["httpGet", "tcpSocket", "grpc"].map(|kind| &probe[kind]["port"]));
        }
    }
    // A named probe port is skipped: it refers to a declared port, which is listed already.
    ports.into_iter().filter_map(|port| port.as_u64()?.try_into().ok()).collect()
}

/// The main container of a DaemonSet.
pub struct Program<'a> {
    pub manifest: &'a Manifest,
    pub pod: PodSpec,
    pub container: Container,
}

impl<'a> Program<'a> {
    pub fn of(manifest: &'a Manifest) -> Result<Self> {
        let pod: PodSpec = manifest.typed("/spec/template/spec")?;
        let container = main_container(&pod, manifest.name()).cloned();
        let container = container.ok_or_else(
            || problem!("{manifest} has no container"; "run `bootkube render` again"),
        )?;
        Ok(Self { manifest, pod, container })
    }

    pub fn ranges(&self, flag: &str) -> Result<Option<Ranges>> {
        let ranges =
            self.container.flag(flag).map(|text| Ranges::parse(flag, text, &mut Vec::new()));
        ranges.transpose().with_context(|| self.manifest.file.clone())
    }

    pub fn port(&self, component: Component) -> Result<u16> {
        match self.container.flag("--secure-port") {
            None => Ok(component.default_port()),
            Some(text) => text.parse().ok().filter(|&port| port != 0).ok_or_else(|| {
                problem!(
                    "--secure-port={text} in {} is not a port", self.manifest.file;
                    "use {}: bootkube asks there whether {component} is healthy", component.default_port()
                )
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needs_of(kind: &str, name: &str, content: &str) -> NetworkNeeds {
        let metadata = format!("{{name: {name}, namespace: kube-system}}");
        let version = if kind == "DaemonSet" { "apps/v1" } else { "v1" };
        let text =
            format!("{{apiVersion: {version}, kind: {kind}, metadata: {metadata}, {content}}}");
        NetworkNeeds::of_add_ons(&Manifest::parse("add-on.yaml", text.as_bytes()).unwrap())
    }

    #[test]
    fn an_add_on_on_the_hosts_network_needs_the_ports_that_it_listens_on() {
        let ports = |name, host_network: bool| {
            let container = "{ports: [{containerPort: 1, name: a}, {containerPort: 2, protocol: UDP}], \
                startupProbe: {httpGet: {port: a}}, readinessProbe: {httpGet: {port: 3}}, livenessProbe: {tcpSocket: {port: 4}}}";
            let pod = format!("{{hostNetwork: {host_network}, containers: [{container}]}}");
            Vec::from_iter(
                needs_of("DaemonSet", name, &format!("spec: {{template: {{spec: {pod}}}}}")).ports,
            )
        };
        assert_eq!(ports("flannel", true), [1, 3, 4]);
        assert!(ports("flannel", false).is_empty() && ports("node-exporter", true).is_empty());
    }

    #[test]
    fn the_bridge_needs_the_hosts_nft_unless_its_rules_are_loaded_by_an_images() {
        let needs_nft = |pod: &str| {
            needs_of("DaemonSet", "bridge", &format!("spec: {{template: {{spec: {pod}}}}}"))
                .runs_hosts_nft
        };
        let both = "[{volumeMounts: [{mountPath: /etc/bridge}, {mountPath: /usr}]}]";
        let [rules, programs] =
            ["/etc/bridge", "/usr"].map(|it| format!("[{{volumeMounts: [{{mountPath: {it}}}]}}]"));
        assert!(needs_nft(&format!("{{containers: {both}}}")));
        assert!(!needs_nft(&format!("{{initContainers: {rules}, containers: {programs}}}")));
    }

    #[test]
    fn only_the_policy_add_on_needs_the_queue() {
        assert!(needs_of("DaemonSet", POLICY_ADD_ON, "spec: {}").nftables_queue);
        assert!(!needs_of("DaemonSet", "flannel", "spec: {}").nftables_queue);
    }

    #[test]
    fn a_coredns_with_servers_of_its_own_needs_none_of_the_host() {
        let ignores = |to| {
            let data = format!("data: {{Corefile: 'forward . {to}'}}");
            needs_of("ConfigMap", "coredns", &data).ignores_resolv_conf
        };
        assert!(ignores("192.0.2.1") && !ignores("/etc/resolv.conf"));
    }
}

//! What the manifests say of the cluster.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde::{Deserialize, Serialize};

use super::{daemon_set, etcd, find};
use crate::config::{self, Component, Endpoint, Ranges, ServiceRanges, Version};
use crate::k8s::manifest::Manifest;
use crate::k8s::pod::{Flags, main_container};
use crate::util::error::{Hint, problem};

/// On the API server's DaemonSet.
const VIRTUAL_ADDRESS: &str = "bootkube.io/virtual-address";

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
    /// Whether the pod network is one of ours, which use the standard CNI plugins.
    needs_cni_plugins: bool,
    flannel_dir: Option<PathBuf>,
}

/// What the cluster's network asks of a host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NetworkNeeds {
    /// The service ranges, the primary first, and then the pod ranges.
    pub ranges: Vec<IpNetwork>,
    pub cni_plugins: bool,
    /// Where flannel puts its plugin, if it is the network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flannel_dir: Option<PathBuf>,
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
        let held = api.manifest.object["metadata"]["annotations"][VIRTUAL_ADDRESS].as_str();
        let held = held.map(config::virtual_address).transpose();
        Ok(Self {
            virtual_address: held.with_context(|| format!("{VIRTUAL_ADDRESS} in {file}"))?,
            port: api.port(Component::ApiServer)?,
            services: ServiceRanges::new(flag, services, &version, false)
                .with_context(|| file.clone())?,
            pods: Program::of(daemon_set(manifests, Component::ControllerManager)?)?
                .ranges("--cluster-cidr")?,
            etcd_address: etcd_service
                .and_then(|service| service.cluster_ips().next()?.parse().ok()),
            needs_cni_plugins: manifests
                .iter()
                .any(|it| it.kind() == "DaemonSet" && ["bridge", "flannel"].contains(&it.name())),
            flannel_dir: manifests.iter().find_map(flannel_dir),
            version,
            endpoint,
        })
    }

    pub fn network(&self) -> NetworkNeeds {
        let pods = self.pods.iter().flat_map(Ranges::iter);
        NetworkNeeds {
            ranges: self.services.ranges.iter().chain(pods).collect(),
            cni_plugins: self.needs_cni_plugins,
            flannel_dir: self.flannel_dir.clone(),
        }
    }
}

fn flannel_dir(manifest: &Manifest) -> Option<PathBuf> {
    let pod = manifest.pod_spec().filter(|_| manifest.name() == "flannel")?;
    let volume = pod["volumes"].as_array()?.iter().find(|it| it["name"] == "cni-plugins")?;
    volume["hostPath"]["path"].as_str().map(PathBuf::from)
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

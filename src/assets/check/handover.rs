//! Checks that each component can start, be probed, and take over from its temporary copy.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::assets::facts::Program;
use crate::assets::{Assets, etcd};
use crate::config::flags::{ETCD, KUBELET};
use crate::config::{Component, ETCD_CLIENT_PORT, ETCD_PEER_PORT, KUBELET_PORT, LOCAL};
use crate::k8s::pod::{Flags, http_probes};
use crate::util::error::refuse;
use crate::util::layout::asset;

pub fn is_possible(assets: &Assets) -> Result<()> {
    for component in Component::ALL {
        let program = Program::of(assets.daemon_set(component)?)?;
        let file = &program.manifest.file;
        let container = &program.container;
        let port = program.port(component)?;
        if program.pod.host_network != Some(true) {
            refuse!("{file} is not on the host network, which it needs before there is a pod network"; "set hostNetwork: true");
        }
        let mut probed = http_probes(container).map(|get| &get.port);
        if let Some(IntOrString::Int(other)) =
            probed.find(|&probed| *probed != IntOrString::Int(port.into()))
        {
            refuse!("{file} listens on port {port}, but probes port {other}"; "give both the same port; --api-server-port sets the API server's");
        }
        let is_api = component == Component::ApiServer;
        let reachable = |ip: IpAddr| ip.is_unspecified() || (!is_api && ip == LOCAL);
        if container.flag("--bind-address").is_some_and(|text| !text.parse().is_ok_and(reachable)) {
            refuse!("--bind-address in {file} keeps bootkube from asking whether {component} is healthy"; "use 0.0.0.0");
        }
        if is_api && container.flag("--permit-port-sharing") != Some("true") {
            refuse!("{file} does not share its port, so it cannot take over from its temporary copy"; "add --permit-port-sharing=true");
        }
    }
    let endpoint = &assets.facts.endpoint;
    let port = assets.facts.port;
    if endpoint.host.is_loopback() && endpoint.port != port {
        let api = &assets.daemon_set(Component::ApiServer)?.file;
        refuse!("{} names {endpoint}, but {api} listens on port {port}", asset::JOIN_KUBECONFIG; "render again with --api-servers");
    }
    Ok(())
}

pub fn ports_are_apart(assets: &Assets) -> Result<()> {
    let mut owners = HashMap::from([(KUBELET_PORT, KUBELET)]);
    if etcd(&assets.static_pods).is_some() {
        owners.extend([ETCD_CLIENT_PORT, ETCD_PEER_PORT].map(|port| (port, ETCD)));
    }
    for component in Component::ALL {
        let port = assets.daemon_set(component).and_then(|set| Program::of(set)?.port(component));
        // `is_possible` reports a port that cannot be read.
        if let Ok(port) = port
            && let Some(other) = owners.insert(port, component.name())
        {
            refuse!("{component} and {other} would both listen on port {port}"; "give --secure-port a port that is free");
        }
    }
    Ok(())
}

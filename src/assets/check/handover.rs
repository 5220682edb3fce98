//! Each component can start, be asked for its health, and take over from its temporary copy.

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::assets::Assets;
use crate::assets::facts::Program;
use crate::cluster::{Component, LOCAL};
use crate::error::refuse;
use crate::layout::{asset, host};
use crate::pod::Flags;

pub fn is_possible(assets: &Assets) -> Result<()> {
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

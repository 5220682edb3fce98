//! Runs a container's own HTTP probes now. Its kubelet would kill it for failing them only minutes later.

use std::net::IpAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Container, HTTPGetAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::NotProved;
use crate::config::timing::PROBE;
use crate::k8s::pod::http_probes;
use crate::util::error::describe;

/// `address` is the pod's.
pub async fn prove(main: &Container, address: IpAddr) -> Result<(), NotProved> {
    // Like a kubelet, the client presents no certificate and checks none.
    let client = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true);
    let client = client.timeout(PROBE).build().context("cannot make a client")?;
    for probe in http_probes(main) {
        let Some(url) = url(probe, address) else { continue };
        let headers = probe.http_headers.iter().flatten();
        let request = headers
            .fold(client.get(&url), |request, header| request.header(&header.name, &header.value));
        let Err(error) = request.send().await.and_then(reqwest::Response::error_for_status) else {
            continue;
        };
        let is_definite = error.status().map_or(!error.is_timeout(), |code| code.is_client_error());
        let cause = format!("its probe of {url} fails: {}", describe(&error.without_url().into()));
        return Err(if is_definite { NotProved::Failed(cause) } else { NotProved::Pending(cause) });
    }
    Ok(())
}

/// `None` for a port by name, or a host by name.
fn url(probe: &HTTPGetAction, address: IpAddr) -> Option<String> {
    let IntOrString::Int(port) = probe.port else { return None };
    let host = probe.host.as_ref().map_or(Some(address), |host| host.parse().ok())?;
    let server = std::net::SocketAddr::new(host, port.try_into().ok()?);
    let scheme = probe.scheme.as_deref().unwrap_or("http").to_lowercase();
    let path = probe.path.as_deref().unwrap_or("").trim_start_matches('/');
    Some(format!("{scheme}://{server}/{path}"))
}

//! From one context of a kubeconfig to the settings of a client.

use anyhow::{Context, Result};
use http::Uri;
use kube::Config;
use kube::config::{Cluster, ExecAuthCluster, Kubeconfig};

use super::proxy;
use crate::pki::Certificate;
use crate::util::error::{Hint, refuse};
use crate::util::text;

const CURE: &str = "check it with `kubectl config view`";

/// `server` overrides the URL in the kubeconfig.
///
/// The kube crate's loader is not used, as it always reads `NO_PROXY` and fails on values that kubectl accepts.
pub fn select(kubeconfig: &Kubeconfig, name: Option<&str>, server: Option<Uri>) -> Result<Config> {
    let Kubeconfig { contexts, clusters, auth_infos: users, current_context, .. } = kubeconfig;
    let name = name.filter(|name| !name.is_empty()).or(current_context.as_deref()).unwrap_or("");
    let Some(context) = contexts.iter().find(|context| context.name == name) else {
        let known = text::join(contexts.iter().map(|context| &context.name), ", ");
        refuse!("the kubeconfig has no context {name:?}"; "give --context one of: {known}");
    };
    let context = context.context.clone().unwrap_or_default();
    let cluster = clusters.iter().find(|cluster| cluster.name == context.cluster);
    let Some(cluster) = cluster.and_then(|named| named.cluster.as_ref()) else {
        refuse!("the kubeconfig has no cluster {:?}, which its context {name:?} names", context.cluster; "{CURE}");
    };
    let loaded = ExecAuthCluster::try_from(cluster).hint(CURE)?;

    let mut config = Config::new(server.map_or_else(|| url_of(cluster), Ok)?);
    config.proxy_url = proxy::choose(cluster.proxy_url.as_deref(), &config.cluster_url)?;
    config.root_cert = loaded.certificate_authority_data.as_deref().map(roots).transpose()?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.tls_server_name = cluster.tls_server_name.clone();
    config.default_namespace = context.namespace.unwrap_or(config.default_namespace);
    // Like kubectl, we send no credentials in the clear.
    if config.cluster_url.scheme_str() == Some("https") {
        let user = users.iter().find(|user| Some(&user.name) == context.user.as_ref());
        config.auth_info = user.and_then(|named| named.auth_info.clone()).unwrap_or_default();
    }
    if let Some(plugin) = &mut config.auth_info.exec {
        plugin.cluster = plugin.provide_cluster_info.then_some(loaded);
    }
    Ok(config)
}

/// A bare `HOST:PORT` means HTTPS only if the entry has TLS settings; one for `kubectl proxy` has none.
fn url_of(cluster: &Cluster) -> Result<Uri> {
    let server = cluster.server.as_deref().context("the kubeconfig names no server").hint(CURE)?;
    let is_tls = cluster.certificate_authority.is_some()
        || cluster.certificate_authority_data.is_some()
        || cluster.insecure_skip_tls_verify == Some(true);
    let url = match server.trim() {
        url if url.contains("://") => url.to_owned(),
        address if is_tls => format!("https://{address}"),
        address => format!("http://{address}"),
    };
    let is_usable = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
    let url = url.parse().ok().filter(is_usable);
    url.context("the kubeconfig's server is not a URL").hint("write it as https://HOST:PORT")
}

fn roots(pem: &[u8]) -> Result<Vec<Vec<u8>>> {
    let roots = Certificate::parse_all(pem).context("the kubeconfig's certificate-authority")?;
    Ok(roots.into_iter().map(|root| root.der).collect())
}

//! Tells the kubeconfig of another cluster from an API that is down.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use anyhow::Result;
use kube::Config;
use rustls::CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext as OtherKindOfKey;
use rustls::CertificateError::{self, BadSignature, UnknownIssuer};

use crate::config::Endpoint;
use crate::k8s::{client, status_of};
use crate::pki::Certificate;
use crate::util::error::refuse;
use crate::util::wait::within;

/// Short, as a server that is down delays the command by this much.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// Refuses a `config` whose CA did not sign the server's certificate. `source` is where it is from.
/// Any other failure is left to the command, which knows what it means.
pub async fn check_same_cluster(config: &Config, source: impl Display) -> Result<()> {
    if config.root_cert.is_none() {
        return Ok(());
    }
    // Sent without credentials, or an auth plugin could ask the user to log in twice.
    let mut anonymous = config.clone();
    anonymous.auth_info = Default::default();
    let request = http::Request::get("/livez").body(Vec::new())?;
    let Err(error) = within(HANDSHAKE_TIMEOUT, client(anonymous)?.request_text(request)).await
    else {
        return Ok(());
    };
    // All our CAs have the same name, so another cluster's CA shows up as a bad signature.
    if let Some(UnknownIssuer | BadSignature | OtherKindOfKey { .. }) = certificate_error(&error) {
        let server = config.cluster_url.to_string();
        refuse!(
            "{source} belongs to another cluster, or is from before a `rotate ca`: its CA did not sign the certificate of {}",
            server.trim_end_matches('/');
            "use that cluster's current assets, or a kubeconfig made from them. \
            If `render` made new keys because the cluster's secrets were missing, put those back and render again"
        );
    }
    Ok(())
}

/// Refuses an endpoint at which any API server answers. A load balancer with no backend does not count.
pub async fn check_is_silent(endpoint: &Endpoint, trust: &str) -> Result<()> {
    let mut config = Config::new(endpoint.to_string().parse()?);
    config.root_cert =
        Some(Certificate::parse_all(trust.as_bytes())?.into_iter().map(|ca| ca.der).collect());
    let answer = within(HANDSHAKE_TIMEOUT, client(config)?.apiserver_version()).await;
    if answer.err().is_none_or(|it| status_of(&it).is_some() || certificate_error(&it).is_some()) {
        refuse!(
            "an API server answers at {endpoint} already, so no cluster is founded";
            "if it is this config's cluster, list a control-plane host of it and put its keys in place; otherwise choose another endpoint"
        );
    }
    Ok(())
}

/// Why a call refused the server's certificate, if it did.
pub fn certificate_error(error: &anyhow::Error) -> Option<&CertificateError> {
    let mut cause: &dyn std::error::Error = error.chain().find(|cause| cause.is::<io::Error>())?;
    // `io::Error::source` skips the error that it wraps, so unwrap by hand.
    while let Some(inner) = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        cause = inner;
    }
    match cause.downcast_ref()? {
        rustls::Error::InvalidCertificate(why) => Some(why),
        _ => None,
    }
}

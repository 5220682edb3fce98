//! Probes servers directly, as pod status in the API is stale after a reboot.

use std::net::SocketAddr;
use std::{fmt, io};

use anyhow::Result;
use http::Request;
use http_body_util::{BodyExt, Limited};

use crate::config::timing::PROBE;
use crate::host;
use crate::pki::ETCD_TRUST;
use crate::pki::https::Https;
use crate::pki::renewing::Renewing;
use crate::pki::table::{AGENT, CA, ETCD_CLIENT};
use crate::util::error::describe;
use crate::util::span::Span;

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Ready,
    /// Ready, but not yet proved to serve this cluster.
    Unproved,
    /// Ready, but its spec may not serve on this host.
    Barred,
    /// Waiting in its preStop hook, or told to stop, and still serving.
    Stopping,
    /// Starting or unhealthy, for the reason given.
    Unready(String),
    /// No answer in time, as happens on a busy host.
    Slow,
    /// Two pods share the port, as when a DaemonSet is replaced, and the new one would answer 403.
    Doubled,
    /// Nothing listens.
    Absent,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready => f.write_str("it is ready"),
            Self::Unproved => f.write_str("it is ready, but has not proved itself yet"),
            Self::Barred => f.write_str("it is ready, but may not serve"),
            Self::Stopping => f.write_str("it is shutting down"),
            Self::Unready(reason) => write!(f, "it is not ready: {reason}"),
            Self::Slow => write!(f, "it is not ready: no answer within {}", Span(PROBE)),
            Self::Doubled => f.write_str("its new pod has started before the old one has ended"),
            Self::Absent => f.write_str("it is not running"),
        }
    }
}

pub struct Prober {
    cluster: Caller,
    etcd: Caller,
}

/// An HTTPS client, with the CA that it trusts and the certificate that it presents.
struct Caller {
    ca: &'static str,
    identity: Option<&'static str>,
    https: Renewing<Https>,
}

impl Prober {
    pub fn new() -> Self {
        Self {
            cluster: Caller::new(CA, Some(AGENT)),
            etcd: Caller::new(ETCD_TRUST, Some(ETCD_CLIENT)),
        }
    }

    /// A prober with no client certificate, for a worker, which may not have one yet.
    pub fn anonymous() -> Self {
        Self { cluster: Caller::new(CA, None), ..Self::new() }
    }

    /// An API server that no longer accepts the cluster's certificates counts as unready.
    pub async fn api_server(&self, address: SocketAddr) -> Health {
        probe(&self.cluster, address, "kubernetes", "/readyz").await
    }

    /// The server's health without its etcd checks, which a copy on this host would fail too.
    pub async fn api_server_alone(&self, address: SocketAddr) -> Health {
        let path = "/readyz?exclude=etcd&exclude=etcd-readiness";
        probe(&self.cluster, address, "kubernetes", path).await
    }

    pub async fn controller(&self, address: SocketAddr) -> Health {
        probe(&self.cluster, address, &address.ip().to_string(), "/healthz").await
    }

    pub async fn etcd(&self, address: SocketAddr) -> Health {
        probe(&self.etcd, address, "localhost", "/readyz").await
    }
}

impl Caller {
    fn new(ca: &'static str, identity: Option<&'static str>) -> Self {
        let https = Renewing::new([ca, identity.unwrap_or(ca)].map(host::certificate_path));
        Self { ca, identity, https }
    }
}

async fn probe(
    Caller { ca, identity, https }: &Caller,
    address: SocketAddr,
    name: &str,
    path: &str,
) -> Health {
    let ask = async {
        let https = https.get(async { Https::new(&host::read_tls()?, ca, *identity) }).await?;
        let (head, body) =
            https.send(address, name, Request::get(path).body(String::new())?).await?.into_parts();
        let body = Limited::new(body, 1 << 16).collect().await;
        let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
        Result::<_>::Ok(judge(head.status, &String::from_utf8_lossy(&body)))
    };
    let Ok(answer) = tokio::time::timeout(PROBE, ask).await else { return Health::Slow };
    answer.unwrap_or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::ConnectionRefused) => Health::Absent,
        _ => Health::Unready(describe(&error)),
    })
}

fn judge(status: http::StatusCode, body: &str) -> Health {
    let failed: Vec<_> =
        body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    match failed[..] {
        _ if status.is_success() => Health::Ready,
        _ if failed.contains(&"shutdown") => Health::Stopping,
        [] => Health::Unready(format!("it answers {status}")),
        _ => Health::Unready(format!("its checks fail: {}", failed.join(", "))),
    }
}

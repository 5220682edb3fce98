//! Reads Secrets as etcd holds them, wherever the API server keeps them.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Container;
use serde::Deserialize;
use serde_json::json;

use super::client::post;
use crate::config::Endpoint;
use crate::k8s::pod::Flags;
use crate::pki::ETCD_TRUST;
use crate::pki::https::Https;
use crate::pki::table::ETCD_CLIENT;
use crate::util::dns;
use crate::util::files::Tree;
use crate::util::wait::within;

/// Secrets per request. Each may be a megabyte.
const PAGE_SIZE: usize = 50;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Page {
    kvs: Vec<KeyValue>,
    more: bool,
}

#[derive(Deserialize)]
struct KeyValue {
    key: ByteString,
    value: ByteString,
}

/// The key in etcd of a Secret whose value begins with one of `marks`.
pub async fn find_secret(
    tls: &Tree,
    api_server: &Container,
    marks: &[String],
) -> Result<Option<String>> {
    let https = Https::new(tls, ETCD_TRUST, Some(ETCD_CLIENT))?;
    let prefix = api_server.flag("--etcd-prefix").unwrap_or("registry").trim_matches('/');
    let mut outcome = None;
    for url in api_server.flag("--etcd-servers").unwrap_or_default().split(',') {
        let server = Endpoint::parse("--etcd-servers", url)?;
        if outcome.insert(scan(&https, &server, prefix, marks).await).is_ok() {
            break;
        }
    }
    outcome.context("the API server names no etcd")?
}

async fn scan(
    https: &Https,
    server: &Endpoint,
    prefix: &str,
    marks: &[String],
) -> Result<Option<String>> {
    let name = server.host.to_string();
    let address = match server.host.ip() {
        Some(address) => address,
        None => dns::resolve(name.clone()).await?.next().context("etcd has no address")?.ip(),
    };
    let address = SocketAddr::new(address, server.port);
    let folder = format!("/{prefix}/secrets").replace("//", "/");
    // `0` is the character after `/`.
    let [mut from, end] = ["/", "0"].map(|last| ByteString(format!("{folder}{last}").into()));
    loop {
        let range = json!({"key": from, "range_end": end, "limit": PAGE_SIZE});
        let read = async {
            anyhow::Ok(post(https, address, &name, "kv/range", &range).await?.collect().await?)
        };
        let page: Page = serde_json::from_slice(&within(PAGE_TIMEOUT, read).await?.to_bytes())?;
        let is_marked =
            |entry: &&KeyValue| marks.iter().any(|mark| entry.value.0.starts_with(mark.as_bytes()));
        if let Some(found) = page.kvs.iter().find(is_marked) {
            return Ok(Some(String::from_utf8_lossy(&found.key.0).into()));
        }
        let Some(last) = page.kvs.last().filter(|_| page.more) else { return Ok(None) };
        from = ByteString([&last.key.0[..], b"\0"].concat());
    }
}

//! Builds a client's connections as the kube crate does, but with our own DNS resolver.

mod token;

use std::time::Duration;

use anyhow::{Context, Result};
use http::Uri;
use http::header::{HeaderValue, USER_AGENT};
use hyper::rt::{Read, Write};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::{legacy, proxy::matcher::Matcher};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use tower::{BoxError, Service, ServiceBuilder, service_fn};

use self::token::TokenFile;
use super::resend::Resend;
use crate::util::dns;
use crate::util::error::{Hint, refuse};

const OUR_USER_AGENT: &str = concat!("bootkube/", env!("CARGO_PKG_VERSION"));
const SOCKS_PORT: u16 = 1080;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than any watch of ours stays silent.
const READ_TIMEOUT: Duration = Duration::from_secs(90);

/// Apart from [`Resend`], the client retries nothing: callers do, each within its own deadline.
pub fn client(config: Config) -> Result<Client> {
    connect(config).context("cannot use the kubeconfig").hint("check it with `kubectl config view`")
}

fn connect(config: Config) -> Result<Client> {
    let mut tcp =
        HttpConnector::new_with_resolver(service_fn(|name: Name| dns::resolve(name.to_string())));
    tcp.enforce_http(false);
    let Some(url) = &config.proxy_url else { return over(tcp, config) };

    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    match proxy.as_ref().map(|proxy| (proxy, proxy.uri().scheme_str().unwrap_or_default())) {
        Some((proxy, "http" | "https")) => {
            let to_proxy = config.rustls_https_connector_with_connector(tcp)?;
            let tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
            match proxy.basic_auth() {
                Some(credentials) => over(tunnel.with_auth(credentials.clone()), config),
                None => over(tunnel, config),
            }
        }
        // With either scheme the proxy looks the server's name up, as it does for kubectl.
        Some((proxy, "socks5" | "socks5h")) => {
            let host = proxy.uri().host().unwrap_or_default();
            let port = proxy.uri().port_u16().unwrap_or(SOCKS_PORT);
            let socks = SocksV5::new(format!("socks5://{host}:{port}").parse()?, tcp);
            match proxy.raw_auth() {
                Some((user, password)) => {
                    over(socks.with_auth(user.into(), password.into()), config)
                }
                None => over(socks, config),
            }
        }
        _ => {
            refuse!("its proxy is not an http, https or socks5 one"; "correct its proxy-url, or else HTTPS_PROXY")
        }
    }
}

fn over<T>(transport: T, mut config: Config) -> Result<Client>
where
    T: Service<Uri> + Clone + Send + Sync + 'static,
    T::Response: Connection + Read + Write + Send + Unpin,
    T::Future: Send,
    T::Error: std::error::Error + Send + Sync,
{
    config.headers.push((USER_AGENT, HeaderValue::from_static(OUR_USER_AGENT)));
    let token_file = TokenFile::take_from(&mut config.auth_info)?;
    let mut tls = TimeoutConnector::new(config.rustls_https_connector_with_connector(transport)?);
    tls.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tls.set_read_timeout(Some(READ_TIMEOUT));
    tls.set_write_timeout(config.write_timeout);
    tls.set_reset_reader_on_write(true);
    let http = legacy::Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(tls);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .map_request(move |request| token_file.sign(request))
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .retry(Resend::default())
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

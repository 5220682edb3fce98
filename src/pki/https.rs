//! An HTTPS client that dials a given address, for health probes and etcd; and a TLS acceptor.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::pki;
use crate::util::files::Tree;

#[derive(Clone)]
pub struct Https(TlsConnector);

impl Https {
    /// Trusts the certificates in `ca`'s file, and authenticates as `identity`.
    pub fn new(tls: &Tree, ca: &str, identity: Option<&str>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(chain(tls, ca)?);
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let config = match identity {
            Some(id) => config.with_client_auth_cert(chain(tls, id)?, pki::key(tls, id)?.der()?)?,
            None => config.with_no_client_auth(),
        };
        Ok(Self(Arc::new(config).into()))
    }

    /// Sends one request on a new connection, to a server whose certificate must hold `name`.
    pub async fn send(
        &self,
        address: SocketAddr,
        name: &str,
        request: Request<String>,
    ) -> Result<Response<Incoming>> {
        self.connect(address, name).await?.send(request).await
    }

    pub async fn connect(&self, address: SocketAddr, name: &str) -> Result<Connection> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let stream = self.0.connect(ServerName::try_from(name.to_owned())?, stream).await?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Connection { sender, address })
    }
}

pub struct Connection {
    sender: http1::SendRequest<String>,
    address: SocketAddr,
}

impl Connection {
    pub async fn send(&mut self, mut request: Request<String>) -> Result<Response<Incoming>> {
        request.headers_mut().insert(http::header::HOST, self.address.to_string().parse()?);
        self.sender.ready().await?;
        Ok(self.sender.send_request(request).await?)
    }
}

/// The TLS error, if a server answered but one side refused the other's certificate.
pub fn refusal(error: &anyhow::Error) -> Option<&rustls::Error> {
    error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
}

/// Serves the certificate of `identity`, and asks for no client certificate.
pub fn acceptor(tls: &Tree, identity: &str) -> Result<TlsAcceptor> {
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain(tls, identity)?, pki::key(tls, identity)?.der()?)?;
    Ok(Arc::new(config).into())
}

fn chain(tls: &Tree, name: &str) -> Result<Vec<CertificateDer<'static>>> {
    Ok(pki::chain(tls, name)?.into_iter().map(|certificate| certificate.der.into()).collect())
}

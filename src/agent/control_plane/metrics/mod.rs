//! Serves metrics on the host's addresses: the agent's own, and those that listen on loopback or need a key.

mod gate;
mod own;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use self::gate::Authorizer;
use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::config::flags::{ETCD, MANAGER, SCHEDULER};
use crate::config::{Component, ETCD_CLIENT_PORT, LOCAL, METRICS_PORT};
use crate::host;
use crate::k8s::pod::{Flags, main_container};
use crate::pki::ETCD_TRUST;
use crate::pki::https::{self, Https};
use crate::pki::renewing::Renewing;
use crate::pki::table::{ADMIN, API_SERVER, CA, ETCD_CLIENT};
use crate::util::error::describe;
use crate::util::wait::within;

/// With these limits, callers that never speak cost the failover loops little.
const MAX_CONNECTIONS: usize = 32;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(20);

type Reply = Response<Either<Full<Bytes>, Incoming>>;

struct MetricsServer<'a> {
    plane: &'a Plane<'a>,
    tls: Renewing<TlsAcceptor>,
    gate: Authorizer,
}

pub async fn run(plane: &Plane<'_>) {
    let tls = Renewing::new([host::certificate_path(API_SERVER)]);
    let server = MetricsServer { plane, tls, gate: Authorizer::new(plane.settings.port) };
    let listen = async |address| {
        let controller = Controller::new("serve metrics").taking_at_most(Duration::MAX);
        controller.run(async || server.listen(SocketAddr::new(address, METRICS_PORT)).await).await;
    };
    futures::future::join_all(plane.agent.host.node.addresses().into_iter().map(listen)).await;
}

impl MetricsServer<'_> {
    async fn listen(&self, address: SocketAddr) -> Result<Again> {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen at {address}"))?;
        let calls =
            stream::unfold(listener, async |socket| Some((socket.accept().await.ok()?.0, socket)));
        // A call that breaks off is the caller's to report.
        calls.for_each_concurrent(MAX_CONNECTIONS, async |call| drop(self.serve(call).await)).await;
        Ok(Some(HANDSHAKE_TIMEOUT))
    }

    async fn serve(&self, call: TcpStream) -> Result<()> {
        let tls = self.tls.get(async { https::acceptor(&host::read_tls()?, API_SERVER) }).await?;
        let call = TokioIo::new(within(HANDSHAKE_TIMEOUT, tls.accept(call)).await?);
        let answer = async |request| {
            let failed = |error| text(StatusCode::SERVICE_UNAVAILABLE, describe(&error));
            Ok::<_, Infallible>(self.answer(request).await.unwrap_or_else(failed))
        };
        let mut http = http1::Builder::new();
        let served = http.keep_alive(false).serve_connection(call, service_fn(answer));
        within(SCRAPE_TIMEOUT, served).await
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Reply> {
        let verdict = self.gate.judge(request.headers()).await;
        if verdict != StatusCode::OK {
            return Ok(text(verdict, "give the token of an account that may get /metrics".into()));
        }
        let (ca, identity, server) = match request.uri().path().strip_prefix("/metrics/") {
            _ if request.uri().path() == "/metrics" => {
                return Ok(text(StatusCode::OK, own::text(self.plane)?));
            }
            Some(ETCD) if self.plane.settings.runs_etcd => {
                let member = (self.plane.agent.host.node.address, ETCD_CLIENT_PORT);
                (ETCD_TRUST, ETCD_CLIENT, member.into())
            }
            // The controllers admit `system:masters` without asking the API, which may be down.
            Some(MANAGER) => (CA, ADMIN, self.address_of(Component::ControllerManager)),
            Some(SCHEDULER) => (CA, ADMIN, self.address_of(Component::Scheduler)),
            _ => return Ok(text(StatusCode::NOT_FOUND, "there are no such metrics here".into())),
        };
        let https = Https::new(&host::read_tls()?, ca, Some(identity))?;
        let scrape = Request::get("/metrics").body(String::new())?;
        Ok(https.send(server, &LOCAL.to_string(), scrape).await?.map(Either::Right))
    }

    fn address_of(&self, controller: Component) -> SocketAddr {
        let moved = || {
            let pod = self.plane.pod(controller)?.spec?;
            main_container(&pod, controller.name())?.flag("--secure-port")?.parse().ok()
        };
        (LOCAL, moved().unwrap_or(controller.default_port())).into()
    }
}

fn text(status: StatusCode, text: String) -> Reply {
    let mut answer = Response::new(Either::Left(text.into()));
    *answer.status_mut() = status;
    answer
        .headers_mut()
        .insert(CONTENT_TYPE, http::HeaderValue::from_static(prometheus::TEXT_FORMAT));
    answer
}

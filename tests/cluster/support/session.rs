//! A client as Kubernetes' own are: one HTTP/2 connection at 100 requests a second, and a watch.
//!
//! Like them, it sends again only what a server says that it has not begun: with GOAWAY, REFUSED_STREAM or Retry-After.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::StreamExt;
use h2::RecvStream;
use h2::client::SendRequest;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::sync::{Mutex, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::load::{Request, Tally};
use super::{Host, patience};

/// Apart from those of [`super::Load`].
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-public/leases";

pub struct Session {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<(Tally, Result<()>)>,
}

type ReadFile = dyn Fn(&str) -> Vec<u8> + Send;

struct Client {
    address: SocketAddr,
    credentials: Box<ReadFile>,
    /// With the certificate that it was made with.
    connection: Mutex<Option<(Vec<u8>, SendRequest<Bytes>)>>,
}

impl Session {
    /// From the hosts' network, with the credentials in `host`'s /assets.
    pub fn open(host: &Host, url: &str) -> Self {
        let files = ["ca.crt", "admin.crt", "admin.key"];
        let files = HashMap::from(files.map(|it| (it, host.read(&format!("/assets/tls/{it}")))));
        Self::start(url, move |file| files[file].clone().into())
    }

    /// It connects anew whenever the certificate in that folder changes.
    pub fn with(url: &str, tls: &Path) -> Self {
        let tls = tls.to_owned();
        Self::start(url, move |file| std::fs::read(tls.join(file)).unwrap())
    }

    fn start(url: &str, credentials: impl Fn(&str) -> Vec<u8> + Send + 'static) -> Self {
        let address = url.trim_start_matches("https://").parse().unwrap();
        let client =
            Client { address, credentials: Box::new(credentials), connection: Mutex::default() };
        let network = File::open("/run/netns/lab-switch").unwrap();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(client.run(stopped))
        });
        Self { stop, thread }
    }

    /// Asserts that no request has failed, and that the watch has seen every write.
    #[track_caller]
    pub fn close(self) {
        drop(self.stop);
        let (tally, watched) = self.thread.join().unwrap();
        tally.assert_none_failed();
        watched.unwrap();
    }
}

impl Client {
    fn tls(&self) -> TlsConnector {
        let pem = &self.credentials;
        let certificate = |file| CertificateDer::from_pem_slice(&pem(file)).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem("ca.crt")).flatten());
        let key = PrivateKeyDer::from_pem_slice(&pem("admin.key")).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let mut config = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate("admin.crt")], key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".into()];
        Arc::new(config).into()
    }

    async fn run(&self, stopped: oneshot::Receiver<()>) -> (Tally, Result<()>) {
        let (seen, mut sightings) = watch::channel(HashSet::new());
        let from = self.latest_version().await.unwrap();
        let requests = async {
            let mut clock = tokio::time::interval(Duration::from_millis(10));
            let ticks = futures::stream::poll_fn(|context| clock.poll_tick(context).map(Some));
            let ticks = ticks.take_until(stopped).take(360_000).enumerate();
            let requests = ticks.map(|(tick, _)| self.request(tick)).buffer_unordered(1000);
            let tally = Tally(requests.collect().await);
            let has_all = |seen: &HashSet<_>| tally.written().all(|name| seen.contains(name));
            let waited = timeout(Duration::from_secs(10), sightings.wait_for(has_all)).await;
            let watched = waited.map(drop).context("the watch has missed a write");
            (tally, watched)
        };
        let mut requests = std::pin::pin!(requests);
        tokio::select! {
            outcome = &mut requests => outcome,
            failure = self.watch(from, &seen) => (requests.await.0, failure),
        }
    }

    /// Every twentieth is a write.
    async fn request(&self, tick: usize) -> Request {
        let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let began = now();
        let wrote = tick.is_multiple_of(20).then(|| format!("session-{began:.0}-{tick}"));
        let exchange = async {
            let (status, mut body) = match &wrote {
                Some(name) => self.send(LEASES, Some(json!({"metadata": {"name": name}}))).await?,
                None => self.send("/api/v1/namespaces/default", None).await?,
            };
            let text = whole(&mut body).await?;
            ensure!(status < 300, "status {status}: {}", String::from_utf8_lossy(&text));
            Ok(())
        };
        let outcome = timeout(Duration::from_secs(patience(10).into()), exchange).await;
        let failure = outcome.unwrap_or_else(|late| Err(late.into())).err();
        let outcome = failure.map_or_else(|| "ok".into(), |error| format!("{error:#}"));
        Request { began, ended: now(), url: "HTTP/2".into(), wrote, outcome }
    }

    async fn latest_version(&self) -> Result<String> {
        let (_, mut body) = self.send(&format!("{LEASES}?limit=1"), None).await?;
        let list: Value = serde_json::from_slice(&whole(&mut body).await?)?;
        Ok(list["metadata"]["resourceVersion"].as_str().context("no version")?.into())
    }

    /// Goes on from the last event whenever a server ends it, and returns only if it cannot.
    async fn watch(&self, mut from: String, seen: &watch::Sender<HashSet<String>>) -> Result<()> {
        loop {
            let (status, mut body) =
                self.send(&format!("{LEASES}?watch=1&resourceVersion={from}"), None).await?;
            ensure!(status == 200, "the watch got status {status}");
            let mut pending = Vec::new();
            while let Some(Ok(chunk)) = body.data().await {
                body.flow_control().release_capacity(chunk.len())?;
                pending.extend_from_slice(&chunk);
                while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
                    let event: Value = serde_json::from_slice(pending.drain(..=end).as_slice())?;
                    let field = |name: &str| event["object"]["metadata"][name].as_str();
                    let (name, version) =
                        field("name").zip(field("resourceVersion")).context(event.clone())?;
                    from = version.into();
                    seen.send_modify(|seen| _ = seen.insert(name.into()));
                }
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn send(&self, path: &str, body: Option<Value>) -> Result<(u16, RecvStream)> {
        loop {
            let request = http::Request::builder()
                .method(if body.is_some() { "POST" } else { "GET" })
                .uri(format!("https://{}{path}", self.address))
                .header("content-type", "application/json");
            let mut connection = self.connection().await?;
            let Ok((answer, mut sending)) =
                connection.send_request(request.body(())?, body.is_none())
            else {
                continue;
            };
            if let Some(body) = &body {
                let _ = sending.send_data(body.to_string().into(), true);
            }
            match answer.await {
                Err(error)
                    if error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR) => {}
                Err(error) if error.reason() == Some(h2::Reason::REFUSED_STREAM) => {}
                Ok(answer) if answer.headers().contains_key("retry-after") => {
                    sleep(Duration::from_secs(1)).await;
                }
                answer => return Ok(answer.map(|it| (it.status().as_u16(), it.into_body()))?),
            }
        }
    }

    async fn connection(&self) -> Result<SendRequest<Bytes>> {
        let mut current = self.connection.lock().await;
        let certificate = (self.credentials)("admin.crt");
        if let Some((_, open)) = current.clone().filter(|it| it.0 == certificate)
            && let Ok(ready) = open.ready().await
        {
            return Ok(ready);
        }
        let tcp = tokio::net::TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        let tls = self.tls().connect("kubernetes".try_into()?, tcp).await?;
        let (sender, connection) = h2::client::handshake(tls).await?;
        tokio::spawn(connection);
        Ok(current.insert((certificate, sender)).1.clone().ready().await?)
    }
}

async fn whole(body: &mut RecvStream) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

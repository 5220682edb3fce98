//! The container runtime, through the interface that a kubelet uses, so that no `crictl` is needed.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use bytes::{BufMut, Bytes, BytesMut};
use h2::client::SendRequest;
use prost::Message;
use serde_json::Value;
use tokio::net::UnixStream;

use crate::util::wait::within;

const CRI_CALL_TIMEOUT: Duration = Duration::from_secs(60);
const RUNTIME_SERVICE: &str = "runtime.v1.RuntimeService";
const INTROSPECTION: &str = "containerd.services.introspection.v1.Introspection";
/// containerd keeps what is Kubernetes' in this namespace.
pub const NAMESPACE: &str = "k8s.io";
const UNIMPLEMENTED: &str = "12";
const CREATED: i32 = 0;
const RUNNING: i32 = 1;
const EXITED: i32 = 2;

#[derive(Clone)]
pub struct Cri(SendRequest<Bytes>);

/// The runtime answers, but lacks that call, or has the whole interface turned off.
#[derive(Debug, thiserror::Error)]
#[error("the container runtime does not serve {0}")]
pub struct Unimplemented(&'static str);

#[derive(Message)]
pub struct Identity {
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub version: String,
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    sandbox: String,
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(map = "string, string", tag = "8")]
    labels: HashMap<String, String>,
}

/// How a container's run went.
#[derive(Message)]
pub struct Run {
    #[prost(int64, tag = "5")]
    started_at: i64,
    #[prost(int64, tag = "6")]
    finished_at: i64,
    #[prost(int32, tag = "7")]
    pub exit_code: i32,
    #[prost(string, tag = "10")]
    pub reason: String,
}

#[derive(Message)]
struct RunResponse {
    #[prost(message, optional, tag = "1")]
    run: Option<Run>,
}

/// Also serves to remove a container, as that request starts with the same field.
#[derive(Message)]
struct StopRequest {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(uint64, tag = "2")]
    seconds: u64,
}

#[derive(Message)]
struct ContainerList {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Container>,
}

/// A `PodSandbox`, and the requests to stop and to remove one, all start with this field.
#[derive(Message)]
struct Sandbox {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Sandbox>,
}

#[derive(Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

#[derive(Message)]
struct ContainerStatusRequest {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(bool, tag = "2")]
    verbose: bool,
}

/// What a verbose request adds to a status: JSON, in a form that is the runtime's own.
#[derive(Message)]
struct Details {
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

#[derive(Message)]
struct PluginList {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Plugin>,
}

#[derive(Message)]
struct Plugin {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    id: String,
    #[prost(message, optional, tag = "7")]
    failure: Option<CriError>,
}

#[derive(Message)]
struct CriError {
    #[prost(string, tag = "2")]
    message: String,
}

impl Container {
    pub fn is_about_to_start(&self) -> bool {
        self.state == CREATED
    }

    pub fn is_running(&self) -> bool {
        self.state == RUNNING
    }

    pub fn has_exited(&self) -> bool {
        self.state == EXITED
    }

    /// A label that the kubelet sets, named without `io.kubernetes.`.
    pub fn label(&self, key: &str) -> &str {
        self.labels.get(&format!("io.kubernetes.{key}")).map_or("", String::as_str)
    }
}

impl Run {
    /// If the program could not be run at all, this is when the run ended.
    pub fn started(&self) -> SystemTime {
        let at = if self.started_at > 0 { self.started_at } else { self.finished_at };
        SystemTime::UNIX_EPOCH + Duration::from_nanos(at.unsigned_abs())
    }

    pub fn finished(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.finished_at.unsigned_abs())
    }
}

impl Details {
    fn get(&self, key: &str) -> Value {
        self.info.get(key).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
}

impl Cri {
    pub async fn connect(socket: &str) -> Result<Self> {
        let stream = UnixStream::connect(socket)
            .await
            .with_context(|| format!("no container runtime answers at {socket}"))?;
        let (runtime, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Self(runtime))
    }

    pub async fn identity(&self) -> Result<Identity> {
        self.call("Version", &()).await
    }

    /// containerd's error, if it failed to load CRI.
    pub async fn load_failure(&self) -> Option<String> {
        let plugins: PluginList = self.call_at(INTROSPECTION, "Plugins", &()).await.ok()?;
        let is_of_cri = |plugin: &Plugin| plugin.id == "cri" || plugin.kind.contains(".cri.");
        // Plugins are listed in load order, so the first failure is the cause of any other.
        let failure = plugins.items.into_iter().filter(is_of_cri).find_map(|plugin| plugin.failure);
        failure.map(|failure| failure.message)
    }

    /// Whether the runtime tells the kubelet which cgroup driver to use, as containerd does from 2.0.
    pub async fn names_its_driver(&self) -> bool {
        self.call::<()>("RuntimeConfig", &()).await.is_ok()
    }

    /// The runtime's effective settings, after all defaults and imports.
    pub async fn settings(&self) -> Result<Value> {
        Ok(self.call::<Details>("Status", &StatusRequest { verbose: true }).await?.get("config"))
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        Ok(self.call::<ContainerList>("ListContainers", &()).await?.items)
    }

    /// `None` until the container has started.
    pub async fn run_of(&self, container: &Container) -> Result<Option<Run>> {
        let request = ContainerStatusRequest { id: container.id.clone(), verbose: false };
        let run = self.call::<RunResponse>("ContainerStatus", &request).await?.run;
        Ok(run.filter(|run| run.started_at > 0 || run.finished_at > 0))
    }

    /// The container is killed if it has not stopped within `grace`.
    pub async fn remove_container(&self, container: &Container, grace: Duration) -> Result<()> {
        let request = StopRequest { id: container.id.clone(), seconds: grace.as_secs() };
        self.call::<()>("StopContainer", &request).await?;
        self.call("RemoveContainer", &request).await
    }

    pub async fn stop_sandbox_of(&self, container: &Container) -> Result<()> {
        self.call("StopPodSandbox", &Sandbox { id: container.sandbox.clone() }).await
    }

    /// `None` if the container has ended meanwhile.
    pub async fn pid(&self, container: &Container) -> Result<Option<i32>> {
        let request = ContainerStatusRequest { id: container.id.clone(), verbose: true };
        let info = self.call::<Details>("ContainerStatus", &request).await?.get("info");
        Ok(info["pid"].as_i64().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid > 0))
    }

    /// Returns the number of pods removed.
    pub async fn remove_pods(&self) -> Result<usize> {
        let sandboxes: Sandboxes = self.call("ListPodSandbox", &()).await?;
        for sandbox in &sandboxes.items {
            for method in ["StopPodSandbox", "RemovePodSandbox"] {
                let removed = self.call::<()>(method, sandbox).await;
                removed.with_context(|| format!("cannot remove the pod {}", sandbox.id))?;
            }
        }
        Ok(sandboxes.items.len())
    }

    async fn call<T: Message + Default>(
        &self,
        method: &'static str,
        request: &impl Message,
    ) -> Result<T> {
        self.call_at(RUNTIME_SERVICE, method, request).await
    }

    pub(super) async fn call_at<T: Message + Default>(
        &self,
        service: &str,
        method: &'static str,
        request: &impl Message,
    ) -> Result<T> {
        within(CRI_CALL_TIMEOUT, self.call_at_length(service, method, request)).await
    }

    /// With no limit on its time.
    pub(super) async fn call_at_length<T: Message + Default>(
        &self,
        service: &str,
        method: &'static str,
        request: &impl Message,
    ) -> Result<T> {
        // Each message has a five-byte prefix: a compression flag, and its length.
        let mut framed = BytesMut::new();
        framed.put_u8(0);
        framed.put_u32(request.encoded_len().try_into()?);
        request.encode(&mut framed)?;
        let answer = self.exchange(service, method, framed.freeze()).await?;
        Ok(T::decode(answer.get(5..).unwrap_or_default())?)
    }

    async fn exchange(
        &self,
        service: &str,
        method: &'static str,
        request: Bytes,
    ) -> Result<Vec<u8>> {
        let url = format!("http://localhost/{service}/{method}");
        let head = http::Request::post(url)
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            // containerd's own services need this, and CRI ignores it.
            .header("containerd-namespace", NAMESPACE)
            .body(())?;
        let (response, mut sending) = self.0.clone().ready().await?.send_request(head, false)?;
        sending.send_data(request, true)?;

        let (head, mut body) = response.await?.into_parts();
        let mut received = Vec::new();
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            received.extend_from_slice(&chunk);
        }
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        let trailer = |name| trailers.get(name).and_then(|value| value.to_str().ok());
        match trailer("grpc-status") {
            Some("0") => Ok(received),
            Some(UNIMPLEMENTED) => Err(Unimplemented(method).into()),
            _ => {
                anyhow::bail!("{method}: {}", trailer("grpc-message").unwrap_or("no reason given"))
            }
        }
    }
}

//! Removes pods through the container runtime's own interface, so that no `crictl` is needed.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::{BufMut, Bytes, BytesMut};
use h2::client::SendRequest;
use prost::Message;
use tokio::net::UnixStream;

use crate::wait::within;

const CALL: Duration = Duration::from_secs(60);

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

/// Returns how many there were.
pub async fn remove_pods(socket: &str) -> Result<usize> {
    let stream = UnixStream::connect(socket)
        .await
        .with_context(|| format!("no container runtime answers at {socket}"))?;
    let (runtime, connection) = h2::client::handshake(stream).await?;
    tokio::spawn(connection);
    let sandboxes: Sandboxes = within(CALL, call(&runtime, "ListPodSandbox", &())).await?;
    for sandbox in &sandboxes.items {
        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            within(CALL, call::<()>(&runtime, method, sandbox))
                .await
                .with_context(|| format!("cannot remove the pod {}", sandbox.id))?;
        }
    }
    Ok(sandboxes.items.len())
}

/// One gRPC call. Each message has a five-byte prefix: a compression flag, and its length.
async fn call<T: Message + Default>(
    runtime: &SendRequest<Bytes>,
    method: &str,
    request: &impl Message,
) -> Result<T> {
    let mut framed = BytesMut::new();
    framed.put_u8(0);
    framed.put_u32(request.encoded_len().try_into()?);
    request.encode(&mut framed)?;
    let head = http::Request::post(format!("http://localhost/runtime.v1.RuntimeService/{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())?;
    let (response, mut sending) = runtime.clone().ready().await?.send_request(head, false)?;
    sending.send_data(framed.freeze(), true)?;

    let ((head, mut body), mut received) = (response.await?.into_parts(), Vec::new());
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        received.extend_from_slice(&chunk);
    }
    let trailers = body.trailers().await?.unwrap_or(head.headers);
    if trailers.get("grpc-status").is_none_or(|status| status != "0") {
        bail!(
            "{method}: {}",
            trailers
                .get("grpc-message")
                .and_then(|it| it.to_str().ok())
                .unwrap_or("no reason given")
        );
    }
    Ok(T::decode(received.get(5..).unwrap_or_default())?)
}

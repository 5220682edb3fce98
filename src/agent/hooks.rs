//! Answers the kubelet's calls of `preStop` hooks. A container gets its SIGTERM only after the answer.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::control::{Controller, Failures};
use crate::config::PRE_STOP_PORT;
use crate::util::wait::within;

pub struct Call {
    stream: TcpStream,
    request: Vec<u8>,
}

/// Never returns. Only root's calls reach `handle`.
pub async fn serve(address: IpAddr, handle: impl AsyncFn(Call) -> Result<()>) {
    let address = SocketAddr::new(address, PRE_STOP_PORT);
    let round = async || {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen at {address}"))?;
        let calls = stream::poll_fn(|context| listener.poll_accept(context).map(Some));
        let take = async |(stream, _)| {
            let outcome = async { handle(Call::read(stream).await?).await }.await;
            Failures::new("answer a preStop hook", Duration::ZERO).note(outcome);
            Ok(())
        };
        calls.try_for_each_concurrent(None, take).await?;
        Ok(None)
    };
    Controller::new("answer the preStop hooks").taking_at_most(Duration::MAX).run(round).await;
}

impl Call {
    async fn read(mut stream: TcpStream) -> Result<Self> {
        let caller = stream.peer_addr()?;
        let is_roots = |tcp: &procfs::net::TcpNetEntry| tcp.local_address == caller && tcp.uid == 0;
        ensure!(procfs::net::tcp()?.iter().any(is_roots), "the caller is not root");
        let mut request = vec![0; 4096];
        within(Duration::from_secs(2), stream.read(&mut request)).await?;
        Ok(Self { stream, request })
    }

    pub fn has_path(&self, path: &str) -> bool {
        self.request.starts_with(format!("GET {path}").as_bytes())
    }

    pub async fn answer(mut self) -> Result<()> {
        Ok(self.stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await?)
    }
}

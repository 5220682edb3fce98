//! Copies bytes both ways between two connections. An idle pair holds no buffer.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::pin::pin;
use std::time::Duration;

use futures::future;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long one side may go on after the other has ended.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK: usize = 64 << 10;

/// `awaits_answer` is told `true` when the client has sent something, and `false` when the server has.
pub async fn run(
    client: &TcpStream,
    server: &TcpStream,
    awaits_answer: impl Fn(bool),
) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let requests = pin!(pass(client, server, || awaits_answer(true)));
    let answers = pin!(pass(server, client, || awaits_answer(false)));
    let (ended, other) = future::select(requests, answers).await.factor_first();
    ended?;
    timeout(HALF_CLOSED_TIMEOUT, other).await?
}

async fn pass(from: &TcpStream, to: &TcpStream, has_read: impl Fn()) -> io::Result<()> {
    loop {
        // Unlike `readable`, this gives other connections their turn.
        future::poll_fn(|context| from.poll_read_ready(context)).await?;
        let mut chunk = Vec::with_capacity(CHUNK);
        match from.try_read_buf(&mut chunk) {
            Ok(0) => return SockRef::from(to).shutdown(Shutdown::Write),
            Ok(_) => {
                has_read();
                write_all(to, &chunk).await?;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}

async fn write_all(to: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let send = || SockRef::from(to).send(bytes);
        bytes = &bytes[to.async_io(Interest::WRITABLE, send).await?..];
    }
    Ok(())
}

//! Passes TCP through for one port.
//!
//! Linux gives a connection to the most specific listener. The server listens on the wildcard, so
//! whatever address the door binds is the door's, and is the server's again once it lets go.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::config::timing::HOLD;
use crate::util::error::Problems;

/// A server on this link answers sooner, unless its host is off.
const CONNECT: Duration = Duration::from_secs(2);
/// How long one side may go on after the other has ended.
const HALF_CLOSED: Duration = Duration::from_secs(60);
/// Each takes two of the unit's 65,536 files. More wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 15_000;
/// How long a listener that takes no new connections is kept for handshakes under way.
const DRAIN: Duration = Duration::from_secs(3);
/// The server name with which an API server dials itself.
const LOOPBACK_CLIENT: &[u8] = b"apiserver-loopback-client";

pub struct Proxy {
    /// Where the local server can always be reached.
    server: SocketAddr,
    /// `None` holds connections until there is somewhere to lead them.
    target: watch::Sender<Option<SocketAddr>>,
    /// Dropping the sender closes that listener.
    listeners: HashMap<IpAddr, oneshot::Sender<()>>,
    room: Arc<Semaphore>,
}

impl Proxy {
    pub fn new(server: SocketAddr) -> Self {
        Self {
            server,
            target: watch::Sender::new(Some(server)),
            listeners: HashMap::new(),
            room: Semaphore::new(MAX_CONNECTIONS).into(),
        }
    }

    /// Takes exactly `addresses`. Connections that it has led somewhere stay as they are.
    pub fn open(&mut self, addresses: &[IpAddr], target: Option<SocketAddr>) -> Result<()> {
        self.target.send_replace(target);
        self.listeners.retain(|address, _| addresses.contains(address));
        Problems(addresses.iter().filter_map(|&address| self.take(address).err()).collect())
            .finish()
    }

    /// Every listener holds a permit too, while it waits for a connection.
    pub fn is_idle(&self) -> bool {
        self.listeners.is_empty() && self.room.available_permits() == MAX_CONNECTIONS
    }

    fn take(&mut self, address: IpAddr) -> Result<()> {
        if self.listeners.contains_key(&address) {
            return Ok(());
        }
        let local = SocketAddr::new(address, self.server.port());
        let listener = match listen(local) {
            // Nobody can call an address that the host lacks, as it may lack all of IPv6.
            Err(error) if is_unavailable(&error) => return Ok(()),
            listener => listener.with_context(|| format!("cannot listen at {local}"))?,
        };
        let (close, closed) = oneshot::channel();
        tokio::spawn(serve(
            listener,
            closed,
            self.server,
            self.target.subscribe(),
            self.room.clone(),
        ));
        self.listeners.insert(address, close);
        Ok(())
    }
}

fn is_unavailable(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.set_nonblocking(true)?;
    // A client that lost power would otherwise hold its connection, and ours to the server, for ever.
    socket.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

async fn serve(
    listener: TcpListener,
    closed: oneshot::Receiver<()>,
    server: SocketAddr,
    target: watch::Receiver<Option<SocketAddr>>,
    room: Arc<Semaphore>,
) {
    let accept = async {
        while let Ok(permit) = room.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((client, _)) => {
                    let led = lead(client, server, target.clone());
                    tokio::spawn(async move { (led.await, permit).0 });
                }
                // Out of file descriptors, most likely: let some connections end.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    };
    let drain = async {
        let _ = closed.await;
        // Closing a listener resets the connections that it has not handed over yet. Tied to an
        // interface that does not exist, it finishes those, and new ones go to the server.
        let nowhere = NonZeroU32::new(i32::MAX.unsigned_abs());
        if SockRef::from(&listener).bind_device_by_index_v4(nowhere).is_ok() {
            sleep(DRAIN).await;
        }
    };
    tokio::select! { () = accept => {}, () = drain => {} }
}

async fn lead(
    mut client: TcpStream,
    server: SocketAddr,
    mut target: watch::Receiver<Option<SocketAddr>>,
) -> io::Result<()> {
    let mut destination = server;
    if !is_server_dialling_itself(&client).await?
        && let Ok(Ok(chosen)) = timeout(HOLD, target.wait_for(Option::is_some)).await
    {
        destination = chosen.unwrap_or(server);
    }
    let mut upstream = match timeout(CONNECT, TcpStream::connect(destination)).await {
        Ok(Ok(upstream)) => upstream,
        _ => TcpStream::connect(server).await?,
    };
    client.set_nodelay(true)?;
    upstream.set_nodelay(true)?;
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = upstream.split();
    let requests = pin!(pass(from_client, to_server));
    let answers = pin!(pass(from_server, to_client));
    let (ended, other) = future::select(requests, answers).await.factor_first();
    ended?;
    timeout(HALF_CLOSED, other).await?
}

async fn pass(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}

/// An API server becomes ready only by talking to itself on loopback, where the door may be.
async fn is_server_dialling_itself(client: &TcpStream) -> io::Result<bool> {
    if !client.local_addr()?.ip().is_loopback() {
        return Ok(false);
    }
    let mut hello = vec![0; 4096];
    let length = timeout(HOLD, client.peek(&mut hello)).await??;
    Ok(hello[..length].windows(LOOPBACK_CLIENT.len()).any(|window| window == LOOPBACK_CLIENT))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::config::{LOCAL, SELF_HOSTED, TEMPORARY};

    /// A server that answers each connection with its name.
    fn server(address: SocketAddr, name: &'static str) -> SocketAddr {
        let listener = listen(address).unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let _ = client.read(&mut [0; 64]).await;
                client.write_all(name.as_bytes()).await.unwrap();
            }
        });
        address
    }

    async fn call(port: u16, hello: &[u8]) -> String {
        let (mut client, mut answer) =
            (TcpStream::connect((LOCAL, port)).await.unwrap(), String::new());
        client.write_all(hello).await.unwrap();
        client.read_to_string(&mut answer).await.unwrap();
        answer
    }

    #[tokio::test]
    async fn a_held_connection_goes_where_the_door_leads_next_but_the_server_reaches_itself() {
        let own = server((SELF_HOSTED, 0).into(), "own");
        let copy = server((TEMPORARY, 0).into(), "copy");
        let mut door = Proxy::new(own);
        door.open(&[LOCAL], None).unwrap();
        let held = tokio::spawn(call(own.port(), b"hello"));
        assert_eq!(call(own.port(), b"..apiserver-loopback-client..").await, "own");
        assert!(!held.is_finished());
        door.open(&[LOCAL], Some(copy)).unwrap();
        assert_eq!(held.await.unwrap(), "copy");
    }

    #[tokio::test]
    async fn a_target_that_refuses_leaves_the_local_server_and_a_taken_port_is_reported() {
        let own = server((SELF_HOSTED, 0).into(), "own");
        let mut door = Proxy::new(own);
        door.open(&[LOCAL], Some((TEMPORARY, own.port()).into())).unwrap();
        assert_eq!(call(own.port(), b"hello").await, "own");
        assert!(!door.is_idle());

        let _squatter = std::net::TcpListener::bind((TEMPORARY, own.port())).unwrap();
        let error = door.open(&[LOCAL, TEMPORARY], None).unwrap_err().to_string();
        assert!(error.starts_with("cannot listen at 127.0.0.2"), "{error}");
    }

    #[tokio::test]
    async fn closing_loses_no_connection_that_was_waiting_to_be_accepted() {
        let own = server((SELF_HOSTED, 0).into(), "own");
        let mut door = Proxy::new(own);
        door.open(&[LOCAL], None).unwrap();
        // The runtime has one thread, so the door cannot have accepted this yet.
        let mut waiting = std::net::TcpStream::connect((LOCAL, own.port())).unwrap();
        io::Write::write_all(&mut waiting, b"hello").unwrap();
        door.open(&[], Some(own)).unwrap();
        let answer = tokio::task::spawn_blocking(|| io::read_to_string(waiting));
        assert_eq!(answer.await.unwrap().unwrap(), "own");
        let late = TcpStream::connect((LOCAL, own.port())).await;
        assert_eq!(late.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
}

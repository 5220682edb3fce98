//! The door: takes a port over from the local server, without either of them losing a connection.
//!
//! Linux gives a connection to the most specific listener. The server listens on the wildcard, so
//! whatever address the door binds is the door's, and is the server's again once it lets go.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

/// How long a connection waits for a server. Go gives up on a TLS handshake after ten seconds.
const HOLD: Duration = Duration::from_secs(8);
/// How long a listener that takes no new connections is kept for handshakes under way.
const DRAIN: Duration = Duration::from_secs(3);
/// The server name with which an API server dials itself.
const LOOPBACK_CLIENT: &[u8] = b"apiserver-loopback-client";

pub struct Door {
    /// Where the local server can always be reached.
    server: SocketAddr,
    /// `None` holds connections until there is somewhere to lead them.
    target: watch::Sender<Option<SocketAddr>>,
    /// Dropping the sender closes that listener.
    listeners: HashMap<IpAddr, oneshot::Sender<()>>,
}

impl Door {
    pub fn new(server: SocketAddr) -> Self {
        Self { server, target: watch::Sender::new(Some(server)), listeners: HashMap::new() }
    }

    /// Takes exactly `addresses`. One that cannot be bound yet is tried again at the next call.
    pub fn open(&mut self, addresses: &[IpAddr], target: Option<SocketAddr>) {
        self.target.send_replace(target);
        self.listeners.retain(|address, _| addresses.contains(address));
        for &address in addresses {
            if !self.listeners.contains_key(&address)
                && let Ok(listener) = listen(SocketAddr::new(address, self.server.port()))
            {
                let (close, closed) = oneshot::channel();
                tokio::spawn(serve(listener, closed, self.server, self.target.subscribe()));
                self.listeners.insert(address, close);
            }
        }
    }

    /// Connections that it has led somewhere stay as they are.
    pub fn close(&mut self) {
        self.open(&[], Some(self.server));
    }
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
) {
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(lead(client, server, target.clone()))),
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
    let mut upstream = match timeout(HOLD, TcpStream::connect(destination)).await? {
        Ok(upstream) => upstream,
        Err(_) => TcpStream::connect(server).await?,
    };
    client.set_nodelay(true)?;
    upstream.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut upstream).await.map(drop)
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
        let mut door = Door::new(own);
        door.open(&[LOCAL], None);
        let held = tokio::spawn(call(own.port(), b"hello"));
        assert_eq!(call(own.port(), b"..apiserver-loopback-client..").await, "own");
        assert!(!held.is_finished());
        door.open(&[LOCAL], Some(copy));
        assert_eq!(held.await.unwrap(), "copy");
    }

    #[tokio::test]
    async fn closing_loses_no_connection_that_was_waiting_to_be_accepted() {
        let own = server((SELF_HOSTED, 0).into(), "own");
        let mut door = Door::new(own);
        door.open(&[LOCAL], None);
        // The runtime has one thread, so the door cannot have accepted this yet.
        let mut waiting = std::net::TcpStream::connect((LOCAL, own.port())).unwrap();
        io::Write::write_all(&mut waiting, b"hello").unwrap();
        door.close();
        let answer = tokio::task::spawn_blocking(|| io::read_to_string(waiting));
        assert_eq!(answer.await.unwrap().unwrap(), "own");
        let late = TcpStream::connect((LOCAL, own.port())).await;
        assert_eq!(late.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
}

//! Passes TCP through for one port.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::listen::{self, Listener};
use super::pool::{self, Pool};
use super::relay;
use crate::config::timing::HOLD;
use crate::host::process::Process;
use crate::util::error::Problems;

/// A server on this link answers sooner, unless its host is off.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Each connection takes two of the unit's 65,536 file descriptors. More wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 15_000;
/// How long a listener that takes no new connections is kept for handshakes under way.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// The server name with which an API server dials itself.
const LOOPBACK_CLIENT: &[u8] = b"apiserver-loopback-client";

pub struct Proxy {
    /// Where the local server can always be reached.
    server: SocketAddr,
    course: watch::Sender<Course>,
    /// Set only on a worker.
    pool: Option<watch::Sender<Pool>>,
    /// Dropping the sender closes that listener.
    listeners: HashMap<IpAddr, oneshot::Sender<()>>,
    permits: Arc<Semaphore>,
}

#[derive(Clone, Copy)]
struct Course {
    /// `None` holds connections until there is somewhere to lead them.
    target: Option<SocketAddr>,
    spared: Option<Process>,
}

impl Proxy {
    pub fn new(server: SocketAddr) -> Self {
        Self {
            server,
            course: watch::Sender::new(Course { target: Some(server), spared: None }),
            pool: None,
            listeners: HashMap::new(),
            permits: Semaphore::new(MAX_CONNECTIONS).into(),
        }
    }

    /// Takes exactly `addresses`. Established connections stay as they are.
    pub fn open(&mut self, addresses: &[IpAddr], target: Option<SocketAddr>) -> Result<()> {
        self.course.send_modify(|course| course.target = target);
        self.listeners.retain(|address, _| addresses.contains(address));
        Problems(addresses.iter().filter_map(|&address| self.take(address).err()).collect())
            .finish()
    }

    pub fn spare(&self, process: Option<Process>) {
        self.course.send_modify(|course| course.spared = process);
    }

    /// Every open connection wakes when the pool is sent, so an unchanged pool is not.
    pub fn spread(&mut self, pool: Pool) {
        let known = self.pool.get_or_insert_default();
        if *known.borrow() != pool {
            known.send_replace(pool);
        }
    }

    /// Every listener holds a permit too, while it waits for a connection.
    pub fn is_idle(&self) -> bool {
        self.listeners.is_empty() && self.permits.available_permits() == MAX_CONNECTIONS
    }

    fn take(&mut self, address: IpAddr) -> Result<()> {
        if self.listeners.contains_key(&address) {
            return Ok(());
        }
        let local = SocketAddr::new(address, self.server.port());
        let listener = match Listener::new(local) {
            // Nobody can call an address that the host lacks, as it may lack all of IPv6.
            Err(error) if listen::is_unavailable(&error) => return Ok(()),
            listener => listener.with_context(|| format!("cannot listen at {local}"))?,
        };
        let (close, closed) = oneshot::channel();
        let server = self.server;
        let course = self.course.subscribe();
        let permits = self.permits.clone();
        match self.pool.clone() {
            Some(pool) => {
                let lead = move |client| pool::lead(client, pool.clone());
                tokio::spawn(serve(listener, closed, permits, lead))
            }
            None => {
                let lead = move |client| lead(client, server, course.clone());
                tokio::spawn(serve(listener, closed, permits, lead))
            }
        };
        self.listeners.insert(address, close);
        Ok(())
    }
}

async fn serve<F: Future<Output = io::Result<()>> + Send + 'static>(
    listener: Listener,
    closed: oneshot::Receiver<()>,
    permits: Arc<Semaphore>,
    lead: impl Fn(TcpStream) -> F,
) {
    let accept = async {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            match listener.accept().await {
                Ok(client) => {
                    let led = lead(client);
                    tokio::spawn(async move { (led.await, permit).0 });
                }
                // Out of file descriptors, most likely: let some connections end.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    };
    let drain = async {
        let _ = closed.await;
        if listener.withdraw().is_ok() {
            sleep(DRAIN_TIME).await;
        }
    };
    tokio::select! { () = accept => {}, () = drain => {} }
}

async fn lead(
    client: TcpStream,
    server: SocketAddr,
    mut course: watch::Receiver<Course>,
) -> io::Result<()> {
    let spared = course.borrow().spared;
    let caller = client.peer_addr()?;
    if caller.ip().is_loopback() && spared.is_some_and(|process| is_calling(process, caller)) {
        return Ok(());
    }
    let mut destination = server;
    if !is_server_dialling_itself(&client).await?
        && let Ok(Ok(chosen)) = timeout(HOLD, course.wait_for(|now| now.target.is_some())).await
    {
        destination = chosen.target.unwrap_or(server);
    }
    let upstream = match timeout(CONNECT_TIMEOUT, TcpStream::connect(destination)).await {
        Ok(Ok(upstream)) => upstream,
        _ => TcpStream::connect(server).await?,
    };
    relay::run(&client, &upstream, drop).await
}

fn is_calling(process: Process, from: SocketAddr) -> bool {
    process.sockets().any(|socket| socket.local_addr().is_ok_and(|at| at.as_socket() == Some(from)))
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

    /// A server that answers each connection with its name. Its port is kept free on all addresses, for the door.
    fn server(address: SocketAddr, name: &'static str) -> SocketAddr {
        let reserved = listen::sharing(([0; 4], address.port()).into()).unwrap();
        let port = reserved.local_addr().unwrap().as_socket().unwrap().port();
        let address = SocketAddr::new(address.ip(), port);
        let listener = listen::shared(address).unwrap();
        tokio::spawn(async move {
            let _reserved = reserved;
            while let Ok((mut client, _)) = listener.accept().await {
                let _ = client.read(&mut [0; 64]).await;
                client.write_all(name.as_bytes()).await.unwrap();
            }
        });
        address
    }

    async fn call(port: u16, hello: &[u8]) -> String {
        let mut client = TcpStream::connect((LOCAL, port)).await.unwrap();
        let mut answer = String::new();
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
    async fn the_door_takes_every_connection_from_a_server_on_its_very_address() {
        let copy = server((TEMPORARY, 0).into(), "copy");
        let earlier = server((LOCAL, 0).into(), "rival");
        let later = server((SELF_HOSTED, 0).into(), "own");
        let mut doors = [earlier, later].map(Proxy::new);
        doors.iter_mut().for_each(|door| door.open(&[LOCAL], Some(copy)).unwrap());
        server((LOCAL, later.port()).into(), "rival");
        for port in [earlier.port(), later.port()].repeat(20) {
            assert_eq!(call(port, b"hello").await, "copy");
        }
    }

    #[tokio::test]
    async fn a_process_that_is_spared_is_not_held() {
        let own = server((SELF_HOSTED, 0).into(), "own");
        let mut door = Proxy::new(own);
        door.spare(Process::of(std::process::id().try_into().unwrap()));
        door.open(&[LOCAL], None).unwrap();
        let mut client = TcpStream::connect((LOCAL, own.port())).await.unwrap();
        assert_eq!(timeout(HOLD / 2, client.read(&mut [0])).await.unwrap().unwrap(), 0);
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

//! The connections that API servers have to this host's member, seen from the member's side.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use nix::libc::{BPF_K, BPF_RET};
use socket2::{SockAddr, SockFilter, Socket};
use tokio::time::{sleep, timeout};

use crate::config::{ETCD_CLIENT_PORT, LOCAL};
use crate::host::process::Process;

const PORT: SocketAddr = SocketAddr::new(LOCAL, ETCD_CLIENT_PORT);
/// Time for the calls under way to be answered.
const DRAIN_TIME: Duration = Duration::from_millis(700);
/// Time for a member to tell its clients to go, once it has closed their listener.
const GOAWAY_TIME: Duration = Duration::from_millis(100);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

/// Ends the member's client connections. An API server would wait 40 s before it redials and finds the door.
pub fn cut(member: Process) {
    // A shutdown fails only if the connection has just ended.
    connections(member).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
}

/// Ends the connections that `client` has made to `port`, and so fails the calls that hang there.
pub fn cut_calls(client: Process, port: u16) {
    let made = client.sockets().filter(|it| ends(it).is_some_and(|(_, far)| far.port() == port));
    made.for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
}

/// Keeps new calls from a member that is about to stop.
///
/// etcd breaks off what it has begun, and the API server fails those requests. A call that
/// etcd has never read is sent again, to whichever member is there next.
pub async fn drain(member: Process) {
    // The kernel cuts each segment down to its header, so answers are still acknowledged.
    let headers_only = [SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 1)];
    connections(member).for_each(|socket| drop(socket.attach_filter(&headers_only)));
    sleep(DRAIN_TIME).await;
    tokio::spawn(timeout(SHUTDOWN_TIMEOUT, cut_during_shutdown(member)));
}

/// A member that stops closes one listener, tells its clients to go, and waits for their watches to
/// end. The clients of its other listener would hear nothing before it is killed.
async fn cut_during_shutdown(member: Process) {
    while member.is_running() {
        let listeners = member.sockets().filter(|socket| socket.is_listener().unwrap_or(false));
        let open: Vec<_> = listeners.filter_map(|socket| plain(socket.local_addr())).collect();
        let is_open = |near: SocketAddr| {
            open.iter()
                .any(|end| *end == near || (end.ip().is_unspecified() && end.port() == near.port()))
        };
        sleep(GOAWAY_TIME).await;
        let told = connections(member)
            .filter(|socket| ends(socket).is_some_and(|(near, _)| !is_open(near)));
        told.for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

/// etcd's JSON gateway calls its own loopback port. If the door had that port just then, the gateway
/// answers as another member until it dials again.
pub fn cut_gateway(member: Process) {
    cut_astray(member, PORT);
}

/// A connection that the member has yet to accept looks astray too, and is dialled again as well.
fn cut_astray(member: Process, port: SocketAddr) {
    let served: Vec<_> = member.sockets().filter_map(|socket| Some(ends(&socket)?.1)).collect();
    let is_astray = |(near, far)| far == port && !served.contains(&near);
    let astray = member.sockets().filter(|socket| ends(socket).is_some_and(is_astray));
    // Only the read side: if both have closed before Go looks, it takes the dial for unfinished and waits 20 s.
    astray.for_each(|socket| drop(socket.shutdown(Shutdown::Read)));
}

/// The member's client connections, including those of other hosts' API servers that a door has led here.
fn connections(member: Process) -> impl Iterator<Item = Socket> {
    let own: Vec<_> = member.sockets().filter_map(|socket| Some(ends(&socket)?.0)).collect();
    let is_client =
        move |(near, far): (SocketAddr, _)| near.port() == PORT.port() && !own.contains(&far);
    member.sockets().filter(move |socket| ends(socket).is_some_and(&is_client))
}

/// The local and the remote address.
fn ends(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    plain(socket.local_addr()).zip(plain(socket.peer_addr()))
}

fn plain(end: io::Result<SockAddr>) -> Option<SocketAddr> {
    end.ok()?.as_socket().map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_gateway_that_is_cut_while_it_dials_reads_the_end_but_stays_connected() {
        let listener = TcpListener::bind((LOCAL, 0)).unwrap();
        let port = listener.local_addr().unwrap();
        let [mut served, mut dialling] = [(); 2].map(|()| TcpStream::connect(port).unwrap());
        let mut accepted = listener.accept().unwrap().0;

        cut_astray(Process::of(std::process::id().cast_signed()).unwrap(), port);

        served.set_nonblocking(true).unwrap();
        assert_eq!(served.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        served.write_all(b"?").unwrap();
        assert_eq!(accepted.read(&mut [0]).unwrap(), 1);

        dialling.set_nonblocking(true).unwrap();
        assert_eq!(dialling.read(&mut [0]).unwrap(), 0);
        listener.accept().unwrap().0.shutdown(Shutdown::Both).unwrap();
        assert_eq!(dialling.peer_addr().unwrap(), port);
    }
}

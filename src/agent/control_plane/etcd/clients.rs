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
/// For the calls under way to be answered.
const DRAIN: Duration = Duration::from_millis(700);
/// For a member to tell its clients, once it has closed their listener.
const FAREWELL: Duration = Duration::from_millis(100);
const PARTING: Duration = Duration::from_secs(30);

/// An API server would wait on them for 40 s before it dials again, and so finds the door.
pub fn cut(member: Process) {
    // It can only fail because the connection has just ended.
    of(member).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
}

/// Keeps new calls from a member that is about to stop.
///
/// etcd breaks off what it has begun, and the API server fails those requests. A call that
/// etcd has never read is sent again, to whichever member is there next.
pub async fn drain(member: Process) {
    // The kernel cuts each segment down to its header, so answers are still acknowledged.
    let headers_only = [SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 1)];
    of(member).for_each(|socket| drop(socket.attach_filter(&headers_only)));
    sleep(DRAIN).await;
    tokio::spawn(timeout(PARTING, see_off(member)));
}

/// A member that stops closes one listener, tells its clients to go, and waits for their watches to
/// end. Those of its other listener would hear nothing before it is killed.
async fn see_off(member: Process) {
    while member.is_running() {
        let listeners = member.sockets().filter(|it| it.is_listener().is_ok_and(|it| it));
        let open: Vec<_> = listeners.filter_map(|it| plain(it.local_addr())).collect();
        let is_open = |near: SocketAddr| {
            open.iter()
                .any(|it| *it == near || (it.ip().is_unspecified() && it.port() == near.port()))
        };
        sleep(FAREWELL).await;
        let told = of(member).filter(|it| ends(it).is_some_and(|(near, _)| !is_open(near)));
        told.for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

/// etcd's JSON gateway calls its own loopback port. If the door had that port just then, the gateway
/// answers as another member until it dials again.
pub fn cut_gateway(member: Process) {
    let served: Vec<_> = member.sockets().filter_map(|it| ends(&it)).map(|(_, far)| far).collect();
    let is_astray = |(near, far)| far == PORT && !served.contains(&near);
    let astray = member.sockets().filter(|it| ends(it).is_some_and(is_astray));
    astray.for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
}

/// Another host's API server stays with this member once its door has led it here.
fn of(member: Process) -> impl Iterator<Item = Socket> {
    let own: Vec<_> = member.sockets().filter_map(|it| ends(&it)).map(|(near, _)| near).collect();
    let is_client =
        move |(near, far): (SocketAddr, _)| near.port() == PORT.port() && !own.contains(&far);
    member.sockets().filter(move |it| ends(it).is_some_and(&is_client))
}

/// The near one and the far one.
fn ends(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    plain(socket.local_addr()).zip(plain(socket.peer_addr()))
}

fn plain(end: io::Result<SockAddr>) -> Option<SocketAddr> {
    end.ok()?.as_socket().map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()))
}

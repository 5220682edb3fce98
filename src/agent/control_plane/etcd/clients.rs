//! The connections that this host's API server has to its member, seen from the member's side.

use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use nix::libc::{BPF_K, BPF_RET};
use socket2::{SockFilter, Socket};

use crate::config::{ETCD_CLIENT_PORT, LOCAL};
use crate::host::process::Process;

/// For the calls under way to be answered.
const DRAIN: Duration = Duration::from_millis(700);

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
    tokio::time::sleep(DRAIN).await;
}

fn of(member: Process) -> impl Iterator<Item = Socket> {
    let local = Some(SocketAddr::new(LOCAL, ETCD_CLIENT_PORT));
    member.sockets().filter(move |socket| {
        socket.peer_addr().is_ok() && socket.local_addr().is_ok_and(|it| it.as_socket() == local)
    })
}

//! Takes an address from the server that listens there, and gives it back.
//!
//! Linux gives a connection to the most specific listener. A server on the wildcard so loses
//! whatever address the door binds, and has it again once the door lets go.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use nix::libc::{BPF_K, BPF_RET, sock_filter, sock_fprog};
use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

/// Two sockets on one address. A server bound to that same address would share the connections, but a
/// filter gives them all to the second socket there, which is one of these two whoever bound first.
pub struct Listener([TcpListener; 2]);

impl Listener {
    pub fn new(address: SocketAddr) -> io::Result<Self> {
        let pair = [shared(address)?, shared(address)?];
        let mut second = sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: 1 };
        setsockopt(&pair[1], AttachReusePortCbpf, &sock_fprog { len: 1, filter: &raw mut second })?;
        Ok(Self(pair))
    }

    pub async fn accept(&self) -> io::Result<TcpStream> {
        let [first, second] = &self.0;
        Ok(tokio::select! { call = first.accept() => call, call = second.accept() => call }?.0)
    }

    /// Closing would reset the connections that are halfway in. Bound to an interface that does
    /// not exist, the listener finishes those, and new ones go to the server.
    pub fn withdraw(&self) -> io::Result<()> {
        let nowhere = NonZeroU32::new(i32::MAX.unsigned_abs());
        self.0.iter().try_for_each(|socket| SockRef::from(socket).bind_device_by_index_v4(nowhere))
    }
}

/// Takes the address, and answers no new connection. Unlike a refusal, that has clients send it again.
pub fn deaf(address: SocketAddr) -> io::Result<Socket> {
    let socket = sharing(address)?;
    socket.attach_filter(&[SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 0)])?;
    socket.listen(1)?;
    Ok(socket)
}

pub fn is_unavailable(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
}

pub fn shared(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = sharing(address)?;
    socket.set_nonblocking(true)?;
    // A client that lost power would otherwise hold its connection, and ours to the server, for ever.
    socket.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

pub(super) fn sharing(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

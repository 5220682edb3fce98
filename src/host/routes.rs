//! The kernel's routes.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use nix::libc::{RTMGRP_IPV4_ROUTE, RTMGRP_IPV6_ROUTE};
use nix::sys::socket::{
    AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, socket,
};
use rtnetlink::packet_route::route::{RouteMessage, RouteProtocol};
use rtnetlink::{Handle, RouteMessageBuilder};
use tokio::net::UdpSocket;
use tokio::sync::watch;

/// Changes come in bursts.
const SETTLING_TIME: Duration = Duration::from_millis(100);

/// The routes of both families that carry this mark.
pub async fn marked(netlink: &Handle, mark: RouteProtocol) -> Result<Vec<RouteMessage>> {
    let mut routes = Vec::new();
    for family in [
        RouteMessageBuilder::<Ipv4Addr>::new().build(),
        RouteMessageBuilder::<Ipv6Addr>::new().build(),
    ] {
        let all: Vec<RouteMessage> = netlink.route().get(family).execute().try_collect().await?;
        routes.extend(all.into_iter().filter(|route| route.header.protocol == mark));
    }
    Ok(routes)
}

/// Wakes its receiver after a change of any route, and so of any address.
pub fn changes() -> Result<watch::Receiver<()>> {
    let listen = || {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let kernel =
            socket(AddressFamily::Netlink, SockType::Datagram, flags, SockProtocol::NetlinkRoute)?;
        bind(
            kernel.as_raw_fd(),
            &NetlinkAddr::new(0, (RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_ROUTE).cast_unsigned()),
        )?;
        // Any datagram socket is read as this kind is.
        UdpSocket::from_std(kernel.into())
    };
    let kernel = listen().context("cannot watch the routes")?;
    let (changed, changes) = watch::channel(());
    tokio::spawn(async move {
        loop {
            // The only error is that there were too many changes to tell.
            let _ = kernel.recv(&mut [0]).await;
            tokio::time::sleep(SETTLING_TIME).await;
            while kernel.try_recv(&mut [0]).is_ok() {}
            changed.send_replace(());
        }
    });
    Ok(changes)
}

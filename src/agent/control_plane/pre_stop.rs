//! Answers the API server's `preStop` hook once its copy serves, so that no delay needs guessing.
//!
//! When the host shuts down there is no copy, and that hook and etcd's wait for the [`shutdown`].

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use futures::{TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::view::View;
use super::{Plane, shutdown};
use crate::agent::control::{self, Controller, Failures};
use crate::config::{Component, ETCD_PRE_STOP_PATH, PRE_STOP_PORT, SELF_HOSTED};
use crate::fallback::Health;
use crate::fallback::rule::Route;
use crate::host::power;
use crate::util::wait::within;

/// By this time after its hook, a server has had its SIGTERM, unless the kubelet no longer means to stop it.
const LEAVING_EXPIRY: Duration = Duration::from_secs(30);

pub async fn run(plane: &Plane<'_>) {
    let round = async || {
        let address = SocketAddr::new(SELF_HOSTED, PRE_STOP_PORT);
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen at {address}"))?;
        let calls = stream::poll_fn(|context| listener.poll_accept(context).map(Some));
        let serve = async |(call, _)| {
            Failures::new("answer a preStop hook", Duration::ZERO).note(answer(call, plane).await);
            Ok(())
        };
        calls.try_for_each_concurrent(None, serve).await?;
        Ok(None)
    };
    Controller::new("answer the preStop hooks").taking_at_most(Duration::MAX).run(round).await;
}

async fn answer(mut call: TcpStream, plane: &Plane<'_>) -> Result<()> {
    let caller = call.peer_addr()?;
    let is_roots = |tcp: &procfs::net::TcpNetEntry| tcp.local_address == caller && tcp.uid == 0;
    ensure!(procfs::net::tcp()?.iter().any(is_roots), "the caller is not root");
    let mut request = vec![0; 4096];
    within(Duration::from_secs(2), call.read(&mut request)).await?;

    let asked = Some(SystemTime::now());
    if power::is_about_to_shut_down().await {
        shutdown::step_aside(plane).await?;
    } else if !request.starts_with(format!("GET {ETCD_PRE_STOP_PATH}").as_bytes()) {
        control::update(&plane.view, |view| (view.leaving, view.last_pre_stop) = (asked, asked));
        plane.view.subscribe().wait_for(may_leave).await?;
    }
    let answered = call.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await;
    drop(call);
    tokio::time::sleep(LEAVING_EXPIRY).await;
    control::update(&plane.view, |view| {
        view.leaving = view.leaving.filter(|_| view.leaving != asked)
    });
    Ok(answered?)
}

/// Whether the failover loop has seen the hook, and leads clients elsewhere.
fn may_leave(view: &View) -> bool {
    let state = view.components.get(&Component::ApiServer);
    state.is_some_and(|api| match api.own {
        Health::Ready => false,
        Health::Absent => api.route != Route::SelfHosted,
        _ => matches!(api.route, Route::Copy | Route::Peer),
    })
}

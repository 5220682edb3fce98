//! Answers the API server's `preStop` hook once its copy serves, so that no delay needs guessing.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::Plane;
use super::view::View;
use crate::agent::control::{self, Controller};
use crate::config::{Component, PRE_STOP_PORT, SELF_HOSTED};
use crate::fallback::Health;
use crate::fallback::rule::Route;
use crate::util::error::describe;
use crate::util::wait::within;

/// By this time after its hook, a server has had its SIGTERM, unless the kubelet no longer means to stop it.
const LEAVING_EXPIRY: Duration = Duration::from_secs(30);

pub async fn run(plane: &Plane<'_>) {
    let round = async || {
        let address = SocketAddr::new(SELF_HOSTED, PRE_STOP_PORT);
        let listener = TcpListener::bind(address).await;
        serve(listener.with_context(|| format!("cannot listen at {address}"))?, &plane.view).await
    };
    Controller::new("answer the preStop hook").taking_at_most(Duration::MAX).run(round).await;
}

async fn serve<T>(listener: TcpListener, view: &watch::Sender<View>) -> Result<T> {
    loop {
        let Ok(accepted) = tokio::time::timeout(LEAVING_EXPIRY, listener.accept()).await else {
            control::update(view, |view| view.leaving = None);
            continue;
        };
        if let Err(error) = answer(accepted?.0, view).await {
            tracing::warn!("cannot answer a preStop hook: {}", describe(&error));
        }
    }
}

async fn answer(mut call: TcpStream, view: &watch::Sender<View>) -> Result<()> {
    let caller = call.peer_addr()?;
    let is_roots = |tcp: &procfs::net::TcpNetEntry| tcp.local_address == caller && tcp.uid == 0;
    ensure!(procfs::net::tcp()?.iter().any(is_roots), "the caller is not root");
    within(Duration::from_secs(2), call.read(&mut [0; 4096])).await?;

    let asked = Some(SystemTime::now());
    control::update(view, |view| (view.leaving, view.last_pre_stop) = (asked, asked));
    view.subscribe().wait_for(may_leave).await?;
    Ok(call.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await?)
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

//! Answers the API server's `preStop` hook once its copy serves, so that no delay needs guessing.
//!
//! When the host shuts down there is no copy, and that hook and etcd's wait for the [`shutdown`].

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::view::View;
use super::{Plane, shutdown};
use crate::agent::control;
use crate::agent::hooks::{self, Call};
use crate::config::{Component, ETCD_PRE_STOP_PATH, SELF_HOSTED};
use crate::fallback::Health;
use crate::fallback::rule::Route;
use crate::host::power;

/// By this time after its hook, a server has had its SIGTERM, unless the kubelet no longer means to stop it.
const LEAVING_EXPIRY: Duration = Duration::from_secs(30);

pub async fn run(plane: &Plane<'_>) {
    hooks::serve(SELF_HOSTED, async |call| answer(call, plane).await).await;
}

async fn answer(call: Call, plane: &Plane<'_>) -> Result<()> {
    let asked = Some(SystemTime::now());
    if power::is_about_to_shut_down().await {
        shutdown::step_aside(plane).await?;
    } else if !call.has_path(ETCD_PRE_STOP_PATH) {
        control::update(&plane.view, |view| (view.leaving, view.last_pre_stop) = (asked, asked));
        plane.view.subscribe().wait_for(may_leave).await?;
    }
    let answered = call.answer().await;
    tokio::time::sleep(LEAVING_EXPIRY).await;
    control::update(&plane.view, |view| {
        view.leaving = view.leaving.filter(|_| view.leaving != asked)
    });
    answered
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

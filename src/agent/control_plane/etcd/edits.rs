//! Restarts etcd after an edit of its static pod, which the kubelet does not do for a pod with a fixed uid.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;

use crate::agent::control::Controller;
use crate::agent::control_plane::Plane;
use crate::config::flags::ETCD;
use crate::config::timing::PROBE_INTERVAL;
use crate::etcd;
use crate::fallback::crash;
use crate::host::process::Process;
use crate::host::{containers, static_pod};
use crate::k8s::pod::main_container_mut;
use crate::util::wait::off_thread;

/// An editor's scratch file can make the kubelet end the pod itself, this long after at most.
const EDIT_WINDOW: Duration = Duration::from_secs(10);

/// By then the kubelet's calls about the mirror pod have timed out by themselves.
const NEW_POD_WINDOW: Duration = Duration::from_secs(60);

pub async fn run(plane: &Plane<'_>) {
    let path = etcd::pod::manifest_path(&plane.agent.host);
    let mut running = as_running(plane, &path).await;
    let mut handled = None;
    let mut edited: Option<Instant> = None;
    let round = async || -> Result<_> {
        let written = modified(&path);
        if written.is_some() && written != handled {
            let pod = static_pod::read(&path)?;
            if let Some(before) = running.as_mut().filter(|before| before.spec != pod.spec) {
                if before.metadata.uid.is_none() {
                    before.metadata.uid = super::running_uid(plane).await;
                }
                tracing::info!("{} has changed", path.display());
                static_pod::take_effect(&path, before, &pod).await?;
                edited = Some(Instant::now());
            }
            (running, handled) = (Some(pod), written);
        }
        let uid = running.as_ref().and_then(|pod| pod.metadata.uid.as_ref());
        if let Some(uid) = uid.filter(|_| edited.is_some_and(|at| at.elapsed() < EDIT_WINDOW)) {
            start_again_if_ended(uid).await?;
        }
        if let Some(uid) = uid.filter(|_| edited.is_some_and(|at| at.elapsed() < NEW_POD_WINDOW)) {
            free_kubelet_if_stuck(plane, uid).await?;
        }
        Ok(Some(PROBE_INTERVAL / 2))
    };
    Controller::new("follow the edits of etcd's pod").run(round).await;
}

/// A container that has failed by itself is left in place, as the proof looks for it.
async fn start_again_if_ended(pod: &str) -> Result<()> {
    match containers::last_run(pod, ETCD).await? {
        Some(run) if !crash::gave_up_at_once(&run) => containers::end_back_off(pod).await,
        _ => Ok(()),
    }
}

/// A kubelet starts a new pod only after its calls about the mirror pod, which hang while there is no etcd.
async fn free_kubelet_if_stuck(plane: &Plane<'_>, pod: &str) -> Result<()> {
    let has_no_etcd = !plane.view.borrow().borrows_etcd && super::process(plane).await.is_none();
    if has_no_etcd && containers::last_run(pod, ETCD).await?.is_none() {
        let kubelet = off_thread(|| Ok(Process::daemon("kubelet"))).await?;
        kubelet.into_iter().for_each(|it| super::clients::cut_calls(it, plane.settings.port));
    }
    Ok(())
}

/// The pod as etcd runs it. If the file was edited while no agent ran, the flags come from the process.
async fn as_running(plane: &Plane<'_>, path: &Path) -> Option<Pod> {
    let process = super::process(plane).await.filter(|etcd| modified(path) > etcd.started());
    let mut pod = static_pod::read(path).ok()?;
    let main = main_container_mut(pod.spec.as_mut()?, ETCD)?;
    if let Some(words) = process.map(Process::arguments)
        && !main.command.iter().chain(&main.args).flatten().eq(&words)
    {
        main.command = Some(words);
    }
    Some(pod)
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|file| file.modified()).ok()
}

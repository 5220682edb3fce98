//! The processes of the control plane on this host, as the container runtime knows them.
//!
//! Any user can give a process any name, and reading all of /proc is slow on a small host.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use tokio::sync::Mutex;

use super::cri::{Container, Cri, Run};
use super::kubelet;
use super::process::Process;
use crate::config::KUBE_SYSTEM;
use crate::util::wait::within;

/// A kubelet mirrors static pods into the API, where anyone who reads pods would see a Secret
/// that we wrote into a variable. It cannot mirror into this namespace, which does not exist.
pub const UNMIRRORED: &str = "bootkube-unmirrored";

/// How long a list of containers is cached.
pub const CACHE_TTL: Duration = Duration::from_millis(80);
const LIST_TIMEOUT: Duration = Duration::from_secs(3);
/// Given longer, etcd would wait seven seconds for its watches, and serve nobody meanwhile.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// A kubelet lists containers once a second, and acts on what has changed.
const KUBELET_REACTION_TIME: Duration = Duration::from_secs(2);
/// For this long after a container has started or ended, a kubelet may be about to act on its pod.
const KUBELET_BUSY_TIME: Duration = Duration::from_secs(10);
const NAME: &str = "container.name";
const POD_UID: &str = "pod.uid";

#[derive(Default)]
pub struct Containers(Mutex<ContainerCache>);

#[derive(Default)]
struct ContainerCache {
    runtime: Option<Cri>,
    listed: Option<Instant>,
    /// Keyed by container id.
    running: HashMap<String, (Container, Process)>,
    starting: Vec<Container>,
}

impl Containers {
    /// The processes on the host's network whose container or program has that name.
    pub async fn named(&self, name: &str) -> Result<Vec<Process>> {
        self.in_pods(name, |_| true).await
    }

    /// Like [`Self::named`], but only in the pods whose name `is_wanted`.
    pub async fn in_pods(
        &self,
        name: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<Process>> {
        let mut cache = self.0.lock().await;
        if cache.listed.is_none_or(|at| at.elapsed() > CACHE_TTL) {
            within(LIST_TIMEOUT, cache.refresh()).await.context("cannot list the containers")?;
        }
        let matching = cache.running.values().filter(|(container, process)| {
            is_wanted(container.label("pod.name"))
                && (container.label(NAME) == name || process.is(name))
                && process.is_running()
                && process.is_on_host_network()
        });
        Ok(matching.map(|&(_, process)| process).collect())
    }

    /// How many of the wanted pods run such a process, or are about to start a container of that name.
    pub async fn count_pods(&self, name: &str, is_wanted: impl Fn(&str) -> bool) -> Result<usize> {
        let processes = self.in_pods(name, &is_wanted).await?;
        let cache = self.0.lock().await;
        let running = cache.running.values().filter(|(_, process)| processes.contains(process));
        let named = cache.starting.iter().filter(|container| container.label(NAME) == name);
        let starting = named.filter(|container| is_wanted(container.label("pod.name")));
        let all = running.map(|(container, _)| container).chain(starting);
        Ok(all.map(|container| container.label(POD_UID)).collect::<HashSet<_>>().len())
    }

    /// The uid of the pod of a process that [`Self::named`] gave.
    pub async fn pod_of(&self, process: Process) -> Option<String> {
        let cache = self.0.lock().await;
        let (container, _) = cache.running.values().find(|(_, found)| *found == process)?;
        Some(container.label(POD_UID).to_owned())
    }
}

/// The latest finished run of a container, in the pod with that uid.
pub async fn last_run(pod: &str, name: &str) -> Result<Option<Run>> {
    let is_wanted = |found: &Container| {
        found.label(POD_UID) == pod && found.has_exited() && found.label(NAME) == name
    };
    Ok(runs(is_wanted).await?.into_iter().max_by_key(Run::finished))
}

/// All runs, finished or not, in the pods of that name.
pub async fn runs_in(pod: &str) -> Result<Vec<Run>> {
    runs(|container| container.label("pod.name") == pod).await
}

async fn runs(is_wanted: impl Fn(&Container) -> bool) -> Result<Vec<Run>> {
    let (runtime, containers) = list(is_wanted).await?;
    let runs = try_join_all(containers.iter().map(|container| runtime.run_of(container))).await?;
    Ok(runs.into_iter().flatten().collect())
}

/// Has the kubelet restart a pod's containers at once.
pub async fn restart(pod: &str) -> Result<()> {
    remove(pod, |_| true).await
}

/// Like [`restart`], for the pods of that name.
pub async fn restart_named(pod: &str) -> Result<()> {
    let (_, containers) = list(|container| container.label("pod.name") == pod).await?;
    let uids: HashSet<_> = containers.iter().map(|container| container.label(POD_UID)).collect();
    try_join_all(uids.into_iter().map(restart)).await.map(drop)
}

/// Like [`restart`], for the pods with a running container whose name and process are wanted. Returns their names.
pub async fn restart_where(is_wanted: impl Fn(&str, Process) -> bool) -> Result<Vec<String>> {
    let (runtime, containers) = list(Container::is_running).await?;
    let pids = try_join_all(containers.iter().map(|container| runtime.pid(container))).await?;
    let wanted = containers.iter().zip(pids).filter(|(container, pid)| {
        pid.and_then(Process::of).is_some_and(|process| is_wanted(container.label(NAME), process))
    });
    let pods: HashMap<_, _> =
        wanted.map(|(each, _)| (each.label(POD_UID), each.label("pod.name").to_owned())).collect();
    try_join_all(pods.keys().copied().map(restart)).await?;
    Ok(pods.into_values().collect())
}

/// Like [`restart`], for a spec that has just been written. A busy kubelet may still hold the old spec,
/// and would start that at its next sync.
pub async fn restart_as_written(pod: &str) -> Result<()> {
    let runs = runs(|container| container.label(POD_UID) == pod).await?;
    if is_busy(runs.iter().map(|run| run.started().max(run.finished())).max()) {
        tokio::time::sleep(KUBELET_REACTION_TIME).await;
    }
    restart(pod).await
}

/// A pod with no container is about to get one.
fn is_busy(last_change: Option<SystemTime>) -> bool {
    last_change.is_none_or(|at| SystemTime::now() < at + KUBELET_BUSY_TIME)
}

/// Removes exited containers: a kubelet backs off only from one that the runtime still lists.
pub async fn end_back_off(pod: &str) -> Result<()> {
    remove(pod, Container::has_exited).await
}

async fn remove(pod: &str, is_wanted: impl Fn(&Container) -> bool) -> Result<()> {
    let (runtime, containers) = list(|each| each.label(POD_UID) == pod && is_wanted(each)).await?;
    try_join_all(containers.iter().map(|each| runtime.remove_container(each, STOP_TIMEOUT)))
        .await?;
    // A kubelet that was backing off, or never saw the containers run, sleeps on for a minute or more.
    // Stopping the sandbox wakes it.
    if !containers.is_empty() && stays_empty(&runtime, pod).await? {
        try_join_all(containers.iter().map(|container| runtime.stop_sandbox_of(container))).await?;
    }
    Ok(())
}

async fn stays_empty(runtime: &Cri, pod: &str) -> Result<bool> {
    let began = Instant::now();
    while !runtime.containers().await?.iter().any(|container| container.label(POD_UID) == pod) {
        if began.elapsed() > KUBELET_REACTION_TIME {
            return Ok(true);
        }
        tokio::time::sleep(CACHE_TTL).await;
    }
    Ok(false)
}

async fn list(is_wanted: impl Fn(&Container) -> bool) -> Result<(Cri, Vec<Container>)> {
    let runtime = Cri::connect(&kubelet::runtime_socket()).await?;
    let mut containers = runtime.containers().await?;
    containers.retain(is_wanted);
    Ok((runtime, containers))
}

impl ContainerCache {
    async fn refresh(&mut self) -> Result<()> {
        // A failure drops the connection, so a restarted runtime is dialled again.
        let runtime = match self.runtime.take() {
            Some(runtime) => runtime,
            None => Cri::connect(&kubelet::runtime_socket()).await?,
        };
        let mut containers = runtime.containers().await?;
        containers.retain(|each| [KUBE_SYSTEM, UNMIRRORED].contains(&each.label("pod.namespace")));
        self.starting = containers.extract_if(.., |each| each.is_about_to_start()).collect();
        containers.retain(Container::is_running);
        self.running.retain(|id, _| containers.iter().any(|container| container.id == *id));
        for container in containers {
            if !self.running.contains_key(&container.id)
                && let Some(process) = runtime.pid(&container).await?.and_then(Process::of)
            {
                self.running.insert(container.id.clone(), (container, process));
            }
        }
        self.runtime = Some(runtime);
        self.listed = Some(Instant::now());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_that_has_long_been_still_is_restarted_at_once() {
        let ago = |seconds| Some(SystemTime::now() - Duration::from_secs(seconds));
        assert_eq!([None, ago(4), ago(60)].map(is_busy), [true, true, false]);
    }
}

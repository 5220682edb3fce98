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

/// Callers that ask within this time share one answer.
pub const FRESH: Duration = Duration::from_millis(80);
const PATIENCE: Duration = Duration::from_secs(3);
/// etcd would wait seven seconds for its watches, and serve nobody meanwhile.
const GRACE: Duration = Duration::from_secs(1);
/// A kubelet lists containers once a second, and acts on what has changed.
const NOTICE: Duration = Duration::from_secs(2);
/// For this long after a container has started or ended, a kubelet may be about to act on its pod.
const BUSY: Duration = Duration::from_secs(10);
const NAME: &str = "container.name";
const POD: &str = "pod.uid";

#[derive(Default)]
pub struct Containers(Mutex<ContainerCache>);

#[derive(Default)]
struct ContainerCache {
    runtime: Option<Cri>,
    listed: Option<Instant>,
    /// By the container's id.
    running: HashMap<String, (Container, Process)>,
    starting: Vec<Container>,
}

impl Containers {
    /// Those on the host's network whose container or program has that name.
    pub async fn named(&self, name: &str) -> Result<Vec<Process>> {
        self.in_pods(name, |_| true).await
    }

    /// The same, of the pods whose name is wanted.
    pub async fn in_pods(
        &self,
        name: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<Process>> {
        let mut known = self.0.lock().await;
        if known.listed.is_none_or(|at| at.elapsed() > FRESH) {
            within(PATIENCE, known.refresh()).await.context("cannot list the containers")?;
        }
        let all = known.running.values().filter(|(it, _)| is_wanted(it.label("pod.name")));
        let named = all.filter(|(it, process)| it.label(NAME) == name || process.is(name));
        let processes = named.map(|&(_, process)| process);
        Ok(processes.filter(|it| it.is_running() && it.is_on_host_network()).collect())
    }

    /// How many of the wanted pods run such a process, or are about to start a container of that name.
    pub async fn count_pods(&self, name: &str, is_wanted: impl Fn(&str) -> bool) -> Result<usize> {
        let processes = self.in_pods(name, &is_wanted).await?;
        let known = self.0.lock().await;
        let running = known.running.values().filter(|(_, it)| processes.contains(it));
        let is_named = |it: &&Container| it.label(NAME) == name && is_wanted(it.label("pod.name"));
        let all = running.map(|(it, _)| it).chain(known.starting.iter().filter(is_named));
        Ok(all.map(|it| it.label(POD)).collect::<HashSet<_>>().len())
    }

    /// The uid of the pod of a process that [`Self::named`] gave.
    pub async fn pod_of(&self, process: Process) -> Option<String> {
        let known = self.0.lock().await;
        let (container, _) = known.running.values().find(|(_, it)| *it == process)?;
        Some(container.label(POD).to_owned())
    }
}

/// The run that ended last, of a container of the pod with that uid.
pub async fn last_run(pod: &str, container: &str) -> Result<Option<Run>> {
    let is_it =
        |it: &Container| it.label(POD) == pod && it.has_exited() && it.label(NAME) == container;
    Ok(runs(is_it).await?.into_iter().max_by_key(Run::finished))
}

/// Those that have ended and those that go on, in the pods of that name.
pub async fn runs_in(pod: &str) -> Result<Vec<Run>> {
    runs(|it| it.label("pod.name") == pod).await
}

async fn runs(is_wanted: impl Fn(&Container) -> bool) -> Result<Vec<Run>> {
    let (runtime, containers) = list(is_wanted).await?;
    let runs = try_join_all(containers.iter().map(|it| runtime.run_of(it))).await?;
    Ok(runs.into_iter().flatten().collect())
}

/// Has the kubelet start a pod's containers anew, and at once.
pub async fn restart(pod: &str) -> Result<()> {
    remove(pod, |_| true).await
}

/// The same, for a spec that has just been written. A busy kubelet has taken the old one in hand
/// already, and would start that at its next look.
pub async fn restart_as_written(pod: &str) -> Result<()> {
    let runs = runs(|it| it.label(POD) == pod).await?;
    if is_busy(runs.iter().map(|run| run.started().max(run.finished())).max()) {
        tokio::time::sleep(NOTICE).await;
    }
    restart(pod).await
}

/// A pod with no container is about to get one.
fn is_busy(last_change: Option<SystemTime>) -> bool {
    last_change.is_none_or(|at| SystemTime::now() < at + BUSY)
}

/// A kubelet backs off only from a container of which the runtime has a trace.
pub async fn end_back_off(pod: &str) -> Result<()> {
    remove(pod, Container::has_exited).await
}

async fn remove(pod: &str, is_wanted: impl Fn(&Container) -> bool) -> Result<()> {
    let (runtime, containers) = list(|it| it.label(POD) == pod && is_wanted(it)).await?;
    try_join_all(containers.iter().map(|it| runtime.remove_container(it, GRACE))).await?;
    // A kubelet that was backing off, or never saw them run, sleeps on for a minute or more. The
    // end of the sandbox wakes it.
    if !containers.is_empty() && stays_empty(&runtime, pod).await? {
        try_join_all(containers.iter().map(|it| runtime.stop_sandbox_of(it))).await?;
    }
    Ok(())
}

async fn stays_empty(runtime: &Cri, pod: &str) -> Result<bool> {
    let began = Instant::now();
    while !runtime.containers().await?.iter().any(|it| it.label(POD) == pod) {
        if began.elapsed() > NOTICE {
            return Ok(true);
        }
        tokio::time::sleep(FRESH).await;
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
        // After a failure there is none, so a runtime that was restarted is dialled again.
        let runtime = match self.runtime.take() {
            Some(runtime) => runtime,
            None => Cri::connect(&kubelet::runtime_socket()).await?,
        };
        let mut containers = runtime.containers().await?;
        containers.retain(|it| [KUBE_SYSTEM, UNMIRRORED].contains(&it.label("pod.namespace")));
        self.starting = containers.extract_if(.., |it| it.is_about_to_start()).collect();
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

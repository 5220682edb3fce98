//! The processes of the control plane on this host, as the container runtime knows them.
//!
//! Any user can give a process any name, and reading all of /proc is slow on a small host.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::Mutex;

use super::cri::{Container, Cri};
use super::kubelet;
use super::process::Process;
use crate::config::KUBE_SYSTEM;
use crate::util::wait::within;

/// A kubelet mirrors static pods into the API, where anyone who reads pods would see a Secret
/// that we wrote into a variable. It cannot mirror into this namespace, which does not exist.
pub const UNMIRRORED: &str = "bootkube-unmirrored";

/// Callers that ask within this time share one answer.
const FRESH: Duration = Duration::from_millis(80);
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Containers(Mutex<Known>);

#[derive(Default)]
struct Known {
    runtime: Option<Cri>,
    listed: Option<Instant>,
    /// By the container's id: its name, and its first process.
    running: HashMap<String, (String, Process)>,
}

impl Containers {
    /// Those on the host's network whose container or program has that name.
    pub async fn named(&self, name: &str) -> Result<Vec<Process>> {
        let mut known = self.0.lock().await;
        if known.listed.is_none_or(|at| at.elapsed() > FRESH) {
            within(PATIENCE, known.refresh()).await.context("cannot list the containers")?;
        }
        let named = known.running.values().filter(|(it, process)| it == name || process.is(name));
        let processes = named.map(|&(_, process)| process);
        Ok(processes.filter(|it| it.is_running() && it.is_on_host_network()).collect())
    }
}

impl Known {
    async fn refresh(&mut self) -> Result<()> {
        // After a failure there is none, so a runtime that was restarted is dialled again.
        let runtime = match self.runtime.take() {
            Some(runtime) => runtime,
            None => Cri::connect(&kubelet::runtime_socket()).await?,
        };
        let mut containers = runtime.running_containers().await?;
        containers.retain(|it| [KUBE_SYSTEM, UNMIRRORED].contains(&label(it, "pod.namespace")));
        self.running.retain(|id, _| containers.iter().any(|container| container.id == *id));
        for container in containers {
            if !self.running.contains_key(&container.id)
                && let Some(process) = runtime.pid(&container).await?.and_then(Process::of)
            {
                let name = label(&container, "container.name").to_owned();
                self.running.insert(container.id, (name, process));
            }
        }
        self.runtime = Some(runtime);
        self.listed = Some(Instant::now());
        Ok(())
    }
}

fn label<'a>(container: &'a Container, key: &str) -> &'a str {
    container.labels.get(&format!("io.kubernetes.{key}")).map_or("", String::as_str)
}

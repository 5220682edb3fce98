//! The handler for the kubelet and the other programs of a node: its Node must be as ready as before, and the pods that ran must run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Goal;
use super::attempt::{Handler, Writes};
use super::fetch;
use super::unit::{self, CONTAINERD, KUBELET};
use crate::agent::Agent;
use crate::config::programs::{HostProgram, ProgramRelease};
use crate::fallback::proof::NotProved;
use crate::host::prepare::programs;
use crate::host::systemd;
use crate::host::{LocalHost, kubelet};
use crate::k8s::{node, pod, pods};
use crate::pki::table;
use crate::revision::parts::Part;
use crate::util::error::describe;
use crate::util::files::{self, PRIVATE};
use crate::util::layout::{asset, host::kubeconfig};
use crate::util::wait::{off_thread, within};
use crate::util::yaml;

const API_CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A kubelet that has just started has not judged its pods yet.
const MIN_PASSING_TIME: Duration = Duration::from_secs(5);

pub struct Kubelet<'a> {
    pub agent: &'a Agent,
    pub as_kubelet: Client,
}

#[derive(Serialize, Deserialize)]
pub struct KubeletBefore {
    was_ready: bool,
    ready_pods: BTreeSet<String>,
    exits: i32,
    #[serde(default)]
    renews_tokens: bool,
    /// A newer kubelet may write these in a form that stops the older one.
    state_files: Option<BTreeMap<PathBuf, ByteString>>,
    /// The releases that replace programs.
    #[serde(default)]
    releases: Vec<ProgramRelease>,
    /// Set if containerd is among them.
    #[serde(default)]
    runtime_exits: Option<i32>,
}

impl Handler for Kubelet<'_> {
    type Before = KubeletBefore;
    const NAME: &'static str = "the kubelet";

    fn min_passing_time(_: &Self::Before) -> Duration {
        MIN_PASSING_TIME
    }

    fn reads(part: Part) -> bool {
        part.is_of_kubelet()
    }

    async fn complete(&self, goal: &Goal, writes: &mut Writes) -> Result<()> {
        if !due(goal)?.is_empty() {
            writes.insert(programs::ON_TRIAL.into(), Some(ByteString(Vec::new())));
        }
        if goal.kubelet.is_some() {
            let environment =
                kubelet::environment_with(&programs::home(HostProgram::Kubelet).join("kubelet"))?;
            writes.insert(kubelet::ENVIRONMENT.into(), Some(ByteString(environment.into())));
        }
        if let Some(server) = &goal.server {
            let config = kubelet::kubeconfig_with(server)?;
            writes.insert(kubeconfig(table::KUBELET).into(), Some(ByteString(config.into())));
        }
        goal.rekey.add_for_kubelet(&self.agent.host, &self.as_kubelet, writes).await
    }

    async fn stage(&self, goal: &Goal, _: &Writes) -> Result<KubeletBefore, NotProved> {
        let releases = due(goal)?;
        if !releases.iter().all(programs::is_fetched) {
            fetch::fetch(goal.kubelet.as_ref(), &goal.revision.supply, &releases).await?;
        }
        let (node, pods) = within(API_CALL_TIMEOUT, self.listed()).await?;
        let config = goal.parts.get(asset::KUBELET_CONFIG).map(|file| yaml::parse::<Value>(file));
        let max_pods = config.transpose()?.and_then(|config| config["maxPods"].as_u64());
        // The kubelet would end the pods over the limit, and going back would not restore them.
        if let Some(max_pods) = max_pods.filter(|&max| max > 0 && pods.len() as u64 > max) {
            let cause = format!("maxPods is {max_pods}, and it runs {} pods", pods.len());
            return Err(NotProved::Failed(cause));
        }
        let lasts = |pod: &&Pod| {
            pod.spec.iter().any(|spec| spec.restart_policy.as_deref() == Some("Always"))
        };
        let ready = pods.iter().filter(lasts).filter(|pod| pod::is_ready(pod));
        let (mut host, replacing) =
            (LocalHost::load()?.context("this host was reset")?, releases.clone());
        off_thread(move || {
            replacing.iter().try_for_each(|release| programs::set_aside(&mut host, release))
        })
        .await?;
        let has_runtime = releases.iter().any(|release| release.program == HostProgram::Containerd);
        Ok(KubeletBefore {
            runtime_exits: if has_runtime { Some(CONTAINERD.exits().await?) } else { None },
            releases,
            was_ready: node::is_ready(&node),
            ready_pods: ready.filter_map(ResourceExt::uid).collect(),
            exits: KUBELET.exits().await?,
            renews_tokens: goal.rekey.restarts_kubelet(),
            state_files: goal.kubelet.as_ref().map(|_| state_files()).transpose()?,
        })
    }

    async fn restart(&self, before: &KubeletBefore, since: SystemTime) -> Result<()> {
        let is_on_trial = Path::new(programs::ON_TRIAL).exists();
        let releases = before.releases.clone();
        let place = move |release: &ProgramRelease| {
            if is_on_trial {
                programs::switch(release)
            } else {
                programs::put_back(release.program)
            }
        };
        off_thread(move || releases.iter().try_for_each(place)).await?;
        if let Some(saved) = before.state_files.as_ref().filter(|_| !is_on_trial) {
            off_thread(|| systemd::stop(systemd::KUBELET)).await?;
            for path in state_files()?.keys().filter(|path| !saved.contains_key(*path)) {
                files::remove(path)?;
            }
            for (path, content) in saved {
                files::write(path, &content.0, PRIVATE)?;
            }
        }
        // A program that has started meanwhile may still be the one of before.
        let since = if before.releases.is_empty() { since } else { SystemTime::now() };
        if before.runtime_exits.is_some() {
            CONTAINERD.restart_if_older(since).await?;
        }
        KUBELET.restart_if_older(since).await
    }

    async fn prove(&self, before: &KubeletBefore, since: SystemTime) -> Result<(), NotProved> {
        let pending = |not_proved: String| Err(NotProved::Pending(not_proved));
        if let Some(exits) = before.runtime_exits {
            unit::prove_runtime(exits, since).await?;
        }
        let started = KUBELET.prove(before.exits, since).await?;
        let leases = Api::<Lease>::namespaced(self.as_kubelet.clone(), "kube-node-lease");
        let ask =
            async { anyhow::Ok((leases.get_opt(self.agent.name()).await?, self.listed().await?)) };
        let (lease, (node, pods)) = within(API_CALL_TIMEOUT, ask).await.map_err(|error| {
            // On a control-plane host it may be this very kubelet that keeps the API away.
            let not_proved = if self.agent.host.control_plane.is_some() {
                NotProved::Pending
            } else {
                NotProved::Inconclusive
            };
            not_proved(format!("the API does not answer: {}", describe(&error)))
        })?;
        if lease.and_then(|lease| Some(SystemTime::from(lease.spec?.renew_time?.0))) < Some(started)
        {
            return pending("the kubelet has not reported".into());
        }
        if before.was_ready && !node::is_ready(&node) {
            return pending("its Node is not ready".into());
        }
        let ran = |pod: &&Pod| pod.uid().is_some_and(|uid| before.ready_pods.contains(&uid));
        for pod in pods.iter().filter(ran).filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            if !pod::is_ready(pod) {
                return pending(format!("the pod {} is not ready", pod.name_any()));
            }
            if before.renews_tokens
                && !kubelet::has_token_since(&pod.uid().unwrap_or_default(), since)
            {
                return pending(format!("the pod {} has no new token", pod.name_any()));
            }
        }
        Ok(())
    }

    async fn finish(&self, before: &KubeletBefore, is_kept: bool) -> Result<()> {
        if before.releases.is_empty() {
            return Ok(());
        }
        let kept = if is_kept { before.releases.clone() } else { Vec::new() };
        off_thread(move || programs::keep(&kept).and_then(|()| programs::discard())).await
    }
}

fn due(goal: &Goal) -> Result<Vec<ProgramRelease>> {
    fetch::due(goal.kubelet.as_ref(), &goal.revision.supply)
}

impl Kubelet<'_> {
    /// This host's Node, and its pods that have not ended.
    async fn listed(&self) -> Result<(Node, Vec<Pod>)> {
        let client = &self.as_kubelet;
        let name = self.agent.name();
        let pods = pods::unended_on_node(client, name).await?;
        Ok((Api::all(client.clone()).get(name).await?, pods))
    }
}

fn state_files() -> Result<BTreeMap<PathBuf, ByteString>> {
    let paths = fs::read_dir(Path::new(kubelet::ROOT))?.flatten().map(|entry| entry.path());
    let paths = paths.filter(|path| path.to_string_lossy().ends_with("_state"));
    paths.map(|path| Ok((path.clone(), ByteString(files::read(path)?)))).collect()
}

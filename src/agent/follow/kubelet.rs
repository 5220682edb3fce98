//! The handler for the kubelet: its Node must be as ready as before, and the pods that ran must run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Goal;
use super::attempt::{Handler, Writes};
use crate::agent::Agent;
use crate::fallback::proof::NotProved;
use crate::host::prepare::next_kubelet;
use crate::host::process::Process;
use crate::host::systemd::{self, KUBELET};
use crate::host::{LocalHost, kubelet};
use crate::k8s::{node, pod};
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
        if goal.kubelet.is_some() {
            let environment = kubelet::environment_with(next_kubelet::PATH.as_ref())?;
            writes.insert(kubelet::ENVIRONMENT.into(), Some(ByteString(environment.into())));
        }
        if let Some(server) = &goal.server {
            let config = kubelet::kubeconfig_with(server)?;
            writes.insert(kubeconfig(table::KUBELET).into(), Some(ByteString(config.into())));
        }
        goal.rekey.add_for_kubelet(&self.agent.host, &self.as_kubelet, writes).await
    }

    async fn stage(&self, goal: &Goal, _: &Writes) -> Result<KubeletBefore, NotProved> {
        if let Some(release) = &goal.kubelet
            && !next_kubelet::is(&release.version).await
        {
            next_kubelet::fetch(release).await?;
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
        Ok(KubeletBefore {
            was_ready: node::is_ready(&node),
            ready_pods: ready.filter_map(ResourceExt::uid).collect(),
            exits: exits().await?,
            renews_tokens: goal.rekey.restarts_kubelet(),
            state_files: goal.kubelet.as_ref().map(|_| state_files()).transpose()?,
        })
    }

    async fn restart(&self, before: &KubeletBefore, since: SystemTime) -> Result<()> {
        let is_on_trial = files::read(kubelet::ENVIRONMENT)?
            == kubelet::environment_with(next_kubelet::PATH.as_ref())?.into_bytes();
        if let Some(saved) = before.state_files.as_ref().filter(|_| !is_on_trial) {
            off_thread(|| systemd::stop(KUBELET)).await?;
            for path in state_files()?.keys().filter(|path| !saved.contains_key(*path)) {
                files::remove(path)?;
            }
            for (path, content) in saved {
                files::write(path, &content.0, PRIVATE)?;
            }
        }
        if started().await? < Some(since) {
            off_thread(|| systemd::reload().and_then(|()| systemd::start_anew(KUBELET))).await?;
        }
        Ok(())
    }

    async fn prove(&self, before: &KubeletBefore, since: SystemTime) -> Result<(), NotProved> {
        let pending = |not_proved: String| Err(NotProved::Pending(not_proved));
        let exits = exits().await?;
        let started = started().await?;
        if keeps_exiting(before.exits, exits, started.and_then(|at| at.elapsed().ok())) {
            let last_line = off_thread(|| Ok(systemd::last_lines(KUBELET).pop())).await?;
            let last_line = last_line.unwrap_or_default();
            let cause = format!("the kubelet keeps exiting; last line: {last_line}");
            return Err(NotProved::Failed(cause));
        }
        let Some(started) = started.filter(|&started| started >= since) else {
            return pending("the kubelet has not started".into());
        };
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
        match before.state_files {
            Some(_) if is_kept => {
                next_kubelet::keep(LocalHost::load()?.context("this host was reset")?).await
            }
            Some(_) => next_kubelet::discard(),
            None => Ok(()),
        }
    }
}

impl Kubelet<'_> {
    /// This host's Node, and its pods that have not ended.
    async fn listed(&self) -> Result<(Node, Vec<Pod>)> {
        let client = &self.as_kubelet;
        let name = self.agent.name();
        let here = format!("spec.nodeName={name},status.phase!=Succeeded,status.phase!=Failed");
        let pods = Api::all(client.clone()).list(&ListParams::default().fields(&here)).await?;
        Ok((Api::all(client.clone()).get(name).await?, pods.items))
    }
}

/// A restart that coincides with systemd's own does not reset the count, so only a young kubelet is blamed.
fn keeps_exiting(exits_before: i32, exits: i32, age: Option<Duration>) -> bool {
    exits > 1 && exits != exits_before && age < Some(MIN_PASSING_TIME)
}

async fn exits() -> Result<i32> {
    off_thread(|| systemd::number(KUBELET, "NRestarts")).await
}

async fn started() -> Result<Option<SystemTime>> {
    let pid = off_thread(|| systemd::number(KUBELET, "MainPID")).await?;
    Ok(Process::of(pid).and_then(Process::started))
}

fn state_files() -> Result<BTreeMap<PathBuf, ByteString>> {
    let paths = fs::read_dir(Path::new(kubelet::ROOT))?.flatten().map(|entry| entry.path());
    let paths = paths.filter(|path| path.to_string_lossy().ends_with("_state"));
    paths.map(|path| Ok((path.clone(), ByteString(files::read(path)?)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelet_that_was_put_back_is_not_blamed_for_the_exits_of_the_one_before() {
        let [young, old] = [1, 9].map(|seconds| Some(Duration::from_secs(seconds)));
        assert!(keeps_exiting(0, 2, None) && keeps_exiting(0, 2, young));
        assert!(!keeps_exiting(0, 2, old));
        assert!(!keeps_exiting(2, 2, young) && !keeps_exiting(2, 1, young));
    }
}

//! Waits for a DaemonSet or a Deployment to roll out, on the nodes that are alive.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet, Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Failed;
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::report::Mode;
use crate::k8s::manifest::Manifest;
use crate::k8s::{MANAGER, Namespaced, gone, node, pod, pods};
use crate::ops::status::Overview;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// A program with no probe is ready until it has crashed.
const STEADY: Duration = Duration::from_secs(3);
/// A controller's trial begins once its copy has gone. A spec that cannot be kept is let pass after this.
const TRIAL: Duration = Duration::from_secs(45);

pub struct Workload {
    is_daemon_set: bool,
    namespace: String,
    pub name: String,
}

/// Its pods on the nodes that are alive.
#[derive(Default)]
struct Pods {
    wanted: usize,
    /// Those of its latest template. A newer controller may hash the same one differently.
    hashes: BTreeSet<String>,
    /// A DaemonSet's pod with this number has that template, whatever its hash.
    generation: Option<String>,
    new: Vec<Pod>,
    old: Vec<Pod>,
    /// A dead node counts as unavailable, and so stops the DaemonSet's controller.
    is_blocked: bool,
}

impl Workload {
    pub fn of(manifest: &Manifest) -> Option<Self> {
        let is_rolled = manifest.group() == "apps"
            && ["DaemonSet", "Deployment"].contains(&manifest.kind())
            && manifest.text("/spec/updateStrategy/type") != Some("OnDelete");
        is_rolled.then(|| Self {
            is_daemon_set: manifest.kind() == "DaemonSet",
            namespace: manifest.namespace().into(),
            name: manifest.name().into(),
        })
    }

    pub fn daemon_set(name: &str) -> Self {
        Self { is_daemon_set: true, namespace: KUBE_SYSTEM.into(), name: name.into() }
    }

    pub fn deployment(name: &str) -> Self {
        Self { is_daemon_set: false, ..Self::daemon_set(name) }
    }

    pub fn component(&self) -> Option<Component> {
        let is_ours = self.is_daemon_set && self.namespace == KUBE_SYSTEM;
        Component::ALL.into_iter().find(|it| is_ours && it.name() == self.name)
    }

    /// Whether all of its pods are ready. If not, its rollout says nothing about a change.
    pub async fn is_well(&self, client: &Client) -> Result<bool> {
        let Pods { wanted, new, old, .. } = self.pods(client).await?;
        Ok(new.iter().chain(&old).filter(|it| pod::is_ready(it)).count() >= wanted)
    }

    /// The nodes that run it.
    pub async fn nodes(&self, client: &Client) -> Result<Vec<String>> {
        let Pods { new, old, .. } = self.pods(client).await?;
        Ok(new.iter().chain(&old).filter_map(pods::node).map(String::from).collect())
    }

    /// Merges `patch` into it, and awaits the rollout.
    pub async fn roll(&self, client: &Client, patch: Value, timeout: Span) -> Result<()> {
        let name = &self.name;
        let patch = &Patch::Strategic(patch);
        let how = &PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let write = async || {
            Ok(match self.is_daemon_set {
                true => self.api::<DaemonSet>(client).patch(name, how, patch).await.map(drop),
                false => self.api::<Deployment>(client).patch(name, how, patch).await.map(drop),
            }?)
        };
        Deadline::after(timeout).until(name, write).await?;
        self.await_rollout(client, timeout).await
    }

    /// `timeout` is for each pod.
    pub async fn await_rollout(&self, client: &Client, timeout: Span) -> Result<()> {
        let mut most = 0;
        loop {
            let mut well_since = None;
            let check = async || self.advance(client, &mut most, &mut well_since).await;
            if Deadline::after(timeout).gently(&self.name, check).await?? {
                return Ok(());
            }
        }
    }

    /// An error while nothing has moved. Otherwise how it went: to the end, or one pod further.
    async fn advance(
        &self,
        client: &Client,
        most: &mut usize,
        well_since: &mut Option<Instant>,
    ) -> Result<Result<bool>> {
        let since = well_since.take().unwrap_or_else(Instant::now);
        let Pods { wanted, hashes, new, old, is_blocked, .. } = self.pods(client).await?;
        let name = &self.name;
        let failed =
            |on: String| Ok(Err(Failed(format!("{name} did not become healthy on {on}")).into()));
        if let Some(failure) = new.iter().find_map(lasting_failure) {
            return failed(failure);
        }
        let hosts = match self.component() {
            Some(_) => Overview::of(client).await?.hosts,
            None => Vec::new(),
        };
        let reports = hosts.iter().filter(|it| it.host.reachable).flat_map(|host| {
            let own = host.report.components.iter().filter(|it| it.name.name() == name);
            own.map(|it| (&host.host.node, it))
        });
        if let Some((node, it)) =
            reports.clone().find(|(_, it)| it.barred.as_ref().is_some_and(|it| hashes.contains(it)))
        {
            return failed(format!("{node}: {}", it.cause.as_deref().unwrap_or_default()));
        }
        let ready = new.iter().filter(|it| pod::is_ready(it)).count();
        if ready > std::mem::replace(most, ready.max(*most)) {
            return Ok(Ok(false));
        }
        let progress = format!("{ready} of {wanted} pods are replaced");
        let all_ready = ready + old.iter().filter(|it| pod::is_ready(it)).count() >= wanted;
        ensure!(ready >= wanted || (is_blocked && all_ready), progress);
        if let Some((node, _)) =
            reports.clone().find(|(_, it)| matches!(it.mode, Mode::Temporary | Mode::Down))
        {
            bail!("its temporary copy still runs on {node}");
        }
        *well_since = Some(since);
        ensure!(since.elapsed() >= STEADY, "it has only just become healthy");
        if let Some(next) = old.first().filter(|_| ready < wanted) {
            *well_since = None;
            gone(self.api::<Pod>(client).delete(&next.name_any(), &DeleteParams::default()).await)?;
            bail!(progress);
        }
        let is_kept = reports
            .into_iter()
            .all(|(_, it)| it.kept.as_ref().is_none_or(|kept| hashes.contains(kept)));
        ensure!(is_kept || since.elapsed() >= TRIAL, "it is on trial");
        Ok(Ok(true))
    }

    async fn pods(&self, client: &Client) -> Result<Pods> {
        let mut dead = node::all(client).await?;
        dead.retain(|it| !node::is_alive(it));
        let (mut found, selector, label) = match self.is_daemon_set {
            true => self.of_daemon_set(client, &dead).await?,
            false => self.of_deployment(client).await?,
        };
        let dead: BTreeSet<_> = dead.iter().map(ResourceExt::name_any).collect();
        let mut all = self.list::<Pod>(client, &selector).await?;
        all.retain(|it| {
            it.labels().contains_key(label) && pods::node(it).is_none_or(|it| !dead.contains(it))
        });
        let hash = |pod: &Pod| pod.labels()[label].clone();
        let is_of_generation = |pod: &&Pod| {
            found.generation.is_some()
                && pod.labels().get("pod-template-generation") == found.generation.as_ref()
        };
        found.hashes.extend(all.iter().filter(is_of_generation).map(hash));
        (found.new, found.old) = all.into_iter().partition(|it| found.hashes.contains(&hash(it)));
        Ok(found)
    }

    async fn of_daemon_set(
        &self,
        client: &Client,
        dead: &[Node],
    ) -> Result<(Pods, LabelSelector, &'static str)> {
        const HASH: &str = "controller-revision-hash";
        const GENERATION: &str = "deprecated.daemonset.template.generation";
        let DaemonSet { metadata, spec, status } = self.api(client).get(&self.name).await?;
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        ensure!(status.observed_generation >= metadata.generation, "no controller has acted on it");
        let revisions = self.list::<ControllerRevision>(client, &spec.selector).await?;
        let latest = revisions.iter().max_by_key(|it| it.revision);
        let hash =
            latest.and_then(|it| it.labels().get(HASH)).context("it has no revision")?.clone();
        let wants = spec.template.spec.and_then(|it| it.node_selector).unwrap_or_default();
        let is_wanted =
            |node: &&Node| wants.iter().all(|(key, it)| node.labels().get(key) == Some(it));
        let off = dead.iter().filter(is_wanted).count();
        let wanted = usize::try_from(status.desired_number_scheduled)?.saturating_sub(off);
        let generation = metadata.annotations.and_then(|mut it| it.remove(GENERATION));
        let pods = Pods {
            wanted,
            hashes: [hash].into(),
            generation,
            is_blocked: off > 0,
            ..Pods::default()
        };
        Ok((pods, spec.selector, HASH))
    }

    async fn of_deployment(&self, client: &Client) -> Result<(Pods, LabelSelector, &'static str)> {
        const HASH: &str = "pod-template-hash";
        const NUMBER: &str = "deployment.kubernetes.io/revision";
        let Deployment { metadata, spec, status } = self.api(client).get(&self.name).await?;
        let spec = spec.unwrap_or_default();
        let observed = status.and_then(|it| it.observed_generation);
        ensure!(observed >= metadata.generation, "no controller has acted on it");
        let sets = self.list::<ReplicaSet>(client, &spec.selector).await?;
        let latest = sets.iter().max_by_key(|it| it.annotations().get(NUMBER)?.parse::<u64>().ok());
        let hash =
            latest.and_then(|it| it.labels().get(HASH)).context("it has no ReplicaSet")?.clone();
        let wanted = usize::try_from(spec.replicas.unwrap_or(1))?;
        Ok((Pods { wanted, hashes: [hash].into(), ..Pods::default() }, spec.selector, HASH))
    }

    async fn list<K: Namespaced + Clone + Debug + DeserializeOwned>(
        &self,
        client: &Client,
        selector: &LabelSelector,
    ) -> Result<Vec<K>> {
        let its_own = ListParams::default().labels_from(&Selector::try_from(selector.clone())?);
        Ok(self.api(client).list(&its_own).await?.items)
    }

    fn api<K: Namespaced>(&self, client: &Client) -> Api<K> {
        Api::namespaced(client.clone(), &self.namespace)
    }
}

fn lasting_failure(pod: &Pod) -> Option<String> {
    (pods::keeps_failing(pod) && pod.metadata.deletion_timestamp.is_none()).then_some(())?;
    Some(format!("{}: {}", pods::node(pod)?, pods::failure(pod)?))
}

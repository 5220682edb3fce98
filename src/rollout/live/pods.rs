//! The pods of a workload on the nodes that are alive, and the wait for them to be replaced.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{
    ControllerRevision, DaemonSet, Deployment, ReplicaSet, StatefulSet,
};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{DeleteParams, ListParams};
use kube::core::Selector;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::cluster::record::{self, Role};
use crate::fallback::report::{ComponentReport, Mode};
use crate::k8s::{gone, node, pod, pods};
use crate::rollout::workload::{Expectation, Kind, Workload};
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::{Deadline, Failed};

/// A container with no probe counts as ready until it crashes.
const MIN_HEALTHY_TIME: Duration = Duration::from_secs(3);
/// A controller's proof begins once its copy has stopped. After this long, an unkept spec is accepted.
const PROOF_WAIT: Duration = Duration::from_secs(45);
/// With the kubelet's back-off, this is over a minute.
const FIRST_CRASHES: i32 = 3;

#[derive(Default)]
pub struct Pods {
    wanted: usize,
    /// The hashes of the latest template. A newer controller may hash the same template differently.
    hashes: BTreeSet<String>,
    /// A DaemonSet's pod of this generation has the latest template, whatever its hash.
    generation: Option<String>,
    new: Vec<Pod>,
    old: Vec<Pod>,
    /// A dead node counts as unavailable, and so stops the DaemonSet's controller.
    is_blocked: bool,
    /// Its pods are replaced only once somebody acts, as with the strategy `OnDelete`.
    is_manual: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Patience {
    #[default]
    Usual,
    /// For a chart's workload that is new, or was not well. It may crash a few times while what it needs
    /// comes up, and may lack room for all pods but one.
    FirstStart,
}

/// How far a wait has come.
#[derive(Default)]
struct PodsWatch {
    patience: Patience,
    most_ready: usize,
    well_since: Option<Instant>,
}

#[derive(PartialEq)]
enum PodsProgress {
    OnePodFurther,
    Whole,
}

/// `timeout` bounds the wait for each pod.
pub async fn await_rollout(
    client: &Client,
    workload: &Workload,
    expected: Expectation<'_>,
    timeout: Span,
) -> Result<()> {
    PodsWatch::default().run(client, workload, expected, timeout).await
}

/// Waits for the workloads of a release, side by side.
pub async fn await_all(
    client: &Client,
    workloads: &[(Workload, Patience)],
    timeout: Span,
) -> Result<()> {
    let one = async |&(ref workload, patience): &(Workload, Patience)| {
        let may_wait_for_room = patience == Patience::FirstStart;
        let expected = Expectation { may_wait_for_room, left_out: &BTreeSet::new() };
        PodsWatch { patience, ..PodsWatch::default() }
            .run(client, workload, expected, timeout)
            .await
    };
    try_join_all(workloads.iter().map(one)).await.map(drop)
}

impl PodsWatch {
    async fn run(
        mut self,
        client: &Client,
        workload: &Workload,
        expected: Expectation<'_>,
        timeout: Span,
    ) -> Result<()> {
        loop {
            let look = async || self.look(client, workload, expected).await;
            if Deadline::after(timeout).gently(&workload.name, look).await? == PodsProgress::Whole {
                return Ok(());
            }
        }
    }

    /// Fails for as long as nothing has moved.
    async fn look(
        &mut self,
        client: &Client,
        workload: &Workload,
        expected: Expectation<'_>,
    ) -> Result<PodsProgress> {
        let well_since = self.well_since.take().unwrap_or_else(Instant::now);
        let found = Pods::of(client, workload, expected.left_out).await?;
        let Pods { wanted, hashes, new, old, is_blocked, is_manual, .. } = &found;
        if *is_manual {
            return Ok(PodsProgress::Whole);
        }
        let reports = reports(client, workload).await?;
        let barred = reports
            .iter()
            .find(|(_, report)| report.barred.as_ref().is_some_and(|hash| hashes.contains(hash)));
        let barred = barred.map(|(node, report)| {
            format!("{node}: {}", report.cause.as_deref().unwrap_or_default())
        });
        if let Some(failure) =
            new.iter().find_map(|pod| self.patience.lasting_failure(pod)).or(barred)
        {
            bail!(Failed(format!("{} did not become healthy on {failure}", workload.name)));
        }

        if self.patience == Patience::FirstStart && *wanted > 0 && !new.iter().any(pod::is_ready) {
            let why = new.iter().find_map(pods::failure).map(|why| format!(": {why}"));
            bail!("none of its pods is ready{}", why.unwrap_or_default());
        }

        let counts = |pod: &&Pod| {
            pod::is_ready(pod) || (expected.may_wait_for_room && is_unschedulable(pod))
        };
        let ready = new.iter().filter(counts).count();
        if ready > self.most_ready {
            self.most_ready = ready;
            return Ok(PodsProgress::OnePodFurther);
        }
        let awaited =
            new.iter().chain(old).filter(|pod| !counts(pod)).filter_map(pods::node).take(5);
        let nodes = join(awaited.collect::<BTreeSet<_>>(), ", ");
        let on_hosts =
            if nodes.is_empty() { nodes } else { format!("; it is not ready on {nodes}") };
        let progress = format!("{ready} of {wanted} pods are replaced{on_hosts}");
        ensure!(ready >= *wanted || (*is_blocked && found.are_all_ready()), progress);
        if let Some((node, _)) =
            reports.iter().find(|(_, report)| matches!(report.mode, Mode::Temporary | Mode::Down))
        {
            bail!("its temporary copy still runs on {node}");
        }
        self.well_since = Some(well_since);
        ensure!(well_since.elapsed() >= MIN_HEALTHY_TIME, "it has only just become healthy");
        if let Some(next) = old.first().filter(|_| ready < *wanted) {
            self.well_since = None;
            let pods = api::<Pod>(client, workload);
            gone(pods.delete(&next.name_any(), &DeleteParams::default()).await)?;
            bail!(progress);
        }
        let is_old = |hash: &String| !hashes.contains(hash);
        match reports.iter().find(|(_, report)| report.kept.as_ref().is_some_and(is_old)) {
            Some((node, _)) if well_since.elapsed() < PROOF_WAIT => {
                bail!("it is on trial on {node}")
            }
            _ => Ok(PodsProgress::Whole),
        }
    }
}

/// Each live agent's report on the workload, by host. Empty unless the workload is a component.
async fn reports(client: &Client, workload: &Workload) -> Result<Vec<(String, ComponentReport)>> {
    let Some(component) = workload.component() else { return Ok(Vec::new()) };
    let (mut hosts, now) = record::all(client).await?;
    hosts.retain(|host| host.role() == Some(Role::ControlPlane) && host.is_alive(now));
    let report = |host: record::Host| {
        let name = host.name_any();
        let mut reports = host.status?.report?.components.into_iter();
        Some((name, reports.find(|report| report.name == component)?))
    };
    Ok(hosts.into_iter().filter_map(report).collect())
}

impl Pods {
    pub async fn of(
        client: &Client,
        workload: &Workload,
        left_out: &BTreeSet<String>,
    ) -> Result<Self> {
        let mut dead = node::all(client).await?;
        dead.retain(|node| !node::is_alive(node) || left_out.contains(&node.name_any()));
        let (mut found, selector, label) = match workload.kind {
            Kind::DaemonSet => Self::of_daemon_set(client, workload, &dead).await?,
            Kind::Deployment => Self::of_deployment(client, workload).await?,
            Kind::StatefulSet => Self::of_stateful_set(client, workload).await?,
        };
        let dead: BTreeSet<_> = dead.iter().map(ResourceExt::name_any).collect();
        let (mut all, on_dead): (Vec<_>, Vec<_>) =
            (list::<Pod>(client, workload, &selector).await?.into_iter())
                .partition(|pod| pods::node(pod).is_none_or(|node| !dead.contains(node)));
        // A Deployment keeps the pods that a node's shutdown has ended, beside their successors.
        let is_replaced = |pod: &Pod| workload.kind == Kind::Deployment && pod::has_ended(pod);
        all.retain(|pod| pod.labels().contains_key(label) && !is_replaced(pod));
        let hash = |pod: &Pod| pod.labels().get(label).cloned().unwrap_or_default();
        if workload.kind == Kind::Deployment {
            // A node that is left out may take a new pod, and never start it.
            let is_stuck = |pod: &&Pod| pods::node(pod).is_some_and(|node| left_out.contains(node));
            let stuck =
                on_dead.iter().filter(is_stuck).filter(|pod| found.hashes.contains(&hash(pod)));
            found.wanted = found.wanted.saturating_sub(stuck.count());
        }
        let is_of_generation = |pod: &&Pod| {
            found.generation.is_some()
                && pod.labels().get("pod-template-generation") == found.generation.as_ref()
        };
        found.hashes.extend(all.iter().filter(is_of_generation).map(hash));
        (found.new, found.old) = all.into_iter().partition(|pod| found.hashes.contains(&hash(pod)));
        Ok(found)
    }

    pub fn are_all_ready(&self) -> bool {
        self.new.iter().chain(&self.old).filter(|pod| pod::is_ready(pod)).count() >= self.wanted
    }

    pub fn nodes(&self) -> impl Iterator<Item = String> {
        self.new.iter().chain(&self.old).filter_map(pods::node).map(String::from)
    }

    async fn of_daemon_set(
        client: &Client,
        workload: &Workload,
        dead: &[Node],
    ) -> Result<(Self, LabelSelector, &'static str)> {
        const HASH: &str = "controller-revision-hash";
        const GENERATION: &str = "deprecated.daemonset.template.generation";
        let DaemonSet { metadata, spec, status } =
            api(client, workload).get(&workload.name).await?;
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        ensure!(status.observed_generation >= metadata.generation, "no controller has acted on it");
        let revisions = list::<ControllerRevision>(client, workload, &spec.selector).await?;
        let latest = revisions.iter().max_by_key(|revision| revision.revision);
        let hash =
            latest.and_then(|latest| latest.labels().get(HASH)).context("it has no revision")?;
        let wants = spec.template.spec.and_then(|pod| pod.node_selector).unwrap_or_default();
        let is_wanted =
            |node: &&Node| wants.iter().all(|(key, value)| node.labels().get(key) == Some(value));
        let off = dead.iter().filter(is_wanted).count();
        let pods = Self {
            wanted: usize::try_from(status.desired_number_scheduled)?.saturating_sub(off),
            hashes: [hash.clone()].into(),
            generation: metadata
                .annotations
                .and_then(|mut annotations| annotations.remove(GENERATION)),
            is_blocked: off > 0,
            is_manual: spec.update_strategy.and_then(|strategy| strategy.type_).as_deref()
                == Some("OnDelete"),
            ..Self::default()
        };
        Ok((pods, spec.selector, HASH))
    }

    async fn of_deployment(
        client: &Client,
        workload: &Workload,
    ) -> Result<(Self, LabelSelector, &'static str)> {
        const HASH: &str = "pod-template-hash";
        const NUMBER: &str = "deployment.kubernetes.io/revision";
        let Deployment { metadata, spec, status } =
            api(client, workload).get(&workload.name).await?;
        let spec = spec.unwrap_or_default();
        let observed = status.and_then(|status| status.observed_generation);
        ensure!(observed >= metadata.generation, "no controller has acted on it");
        let sets = list::<ReplicaSet>(client, workload, &spec.selector).await?;
        let latest =
            sets.iter().max_by_key(|set| set.annotations().get(NUMBER)?.parse::<u64>().ok());
        let hash =
            latest.and_then(|latest| latest.labels().get(HASH)).context("it has no ReplicaSet")?;
        let wanted = usize::try_from(spec.replicas.unwrap_or(1))?;
        let (hashes, is_manual) = ([hash.clone()].into(), spec.paused == Some(true));
        Ok((Self { wanted, hashes, is_manual, ..Self::default() }, spec.selector, HASH))
    }

    async fn of_stateful_set(
        client: &Client,
        workload: &Workload,
    ) -> Result<(Self, LabelSelector, &'static str)> {
        let StatefulSet { metadata, spec, status } =
            api(client, workload).get(&workload.name).await?;
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        ensure!(status.observed_generation >= metadata.generation, "no controller has acted on it");
        let strategy = spec.update_strategy.unwrap_or_default();
        let partition = strategy.rolling_update.and_then(|rolling| rolling.partition);
        let pods = Self {
            wanted: usize::try_from(spec.replicas.unwrap_or(1))?,
            hashes: status.update_revision.into_iter().collect(),
            is_manual: strategy.type_.as_deref() == Some("OnDelete") || partition > Some(0),
            ..Self::default()
        };
        Ok((pods, spec.selector, "controller-revision-hash"))
    }
}

async fn list<K>(client: &Client, workload: &Workload, selector: &LabelSelector) -> Result<Vec<K>>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + DeserializeOwned,
{
    let its_own = ListParams::default().labels_from(&Selector::try_from(selector.clone())?);
    Ok(api(client, workload).list(&its_own).await?.items)
}

fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
    client: &Client,
    workload: &Workload,
) -> Api<K> {
    Api::namespaced(client.clone(), &workload.namespace)
}

fn is_unschedulable(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
}

impl Patience {
    fn lasting_failure(self, pod: &Pod) -> Option<String> {
        let is_early = self == Self::FirstStart
            && pods::containers(pod)
                .all(|it| it.restart_count <= FIRST_CRASHES && !pods::lacks_image(it));
        if is_early || !pods::keeps_failing(pod) || pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        Some(format!("{}: {}", pods::node(pod)?, pods::failure(pod)?))
    }
}

//! Says what the agent does and why: in its log, in Events, and in the report that `status` reads.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::{ConfigMap, Event, Pod};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::{Agent, Log, Pace, ROUND, State};
use crate::api::{MANAGER, pods};
use crate::cluster::{BOOTKUBE, Component, KUBE_SYSTEM};
use crate::host::store::Store;
use crate::host::{self, logs};
use crate::plane::report::{ComponentReport, EtcdReport, Expiry, Mode, REPORT, Report};
use crate::plane::{Health, Spec};
use crate::wait::within;
use crate::{pki, say};

const PACE: Pace = Pace::millis(1000, 10_000);
/// The local report must stay fresh while the API hangs.
const GLANCE: Duration = Duration::from_secs(2);
/// How often to make sure that the published report is still there. That is a read.
const RECHECK: Duration = Duration::from_secs(60);
const MAX_UNSENT_EVENTS: usize = 30;

pub(super) async fn run(agent: &Agent) {
    let (mut log, mut view) = (Log::patient("report"), agent.view.subscribe());
    let mut reporter = Reporter { agent, last: None, published: None, events: VecDeque::new() };
    loop {
        agent.pause(&PACE, &mut view).await;
        log.outcome(within(ROUND, reporter.round()).await);
    }
}

struct Reporter<'a> {
    agent: &'a Agent,
    last: Option<Report>,
    /// When the API was last known to hold `last`.
    published: Option<Instant>,
    events: VecDeque<Event>,
}

impl Reporter<'_> {
    async fn round(&mut self) -> Result<()> {
        let client = self.agent.client().await?;
        let Some(report) = self.compose(&client).await else { return Ok(()) };
        report.write_local()?;
        if self.last.as_ref() != Some(&report) {
            report.components.iter().for_each(|component| self.announce(component));
            (self.last, self.published) = (Some(report.clone()), None);
        }
        if self.agent.api_is_up() {
            within(GLANCE, self.publish(client, &report)).await?;
        }
        Ok(())
    }

    async fn compose(&self, client: &Client) -> Option<Report> {
        let (agent, mut components) = (self.agent, Vec::new());
        let node = agent.host.node.name.clone();
        let pods = if agent.api_is_up() {
            within(GLANCE, pods::on_node(client, &node)).await.ok()
        } else {
            None
        };
        for name in Component::ALL {
            let (state, kept) = (
                agent.state(name)?,
                Spec::load(&Store::host(), name).ok().flatten().unwrap_or_default(),
            );
            let pod = pods.as_deref().map(|pods| pods::of(pods, name.name()));
            let serving = pod
                .flatten()
                .and_then(|pod| pod.spec.clone())
                .filter(|_| state.own == Health::Ready)
                .map(Spec::new);
            let version =
                serving.as_ref().unwrap_or(&kept).version(name).map(|version| version.to_string());
            let (cause, undo) = match (state.mode, pod) {
                (Mode::SelfHosted | Mode::Retired, _) => (None, None),
                _ if state.own == Health::Ready => {
                    (Some("it is ready, and taking over".into()), None)
                }
                (_, Some(pod)) => {
                    match within(GLANCE, diagnose(client, name, &state, pod, &kept)).await {
                        Ok((cause, undo)) => (Some(cause), undo),
                        Err(_) => (Some(state.own.to_string()), None),
                    }
                }
                (_, None) => (Some(diagnose_locally(name, &state)), None),
            };
            components.push(ComponentReport { name, mode: state.mode, version, cause, undo });
        }
        let etcd = agent.view.borrow().etcd.clone().map(|health| {
            let cause = (health != Health::Ready)
                .then(|| last_line("etcd-", "etcd").unwrap_or_else(|| health.to_string()));
            EtcdReport { healthy: cause.is_none(), cause }
        });
        let nearest = host::read_tls()
            .and_then(|tls| pki::certificates(&tls))
            .ok()
            .and_then(|all| all.into_iter().next());
        let certificate = nearest.map(|(name, it)| Expiry {
            name,
            expires: humantime::format_rfc3339_seconds(it.not_after).to_string(),
        });
        Some(Report { node, components, etcd, certificate })
    }

    fn announce(&mut self, now: &ComponentReport) {
        let before =
            self.last.iter().flat_map(|last| &last.components).find(|it| it.name == now.name);
        let is_covered = |it: &ComponentReport| matches!(it.mode, Mode::Temporary | Mode::Down);
        let (name, node, cause) =
            (now.name, &self.agent.host.node.name, now.cause.as_deref().unwrap_or_default());
        let is_new_failure = now.undo.is_some() && before.is_none_or(|it| it.cause != now.cause);
        let (kind, reason, message) = match (before.is_some_and(is_covered), is_covered(now)) {
            (_, true) if is_new_failure => {
                ("Warning", "Covering", format!("a temporary {name} runs on {node}: {cause}"))
            }
            (false, true) => {
                ("Normal", "Covering", format!("a temporary {name} runs on {node}: {cause}"))
            }
            (true, false) if now.mode == Mode::Retired => {
                ("Normal", "Retired", format!("{node} covers {name} no more"))
            }
            (true, false) => {
                ("Normal", "HandedOver", format!("the self-hosted {name} has taken over on {node}"))
            }
            _ => return,
        };
        say::note(&message);
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let event = json!({
            "metadata": {"generateName": format!("{name}.")},
            "involvedObject": {"apiVersion": "apps/v1", "kind": "DaemonSet", "namespace": KUBE_SYSTEM, "name": name},
            "source": {"component": "bootkube-agent", "host": node},
            "type": kind, "reason": reason, "message": message,
            "firstTimestamp": time, "lastTimestamp": time, "count": 1,
        });
        self.events.extend(serde_json::from_value(event).ok());
        self.events.drain(..self.events.len().saturating_sub(MAX_UNSENT_EVENTS));
    }

    async fn publish(&mut self, client: Client, report: &Report) -> Result<()> {
        if self.published.is_none_or(|at| at.elapsed() > RECHECK) {
            let (maps, name) = (
                Api::<ConfigMap>::namespaced(client.clone(), BOOTKUBE),
                Report::object_name(&report.node),
            );
            let data = Some([(REPORT.to_owned(), serde_json::to_string(report)?)].into());
            if maps.get_opt(&name).await?.is_none_or(|present| present.data != data) {
                let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
                maps.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(map)).await?;
            }
            self.published = Some(Instant::now());
        }
        while let Some(mut event) = self.events.front().cloned() {
            // `kubectl describe` shows only the events that carry the object's id.
            let about = event.involved_object.name.clone().unwrap_or_default();
            let daemon_set =
                Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM).get_opt(&about).await?;
            event.involved_object.uid = daemon_set.and_then(|it| it.uid());
            Api::namespaced(client.clone(), KUBE_SYSTEM)
                .create(&PostParams::default(), &event)
                .await?;
            self.events.pop_front();
        }
        Ok(())
    }
}

/// Why the self-hosted component is not serving, and the command that would bring it back.
async fn diagnose(
    client: &Client,
    name: Component,
    state: &State,
    pod: Option<&Pod>,
    kept: &Spec,
) -> Result<(String, Option<String>)> {
    if Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM)
        .get_opt(name.name())
        .await?
        .is_none()
    {
        let undo = kept
            .revision
            .is_some()
            .then(|| format!("kubectl apply -f assets/manifests/{name}.yaml"));
        return Ok(("it has no DaemonSet".into(), undo));
    }
    let cause = match pod {
        Some(pod) if pod.metadata.deletion_timestamp.is_some() => {
            return Ok(("its pod is being replaced".into(), None));
        }
        Some(pod) => pods::failure(pod).unwrap_or_else(|| state.own.to_string()),
        None => {
            "its DaemonSet has no pod on this host: see its node selector, and the node's labels"
                .into()
        }
    };
    let is_edited = pod.is_none_or(|pod| pods::revision(pod) != kept.revision.as_ref());
    // A rollout looks the same as a stuck one for its first seconds.
    let is_stuck =
        pod.and_then(pods::failure).is_some() || state.since.elapsed() > Duration::from_secs(30);
    if !is_edited || !is_stuck {
        return Ok((cause, None));
    }
    // After two bad edits in a row, a plain undo would go back to the first of them.
    let revisions = Api::<ControllerRevision>::namespaced(client.clone(), KUBE_SYSTEM);
    let healthy = match &kept.revision {
        Some(hash) => revisions
            .get_opt(&format!("{name}-{hash}"))
            .await?
            .and_then(|it| json!(it)["revision"].as_i64()),
        None => None,
    };
    let target = healthy.map(|number| format!(" --to-revision={number}")).unwrap_or_default();
    Ok((cause, Some(format!("kubectl -n {KUBE_SYSTEM} rollout undo daemonset/{name}{target}"))))
}

fn diagnose_locally(name: Component, state: &State) -> String {
    match last_line(&name.temporary_name(), name.name()).filter(|_| state.mode == Mode::Down) {
        Some(line) => format!("{}; the temporary copy {line}", state.own),
        None => state.own.to_string(),
    }
}

/// The last words of a container that keeps exiting.
fn last_line(pod: &str, container: &str) -> Option<String> {
    let mut words = logs::last_words(pod, container).filter(|words| words.restarts > 0)?;
    Some(format!("has exited; last line: {}", words.lines.pop()?))
}

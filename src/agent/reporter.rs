//! Says what the agent does and why: in its log, in Events, and in the report that `status` reads.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Event};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::diagnose::{self, GLANCE};
use super::{Agent, Log, Pace, ROUND};
use crate::config::{BOOTKUBE, KUBE_SYSTEM};
use crate::fallback::report::{ComponentReport, Mode, REPORT, Report};
use crate::k8s::MANAGER;
use crate::util::wait::within;
use crate::util::{say, text};

const PACE: Pace = Pace::millis(1000, 10_000);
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
        let Some(report) = diagnose::report(self.agent, &client).await else { return Ok(()) };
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
        let time = text::date(SystemTime::now());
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

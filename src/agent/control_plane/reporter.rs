//! Says what the guards do and why: in the log, in Events, and in the report that `status` reads.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use tokio::sync::watch;

use super::{Plane, diagnose};
use crate::agent::control::{self, Controller};
use crate::config::{BOOTKUBE, KUBE_SYSTEM};
use crate::fallback::report::{ComponentReport, Mode, REPORT, Report};
use crate::k8s::MANAGER;
use crate::k8s::feed::{self, Watch};

/// While something is covered, its cause may change with no sign in what is watched.
const COVERING: Duration = Duration::from_secs(2);
/// Certificates are renewed with none either.
const CALM: Duration = Duration::from_secs(10);
const MAX_UNSENT_EVENTS: usize = 30;

pub async fn run(plane: &Plane<'_>) {
    let events = watch::Sender::default();
    tokio::join!(report(plane, &events), send(plane, &events), for_format_1(plane));
}

async fn report(plane: &Plane<'_>, events: &watch::Sender<VecDeque<Event>>) {
    let status = &plane.agent.status;
    let round = async || {
        let Some(report) = diagnose::report(plane).await else { return Ok(None) };
        report.write_local()?;
        let last = status.borrow().report.clone();
        for now in &report.components {
            let before =
                last.iter().flat_map(|last| &last.components).find(|it| it.name == now.name);
            if let Some(event) = event(&report.node, before, now) {
                tracing::info!("{}", event.message.as_deref().unwrap_or_default());
                events.send_modify(|events| {
                    events.push_back(event);
                    events.drain(..events.len().saturating_sub(MAX_UNSENT_EVENTS));
                });
            }
        }
        let is_covering = report.components.iter().any(is_covered);
        control::update(status, |status| status.report = Some(report));
        Ok(Some(if is_covering { COVERING } else { CALM }))
    };
    Controller::new("report").on(&plane.view.subscribe()).on(&plane.pods).run(round).await;
}

fn is_covered(component: &ComponentReport) -> bool {
    matches!(component.mode, Mode::Temporary | Mode::Down)
}

fn event(node: &str, before: Option<&ComponentReport>, now: &ComponentReport) -> Option<Event> {
    let name = now.name;
    let covering =
        format!("a temporary {name} runs on {node}: {}", now.cause.as_deref().unwrap_or_default());
    let is_new_failure = now.undo.is_some() && before.is_none_or(|it| it.cause != now.cause);
    let (kind, reason, message) = match (before.is_some_and(is_covered), is_covered(now)) {
        (_, true) if is_new_failure => ("Warning", "Covering", covering),
        (false, true) => ("Normal", "Covering", covering),
        (true, false) if now.mode == Mode::Retired => {
            ("Normal", "Retired", format!("{node} covers {name} no more"))
        }
        (true, false) => {
            ("Normal", "HandedOver", format!("the self-hosted {name} has taken over on {node}"))
        }
        _ => return None,
    };
    let time = Some(Time(Timestamp::now()));
    Some(Event {
        metadata: ObjectMeta { generate_name: Some(format!("{name}.")), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            api_version: Some("apps/v1".into()),
            kind: Some("DaemonSet".into()),
            namespace: Some(KUBE_SYSTEM.into()),
            name: Some(name.to_string()),
            ..ObjectReference::default()
        },
        source: Some(EventSource {
            component: Some("bootkube-agent".into()),
            host: Some(node.into()),
        }),
        type_: Some(kind.into()),
        reason: Some(reason.into()),
        message: Some(message),
        first_timestamp: time.clone(),
        last_timestamp: time,
        count: Some(1),
        ..Event::default()
    })
}

async fn send(plane: &Plane<'_>, events: &watch::Sender<VecDeque<Event>>) {
    let client = &plane.agent.client;
    let oldest = || events.borrow().front().cloned().filter(|_| plane.view.borrow().api_is_up());
    let round = async || {
        while let Some(mut event) = oldest() {
            // `kubectl describe` shows only the events that carry the object's id.
            let about = event.involved_object.name.clone().unwrap_or_default();
            let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM);
            event.involved_object.uid = daemon_sets.get_opt(&about).await?.and_then(|it| it.uid());
            Api::namespaced(client.clone(), KUBE_SYSTEM)
                .create(&PostParams::default(), &event)
                .await?;
            events.send_modify(|events| drop(events.pop_front()));
        }
        Ok(None)
    };
    Controller::new("send Events")
        .on(&events.subscribe())
        .on(&plane.view.subscribe())
        .run(round)
        .await;
}

/// Its `status` and `upgrade` read the report from a ConfigMap, and so may users' scripts.
async fn for_format_1(plane: &Plane<'_>) {
    let name = Report::object_name(plane.agent.name());
    let maps = Api::<ConfigMap>::namespaced(plane.agent.client.clone(), BOOTKUBE);
    let present = Watch::of(maps.clone()).named(&name).start();
    let status = plane.agent.status.subscribe();
    let round = async || -> Result<_> {
        let report = status.borrow().report.clone().filter(|_| plane.is_member());
        let Some((report, present)) = report.zip(feed::only(&present)) else { return Ok(None) };
        let data = Some([(REPORT.to_owned(), serde_json::to_string(&report)?)].into());
        if present.is_none_or(|present| present.data != data) {
            let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
            let map = Patch::Apply(ConfigMap { metadata, data, ..ConfigMap::default() });
            maps.patch(&name, &PatchParams::apply(MANAGER).force(), &map).await?;
        }
        Ok(None)
    };
    let controller = Controller::new("publish the report").on(&status).on(&present);
    controller.on(&plane.claim.subscribe()).run(round).await;
}

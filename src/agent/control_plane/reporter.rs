//! Reports what the failover loops do and why: in the log, in Events, and in the report that `status` reads.

use std::collections::VecDeque;
use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Resource};
use tokio::sync::watch;

use super::{Plane, diagnose};
use crate::agent::control::{self, Controller};
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::report::{ComponentReport, Mode};

/// While something is covered, its cause may change with no sign in what is watched.
const POLL_WHILE_COVERING: Duration = Duration::from_secs(2);
/// No watch shows a renewed certificate either.
const IDLE_POLL: Duration = Duration::from_secs(10);
const MAX_UNSENT_EVENTS: usize = 30;
/// The API's limit on an Event's note.
const MAX_NOTE_BYTES: usize = 1024;

/// An Event about a component's DaemonSet, which waits here while the API is down.
#[derive(Clone)]
struct Unsent {
    about: Component,
    kind: EventType,
    reason: &'static str,
    note: String,
}

pub async fn run(plane: &Plane<'_>) {
    let events = watch::Sender::default();
    tokio::join!(report(plane, &events), send(plane, &events));
}

async fn report(plane: &Plane<'_>, events: &watch::Sender<VecDeque<Unsent>>) {
    let status = &plane.agent.status;
    let round = async || {
        let Some(report) = diagnose::report(plane).await else { return Ok(None) };
        report.write_local()?;
        let last = status.borrow().report.clone();
        for now in &report.components {
            let before =
                last.iter().flat_map(|last| &last.components).find(|old| old.name == now.name);
            if let Some(event) = event(&report.node, before, now) {
                tracing::info!("{}", event.note);
                events.send_modify(|events| {
                    events.push_back(event);
                    events.drain(..events.len().saturating_sub(MAX_UNSENT_EVENTS));
                });
            }
        }
        let is_covering = report.components.iter().any(ComponentReport::is_covered);
        control::update(status, |status| status.report = Some(report));
        Ok(Some(if is_covering { POLL_WHILE_COVERING } else { IDLE_POLL }))
    };
    Controller::new("report").on(&plane.view.subscribe()).on(&plane.pods).run(round).await;
}

fn event(node: &str, before: Option<&ComponentReport>, now: &ComponentReport) -> Option<Unsent> {
    let name = now.name;
    let cause = now.cause.as_deref().unwrap_or_default();
    let covering = format!("the self-hosted {name} does not serve on {node}: {cause}");
    let is_new_failure = now.undo.is_some() && before.is_none_or(|old| old.cause != now.cause);
    let (kind, reason, note) =
        match (before.is_some_and(ComponentReport::is_covered), now.is_covered()) {
            (_, true) if is_new_failure => (EventType::Warning, "Covering", covering),
            (false, true) => (EventType::Normal, "Covering", covering),
            (true, false) if now.mode == Mode::Retired => {
                (EventType::Normal, "Retired", format!("{node} no longer covers {name}"))
            }
            (true, false) => {
                let note = format!("the self-hosted {name} has taken over on {node}");
                (EventType::Normal, "HandedOver", note)
            }
            _ => return None,
        };
    Some(Unsent { about: name, kind, reason, note })
}

async fn send(plane: &Plane<'_>, events: &watch::Sender<VecDeque<Unsent>>) {
    let client = &plane.agent.client;
    let reporter =
        Reporter { controller: "bootkube-agent".into(), instance: Some(plane.agent.name().into()) };
    let oldest = || events.borrow().front().cloned().filter(|_| plane.view.borrow().api_is_up());
    let round = async || {
        while let Some(Unsent { about, kind, reason, mut note }) = oldest() {
            // `kubectl describe` shows only the events that carry the object's id.
            let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM);
            let mut daemon_set = daemon_sets.get_opt(about.name()).await?.unwrap_or_default();
            daemon_set.metadata.name = Some(about.to_string());
            daemon_set.metadata.namespace = Some(KUBE_SYSTEM.into());
            note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
            let event = Event {
                type_: kind,
                reason: reason.into(),
                note: Some(note),
                action: reason.into(),
                secondary: None,
            };
            // A new recorder each time: one would merge events of the same reason, though their causes differ.
            let recorder = Recorder::new(client.clone(), reporter.clone());
            recorder.publish(&event, &daemon_set.object_ref(&())).await?;
            events.send_modify(|events| drop(events.pop_front()));
        }
        Ok(None)
    };
    let controller = Controller::new("send Events").on(&events.subscribe());
    controller.on(&plane.view.subscribe()).run(round).await;
}

//! Works out the report of this host: who serves each component, and why the self-hosted one does not.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};

use super::Plane;
use super::view::State;
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::report::{ComponentReport, EtcdReport, Expiry, Mode, Report};
use crate::fallback::{Health, Spec};
use crate::host::{self, logs};
use crate::k8s::{feed, pods};
use crate::pki;
use crate::util::text;
use crate::util::wait::within;

/// The local report must stay fresh while the API hangs.
const GLANCE: Duration = Duration::from_secs(2);

/// `None` until every guard has had its first look.
pub async fn report(plane: &Plane<'_>) -> Option<Report> {
    let view = plane.view.borrow().clone();
    let pods = feed::all(&plane.pods).filter(|_| view.api_is_up());
    let mut components = Vec::new();
    for name in Component::ALL {
        components.push(component(plane, name, view.components.get(&name)?, pods.as_deref()).await);
    }
    let etcd = view.etcd.as_ref().map(etcd);
    Some(Report {
        node: plane.agent.name().into(),
        components,
        etcd,
        certificate: nearest_expiry(),
    })
}

/// `pods` are those of this host, if the API has listed them.
async fn component(
    plane: &Plane<'_>,
    name: Component,
    state: &State,
    pods: Option<&[Pod]>,
) -> ComponentReport {
    let client = &plane.agent.client;
    let kept = Spec::load(&plane.agent.store, name).ok().flatten().unwrap_or_default();
    let (pod, is_ready) =
        (pods.and_then(|pods| pods::of(pods, name.name())), state.own == Health::Ready);
    let serving = pod.filter(|_| is_ready).and_then(|pod| pod.spec.clone()).map(Spec::new);
    let version = serving.as_ref().unwrap_or(&kept).version(name).map(|it| it.to_string());
    let (cause, undo) = match state.mode {
        Mode::SelfHosted | Mode::Retired => (None, None),
        _ if is_ready => (Some("it is ready, and taking over".into()), None),
        _ if pods.is_none() => (Some(cause_without_api(name, state)), None),
        _ => match within(GLANCE, cause_and_undo(client, name, state, pod, &kept)).await {
            Ok((cause, undo)) => (Some(cause), undo),
            Err(_) => (Some(state.own.to_string()), None),
        },
    };
    ComponentReport { name, mode: state.mode, version, cause, undo }
}

fn etcd(health: &Health) -> EtcdReport {
    let cause = (*health != Health::Ready)
        .then(|| last_line("etcd-", "etcd").unwrap_or_else(|| health.to_string()));
    EtcdReport { healthy: cause.is_none(), cause }
}

fn nearest_expiry() -> Option<Expiry> {
    let (name, nearest) = pki::certificates(&host::read_tls().ok()?).ok()?.into_iter().next()?;
    Some(Expiry { name, expires: text::date(nearest.not_after) })
}

/// Why the self-hosted component is not serving, and the command that would bring it back.
async fn cause_and_undo(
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
        Some(hash) => revisions.get_opt(&format!("{name}-{hash}")).await?.map(|it| it.revision),
        None => None,
    };
    let target = healthy.map(|number| format!(" --to-revision={number}")).unwrap_or_default();
    Ok((cause, Some(format!("kubectl -n {KUBE_SYSTEM} rollout undo daemonset/{name}{target}"))))
}

fn cause_without_api(name: Component, state: &State) -> String {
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

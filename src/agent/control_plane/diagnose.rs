//! Works out the report of this host: who serves each component, and why the self-hosted one does not.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::Plane;
use super::view::{ComponentState, Standing, View};
use crate::config::{Component, KUBE_SYSTEM};
use crate::etcd::{self, quota};
use crate::fallback::report::{ComponentReport, EtcdReport, Expiry, Mode, Report};
use crate::fallback::{CopyPod, Health, History, Revisions, Spec, copy, files, proof};
use crate::host::{self, logs};
use crate::k8s::{age, cache, pods};
use crate::pki;
use crate::util::layout::host::FILES;
use crate::util::text;
use crate::util::wait::within;

/// The local report must stay fresh while the API hangs.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(2);
/// A healthy rollout looks like a stuck one for this long, and on a slow host up to four times as long.
const STUCK_AFTER: Duration = Duration::from_secs(30);

/// A component that is not self-hosted on this host.
struct Case<'a> {
    plane: &'a Plane<'a>,
    name: Component,
    state: &'a ComponentState,
    standing: Option<&'a Standing>,
    pod: Option<&'a Pod>,
    kept: &'a Spec,
}

/// `None` until every failover loop has run once.
pub async fn report(plane: &Plane<'_>) -> Option<Report> {
    let view = plane.view.borrow().clone();
    let pods = cache::all(&plane.pods).filter(|_| view.api_is_up());
    let mut components = Vec::new();
    for name in Component::ALL {
        components.push(component(plane, name, &view, pods.as_deref()).await?);
    }
    Some(Report {
        node: plane.agent.name().into(),
        components,
        etcd: view.etcd.as_ref().map(|health| etcd(plane, health, &view)),
        certificate: nearest_expiry(),
    })
}

/// `pods` are this host's pods, if the API has listed them.
async fn component(
    plane: &Plane<'_>,
    name: Component,
    view: &View,
    pods: Option<&[Pod]>,
) -> Option<ComponentReport> {
    let kept = &spec_of_copy(plane, name).unwrap_or_default();
    let state = view.components.get(&name)?;
    let pod = pods.and_then(|pods| pods::of(pods, name.name()));
    let case = Case { plane, name, state, standing: view.standings.get(&name), pod, kept };
    let is_ready = state.own == Health::Ready;
    let serving = pod.filter(|_| is_ready).and_then(|pod| pod.spec.clone()).map(Spec::new);
    let version = serving.as_ref().unwrap_or(kept).version(name).map(|version| version.to_string());
    let (cause, undo) = match state.mode {
        Mode::SelfHosted | Mode::Retired => (None, None),
        _ if is_ready => (Some("it is ready, and taking over".into()), None),
        _ if pods.is_none() => (Some(case.cause_without_api()), None),
        _ => match within(DIAGNOSIS_TIMEOUT, case.cause_and_undo()).await {
            Ok((cause, undo)) => (Some(cause), undo),
            Err(_) => (Some(case.cause_without_api()), None),
        },
    };
    let accept = undo.as_ref().and_then(|_| case.accept());
    let barred = match case.standing {
        Some(Standing::Barred(bar)) => Some(bar.revision.clone()),
        _ => None,
    };
    let kept = kept.revision.clone();
    Some(ComponentReport { name, mode: state.mode, version, cause, undo, accept, kept, barred })
}

/// The spec that the copy is made from, or would be.
fn spec_of_copy(plane: &Plane, component: Component) -> Option<Spec> {
    let fallback_specs = History { store: &plane.agent.store, component }.fallback_specs().ok()?;
    let copy_pod = CopyPod { host: &plane.agent.host, component };
    let spec_index = copy_pod.spec_index(&fallback_specs).unwrap_or_default();
    fallback_specs.into_iter().nth(spec_index)
}

fn etcd(plane: &Plane, health: &Health, view: &View) -> EtcdReport {
    let data = || etcd::pod::installed(&plane.agent.host).ok().map(|pod| etcd::pod::data_dir(&pod));
    let cause = if *health == Health::Ready {
        view.etcd_is_full.then(|| format!("it is at its quota\n  to cure: {}", quota::CURE))
    } else if let Some(data) = data().filter(|data| host::is_disk_full(data)) {
        Some(format!("the disk of {} is full\n  to cure: free some of it", data.display()))
    } else if *health == Health::Absent {
        last_line("etcd-", "etcd").or_else(|| Some(health.to_string()))
    } else if !view.borrows_etcd && !plane.is_alone() {
        let cure =
            "start the other control-plane hosts, or if they are lost run `bootkube recover`";
        Some(format!("it has no quorum\n  to cure: {cure}"))
    } else {
        Some(health.to_string())
    };
    EtcdReport { healthy: cause.is_none(), cause }
}

fn nearest_expiry() -> Option<Expiry> {
    let (name, nearest) = pki::certificates(&host::read_tls().ok()?).ok()?.into_iter().next()?;
    Some(Expiry { name, expires: text::date(nearest.not_after) })
}

impl Case<'_> {
    /// Why the self-hosted component does not serve, and the command that would bring it back.
    async fn cause_and_undo(&self) -> Result<(String, Option<String>)> {
        let name = self.name;
        let Some(daemon_set) = self.api::<DaemonSet>().get_opt(name.name()).await? else {
            let apply = |_| format!("kubectl apply -f assets/manifests/{name}.yaml");
            return Ok(("it has no DaemonSet".into(), self.kept.revision.as_ref().map(apply)));
        };
        let failure = self.pod.and_then(pods::failure);
        let waiting = if self.pod.is_none() { self.unplaced().await? } else { None };
        let made = self.pod.or(waiting.as_ref()).and_then(ResourceExt::creation_timestamp);
        let is_stuck = failure.is_some()
            || matches!(self.standing, Some(Standing::Barred(_)))
            || is_overdue(self.state.since.elapsed(), made.as_ref().map(age));
        let cause = match self.pod {
            Some(pod) if pod.metadata.deletion_timestamp.is_some() => {
                return Ok(("its pod is being replaced".into(), None));
            }
            Some(_) => self.verdict().or(failure).unwrap_or_else(|| self.state.own.to_string()),
            None => match (waiting, self.obstacle_to_pod(&daemon_set).await?) {
                (Some(pod), _) => {
                    let why = pods::failure(&pod).unwrap_or("no scheduler has placed it".into());
                    format!("its pod is on no node: {why}")
                }
                (None, Some(obstacle)) => return Ok((obstacle, None)),
                (None, None) => "its DaemonSet has no pod on this host: see its node selector, and the node's labels".into(),
            },
        };
        Ok((cause, if is_stuck { self.undo().await? } else { None }))
    }

    fn verdict(&self) -> Option<String> {
        match self.standing? {
            Standing::Barred(bar) if bar.is_open_to_appeal => {
                Some(format!("it has failed its proof: {}", bar.cause))
            }
            Standing::Barred(bar) => Some(bar.cause.clone()),
            Standing::OnProof(not_proved) => {
                Some(format!("it has not proved itself yet: {not_proved}"))
            }
            Standing::Cleared(_) => None,
        }
    }

    /// A pod of the component's DaemonSet that is not scheduled yet.
    async fn unplaced(&self) -> Result<Option<Pod>> {
        let waiting = pods::on_node(&self.plane.admin, "").await?;
        Ok(pods::of(&waiting, self.name.name()).cloned())
    }

    /// Why the DaemonSet has no pod here, if that is a cause that no undo would cure.
    async fn obstacle_to_pod(&self, daemon_set: &DaemonSet) -> Result<Option<String>> {
        let uid = daemon_set.uid().unwrap_or_default();
        let about = format!("reason=FailedCreate,involvedObject.uid={uid}");
        let events = self.api::<Event>().list(&ListParams::default().fields(&about)).await?;
        let last = events.into_iter().max_by_key(|event| event.last_timestamp.clone());
        let is_recent = |event: &Event| {
            let at = event.last_timestamp.as_ref();
            at.is_some_and(|at| age(at) <= self.state.since.elapsed() + STUCK_AFTER)
        };
        if let Some(message) = last.filter(is_recent).and_then(|event| event.message) {
            return Ok(Some(format!("its pod cannot be made: {message}")));
        }
        let status = daemon_set.status.clone().unwrap_or_default();
        let hosts = cache::all(&self.plane.labelled).unwrap_or_default();
        let is_wanted_here = hosts.iter().any(|node| node.name_any() == self.plane.agent.name())
            && usize::try_from(status.desired_number_scheduled) == Ok(hosts.len());
        let is_ignored =
            is_wanted_here || status.observed_generation < daemon_set.metadata.generation;
        Ok(is_ignored.then(|| "no controller manager has acted on its DaemonSet".into()))
    }

    async fn undo(&self) -> Result<Option<String>> {
        let revisions = Revisions::of(&self.plane.admin, self.name).await?;
        Ok(revisions.undo_command(self.kept.revision.as_deref()).or_else(|| self.restore_file()))
    }

    fn restore_file(&self) -> Option<String> {
        let name = self.name;
        let file = files::first_changed(&self.kept.files, Path::new(FILES))?;
        let was = copy::files_folder(name).join(file).display().to_string();
        let restore = shlex::try_join(["cp", &was, &format!("{FILES}/{file}")]).ok()?;
        Some(format!("{restore} && kubectl -n {KUBE_SYSTEM} rollout restart daemonset/{name}"))
    }

    fn accept(&self) -> Option<String> {
        let is_open = match self.standing? {
            Standing::Barred(bar) => bar.is_open_to_appeal,
            standing => matches!(standing, Standing::OnProof(_)),
        };
        let revision = pods::revision(self.pod?).filter(|_| is_open)?;
        Some(proof::command_to_approve(self.name, revision))
    }

    fn cause_without_api(&self) -> String {
        let own = self.verdict().unwrap_or_else(|| self.state.own.to_string());
        let copy = last_line(&self.name.temporary_name(), self.name.name());
        match copy.filter(|_| self.state.mode == Mode::Down) {
            Some(line) => format!("{own}; the temporary copy {line}"),
            None => own,
        }
    }

    fn api<K: crate::k8s::Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.plane.admin.clone(), KUBE_SYSTEM)
    }
}

/// A host that took long to start the copy and end the old pod gets twice that for the new one.
fn is_overdue(covered: Duration, pod_age: Option<Duration>) -> bool {
    let waited = pod_age.map_or(covered, |age| age.min(covered));
    waited > (2 * (covered - waited)).clamp(STUCK_AFTER, 4 * STUCK_AFTER)
}

/// The last log line of a container that keeps exiting.
fn last_line(pod: &str, container: &str) -> Option<String> {
    let mut words = logs::last_words(pod, container).filter(|words| words.restarts > 0)?;
    Some(format!("has exited; last line: {}", words.lines.pop()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_pod_is_overdue_by_its_own_age_and_later_on_a_slow_host() {
        let seconds = Duration::from_secs;
        let is_late = |(covered, age)| is_overdue(seconds(covered), Some(seconds(age)));
        assert_eq!([(35, 29), (90, 59), (900, 119), (29, 900)].map(is_late), [false; 4]);
        assert_eq!([(37, 31), (92, 62), (900, 121), (31, 900)].map(is_late), [true; 4]);
        assert!(is_overdue(seconds(31), None));
    }
}

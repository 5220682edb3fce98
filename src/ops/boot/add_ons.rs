//! bootkube's own add-ons, and whether they work on the first host.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{DeleteParams, ListParams};
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use tokio::time::Instant;

use crate::k8s::manifest::Manifest;
use crate::k8s::{self, node, pod, pods};
use crate::rollout::workload::{ADD_ONS, AddOn, NETWORK, PROXY};
use crate::util::error::{describe, problem};
use crate::util::say;
use crate::util::wait::{Deadline, MAX_SILENCE, within};

/// How long a pod may go on failing. In that time the kubelet tries a pull or a start twice more.
const FAILURE_GRACE: Duration = Duration::from_secs(30);
/// A container with no probe is ready between its crashes, so a restarted one must stay up this long.
const MIN_UPTIME: Duration = Duration::from_secs(5);
const API_CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A node has this taint, and no address, until its cloud's controller manager runs.
const AWAITS_CLOUD: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// The add-ons that the assets have.
pub struct AddOns<'a> {
    client: &'a Client,
    present: Vec<Present<'a>>,
}

struct Present<'a> {
    add_on: &'static AddOn,
    manifest: &'a Manifest,
    selector: Selector,
}

struct Trouble<'a> {
    of: &'a Present<'a>,
    cause: String,
    /// The add-on's pods crash or lack their image, and are not merely slow.
    is_failing: bool,
}

impl<'a> AddOns<'a> {
    pub fn of(client: &'a Client, manifests: &'a [Manifest]) -> Self {
        let present = ADD_ONS.iter().filter_map(|add_on| {
            let is_add_on =
                |found: &&Manifest| found.is(add_on.kind, add_on.namespace, add_on.name);
            let manifest = manifests.iter().find(is_add_on)?;
            let selector =
                manifest.typed::<LabelSelector>("/spec/selector").ok()?.try_into().ok()?;
            let is_wanted = manifest.object["spec"]["replicas"] != 0;
            is_wanted.then_some(Present { add_on, manifest, selector })
        });
        Self { client, present: present.collect() }
    }

    /// Replaces the pods that failed in an earlier run. The kubelet would take up to five minutes
    /// to try one again, and until then it would show a fault that may have been cured.
    pub async fn retry_failed(&self, deadline: Deadline) -> Result<()> {
        let retry = async || {
            for present in self.present.iter().filter(|_| self.has(NETWORK)) {
                let api = present.api::<Pod>(self.client);
                let all = present.pods(self.client).await?;
                for pod in all.iter().filter(|pod| pods::keeps_failing(pod)) {
                    k8s::gone(api.delete(&pod.name_any(), &DeleteParams::default()).await)?;
                }
            }
            Ok(())
        };
        deadline.until("replacing the add-ons' failed pods", retry).await
    }

    /// Waits until all add-ons work. One that depends on something that the user installs gets only a warning.
    pub async fn await_working(&self, deadline: Deadline) -> Result<()> {
        if !self.has(NETWORK) {
            // A third-party network may take any time, or be installed only later.
            self.likeliest_trouble().await.iter().map(Trouble::warning).for_each(say::warning);
            return Ok(());
        }
        let began = Instant::now();
        let mut said: Option<Instant> = None;
        let mut failing: Option<(&str, Instant)> = None;
        while let Some(trouble) = self.first_trouble().await {
            let name = trouble.of.add_on.name;
            failing = failing.filter(|(failed, _)| *failed == name);
            let has_failed = trouble.is_failing
                && failing.get_or_insert((name, Instant::now())).1.elapsed() >= FAILURE_GRACE;
            let is_over = has_failed || deadline.has_passed();
            if (is_over || began.elapsed() >= FAILURE_GRACE)
                && self.depends_on_user(trouble.of).await
            {
                say::warning(trouble.warning());
                break;
            }
            if is_over {
                return Err(trouble.error());
            }
            if said.is_none_or(|at| at.elapsed() >= MAX_SILENCE) {
                match said.replace(Instant::now()) {
                    None => say::step("waiting for the pod network and DNS"),
                    Some(_) => say::step(format_args!(
                        "still waiting for {}: {}",
                        trouble.of.add_on.what, trouble.cause
                    )),
                }
            }
            // Poll less often on a host that was slow to get this far: it has little CPU to spare.
            let pause = (deadline.elapsed() / 150).clamp(Duration::from_millis(200), MIN_UPTIME);
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    fn has(&self, what: &str) -> bool {
        self.present.iter().any(|present| present.add_on.what == what)
    }

    /// Whether the add-on may be waiting for a Service proxy or cloud controller manager that the user installs.
    async fn depends_on_user(&self, present: &Present<'_>) -> bool {
        let nodes = within(API_CALL_TIMEOUT, node::all(self.client)).await.unwrap_or_default();
        let mut taints =
            nodes.iter().filter_map(|node| node.spec.as_ref()?.taints.as_ref()).flatten();
        let what = present.add_on.what;
        (what != NETWORK && !self.has(PROXY))
            || (what != PROXY && taints.any(|taint| taint.key == AWAITS_CLOUD))
    }

    async fn first_trouble(&self) -> Option<Trouble<'_>> {
        for present in &self.present {
            if let Some(trouble) = present.trouble(self.client).await {
                return Some(trouble);
            }
        }
        None
    }

    /// Prefers a failing add-on: in a single check, one that is merely late says little.
    async fn likeliest_trouble(&self) -> Option<Trouble<'_>> {
        let troubles = self.present.iter().map(|present| present.trouble(self.client));
        let troubles = futures::future::join_all(troubles).await;
        troubles.into_iter().flatten().min_by_key(|trouble| !trouble.is_failing)
    }
}

impl Present<'_> {
    async fn trouble(&self, client: &Client) -> Option<Trouble<'_>> {
        let seen = within(API_CALL_TIMEOUT, self.examine(client)).await;
        seen.unwrap_or_else(|error| {
            Some(Trouble { of: self, cause: describe(&error), is_failing: false })
        })
    }

    /// Whether the add-on is a DaemonSet that wants no pod, as when its selector leaves out the first host.
    async fn is_for_other_nodes(&self, client: &Client) -> bool {
        let found = self.api::<DaemonSet>(client).get(self.add_on.name).await;
        let status = found.ok().and_then(|set| set.status).unwrap_or_default();
        status.observed_generation.is_some() && status.desired_number_scheduled == 0
    }

    async fn examine(&self, client: &Client) -> Result<Option<Trouble<'_>>> {
        let all = self.pods(client).await?;
        if all.iter().any(works) || (all.is_empty() && self.is_for_other_nodes(client).await) {
            return Ok(None);
        }
        // After a correction, the failed pods of a Deployment stay until the new ones are ready.
        let pod = all.iter().max_by_key(|pod| pod.creation_timestamp()).context("it has no pod")?;
        let cause = match pods::failure(pod) {
            Some(failure) => failure,
            None => self
                .last_warning(client, pod)
                .await?
                .unwrap_or_else(|| "it is not ready yet".into()),
        };
        let cause = format!("{}: {cause}", pod.name_any());
        Ok(Some(Trouble { of: self, cause, is_failing: all.iter().all(pods::keeps_failing) }))
    }

    async fn pods(&self, client: &Client) -> Result<Vec<Pod>> {
        let its_own = ListParams::default().labels_from(&self.selector);
        let mut all = self.api::<Pod>(client).list(&its_own).await?.items;
        all.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        Ok(all)
    }

    /// A pod whose network cannot be set up says so only in an Event.
    async fn last_warning(&self, client: &Client, pod: &Pod) -> Result<Option<String>> {
        let about = format!("type=Warning,involvedObject.name={}", pod.name_any());
        let events = self.api::<Event>(client).list(&ListParams::default().fields(&about)).await?;
        let last = events.into_iter().max_by_key(|event| event.last_timestamp.clone());
        Ok(last.and_then(|event| event.message))
    }

    fn api<K: k8s::Namespaced>(&self, client: &Client) -> Api<K> {
        Api::namespaced(client.clone(), self.add_on.namespace)
    }

    fn describe_command(&self) -> String {
        format!("`kubectl -n {} describe pods -l '{}'`", self.add_on.namespace, self.selector)
    }
}

impl Trouble<'_> {
    fn warning(&self) -> String {
        let Self { of, cause, .. } = self;
        format!("{} does not work: {cause}\n  see {}", of.add_on.what, of.describe_command())
    }

    fn error(&self) -> anyhow::Error {
        let Self { of, cause, is_failing } = self;
        let timeout = if *is_failing { "" } else { ", if need be with a longer --timeout" };
        problem!(
            "the control plane is up, but {} does not work: {cause}", of.add_on.what;
            "see {}; correct this host or {}, and run `bootkube start` again{timeout}", of.describe_command(), of.manifest.file
        )
    }
}

fn works(pod: &Pod) -> bool {
    let restarted = pods::containers(pod).filter(|container| container.restart_count > 0);
    let mut starts = restarted
        .filter_map(|container| container.state.as_ref()?.running.as_ref()?.started_at.as_ref());
    pod::is_ready(pod) && starts.all(|start| k8s::age(start) >= MIN_UPTIME)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::time::SystemTime;

    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::config::KUBE_SYSTEM;
    use crate::util::span::Span;
    use crate::util::text::date;

    const OWN: [&str; 3] = ["kube-proxy", "bridge", "coredns"];
    const NEVER: u64 = u64::MAX;

    /// How the wait ends and after how many whole ten seconds, if CoreDNS's pod is waiting for
    /// `reason` until the second `ready_at`, and the node has this taint.
    async fn outcome(
        names: &[&str],
        reason: &'static str,
        ready_at: u64,
        taint: &'static str,
    ) -> (Result<(), String>, u64) {
        let began = Instant::now();
        let api = tower::service_fn(move |request: http::Request<kube::client::Body>| async move {
            let uri = request.uri().to_string();
            let state = json!({"waiting": {"reason": reason}});
            let container = json!({"name": "a", "image": "i", "imageID": "", "ready": false, "restartCount": 0, "state": state});
            let mut item = if uri.contains("/nodes") {
                json!({"spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]}})
            } else if uri.contains("/events") {
                json!({"involvedObject": {}, "message": "no address is free"})
            } else if uri.contains("coredns") && began.elapsed().as_secs() < ready_at {
                json!({"status": {"containerStatuses": [container]}})
            } else {
                json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
            };
            item["metadata"] = json!({"name": "p"});
            let list = json!({"metadata": {}, "items": [item]}).to_string();
            Ok::<_, Infallible>(http::Response::new(kube::client::Body::from(list.into_bytes())))
        });
        let manifest = |AddOn { kind, namespace, name, .. }: &AddOn| {
            let metadata = json!({"name": name, "namespace": namespace});
            let spec = json!({"selector": {"matchLabels": {"k8s-app": name}}});
            let object: Value = json!({"kind": kind, "metadata": metadata, "spec": spec});
            Manifest { file: String::new(), object }
        };
        let manifests: Vec<_> =
            ADD_ONS.iter().filter(|add_on| names.contains(&add_on.name)).map(manifest).collect();
        let client = Client::new(api, KUBE_SYSTEM);
        let deadline = Deadline::after(Span(Duration::from_secs(300)));
        let ended = AddOns::of(&client, &manifests).await_working(deadline).await;
        (ended.map_err(|error| error.to_string()), began.elapsed().as_secs() / 10 * 10)
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_add_on_is_waited_for_and_one_that_cannot_work_is_an_error() {
        let failed =
            |cause| Err(format!("the control plane is up, but DNS does not work: p: {cause}"));
        for (reason, ready_at, expected) in [
            ("ContainerCreating", 200, (Ok(()), 200)),
            ("ErrImagePull", 20, (Ok(()), 20)),
            ("ErrImagePull", NEVER, (failed("container a cannot get its image i"), 30)),
            ("ContainerCreating", NEVER, (failed("no address is free"), 300)),
        ] {
            assert_eq!(outcome(&OWN, reason, ready_at, "other").await, expected, "{reason}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn dns_that_rests_on_the_users_network_proxy_or_cloud_is_no_error() {
        for (names, taint, waited) in [
            (&["kube-proxy", "coredns"][..], "other", 0),
            (&["bridge", "coredns"], "other", 30),
            (&OWN, AWAITS_CLOUD, 30),
        ] {
            assert_eq!(outcome(names, "ContainerCreating", NEVER, taint).await, (Ok(()), waited));
        }
    }

    #[test]
    fn a_pod_that_is_ready_between_two_crashes_does_not_count_as_working() {
        let ready_pod = |restarts: u8, age: Duration| {
            let running = json!({"running": {"startedAt": date(SystemTime::now() - age)}});
            let container = json!({"name": "a", "image": "", "imageID": "", "ready": true, "restartCount": restarts, "state": running});
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [container]});
            from_value::<Pod>(json!({"metadata": {}, "status": status})).unwrap()
        };
        assert!(works(&ready_pod(0, Duration::ZERO)));
        assert!(!works(&ready_pod(2, Duration::ZERO)));
        assert!(works(&ready_pod(2, MIN_UPTIME)));
    }
}

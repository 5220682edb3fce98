//! Pods, and why one is not running.

use anyhow::Result;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::log;
use crate::config::KUBE_SYSTEM;

/// The reason that a runtime reports for a container that ran out of memory.
pub const OUT_OF_MEMORY: &str = "OOMKilled";

/// The pods of `kube-system` on one node.
pub async fn on_node(client: &Client, node: &str) -> Result<Vec<Pod>> {
    matching(Api::namespaced(client.clone(), KUBE_SYSTEM), &bound_to(node)).await
}

pub async fn all_on_node(client: &Client, node: &str) -> Result<Vec<Pod>> {
    matching(Api::all(client.clone()), &bound_to(node)).await
}

pub async fn unended_on_node(client: &Client, node: &str) -> Result<Vec<Pod>> {
    let unended = format!("{},status.phase!=Succeeded,status.phase!=Failed", bound_to(node));
    matching(Api::all(client.clone()), &unended).await
}

/// The field selector for one node's pods.
pub fn bound_to(node: &str) -> String {
    format!("spec.nodeName={node}")
}

async fn matching(api: Api<Pod>, fields: &str) -> Result<Vec<Pod>> {
    Ok(api.list(&ListParams::default().fields(fields)).await?.items)
}

/// The controller that would make the pod again.
pub fn owner(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true))
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn is_of(pod: &Pod, daemon_set: &str) -> bool {
    pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet" && owner.name == daemon_set)
}

/// The newest of a DaemonSet's pods.
pub fn of<'a>(pods: &'a [Pod], daemon_set: &str) -> Option<&'a Pod> {
    pods.iter().filter(|pod| is_of(pod, daemon_set)).max_by_key(|pod| pod.creation_timestamp())
}

/// Which of its DaemonSet's templates a pod was made from.
pub fn revision(pod: &Pod) -> Option<&String> {
    pod.labels().get("controller-revision-hash")
}

pub fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| {
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
    })
}

/// What is wrong with a pod that will not come right by waiting a moment.
pub fn failure(pod: &Pod) -> Option<String> {
    containers(pod).filter(|container| !container.ready).find_map(container_failure).or_else(|| {
        let status = pod.status.as_ref()?;
        let mut conditions = status.conditions.iter().flatten();
        let unschedulable =
            conditions.find(|cond| cond.type_ == "PodScheduled" && cond.status == "False");
        unschedulable.and_then(|cond| cond.message.clone()).or_else(|| status.message.clone())
    })
}

fn container_failure(container: &ContainerStatus) -> Option<String> {
    let name = &container.name;
    let state = container.state.as_ref()?;
    let reason = state.waiting.as_ref().and_then(|waiting| waiting.reason.as_deref());
    if let Some(reason) = reason
        && !["ContainerCreating", "PodInitializing", "CrashLoopBackOff"].contains(&reason)
    {
        if lacks_image(container) {
            return Some(format!("container {name} cannot get its image {}", container.image));
        }
        let message =
            state.waiting.as_ref().and_then(|waiting| waiting.message.as_deref()).unwrap_or(reason);
        return Some(format!("container {name} cannot start: {message}"));
    }
    let earlier = container.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    // A reboot shows as status 255 with the reason "Unknown", and is not a failure.
    let exit = state
        .terminated
        .as_ref()
        .or(earlier)
        .filter(|exit| exit.exit_code != 0 && exit.reason.as_deref() != Some("Unknown"))?;
    if exit.reason.as_deref() == Some(OUT_OF_MEMORY) {
        return Some(format!("container {name} ran out of memory; see its memory limit"));
    }
    let last_line =
        log::telling_lines(exit.message.as_deref().unwrap_or_default().lines().collect()).pop();
    let words = last_line.or_else(|| exit.reason.clone()).unwrap_or_default();
    Some(format!("container {name} exited with status {}; last line: {words}", exit.exit_code))
}

pub fn lacks_image(container: &ContainerStatus) -> bool {
    let reason = container.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_ref());
    reason.is_some_and(|reason| reason.contains("Image"))
}

/// Whether a container is crash-looping, refuses a flag or cannot pull its image, so that waiting will not help.
pub fn keeps_failing(pod: &Pod) -> bool {
    let is_hopeless = |status: &ContainerStatus| {
        status.restart_count > 1 || lacks_image(status) || refuses_a_flag(status)
    };
    containers(pod).any(|status| !status.ready && is_hopeless(status))
}

/// Goes by the last words of Go's two flag parsers, and of Kubernetes' own checks of flags.
fn refuses_a_flag(container: &ContainerStatus) -> bool {
    const REFUSALS: [[&str; 2]; 5] = [
        ["unknown", " flag: "],
        ["flag provided but not defined", ""],
        ["flag needs an argument", ""],
        ["invalid argument \"", "\" flag: "],
        ["\"command failed\" err=\"--", ""],
    ];
    let exits = [&container.state, &container.last_state]
        .into_iter()
        .flatten()
        .filter_map(|state| state.terminated.as_ref());
    let mut lines = exits
        .filter(|exit| exit.exit_code != 0)
        .filter_map(|exit| exit.message.as_deref())
        .flat_map(str::lines);
    lines.any(|line| REFUSALS.iter().any(|words| words.iter().all(|word| line.contains(word))))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_first_exit_is_final_only_if_it_refuses_a_flag() {
        let is_final = |message: &str| {
            let state = json!({"terminated": {"exitCode": 1, "message": message}});
            let status = json!({"name": "a", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
            keeps_failing(&from_value(json!({"status": {"containerStatuses": [status]}})).unwrap())
        };
        assert!(is_final("Usage:\nError: unknown flag: --no-such-flag"));
        assert!(is_final(
            r#"Error: invalid argument "x" for "--event-ttl" flag: time: invalid duration"#
        ));
        assert!(!is_final(
            r#""command failed" err="failed to listen on 0.0.0.0:6443: address already in use""#
        ));
    }
}

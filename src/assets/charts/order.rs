//! The order of installing: Helm's, except where that would wait for a network that is yet to come.

use super::Release;
use super::hook::{Hook, POST_INSTALL, PRE_INSTALL};
use crate::k8s::manifest::{ApplyPhase, Manifest};

const NOT_READY: &str = "node.kubernetes.io/not-ready";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InstallStage {
    Hooks(&'static str),
    Objects,
    /// Webhooks and aggregated APIs.
    Interceptors,
    Record,
}

const STAGES: [InstallStage; 5] = [
    InstallStage::Hooks(PRE_INSTALL),
    InstallStage::Objects,
    InstallStage::Interceptors,
    InstallStage::Hooks(POST_INSTALL),
    InstallStage::Record,
];

pub type InstallStep<'a> = (&'a Release, InstallStage);

#[derive(Default)]
pub struct InstallOrder<'a> {
    /// The steps before the handover, which bring up a network. None of them waits for one.
    pub early: Vec<InstallStep<'a>>,
    pub late: Vec<InstallStep<'a>>,
    pub warnings: Vec<String>,
}

impl<'a> InstallOrder<'a> {
    /// `has_network` is whether the manifests bring a pod network of their own.
    pub fn new(releases: &'a [Release], has_network: bool) -> Self {
        // Which chart is the network cannot be known, but a network has pods on the host's network.
        let may_be_network =
            |release: &Release| !has_network && release.objects.iter().any(is_on_host);
        let first = releases.iter().position(may_be_network);
        let last = releases.iter().rposition(may_be_network);

        let mut plan = Self::default();
        for (place, release) in releases.iter().enumerate() {
            let place = Some(place);
            let mut stages = STAGES;
            if place == first && needs_network(release, InstallStage::Hooks(PRE_INSTALL)) {
                stages.swap(0, 1);
                plan.warnings.push(format!(
                    "the pre-install hooks of release {} need a pod network, so they run after its objects; give it `host-network` and `tolerations` to keep Helm's order",
                    release.name
                ));
            }
            let mut is_early = place <= last;
            for stage in stages {
                is_early &= !needs_network(release, stage);
                if is_early { &mut plan.early } else { &mut plan.late }.push((release, stage));
            }
        }
        plan
    }
}

fn needs_network(release: &Release, stage: InstallStage) -> bool {
    match stage {
        InstallStage::Hooks(event) => Hook::of_event(&release.hooks, event)
            .iter()
            .any(|hook| hook.runs() && !(is_on_host(hook.0) && tolerates_not_ready(hook.0))),
        // Until its pods run, a webhook can refuse the very pods that bring the network.
        InstallStage::Interceptors => {
            release.objects.iter().any(|object| ApplyPhase::of(object) == ApplyPhase::Interceptors)
        }
        InstallStage::Objects | InstallStage::Record => false,
    }
}

fn is_on_host(manifest: &Manifest) -> bool {
    manifest.pod_spec().is_some_and(|pod| pod["hostNetwork"] == true)
}

fn tolerates_not_ready(manifest: &Manifest) -> bool {
    let tolerations = manifest.pod_spec().and_then(|pod| pod["tolerations"].as_array());
    tolerations.into_iter().flatten().any(|toleration| {
        let field = |name| toleration[name].as_str().unwrap_or_default();
        matches!((field("key"), field("effect")), ("" | NOT_READY, "" | "NoSchedule"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn object(api_version: &str, kind: &str, event: &str, pod: Value) -> Manifest {
        let metadata = json!({"name": "a", "annotations": {"helm.sh/hook": event}});
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": {"template": {"spec": pod}}});
        Manifest { file: String::new(), object }
    }

    /// `NAME`, then any of `host`, `webhook`, a hook's event, and `host-pre-install`.
    fn release(words: &str) -> Release {
        let mut words = words.split(' ');
        let mut release = Release { name: words.next().unwrap().into(), ..Release::default() };
        let host = || json!({"hostNetwork": true, "tolerations": [{"operator": "Exists"}]});
        for word in words {
            match word {
                "host" => release.objects.push(object("apps/v1", "DaemonSet", "", host())),
                "webhook" => release.objects.push(object(
                    "admissionregistration.k8s.io/v1",
                    "A",
                    "",
                    json!({}),
                )),
                "host-pre-install" => {
                    release.hooks.push(object("batch/v1", "Job", PRE_INSTALL, host()))
                }
                event => release.hooks.push(object("batch/v1", "Job", event, json!({}))),
            }
        }
        release
    }

    /// Each release's early stages by their initials: Hooks, Objects, Interceptors, Record.
    fn early(releases: &[&str], has_network: bool) -> Vec<String> {
        let releases: Vec<_> = releases.iter().copied().map(release).collect();
        let plan = InstallOrder::new(&releases, has_network);
        assert_eq!(plan.early.len() + plan.late.len(), releases.len() * STAGES.len());
        let initials = |release: &Release| {
            let steps = plan.early.iter().filter(|(it, _)| it.name == release.name);
            steps.map(|(_, stage)| format!("{stage:?}").remove(0)).collect()
        };
        releases.iter().map(initials).collect()
    }

    #[test]
    fn with_a_built_in_network_each_release_is_finished_before_the_next() {
        assert_eq!(early(&["a pre-install", "b host"], true), ["", ""]);
    }

    #[test]
    fn releases_after_the_network_wait_for_it() {
        assert_eq!(early(&["net host host-pre-install", "a", "b"], false), ["HOIHR", "", ""]);
    }

    #[test]
    fn what_needs_a_network_lets_a_later_network_pass() {
        let releases = ["a pre-install", "b webhook", "c post-install", "d pre-delete", "net host"];
        assert_eq!(early(&releases, false), ["", "HO", "HOI", "HOIHR", "HOIHR"]);
    }

    #[test]
    fn a_network_does_not_wait_for_its_own_hook() {
        assert_eq!(early(&["net host pre-install", "a host pre-install"], false), ["O", ""]);
    }
}

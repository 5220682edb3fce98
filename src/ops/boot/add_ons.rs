//! Whether the proxy, the pod network and DNS work, as far as they are bootkube's own.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::assets::Assets;
use crate::config::KUBE_SYSTEM;
use crate::k8s::{pod, pods};
use crate::util::error::describe;
use crate::util::say;
use crate::util::wait::{Deadline, within};

/// The least time that they get. A host that took longer to come this far gets that again.
const PATIENCE: Duration = Duration::from_secs(30);

struct AddOn {
    what: &'static str,
    namespace: &'static str,
    name: &'static str,
    label: &'static str,
}

/// Each needs those before it, so the first that fails is the cause.
#[rustfmt::skip]
const ADD_ONS: [AddOn; 4] = [
    AddOn { what: "the Service proxy", namespace: KUBE_SYSTEM,    name: "kube-proxy", label: "kube-proxy" },
    AddOn { what: "the pod network",   namespace: KUBE_SYSTEM,    name: "bridge",     label: "bridge" },
    AddOn { what: "the pod network",   namespace: "kube-flannel", name: "flannel",    label: "flannel" },
    AddOn { what: "DNS",               namespace: KUBE_SYSTEM,    name: "coredns",    label: "kube-dns" },
];

struct Trouble {
    text: String,
    /// Waiting will not end it.
    is_lasting: bool,
}

/// Waits a while for them, and returns a warning if one does not work by then.
pub async fn trouble(client: &Client, assets: &Assets, deadline: Deadline) -> Option<String> {
    // Another's network may take any time, or be installed only later.
    let patience = match assets.facts.network().cni_plugins {
        true => deadline.elapsed().max(PATIENCE),
        false => Duration::ZERO,
    };
    let began = Instant::now();
    let mut is_announced = false;
    loop {
        let Trouble { text, is_lasting } = first_trouble(client, assets).await?;
        if is_lasting || began.elapsed() >= patience || deadline.has_passed() {
            return Some(text);
        }
        if !std::mem::replace(&mut is_announced, true) {
            say::step("waiting for the pod network and DNS");
        }
        tokio::time::sleep(patience / 150).await;
    }
}

async fn first_trouble(client: &Client, assets: &Assets) -> Option<Trouble> {
    let mut first = None;
    for add_on in ADD_ONS.iter().filter(|it| it.is_in(assets)) {
        let found = within(PATIENCE, add_on.trouble(client)).await;
        let found = found.unwrap_or_else(|error| Some(add_on.because(&describe(&error), false)));
        match found {
            Some(lasting) if lasting.is_lasting => return Some(lasting),
            found => first = first.or(found),
        }
    }
    first
}

impl AddOn {
    fn is_in(&self, assets: &Assets) -> bool {
        let is_ours = |kind| {
            let mut found =
                assets.manifests.iter().filter(|it| it.is(kind, self.namespace, self.name));
            found.any(|it| {
                it.text("/spec/template/metadata/labels/k8s-app") == Some(self.label)
                    && it.object["spec"]["replicas"] != 0
            })
        };
        is_ours("DaemonSet") || is_ours("Deployment")
    }

    async fn trouble(&self, client: &Client) -> Result<Option<Trouble>> {
        let its_pods = ListParams::default().labels(&format!("k8s-app={}", self.label));
        let all = Api::<Pod>::namespaced(client.clone(), self.namespace).list(&its_pods).await?;
        if all.iter().any(pod::is_ready) {
            return Ok(None);
        }
        let pod = all.iter().next().ok_or_else(|| anyhow!("it has no pod"))?;
        let cause = match pods::failure(pod) {
            Some(failure) => failure,
            None => {
                last_warning(client, pod).await?.unwrap_or_else(|| "it is not ready yet".into())
            }
        };
        let cause = format!("{}: {cause}", pod.name_any());
        Ok(Some(self.because(&cause, pods::keeps_failing(pod))))
    }

    fn because(&self, cause: &str, is_lasting: bool) -> Trouble {
        let Self { what, namespace, label, .. } = self;
        let text = format!(
            "{what} does not work: {cause}\n  see `kubectl -n {namespace} describe pods -l k8s-app={label}`"
        );
        Trouble { text, is_lasting }
    }
}

/// A pod whose network cannot be set up says so only in an Event.
async fn last_warning(client: &Client, pod: &Pod) -> Result<Option<String>> {
    let about = format!("type=Warning,involvedObject.name={}", pod.name_any());
    let events = Api::<Event>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let events = events.list(&ListParams::default().fields(&about)).await?.items;
    Ok(events.into_iter().max_by_key(|it| it.last_timestamp.clone()).and_then(|it| it.message))
}

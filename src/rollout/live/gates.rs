//! A rotation gate's checks of ConfigMaps, Secrets and pods.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep_until};

use super::secrets;
use crate::cluster::published::Revision;
use crate::cluster::record;
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::uses;
use crate::k8s::{self, pod, pods};
use crate::pki;
use crate::pki::rotation::{Phase, Subject, spare};
use crate::pki::table::{CA, FRONT_PROXY_CA, SERVICE_ACCOUNT};
use crate::rollout::rotation::Gate;
use crate::util::error::{Hint, refuse};
use crate::util::layout::host::TLS;
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::some_of;
use crate::util::wait::{Deadline, telling};

/// Kubernetes' clients read their token again each minute.
const TOKEN_RELOAD_WAIT: Duration = Duration::from_secs(70);
/// Where the controllers and aggregated API servers find the CAs of their clients.
const EXTENSIONS: &str = "extension-apiserver-authentication";
const EXTENSION_CAS: [(&str, &str); 2] =
    [("client-ca-file", CA), ("requestheader-client-ca-file", FRONT_PROXY_CA)];

#[derive(Debug, thiserror::Error)]
#[error("these pods are older than the new CA, and may trust only the old one: {names}")]
pub struct OldPods {
    /// The phase that waits for them.
    pub phase: Phase,
    names: String,
}

pub async fn pass(client: &Client, gate: &Gate, timeout: Span) -> Result<()> {
    let checks = Checks { client, gate, timeout };
    match gate.phase {
        Phase::Trust if gate.rotates(Subject::Ca) => checks.check_signer_stands_alone().await,
        Phase::Spread => {
            checks.deadline().gently("the new CAs", async || checks.check_spread().await).await
        }
        Phase::Use if gate.switches_ca_at_once() => checks.check_no_old_pod().await,
        Phase::Revoke => checks.outlive_old_keys().await,
        Phase::End => {
            checks.tell_extensions().await?;
            if gate.is_crossed() { checks.check_no_old_pod().await } else { Ok(()) }
        }
        _ => Ok(()),
    }
}

struct Checks<'a> {
    client: &'a Client,
    gate: &'a Gate,
    timeout: Span,
}

impl Checks<'_> {
    /// The controller manager exits if the file that it signs with is a bundle.
    async fn check_signer_stands_alone(&self) -> Result<()> {
        let sets = Api::<DaemonSet>::namespaced(self.client.clone(), KUBE_SYSTEM);
        let manager = sets.get(Component::ControllerManager.name()).await?;
        let containers = manager
            .spec
            .into_iter()
            .flat_map(|spec| spec.template.spec)
            .flat_map(|pod| pod.containers);
        let words: Vec<_> = containers
            .flat_map(|container| container.command.into_iter().chain(container.args))
            .flatten()
            .collect();
        let bundle = format!("{TLS}/{CA}.crt");
        if pod::flags(&words).any(|(flag, file)| flag.ends_with("-cert-file") && file == bundle) {
            refuse!(
                "the controller manager signs with {CA}.crt, which is about to hold two CAs";
                "it needs tls/ca-signer.pem: render again, apply, and run this command again"
            );
        }
        Ok(())
    }

    async fn check_spread(&self) -> Result<()> {
        let holds = |map: &ConfigMap, key: &str, ca| {
            let text =
                map.data.as_ref().and_then(|data| data.get(key)).cloned().unwrap_or_default();
            let told = pki::Certificate::parse_all(text.as_bytes()).unwrap_or_default();
            let name = format!("{}/{}", map.namespace().unwrap_or_default(), map.name_any());
            ensure!(
                pki::chain(&self.gate.tls, ca)?.iter().all(|cert| told.contains(cert)),
                "the ConfigMap {name} lacks a new CA"
            );
            Ok(())
        };
        let extensions = self.maps().get(EXTENSIONS).await?;
        EXTENSION_CAS.iter().try_for_each(|(key, ca)| holds(&extensions, key, ca))?;
        let of_pods = ListParams::default().fields("metadata.name=kube-root-ca.crt");
        let of_pods = Api::<ConfigMap>::all(self.client.clone()).list(&of_pods).await?;
        of_pods.iter().try_for_each(|map| holds(map, "ca.crt", CA))
    }

    async fn outlive_old_keys(&self) -> Result<()> {
        let client = self.client;
        let tokens_are_read = Instant::now() + TOKEN_RELOAD_WAIT;
        if self.gate.rotates(Subject::ServiceAccount) {
            secrets::outlive_tokens(
                client,
                &pki::key(&self.gate.tls, SERVICE_ACCOUNT)?,
                self.gate.now,
            )
            .await?;
        }
        if self.gate.rotates(Subject::Encryption) {
            secrets::rewrite(client, self.timeout).await?;
        }
        if self.gate.rotates(Subject::ServiceAccount) && !self.gate.now {
            say::step("giving pods a minute to read their new tokens");
            let left = || tokens_are_read.duration_since(Instant::now()).as_secs();
            let line = || format!("pods have {} s more to read their new tokens", left());
            telling(line, sleep_until(tokens_are_read)).await;
        }
        // The next revision lists as servers only the hosts whose claims it can verify.
        let mut next = self.gate.tls.clone();
        next.remove(&format!("{}.key", spare(CA)));
        let are_claimed = async || {
            let members = record::members(client).await?;
            let [before, after] = [&self.gate.tls, &next].map(|tls| record::servers(&members, tls));
            ensure!(before == after, "a host still signs its claim with the old CA");
            Ok(())
        };
        self.deadline().gently("the hosts' claims", are_claimed).await
    }

    /// API servers only ever add CAs to this ConfigMap, so extensions would go on accepting the old ones.
    async fn tell_extensions(&self) -> Result<()> {
        let trusted =
            |(key, ca): (&str, _)| Ok((key.into(), pki::trust(&self.gate.tls, ca)?.into()));
        let data: Map<String, Value> =
            EXTENSION_CAS.into_iter().map(trusted).collect::<Result<_>>()?;
        let patch = Patch::Merge(json!({"data": data}));
        let tell = async || {
            k8s::gone(self.maps().patch(EXTENSIONS, &PatchParams::default(), &patch).await)
        };
        self.deadline().until(EXTENSIONS, tell).await
    }

    async fn check_no_old_pod(&self) -> Result<()> {
        let keys = Revision::require(self.client).await?.spec.revision.keys;
        let spread = keys.underway.and_then(|rotation| rotation.spread);
        let counts = |pod: &&Pod| {
            let is_left_out = pods::node(pod).is_some_and(|node| self.gate.left_out.contains(node));
            !self.gate.now && !is_left_out && pod.metadata.deletion_timestamp.is_none()
        };
        let running = ListParams::default().fields("status.phase=Running");
        let pods = Api::<Pod>::all(self.client.clone()).list(&running).await?;
        let old = pods.iter().filter(counts).filter(|pod| may_trust_only_the_old_ca(pod, spread));
        let name =
            |pod: &Pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
        let Some(names) = some_of(old.map(name)) else { return Ok(()) };
        Err(anyhow!(OldPods { phase: self.gate.phase, names })).hint(
            "replace them, and run the command again. If the old CA's key has leaked, give --now: such a pod then reaches the API only once it has restarted",
        )
    }

    fn maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), KUBE_SYSTEM)
    }

    fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }
}

/// Kubernetes' clients read the CA only when they start.
fn may_trust_only_the_old_ca(pod: &Pod, spread: Option<SystemTime>) -> bool {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let mut uses = volumes.flat_map(uses::projections);
    pod.creation_timestamp().map(|time| SystemTime::from(time.0)) <= spread
        && uses.any(|source| source.name == "kube-root-ca.crt")
}

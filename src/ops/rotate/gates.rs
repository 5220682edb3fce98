//! What must be so before a phase, or it would lock somebody out.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep_until};

use super::{Rotate, secrets};
use crate::cluster::record;
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::uses;
use crate::k8s;
use crate::ops::change::fleet::Host;
use crate::ops::change::turns::Turns;
use crate::pki::rotation::{Phase, Subject, spare};
use crate::pki::table::{CA, FRONT_PROXY_CA, SERVICE_ACCOUNT};
use crate::pki::{self, CA_CROSS};
use crate::revision::Revision;
use crate::util::error::{Hint, refuse};
use crate::util::files::Tree;
use crate::util::layout::host::TLS;
use crate::util::say;
use crate::util::text::some_of;

/// Kubernetes' clients read their token again each minute.
const TOKENS: Duration = Duration::from_secs(70);
/// Where the controllers and aggregated API servers find the CAs of their clients.
const EXTENSIONS: &str = "extension-apiserver-authentication";
const THEIR_CAS: [(&str, &str); 2] =
    [("client-ca-file", CA), ("requestheader-client-ca-file", FRONT_PROXY_CA)];

#[derive(Debug, thiserror::Error)]
#[error("these pods are older than the new CA, and may trust only the old one: {0}")]
pub struct OldPods(String);

pub struct Gates<'a> {
    pub rotate: &'a Rotate,
    pub turns: &'a Turns<'a>,
    pub current: &'a Revision,
    pub subjects: &'a BTreeSet<Subject>,
}

impl Gates<'_> {
    pub async fn open(&self, phase: Phase) -> Result<()> {
        let has = |subject| self.subjects.contains(&subject);
        let is_crossed = self.tls()?.contains_key(CA_CROSS);
        let has_pods_to_lose = has(Subject::Ca) && !is_crossed && phase == Phase::Use;
        let uses_workers = has(Subject::Ca) || has(Subject::ServiceAccount);
        self.check_hosts(phase, has_pods_to_lose || (uses_workers && phase == Phase::Revoke))
            .await?;
        match phase {
            Phase::Trust if has(Subject::Ca) => self.check_signer_stands_alone().await,
            Phase::Spread => {
                self.turns
                    .deadline()
                    .gently("the new CAs", async || self.check_spread().await)
                    .await
            }
            Phase::Use if has_pods_to_lose => self.check_no_old_pod().await,
            Phase::Revoke => self.outlive_old_keys().await,
            Phase::End => {
                self.tell_extensions().await?;
                if is_crossed { self.check_no_old_pod().await } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }

    /// A worker can skip phases, but for one that `locks_out`.
    async fn check_hosts(&self, phase: Phase, locks_out: bool) -> Result<()> {
        let mut fleet = self.turns.fleet().await?;
        if let Some(off) = names(&fleet, |it| it.on_control_plane && !it.can_change()) {
            refuse!("a rotation needs every control-plane host, and there is no word from {off}"; "bring it back, or go on without it: bootkube reset --node NAME");
        }
        // One with a turn was given this very phase by a command that was then cut short.
        let is_behind =
            |it: &Host| phase > Phase::Begin && it.orders.turn.is_none() && !it.runs(self.current);
        if fleet.iter().any(|it| it.can_change() && is_behind(it)) {
            self.turns.conclude("the keys").await?;
            fleet = self.turns.fleet().await?;
        }
        if let Some(old) = names(&fleet, |it| it.on_control_plane && is_behind(it)) {
            refuse!("the agent of {old} is too old to rotate keys"; "run `bootkube upgrade --agents` first");
        }
        let is_harmed = |it: &Host| it.kubelet_reports || self.subjects.contains(&Subject::Ca);
        let is_at_stake =
            |it: &Host| locks_out && is_harmed(it) && !self.rotate.without.contains(&it.name);
        if let Some(lost) =
            names(&fleet, |it| is_at_stake(it) && (is_behind(it) || !it.owns_kubelet()))
        {
            refuse!(
                "the next phase would lock out {lost}: it is off, or its kubelet is not bootkube's to restart";
                "bring it back and run the command again, or give --without NAME, and then reset it and join it again"
            );
        }
        Ok(())
    }

    /// The controller manager exits if the file that it signs with is a bundle.
    async fn check_signer_stands_alone(&self) -> Result<()> {
        let sets = Api::<DaemonSet>::namespaced(self.turns.client.clone(), KUBE_SYSTEM);
        let manager = sets.get(Component::ControllerManager.name()).await?;
        if serde_json::to_string(&manager.spec)?.contains(&format!("-cert-file={TLS}/{CA}.crt")) {
            refuse!(
                "the controller manager signs with {CA}.crt, which is about to hold two CAs";
                "the assets now have a file for it: render again, apply, and run this command again"
            );
        }
        Ok(())
    }

    async fn check_spread(&self) -> Result<()> {
        let holds = |map: &ConfigMap, key: &str, ca| {
            let text = map.data.as_ref().and_then(|it| it.get(key)).cloned().unwrap_or_default();
            let told = pki::Certificate::parse_all(text.as_bytes()).unwrap_or_default();
            let name = format!("{}/{}", map.namespace().unwrap_or_default(), map.name_any());
            ensure!(
                pki::chain(self.tls()?, ca)?.iter().all(|it| told.contains(it)),
                "the ConfigMap {name} lacks one"
            );
            Ok(())
        };
        let extensions = self.maps().get(EXTENSIONS).await?;
        THEIR_CAS.iter().try_for_each(|(key, ca)| holds(&extensions, key, ca))?;
        let of_pods = ListParams::default().fields("metadata.name=kube-root-ca.crt");
        let of_pods = Api::<ConfigMap>::all(self.turns.client.clone()).list(&of_pods).await?;
        of_pods.iter().try_for_each(|map| holds(map, "ca.crt", CA))
    }

    async fn outlive_old_keys(&self) -> Result<()> {
        let client = self.turns.client;
        let tokens_are_read = Instant::now() + TOKENS;
        if self.subjects.contains(&Subject::ServiceAccount) {
            secrets::outlive_tokens(
                client,
                &pki::key(self.tls()?, SERVICE_ACCOUNT)?,
                self.rotate.now,
            )
            .await?;
        }
        if self.subjects.contains(&Subject::Encryption) {
            secrets::rewrite(client, self.turns.timeout).await?;
        }
        if self.subjects.contains(&Subject::ServiceAccount) && !self.rotate.now {
            say::step("giving pods a minute to read their new tokens");
            sleep_until(tokens_are_read).await;
        }
        // The next revision is sealed, and leads workers, only to hosts whose claim it can check.
        let mut next = self.tls()?.clone();
        next.remove(&format!("{}.key", spare(CA)));
        let are_claimed = async || {
            let members = record::members(client).await?;
            let [before, after] = [self.tls()?, &next].map(|tls| record::servers(&members, tls));
            ensure!(before == after, "a host still signs its claim with the old CA");
            Ok(())
        };
        self.turns.deadline().gently("the hosts' claims", are_claimed).await
    }

    /// API servers only ever add to this, so the old administrator would go on being let in there.
    async fn tell_extensions(&self) -> Result<()> {
        let trusted = |(key, ca): (&str, _)| Ok((key.into(), pki::trust(self.tls()?, ca)?.into()));
        let data: Map<String, Value> = THEIR_CAS.into_iter().map(trusted).collect::<Result<_>>()?;
        let patch = Patch::Merge(json!({"data": data}));
        let tell = async || {
            k8s::gone(self.maps().patch(EXTENSIONS, &PatchParams::default(), &patch).await)
        };
        self.turns.deadline().until(EXTENSIONS, tell).await
    }

    async fn check_no_old_pod(&self) -> Result<()> {
        let spread = self.current.keys.underway.as_ref().and_then(|it| it.spread);
        let running = ListParams::default().fields("status.phase=Running");
        let pods = Api::<Pod>::all(self.turns.client.clone()).list(&running).await?;
        let old =
            pods.iter().filter(|it| !self.rotate.now && may_trust_only_the_old_ca(it, spread));
        let old = some_of(
            old.map(|it| format!("{}/{}", it.namespace().unwrap_or_default(), it.name_any())),
        );
        old.map_or(Ok(()), |old| Err(anyhow!(OldPods(old)))).hint(
            "replace them, and run the command again. If the old CA's key has leaked, give --now: such a pod then reaches the API only once it has restarted",
        )
    }

    fn maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.turns.client.clone(), KUBE_SYSTEM)
    }

    fn tls(&self) -> Result<&Tree> {
        Ok(&self.current.private()?.tls)
    }
}

fn names(fleet: &[Host], is_one: impl Fn(&Host) -> bool) -> Option<String> {
    some_of(fleet.iter().filter(|it| is_one(it)).map(|it| &it.name))
}

/// Kubernetes' clients read the CA only when they start.
fn may_trust_only_the_old_ca(pod: &Pod, spread: Option<SystemTime>) -> bool {
    let volumes = pod.spec.iter().flat_map(|it| it.volumes.iter().flatten());
    let mut uses = volumes.flat_map(uses::projections);
    pod.creation_timestamp().map(|it| SystemTime::from(it.0)) <= spread
        && uses.any(|it| it.name == "kube-root-ca.crt")
}

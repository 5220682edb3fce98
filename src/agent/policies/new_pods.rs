//! Has the add-on judge the pods that its own rules do not cover yet.
//!
//! Those rules list the addresses in pods' statuses, which come after a pod has begun to send. And there are no
//! rules at all on a new host, after a boot and after a flush. The add-on knows such a pod from the runtime.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tokio::sync::watch;
use tokio::time::Instant;

use super::coverage::{self, Coverage};
use super::{ADD_ON_RULES, is_removed};
use crate::agent::control::{Controller, Failures};
use crate::agent::{Agent, kubelet_client, watch_backoff};
use crate::config::POLICY_ADD_ON;
use crate::config::timing::PROBE;
use crate::host::nftables::{Nftables, Rules};
use crate::host::{nft_queue, policy_queue};
use crate::k8s::cache::{self, Watch};
use crate::k8s::pods;
use crate::revision::RevisionData;
use crate::util::wait::off_thread;

const POLL: Duration = Duration::from_secs(5);

pub async fn run(agent: &Agent, mut rule_changes: watch::Receiver<Vec<bool>>) {
    let has =
        |rules: &Rules| Nftables::open().and_then(|kernel| kernel.has(rules)).unwrap_or(false);
    if !has(&policy_queue::RULES) {
        if is_expected(agent) {
            // Nothing is awaited before this, so systemd has yet to start the kubelet.
            Failures::new("queue the pods' connections", Duration::ZERO)
                .note(policy_queue::write(&BTreeSet::new()));
        } else if rule_changes.wait_for(|_| has(&ADD_ON_RULES)).await.is_err() {
            return;
        }
    }
    let pods = Watch::of(Api::<Pod>::all(kubelet_client(&agent.host)))
        .fields(&pods::bound_to(agent.name()))
        .trimmed(coverage::trim)
        .pausing_at_most(watch_backoff(&agent.host))
        .start();
    let (mut coverage, mut written, mut has_left) = (Coverage::default(), None, false);
    let round = async || {
        let (has_rules, listed) = (has(&ADD_ON_RULES), cache::all(&pods));
        let is_enforcing = has_rules && listed.iter().flatten().any(coverage::is_running_add_on);
        if has_left && !is_enforcing {
            return Ok(None);
        }
        let is_intact = has_rules && has(&policy_queue::RULES);
        if !has_rules {
            coverage = Coverage::default();
        }
        coverage.follow(listed.as_deref().unwrap_or_default(), is_enforcing, Instant::now());
        // The rules of an earlier agent stay until this one has seen the pods.
        let covered = listed.map(|_| coverage.addresses());
        if !is_intact || covered != written {
            let addresses = covered.clone().unwrap_or_default();
            off_thread(move || policy_queue::write(&addresses)).await?;
            written = covered;
        }
        // Until the host is set up, `start` may have yet to make the DaemonSet.
        has_left = !is_enforcing && agent.is_set_up()? && is_removed(&agent.client, PROBE).await;
        if has_left {
            off_thread(policy_queue::remove).await?;
        }
        let warning = || format!("its pods' new connections wait until {POLICY_ADD_ON} runs there");
        agent.warn("policies", (!has_rules && !has_left).then(warning));
        Ok((!is_enforcing || coverage.is_growing()).then_some(POLL))
    };
    Controller::new("queue the connections of new pods")
        .on(&rule_changes)
        .on(&pods)
        .run(round)
        .await;
}

/// Without the kernel's `queue` the add-on enforces nothing.
fn is_expected(agent: &Agent) -> bool {
    let revision = RevisionData::load(&agent.store).ok().flatten();
    let network = revision.as_ref().map_or(&agent.host.network, |own| &own.network);
    network.nftables_queue && nft_queue::probe().is_ok()
}

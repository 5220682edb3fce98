//! Lets no traffic past NetworkPolicies while the add-on that enforces them is away.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};
use tokio::sync::watch;

use super::control::Controller;
use super::{Agent, hooks};
use crate::config::timing::PROBE;
use crate::config::{KUBE_SYSTEM, LOCAL, POLICY_ADD_ON};
use crate::host::containers::Containers;
use crate::host::nftables::Family::Inet;
use crate::host::nftables::{Nftables, Rules};
use crate::host::policy_hold;
use crate::host::process::Process;
use crate::revision::RevisionData;
use crate::util::wait::within;

pub const RULES: Rules = Rules(Inet, POLICY_ADD_ON, None);
/// Within the add-on's grace period.
const HOOK_PATIENCE: Duration = Duration::from_secs(15);
const REMOVAL_POLL: Duration = Duration::from_secs(5);

pub async fn run<T: 'static>(agent: &Agent, rule_changes: &watch::Receiver<T>) {
    tokio::join!(hold_without_rules(agent, rule_changes), keep_rules_for_successor(agent));
}

/// The add-on has no rules on a new host, after a boot and after a flush. The first round awaits nothing
/// before the hold, which is therefore in place before systemd starts the kubelet.
async fn hold_without_rules<T: 'static>(agent: &Agent, rule_changes: &watch::Receiver<T>) {
    let revision = RevisionData::load(&agent.store).ok().flatten();
    let network = revision.as_ref().map_or(&agent.host.network, |own| &own.network);
    let mut is_expected = network.nftables_queue && policy_hold::can_end();
    let round = async || {
        // A kernel with no nftables has no hold either.
        let Ok(is_there) = Nftables::open().and_then(|kernel| kernel.has(&RULES)) else {
            return Ok(None);
        };
        is_expected |= is_there;
        let holds = is_expected && !is_there;
        policy_hold::set(holds)?;
        let warning = || format!("its pods' new connections wait until {POLICY_ADD_ON} runs there");
        agent.warn("policies", holds.then(warning));
        // `start` has yet to make the DaemonSet.
        if holds && agent.is_set_up()? && is_removed(&agent.client, PROBE).await {
            is_expected = false;
            return Ok(Some(Duration::ZERO));
        }
        Ok(holds.then_some(REMOVAL_POLL))
    };
    Controller::new("hold the pods' connections").on(rule_changes).run(round).await;
}

/// On SIGTERM the add-on deletes its rules. Killed, it leaves them, and they drop just the new connections
/// that it would have judged. So its `preStop` hook kills it.
async fn keep_rules_for_successor(agent: &Agent) {
    hooks::serve(LOCAL, async |call| {
        if !is_removed(&agent.client, HOOK_PATIENCE).await {
            let running = Containers::default().named(POLICY_ADD_ON).await?;
            running.iter().copied().for_each(Process::kill);
        }
        call.answer().await
    })
    .await;
}

/// An add-on that leaves for good must leave no rules behind. In doubt, they stay.
async fn is_removed(client: &Client, patience: Duration) -> bool {
    let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM);
    let found = within(patience, daemon_sets.get_metadata_opt(POLICY_ADD_ON)).await;
    found.is_ok_and(|found| found.is_none_or(|it| it.metadata.deletion_timestamp.is_some()))
}

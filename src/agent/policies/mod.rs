//! Closes the gaps in which the add-on that enforces NetworkPolicies would let everything through.

mod coverage;
mod new_pods;

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};
use tokio::sync::watch;

use super::{Agent, hooks};
use crate::config::{KUBE_SYSTEM, LOCAL, POLICY_ADD_ON};
use crate::host::containers::Containers;
use crate::host::nftables::Family::Inet;
use crate::host::nftables::Rules;
use crate::host::process::Process;
use crate::util::wait::within;

pub const ADD_ON_RULES: Rules = Rules(Inet, POLICY_ADD_ON, None);
/// Within the add-on's grace period.
const HOOK_PATIENCE: Duration = Duration::from_secs(15);

pub async fn run(agent: &Agent, rule_changes: watch::Receiver<Vec<bool>>) {
    tokio::join!(new_pods::run(agent, rule_changes), keep_rules_for_successor(agent));
}

/// On SIGTERM the add-on deletes its rules. Killed, it leaves them, and they drop the new connections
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

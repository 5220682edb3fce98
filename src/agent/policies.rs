//! Keeps NetworkPolicies in force while the pod that enforces them is replaced.
//!
//! On SIGTERM that add-on deletes its packet rules, and all traffic passes until its successor runs. Killed,
//! it leaves them, and they drop the new connections that it would have judged. So its `preStop` hook kills it.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};

use super::{Agent, hooks};
use crate::config::{KUBE_SYSTEM, LOCAL, POLICY_ADD_ON};
use crate::host::containers::Containers;
use crate::host::process::Process;
use crate::util::wait::within;

pub async fn run(agent: &Agent) {
    hooks::serve(LOCAL, async |call| {
        if !is_removed(&agent.client).await {
            let running = Containers::default().named(POLICY_ADD_ON).await?;
            running.iter().copied().for_each(Process::kill);
        }
        call.answer().await
    })
    .await;
}

/// An add-on that leaves for good must take its rules along. In doubt, they stay.
async fn is_removed(client: &Client) -> bool {
    let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM);
    let found = within(Duration::from_secs(15), daemon_sets.get_metadata_opt(POLICY_ADD_ON)).await;
    found.is_ok_and(|found| found.is_none_or(|it| it.metadata.deletion_timestamp.is_some()))
}

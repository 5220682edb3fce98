//! Moving the control plane and kube-proxy to another Kubernetes version, by changing only images.

pub mod agents;
pub mod images;
mod plan;
pub mod rollout;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client, ResourceExt};

pub use self::plan::Plan;
use self::plan::Rollout;
use crate::config::{Component, KUBE_SYSTEM, Version};
use crate::k8s::{self, node};
use crate::ops::status::Overview;
use crate::util::error::{Hint, refuse};

/// In this order. The last two are optional; the bridge network runs in kube-proxy's image.
const DAEMON_SETS: [&str; 5] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "bridge"];

pub async fn check_and_plan(client: &Client, target: &Version) -> Result<Plan> {
    check_healthy(&Overview::of(client).await?)?;
    let mut steps = Vec::new();
    for name in DAEMON_SETS {
        let Some(daemon_set) = daemon_sets(client).get_opt(name).await? else { continue };
        if name == Component::ApiServer.name() {
            let current =
                plan::version_of(&daemon_set).context("the API server's image names no version");
            check_skew(&current.hint("give it a tag such as v1.34.3")?, target)?;
        }
        if let Some(step) = Rollout::new(&daemon_set, target) {
            if !k8s::is_rolled_out(&daemon_set) {
                refuse!("not every pod of {name} is ready, so its rollout would stall"; "see `kubectl -n {KUBE_SYSTEM} get pods -o wide`");
            }
            steps.push(step);
        }
    }
    for node in node::all(client).await? {
        if let Some(version) =
            node::kubelet_version(&node).filter(|version| !version.may_serve_under(target))
        {
            refuse!("the kubelet of {} is {version}, which may not run under {target}", node.name_any(); "upgrade that kubelet first");
        }
    }
    Ok(Plan { target: target.to_string(), steps, failure: None })
}

fn check_healthy(overview: &Overview) -> Result<()> {
    if !overview.healthy {
        refuse!("the control plane is degraded:\n  {}", overview.problems.join("\n  "); "mend that first");
    }
    Ok(())
}

/// An upgrade that is resumed may find a component covered, but never a host that could not cover.
pub async fn check_agents(client: &Client) -> Result<()> {
    if let Some(silent) = Overview::of(client).await?.hosts.iter().find(|it| !it.host.reachable) {
        refuse!("{} does not report", silent.host.node; "start the host and its bootkube-agent, and run the command again");
    }
    Ok(())
}

fn check_skew(current: &Version, target: &Version) -> Result<()> {
    if target.minor > current.minor.saturating_add(1) {
        refuse!("going from {current} to {target} would skip a minor version"; "upgrade to a v1.{} release first", current.minor + 1);
    }
    if target.minor < current.minor {
        refuse!(
            "Kubernetes cannot go back from {current} to {target}";
            "to return to 1.{}, run `bootkube recover` with a backup from before the upgrade", target.minor
        );
    }
    Ok(())
}

fn daemon_sets(client: &Client) -> Api<DaemonSet> {
    Api::namespaced(client.clone(), KUBE_SYSTEM)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_minor_version_and_the_next_are_allowed() {
        let allowed =
            |to: &str| check_skew(&"1.33.4".parse().unwrap(), &to.parse().unwrap()).is_ok();
        assert_eq!(
            ["1.32.9", "1.33.1", "1.33.9", "1.34.0", "1.35.0"].map(allowed),
            [false, true, true, true, false]
        );
    }
}

//! Drains a node before it is rebooted, or gets a kubelet of a newer minor version.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{EvictParams, ListParams, Patch, PatchParams};
use kube::core::{Selector, SelectorExt};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::k8s::pods::{self, all_on_node, owner};
use crate::k8s::{gone, pod};
use crate::rollout::fleet::FleetHost;
use crate::util::error::{Problems, describe, problem};

/// The label of a Node that bootkube has cordoned. The operator's cordons are left as they are.
pub(super) const CORDONED: &str = "bootkube.io/cordoned";
const LISTS_AT_ONCE: usize = 16;

/// Refuses the budgets that would hold up a drain of these nodes for good.
pub async fn check_budgets(client: &Client, nodes: &[String]) -> Result<()> {
    let budgets =
        Api::<PodDisruptionBudget>::all(client.clone()).list(&ListParams::default()).await?;
    let namespaces: BTreeSet<_> = budgets.iter().filter_map(ResourceExt::namespace).collect();
    let mut problems = Problems::default();
    for namespace in namespaces {
        let mut all = Api::<Pod>::namespaced(client.clone(), &namespace)
            .list(&ListParams::default())
            .await?
            .items;
        all.retain(|pod| {
            is_evicted(pod)
                && pods::node(pod).is_some_and(|name| nodes.iter().any(|node| node == name))
        });
        let in_namespace =
            |budget: &&PodDisruptionBudget| budget.namespace().as_ref() == Some(&namespace);
        let here: Vec<_> = budgets.iter().filter(in_namespace).collect();
        let obstacles: BTreeSet<_> = all.iter().filter_map(|pod| obstacle(pod, &here)).collect();
        problems.0.extend(obstacles.iter().map(|obstacle| {
            problem!("in {namespace}, {obstacle}, so a node could not be drained"; "add a replica or loosen the budget, and run the command again")
        }));
    }
    problems.finish()
}

fn obstacle(pod: &Pod, budgets: &[&PodDisruptionBudget]) -> Option<String> {
    let covers = |budget: &&&PodDisruptionBudget| {
        let selector = budget.spec.as_ref().and_then(|spec| spec.selector.clone());
        let selector = selector.and_then(|selector| Selector::try_from(selector).ok());
        selector.is_some_and(|selector| selector.matches(pod.labels()))
    };
    match budgets.iter().filter(covers).collect::<Vec<_>>()[..] {
        [] => None,
        [budget] => {
            let status = budget.status.as_ref()?;
            let never = status.desired_healthy >= status.expected_pods;
            never.then(|| {
                format!("the disruption budget {} can never allow an eviction", budget.name_any())
            })
        }
        [first, second, ..] => Some(format!(
            "the disruption budgets {} and {} cover one pod, which the API then never evicts",
            first.name_any(),
            second.name_any()
        )),
    }
}

/// Fails until the node is empty.
pub async fn run(client: &Client, node: &str) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    if nodes.get(node).await?.spec.and_then(|spec| spec.unschedulable) != Some(true) {
        set_cordon(&nodes, node, true).await?;
    }
    evict(client, node).await
}

pub async fn uncordon(client: &Client, host: &FleetHost) -> Result<()> {
    if host.is_cordoned_by_us {
        set_cordon(&Api::all(client.clone()), &host.name, false).await?;
    }
    Ok(())
}

async fn set_cordon(nodes: &Api<Node>, node: &str, is_on: bool) -> Result<()> {
    let labels = json!({CORDONED: is_on.then_some("")});
    let patch =
        json!({"metadata": {"labels": labels}, "spec": {"unschedulable": is_on.then_some(true)}});
    gone(nodes.patch(node, &PatchParams::default(), &Patch::Merge(patch)).await)
}

/// Evicts one pod of each owner at a time, so that a workload with no budget, such as DNS, keeps running.
async fn evict(client: &Client, node: &str) -> Result<()> {
    let mut left = all_on_node(client, node).await?;
    left.retain(is_evicted);
    left.sort_by_key(|pod| pod.metadata.deletion_timestamp.is_none());
    let mut owners = BTreeSet::new();
    let mut waiting_for = None;
    for pod in left.iter().filter(|pod| owners.insert(owner(pod).map(|owner| owner.uid.clone()))) {
        let namespace = pod.namespace().unwrap_or_default();
        let name = pod.name_any();
        let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
        let why = match pod.metadata.deletion_timestamp {
            Some(_) => None,
            None => gone(pods.evict(&name, &EvictParams::default()).await).err(),
        };
        let why = why.map_or_else(|| "it is terminating".into(), |error| describe(&error));
        waiting_for = Some(format!("{namespace}/{name}: {why}"));
    }
    waiting_for.map_or(Ok(()), |pod| bail!(pod))
}

/// Fails until the DaemonSets that a node cannot work without are ready on each of these.
pub async fn check_node_pods(client: &Client, nodes: &[String]) -> Result<()> {
    let is_vital = |pod: &&Pod| {
        owner(pod).is_some_and(|owner| owner.kind == "DaemonSet")
            && pod
                .spec
                .iter()
                .any(|spec| spec.priority_class_name.as_deref() == Some("system-node-critical"))
    };
    for node in nodes {
        if let Some(late) =
            all_on_node(client, node).await?.iter().filter(is_vital).find(|it| !pod::is_ready(it))
        {
            let why = pods::failure(late).unwrap_or("it is not ready yet".into());
            bail!("{} on {node}: {why}", late.name_any());
        }
    }
    Ok(())
}

/// The running pods on these nodes that no controller would make again, as `NAMESPACE/NAME`.
pub async fn unowned_pods(client: &Client, nodes: &[String]) -> Result<Vec<String>> {
    let each = stream::iter(nodes).map(|node| all_on_node(client, node)).buffered(LISTS_AT_ONCE);
    let unowned = each.map_ok(|pods| {
        let unowned = pods.iter().filter(|pod| owner(pod).is_none() && !pod::has_ended(pod));
        unowned
            .map(|pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any()))
            .collect()
    });
    unowned.try_concat().await
}

/// A pod with no owner would be lost for good, so it stays, like a DaemonSet's pod or a static pod.
fn is_evicted(pod: &Pod) -> bool {
    let is_movable = |owner: &OwnerReference| !["DaemonSet", "Node"].contains(&&*owner.kind);
    !pod::has_ended(pod) && owner(pod).is_some_and(is_movable)
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_budget_is_an_obstacle_only_if_even_a_healthy_workload_could_spare_no_pod() {
        let pod = from_value(json!({"metadata": {"labels": {"app": "web"}}})).unwrap();
        let budget = |app: &str, desired: u8| -> PodDisruptionBudget {
            let status = json!({"currentHealthy": 0, "disruptionsAllowed": 0, "desiredHealthy": desired, "expectedPods": 2});
            from_value(
                json!({"spec": {"selector": {"matchLabels": {"app": app}}}, "status": status}),
            )
            .unwrap()
        };
        assert_eq!(obstacle(&pod, &[&budget("web", 1), &budget("other", 2)]), None);
        assert!(obstacle(&pod, &[&budget("web", 2)]).unwrap().contains("can never allow"));
        assert!(
            obstacle(&pod, &[&budget("web", 1), &budget("web", 0)])
                .unwrap()
                .contains("cover one pod")
        );
    }
}

//! Gives Nodes the labels and taints of their pools, and keeps a node from taking another pool's.
//!
//! A worker's pool is in its Host, which outlives its Node, so a kubelet that registers again lands in the same.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::record::{self, Host, HostSpec};
use crate::config::node::taint_id;
use crate::config::pools::{CONTROL_PLANE_POOL, POOL_LABEL, WORKER_POOL};
use crate::k8s::{MANAGER, gone, node};
use crate::revision::RevisionData;
use crate::util::text::join;

/// The annotation that holds a Node's [`FromPool`].
const FROM_POOL: &str = "bootkube.io/from-pool";
const POLICY: &str = "pools.bootkube.io";
const WRITES_AT_ONCE: usize = 16;

/// What a pool has done to a Node, so that it can be taken back and nothing else is.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FromPool {
    labels: BTreeSet<String>,
    taints: BTreeSet<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    replaces_usual_taint: bool,
}

/// Each Node that is not as its pool has it, as it should be.
pub async fn unsettled(client: &Client, revision: &RevisionData) -> Result<Vec<Node>> {
    let (nodes, (hosts, _)) = tokio::try_join!(node::all(client), record::all(client))?;
    let hosts: BTreeMap<_, _> = hosts.iter().map(|host| (host.name_any(), host)).collect();
    let change = |node: &Node| changed(node, hosts.get(&node.name_any()).copied(), revision);
    nodes.iter().filter_map(|node| change(node).transpose()).collect()
}

pub async fn settle_all(admin: &Client, revision: &RevisionData) -> Result<()> {
    guard_labels(admin, revision).await?;
    let writes = unsettled(admin, revision).await?.into_iter().map(|node| write(admin, node));
    stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).try_collect().await
}

pub async fn settle(admin: &Client, name: &str, revision: &RevisionData) -> Result<()> {
    let Some(node) = Api::<Node>::all(admin.clone()).get_opt(name).await? else { return Ok(()) };
    match changed(&node, record::one(admin, name).await?.as_ref(), revision)? {
        Some(node) => write(admin, node).await,
        None => Ok(()),
    }
}

/// Names a worker's pool in its Host. Outside `worker`, the Host then outlives its Node: a kubelet
/// that registers again must not land in another pool.
pub async fn record(admin: &Client, name: &str, pool: &str) -> Result<()> {
    let hosts = Api::<Host>::all(admin.clone());
    let pool = Some(pool.to_owned()).filter(|pool| pool != WORKER_POOL);
    match record::one(admin, name).await? {
        Some(host) if host.spec.pool != pool => {
            let patch = json!({"metadata": {"ownerReferences": null}, "spec": {"pool": pool}});
            hosts.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        None if pool.is_some() => {
            let host = Host::new(name, HostSpec { pool, ..HostSpec::default() });
            hosts.create(&PostParams::default(), &host).await?;
        }
        _ => {}
    }
    Ok(())
}

/// `None` if the Node is as it should be. One with no Host is in no pool, as its role is not known yet.
fn changed(node: &Node, host: Option<&Host>, revision: &RevisionData) -> Result<Option<Node>> {
    let Some(recorded) = host.map(|host| host.spec.pool()) else { return Ok(None) };
    let settled = in_pool(node, revision.pool_of(&node.name_any(), recorded), revision)?;
    Ok(Some(settled).filter(|settled| settled != node))
}

fn in_pool(node: &Node, pool: &str, revision: &RevisionData) -> Result<Node> {
    let mut node = node.clone();
    let noted = node.annotations_mut().remove(FROM_POOL);
    let before: FromPool =
        noted.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
    let (labels, wanted) = (revision.pool(pool).labels, revision.taints_of(pool)?);
    let now = FromPool {
        labels: labels.keys().cloned().collect(),
        taints: wanted.iter().map(taint_id).collect(),
        replaces_usual_taint: pool == CONTROL_PLANE_POOL && revision.replaces_usual_taint(),
    };

    node.labels_mut().retain(|key, _| !before.labels.contains(key));
    node.labels_mut().extend(labels.into_iter().chain([(POOL_LABEL.into(), pool.into())]));

    let usual = node::usual_taint();
    let is_ours = |id: &String| {
        before.taints.contains(id)
            || now.taints.contains(id)
            || (now.replaces_usual_taint != before.replaces_usual_taint && *id == taint_id(&usual))
    };
    let mut missing: Vec<_> = wanted.into_iter().map(without_empty_value).collect();
    missing
        .extend((before.replaces_usual_taint && !now.replaces_usual_taint).then(|| usual.clone()));
    let spec = node.spec.get_or_insert_default();
    let mut taints = spec.taints.take().unwrap_or_default();
    // A taint that stays keeps its place, and the time at which it was added.
    taints.retain(|taint| {
        let same = missing
            .iter()
            .position(|it| taint_id(it) == taint_id(taint) && it.value == taint.value);
        same.map(|place| missing.remove(place)).is_some() || !is_ours(&taint_id(taint))
    });
    taints.append(&mut missing);
    spec.taints = Some(taints).filter(|taints| !taints.is_empty());

    if now != FromPool::default() {
        node.annotations_mut().insert(FROM_POOL.into(), serde_json::to_string(&now)?);
    }
    node.metadata.annotations.take_if(|annotations| annotations.is_empty());
    Ok(node)
}

/// The API leaves an empty value out.
fn without_empty_value(mut taint: Taint) -> Taint {
    taint.value.take_if(|value| value.is_empty());
    taint
}

/// Fails if the Node has changed since it was read.
async fn write(admin: &Client, node: Node) -> Result<()> {
    let set = |path: &str, value| json!({"op": "add", "path": path, "value": value});
    let patch = json!([
        set("/metadata/resourceVersion", json!(node.resource_version())),
        set("/metadata/labels", json!(node.labels())),
        set("/metadata/annotations", json!(node.annotations())),
        set("/spec/taints", json!(node.spec.as_ref().and_then(|spec| spec.taints.as_ref()))),
    ]);
    let patch = Patch::<()>::Json(serde_json::from_value(patch)?);
    gone(
        Api::<Node>::all(admin.clone())
            .patch(&node.name_any(), &PatchParams::default(), &patch)
            .await,
    )
}

/// Keeps kubelets from changing any pool's labels, and pods from doing so through a Node's status.
async fn guard_labels(admin: &Client, revision: &RevisionData) -> Result<()> {
    let labels = revision.pools.values().flat_map(|pool| pool.setting.labels.keys());
    let keys: BTreeSet<_> = labels.map(String::as_str).chain([POOL_LABEL]).collect();
    let is_kept = |map: &str| {
        let of = |object: &str| format!("{object}.metadata.?{map}[?key]");
        format!(
            "oldObject == null ? !{}.hasValue() : {} == {}",
            of("object"),
            of("object"),
            of("oldObject")
        )
    };
    let by_a_node = "request.userInfo.username.startsWith('system:node:') || \
        (request.?subResource.orValue('') == 'status' && request.userInfo.username.startsWith('system:serviceaccount:'))";
    let message = "only its pool may give a node these labels";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["nodes", "nodes/status"]});
    let policy: ValidatingAdmissionPolicy = serde_json::from_value(json!({
        "metadata": {"name": POLICY},
        "spec": {
            "matchConstraints": {"resourceRules": [rule]},
            "matchConditions": [{"name": "by-a-node", "expression": by_a_node}],
            "validations": [
                {"expression": format!("{}.all(key, {})", json!(keys), is_kept("labels")), "message": format!("{message}: {}", join(&keys, ", "))},
                {"expression": format!("['{FROM_POOL}'].all(key, {})", is_kept("annotations")), "message": message},
            ],
        },
    }))?;
    let binding: ValidatingAdmissionPolicyBinding = serde_json::from_value(json!({
        "metadata": {"name": POLICY},
        "spec": {"policyName": POLICY, "validationActions": ["Deny"]},
    }))?;
    let force = &PatchParams::apply(MANAGER).force();
    Api::<ValidatingAdmissionPolicy>::all(admin.clone())
        .patch(POLICY, force, &Patch::Apply(policy))
        .await?;
    Api::<ValidatingAdmissionPolicyBinding>::all(admin.clone())
        .patch(POLICY, force, &Patch::Apply(binding))
        .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::assets::pools::NodePool;
    use crate::revision::tests::sample;

    fn with_pool(name: &str, setting: Value) -> RevisionData {
        let pool = NodePool { setting: serde_json::from_value(setting).unwrap(), kubelet: None };
        RevisionData { pools: [(name.into(), pool)].into(), ..sample() }
    }

    fn taints(node: &Node) -> Vec<String> {
        node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).map(taint_id).collect()
    }

    #[test]
    fn what_leaves_a_pool_leaves_its_nodes_and_what_others_set_stays() {
        let theirs = json!({"metadata": {"labels": {"own": "1"}}, "spec": {"taints": [{"key": "own", "effect": "NoExecute"}]}});
        let node: Node = serde_json::from_value(theirs).unwrap();
        let revision =
            with_pool("gpu", json!({"labels": {"gpu": "a"}, "taints": ["gpu:NoSchedule"]}));
        let marked = in_pool(&node, "gpu", &revision).unwrap();
        assert_eq!(json!(marked.labels()), json!({POOL_LABEL: "gpu", "gpu": "a", "own": "1"}));
        assert_eq!(taints(&marked), ["own:NoExecute", "gpu:NoSchedule"]);
        assert_eq!(in_pool(&marked, "gpu", &revision).unwrap(), marked);

        for (pool, revision) in [("gpu", sample()), ("worker", revision)] {
            let mut left = in_pool(&marked, pool, &revision).unwrap();
            assert_eq!(left.labels_mut().remove(POOL_LABEL).unwrap(), pool);
            assert_eq!(left, node);
        }
    }

    #[test]
    fn a_list_of_taints_replaces_the_control_planes_usual_one_until_it_leaves_the_config() {
        let node: Node =
            serde_json::from_value(json!({"spec": {"taints": [node::usual_taint()]}})).unwrap();
        let settled = |node, revision| in_pool(node, CONTROL_PLANE_POOL, &revision).unwrap();
        let open = settled(&node, with_pool(CONTROL_PLANE_POOL, json!({"taints": []})));
        assert_eq!(taints(&open), [""; 0]);
        assert_eq!(taints(&settled(&open, sample())), taints(&node));
        let never_tainted = Node::default();
        assert_eq!(taints(&settled(&never_tainted, sample())), [""; 0]);
    }
}

//! Puts this host's Node back if it is deleted. A kubelet registers only at its start, and without the label.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::config::CONTROL_PLANE;
use crate::k8s::{cache, node};

const RECORD: &str = "node";

pub async fn run(plane: &Plane<'_>) {
    Controller::new("keep this host's Node")
        .on(&plane.agent.node)
        .on(&plane.claim.subscribe())
        .on(&plane.agent.mended.subscribe())
        .run(async || round(plane).await)
        .await;
}

async fn round(plane: &Plane<'_>) -> Result<Again> {
    let store = &plane.agent.store;
    let Some(present) = cache::only(&plane.agent.node).filter(|_| plane.is_member()) else {
        return Ok(None);
    };
    match (present.map(lasting_fields), store.load::<Node>(RECORD)?) {
        (None, Some(mut last)) if plane.is_still_member().await? => {
            last.metadata.uid = None;
            Api::all(plane.admin.clone()).create(&PostParams::default(), &last).await?;
            tracing::info!("put this host's Node back");
        }
        (None, _) => {}
        (Some(new), Some(last))
            if new.uid() != last.uid() && is_labelled(&last) && !is_labelled(&new) =>
        {
            node::make_control_plane(&plane.admin, plane.agent.name(), node::is_tainted(&last))
                .await?;
            tracing::info!("gave this host's new Node its label");
        }
        (Some(present), _) => drop(store.change(move |store| store.save(RECORD, &present)).await?),
    }
    Ok(None)
}

fn is_labelled(node: &Node) -> bool {
    node.labels().contains_key(CONTROL_PLANE)
}

/// Drops what the kubelet and the controllers would put back, or get wrong.
fn lasting_fields(mut node: Node) -> Node {
    let ObjectMeta { name, uid, labels, annotations, .. } = std::mem::take(&mut node.metadata);
    node.metadata = ObjectMeta { name, uid, labels, annotations, ..ObjectMeta::default() };
    node.status = None;
    for taints in node.spec.iter_mut().flat_map(|spec| &mut spec.taints) {
        taints.retain(|taint| !taint.key.starts_with("node.kubernetes.io/"));
    }
    node
}

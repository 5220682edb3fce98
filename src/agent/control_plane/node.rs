//! Puts this host's Node back if it is deleted. A kubelet registers only at its start, and without the label.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::config::CONTROL_PLANE;
use crate::k8s::cache::{self, Cache, Watch};
use crate::k8s::node;

const RECORD: &str = "node";

pub async fn run(plane: &Plane<'_>) {
    let own = Watch::of(Api::all(plane.agent.client.clone())).named(plane.agent.name());
    let own = own.trimmed(keep_lasting_fields).start();
    let controller = Controller::new("keep this host's Node").on(&own).on(&plane.claim.subscribe());
    controller.on(&plane.agent.mended.subscribe()).run(async || round(plane, &own).await).await;
}

async fn round(plane: &Plane<'_>, own: &Cache<Node>) -> Result<Again> {
    let store = &plane.agent.store;
    let Some(present) = cache::only(own).filter(|_| plane.is_member()) else { return Ok(None) };
    match (present, store.load::<Node>(RECORD)?) {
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
fn keep_lasting_fields(node: &mut Node) {
    let ObjectMeta { name, uid, labels, annotations, .. } = std::mem::take(&mut node.metadata);
    node.metadata = ObjectMeta { name, uid, labels, annotations, ..ObjectMeta::default() };
    node.status = None;
    for taints in node.spec.iter_mut().flat_map(|spec| &mut spec.taints) {
        taints.retain(|taint| !taint.key.starts_with("node.kubernetes.io/"));
    }
}

//! Keeps bootkube's own objects in the cluster, and out of it what applying the assets again brings back.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, ObjectMeta,
};
use kube::{Api, ResourceExt};

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::cluster::{self, BLANKET_APPROVAL, published};
use crate::config::token::{SECRET_TYPE, TTL_ANNOTATION};
use crate::config::{BOOTKUBE, KUBE_SYSTEM};
use crate::k8s::feed::{self, Feed, Watch};
use crate::k8s::manifest::Manifest;
use crate::k8s::{MANAGER, gone};
use crate::revision::Revision;
use crate::revision::format_1::INVITATION;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// There are many of these watches, and none is urgent while the API is away.
const PAUSE: Duration = Duration::from_secs(5);

pub async fn run(plane: &Plane<'_>, objects: Vec<Manifest>) {
    tokio::join!(
        own_objects(plane, objects),
        invitation(plane),
        blanket_approval(plane),
        revived_tokens(plane)
    );
}

async fn own_objects(plane: &Plane<'_>, objects: Vec<Manifest>) {
    let feeds: Vec<_> = objects.into_iter().map(|object| watch(plane, &object)).collect();
    let controller = Controller::new("keep bootkube's own objects").on(&plane.view.subscribe());
    let controller = feeds.iter().fold(controller, Controller::on);
    // They may be those of an older agent.
    let mut is_applied = false;
    let round = async || {
        let is_missing = |feed| matches!(feed::only(feed), Some(None));
        if plane.view.borrow().api_is_up() && (!is_applied || feeds.iter().any(is_missing)) {
            cluster::install(&plane.admin, Deadline::after(Span(Duration::from_secs(5)))).await?;
            is_applied = true;
        }
        Ok(None)
    };
    controller.run(round).await;
}

fn watch(plane: &Plane, object: &Manifest) -> Feed<DynamicObject> {
    let version = object.api_version().rsplit('/').next().unwrap_or_default();
    let kind =
        ApiResource::from_gvk(&GroupVersionKind::gvk(object.group(), version, object.kind()));
    let api = match object.text("/metadata/namespace") {
        Some(namespace) => Api::namespaced_with(plane.admin.clone(), namespace, &kind),
        None => Api::all_with(plane.admin.clone(), &kind),
    };
    Watch::of(api).named(object.name()).trimmed(name_only).pausing_at_most(PAUSE).start()
}

fn name_only(object: &mut DynamicObject) {
    object.data.take();
    object.metadata = ObjectMeta { name: object.metadata.name.take(), ..ObjectMeta::default() };
}

async fn invitation(plane: &Plane<'_>) {
    let maps = Api::<ConfigMap>::namespaced(plane.admin.clone(), BOOTKUBE);
    let invitation = Watch::of(maps).named(INVITATION).start();
    // An operator may have changed it there since the revision was made.
    let mut endpoint = None;
    let round = async || -> Result<Again> {
        match (feed::only(&invitation), feed::only(&plane.agent.published).flatten()) {
            (Some(Some(present)), _) => endpoint = published::endpoint_of(&present).ok(),
            (Some(None), Some(published)) => {
                let revision = published.spec.revision;
                let endpoint = endpoint.clone().or(revision.endpoint.clone());
                published::invite(&plane.admin, &Revision { endpoint, ..revision }).await?;
            }
            _ => {}
        }
        Ok(None)
    };
    Controller::new("keep the invitation")
        .on(&invitation)
        .on(&plane.agent.published)
        .run(round)
        .await;
}

/// Older assets bring it back whenever they are applied.
async fn blanket_approval(plane: &Plane<'_>) {
    let bindings = Api::<ClusterRoleBinding>::all(plane.admin.clone());
    let binding = Watch::of(bindings.clone()).named(BLANKET_APPROVAL).start();
    let round = async || {
        if let Some(Some(_)) = feed::only(&binding) {
            gone(bindings.delete(BLANKET_APPROVAL, &DeleteParams::default()).await)?;
            tracing::info!(
                "deleted the binding {BLANKET_APPROVAL}, as agents now approve each node"
            );
        }
        Ok(None)
    };
    Controller::new("withdraw the blanket approval").on(&binding).run(round).await;
}

/// Only `start` gives a rendered token its expiry. In assets of format 1 it works without.
async fn revived_tokens(plane: &Plane<'_>) {
    let kind = ApiResource::erase::<Secret>(&());
    let secrets = Api::<DynamicObject>::namespaced_with(plane.admin.clone(), KUBE_SYSTEM, &kind);
    let of_type = format!("type={SECRET_TYPE}");
    let tokens = Watch::of(secrets.clone()).fields(&of_type).trimmed(name_only).start();
    let is_revived = |token: &&DynamicObject| {
        token.annotations().contains_key(TTL_ANNOTATION)
            && !token.managed_fields().is_empty()
            && token.managed_fields().iter().all(|it| it.manager.as_deref() != Some(MANAGER))
    };
    let round = async || {
        if feed::all(&tokens).is_some_and(|tokens| !tokens.is_empty()) {
            let all = secrets.list(&ListParams::default().fields(&of_type)).await?;
            for name in all.iter().filter(is_revived).map(ResourceExt::name_any) {
                gone(secrets.delete(&name, &DeleteParams::default()).await)?;
                tracing::info!("deleted {name}, a rendered token that was applied again");
            }
        }
        Ok(None)
    };
    Controller::new("withdraw revived tokens").on(&tokens).run(round).await;
}

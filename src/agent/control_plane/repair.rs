//! Keeps bootkube's own objects in the cluster.

use std::time::Duration;

use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};

use super::Plane;
use crate::agent::control::Controller;
use crate::cluster;
use crate::k8s::cache::{self, Cache, Watch};
use crate::k8s::manifest::Manifest;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// There are many of these watches, and none is urgent while the API is away.
const MAX_WATCH_BACKOFF: Duration = Duration::from_secs(5);

pub async fn run(plane: &Plane<'_>, objects: Vec<Manifest>) {
    let caches: Vec<_> = objects.into_iter().map(|object| watch(plane, &object)).collect();
    let controller = Controller::new("keep bootkube's own objects").on(&plane.view.subscribe());
    let controller = caches.iter().fold(controller, Controller::on);
    // Apply once even if nothing is missing: the objects may be from another release.
    let mut is_applied = false;
    let round = async || {
        let is_missing = |cache| matches!(cache::only(cache), Some(None));
        if plane.view.borrow().api_is_up() && (!is_applied || caches.iter().any(is_missing)) {
            cluster::install(&plane.admin, Deadline::after(Span(Duration::from_secs(5)))).await?;
            is_applied = true;
        }
        Ok(None)
    };
    controller.run(round).await;
}

fn watch(plane: &Plane, object: &Manifest) -> Cache<DynamicObject> {
    let version = object.api_version().rsplit('/').next().unwrap_or_default();
    let kind =
        ApiResource::from_gvk(&GroupVersionKind::gvk(object.group(), version, object.kind()));
    let api = match object.text("/metadata/namespace") {
        Some(namespace) => Api::namespaced_with(plane.admin.clone(), namespace, &kind),
        None => Api::all_with(plane.admin.clone(), &kind),
    };
    Watch::of_kind(api, kind)
        .named(object.name())
        .trimmed(cache::name_only)
        .pausing_at_most(MAX_WATCH_BACKOFF)
        .start()
}

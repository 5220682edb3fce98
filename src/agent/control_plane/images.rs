//! Keeps the images that this host's control plane needs, and its API server in place while one is missing.
//!
//! The DaemonSet's controller would delete the one server that can run, so a label and a policy keep its pod.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::watch;

use super::Plane;
use crate::agent::control::{self, Again, Controller};
use crate::config::{Component, KUBE_SYSTEM};
use crate::etcd;
use crate::fallback::History;
use crate::host::cri::Unimplemented;
use crate::host::images::HostImages;
use crate::host::kubelet;
use crate::host::runtime::Runtime;
use crate::k8s::pod;
use crate::util::text::some_of;

/// The policy `held.bootkube.io` keeps controllers from deleting a pod with this label.
const HELD: &str = "bootkube.io/held";
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const PULL_INTERVAL: Duration = Duration::from_secs(60);

pub async fn run(plane: &Plane<'_>) {
    let socket = &kubelet::runtime_socket();
    let missing = &watch::Sender::default();
    let keep = Controller::new("keep the control plane's images")
        .run(async || round(plane, socket, missing).await);
    let pull = Controller::new("pull a missing image")
        .on(&missing.subscribe())
        .taking_at_most(Duration::MAX);
    let pull_all = async || {
        let images: BTreeSet<String> = missing.borrow().clone();
        for image in &images {
            // `status` has the warning, and the next try comes soon enough.
            let _ = HostImages::at(socket).await?.pull(image).await;
        }
        Ok((!images.is_empty()).then_some(PULL_INTERVAL))
    };
    tokio::join!(keep, pull.run(pull_all));
}

async fn round(
    plane: &Plane<'_>,
    socket: &str,
    missing: &watch::Sender<BTreeSet<String>>,
) -> Result<Again> {
    let mut needed = BTreeSet::from_iter(Runtime::ask(socket).await?.pause_image);
    let etcd = etcd::pod::installed(&plane.agent.host).ok().and_then(|pod| pod.spec);
    let mut of_api = needed.clone();
    needed.extend(etcd.iter().flat_map(pod::images).cloned());
    let mut for_undo = BTreeSet::new();
    for component in Component::ALL {
        let specs = History { store: &plane.agent.store, component }.fallback_specs()?;
        let of_copy = || specs.iter().take(1).flat_map(|spec| pod::images(&spec.pod)).cloned();
        needed.extend(of_copy());
        of_api.extend(of_copy().filter(|_| component == Component::ApiServer));
        let running = plane.pod(component).and_then(|pod| pod.spec);
        for_undo.extend(
            specs.iter().map(|spec| &spec.pod).chain(&running).flat_map(pod::images).cloned(),
        );
    }

    let images = HostImages::at(socket).await?;
    match images.pin_needed(&(&needed | &for_undo)).await {
        // Only containerd can pin.
        Err(error) if error.is::<Unimplemented>() => {}
        pinned => pinned?,
    }
    // While the host is being set up, its kubelet may still be pulling.
    let lacking =
        if plane.agent.is_set_up()? { images.missing(&needed).await? } else { Vec::new() };
    plane.agent.warn("images", some_of(&lacking).map(|names| {
        format!("it lacks the image {names}, and so could not start its control plane again; make it pullable, or import it")
    }));
    control::update(missing, |missing| *missing = lacking.iter().copied().cloned().collect());
    hold_api_server(plane, lacking.iter().any(|image| of_api.contains(*image))).await?;
    Ok(Some(CHECK_INTERVAL))
}

async fn hold_api_server(plane: &Plane<'_>, is_held: bool) -> Result<()> {
    if let Some(pod) =
        plane.pod(Component::ApiServer).filter(|pod| pod.labels().contains_key(HELD) != is_held)
    {
        let patch =
            Patch::Merge(json!({"metadata": {"labels": {HELD: is_held.then_some("true")}}}));
        Api::<Pod>::namespaced(plane.admin.clone(), KUBE_SYSTEM)
            .patch(&pod.name_any(), &PatchParams::default(), &patch)
            .await?;
    }
    Ok(())
}

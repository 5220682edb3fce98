//! Has every host pull the new images before anything is stopped for them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client};
use serde_json::json;

use super::{Plan, daemon_sets};
use crate::config::KUBE_SYSTEM;
use crate::k8s::pods;
use crate::util::error::problem;
use crate::util::say;
use crate::util::wait::Deadline;

const LABEL: &str = "bootkube.io/pull";

pub async fn pull(client: &Client, plan: &Plan, deadline: Deadline) -> Result<()> {
    let (api, ours) =
        (Api::<Pod>::namespaced(client.clone(), KUBE_SYSTEM), ListParams::default().labels(LABEL));
    let remove =
        async || api.delete_collection(&DeleteParams::default().grace_period(0), &ours).await;
    remove().await?;
    let pullers = pullers(client, plan).await?;
    say::step(format_args!("pulling the images on {} nodes", pullers.len()));
    for pod in &pullers {
        api.create(&PostParams::default(), pod).await?;
    }
    let outcome =
        deadline.until("the images", async || progress(&api.list(&ours).await?.items)).await;
    remove().await?;
    outcome?
}

/// For each node, a pod whose containers are the images that it will need.
async fn pullers(client: &Client, plan: &Plan) -> Result<Vec<Pod>> {
    let (running, mut nodes, mut secrets) =
        (pods::all(client).await?, BTreeMap::<_, BTreeSet<_>>::new(), Vec::new());
    for step in &plan.steps {
        let template = daemon_sets(client)
            .get(&step.daemon_set)
            .await?
            .spec
            .and_then(|spec| spec.template.spec);
        secrets
            .extend(template.and_then(|pod: PodSpec| pod.image_pull_secrets).unwrap_or_default());
        for node in
            running.iter().filter(|pod| pods::is_of(pod, &step.daemon_set)).filter_map(pods::node)
        {
            nodes.entry(node).or_default().extend(step.changes.iter().map(|change| &change.to));
        }
    }
    let container = |(number, image): (usize, &&String)| {
        // Every image has this program. Whether it runs does not matter: by then the image is there.
        json!({"name": format!("image-{number}"), "image": image, "command": ["/go-runner", "-h"]})
    };
    let puller = |(node, images): (&str, BTreeSet<&String>)| {
        serde_json::from_value(json!({
            "metadata": {"generateName": "bootkube-pull-", "labels": {LABEL: ""}},
            "spec": {
                "nodeName": node,
                "hostNetwork": true,
                "restartPolicy": "Never",
                "automountServiceAccountToken": false,
                "imagePullSecrets": secrets,
                "tolerations": [{"operator": "Exists"}],
                "containers": images.iter().enumerate().map(container).collect::<Vec<_>>(),
            },
        }))
    };
    Ok(nodes.into_iter().map(puller).collect::<Result<_, _>>()?)
}

/// An error while the pods are still at it; then the outcome.
fn progress(pullers: &[Pod]) -> Result<Result<()>> {
    let node = |pod| pods::node(pod).unwrap_or_default();
    for pod in pullers {
        if let Some(container) =
            pods::containers(pod).find(|container| pods::lacks_image(container))
        {
            let (node, image) = (node(pod), &container.image);
            return Ok(Err(
                problem!("{node} cannot get the image {image}"; "check the version, or mirror the image to your registry"),
            ));
        }
    }
    let is_done = |pod| {
        pods::containers(pod).next().is_some()
            && pods::containers(pod).all(|it| !it.image_id.is_empty())
    };
    match pullers.iter().find(|pod| !is_done(pod)) {
        Some(pod) => bail!("{} is still pulling", node(pod)),
        None => Ok(Ok(())),
    }
}

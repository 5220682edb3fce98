//! Has every host pull the new images before anything is stopped for them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{Container, LocalObjectReference, Pod, PodSpec, Toleration};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client};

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
    Ok(nodes.iter().map(|(node, images)| puller(node, images, &secrets)).collect())
}

fn puller(node: &str, images: &BTreeSet<&String>, secrets: &[LocalObjectReference]) -> Pod {
    let container = |(number, image): (usize, &&String)| Container {
        name: format!("image-{number}"),
        image: Some(image.to_string()),
        // Every image has this program. Whether it runs does not matter: by then the image is there.
        command: Some(vec!["/go-runner".into(), "-h".into()]),
        ..Container::default()
    };
    let any_taint = Toleration { operator: Some("Exists".into()), ..Toleration::default() };
    Pod {
        metadata: ObjectMeta {
            generate_name: Some("bootkube-pull-".into()),
            labels: Some([(LABEL.into(), String::new())].into()),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            node_name: Some(node.into()),
            host_network: Some(true),
            restart_policy: Some("Never".into()),
            automount_service_account_token: Some(false),
            image_pull_secrets: Some(secrets.into()),
            tolerations: Some(vec![any_taint]),
            containers: images.iter().enumerate().map(container).collect(),
            ..PodSpec::default()
        }),
        status: None,
    }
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

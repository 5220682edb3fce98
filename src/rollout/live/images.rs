//! Has every host pull the new images before anything is stopped for them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, LocalObjectReference, Pod, PodSpec, Toleration,
};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

use super::workload::RunningWorkload;
use crate::config::KUBE_SYSTEM;
use crate::k8s::{node, pod, pods};
use crate::rollout::fleet::FleetHost;
use crate::rollout::workload::Kind;
use crate::util::error::problem;
use crate::util::say;
use crate::util::wait::{Deadline, failed};

const LABEL: &str = "bootkube.io/pull";

#[derive(Default)]
pub struct Images {
    by_node: BTreeMap<String, BTreeSet<String>>,
    secrets: Vec<LocalObjectReference>,
}

impl Images {
    /// Adds `images` for the nodes of a DaemonSet. They are pulled with the pull Secrets of `pod`.
    pub fn add<'a>(
        &mut self,
        running: &RunningWorkload,
        images: impl Iterator<Item = &'a String>,
        pod: &PodSpec,
    ) {
        // A Deployment keeps its old pods until the new ones run, and so needs no image beforehand.
        for image in images.filter(|_| running.workload.kind == Kind::DaemonSet) {
            running.nodes.iter().for_each(|node| self.add_one(node, image));
        }
        self.secrets.extend(pod.image_pull_secrets.iter().flatten().cloned());
    }

    pub fn add_for_control_plane(&mut self, fleet: &[FleetHost], image: &str) {
        let hosts = fleet.iter().filter(|host| host.on_control_plane && host.kubelet_reports);
        hosts.for_each(|host| self.add_one(&host.name, image));
    }

    fn add_one(&mut self, node: &str, image: &str) {
        self.by_node.entry(node.into()).or_default().insert(image.into());
    }

    pub async fn pull(&self, client: &Client, deadline: Deadline) -> Result<()> {
        if self.by_node.is_empty() {
            return Ok(());
        }
        let api = Api::<Pod>::namespaced(client.clone(), KUBE_SYSTEM);
        let ours = ListParams::default().labels(LABEL);
        let remove =
            async || api.delete_collection(&DeleteParams::default().grace_period(0), &ours).await;
        remove().await?;
        say::step(format_args!("pulling the images on {} nodes", self.by_node.len()));
        for (node, images) in &self.by_node {
            api.create(&PostParams::default(), &puller(node, images, &self.secrets)).await?;
        }
        let check = async || {
            let nodes = node::all(client).await?;
            let alive = nodes.iter().filter(|node| node::is_alive(node));
            let alive: BTreeSet<_> = alive.map(ResourceExt::name_any).collect();
            let mut pullers = api.list(&ours).await?.items;
            pullers.retain(|pod| pods::node(pod).is_some_and(|node| alive.contains(node)));
            progress(&pullers)
        };
        let outcome = deadline.gently("the images", check).await;
        outcome.and(remove().await.map(drop).map_err(Into::into))
    }
}

/// A pod with one container for each image, so that the kubelet pulls them.
fn puller(node: &str, images: &BTreeSet<String>, secrets: &[LocalObjectReference]) -> Pod {
    let container = |(number, image): (usize, &String)| Container {
        name: format!("image-{number}"),
        image: Some(image.to_string()),
        // Some images lack this program. Whether it runs does not matter: by then the image is there.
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

/// Fails while a pod is still pulling.
fn progress(pullers: &[Pod]) -> Result<()> {
    let node = |pod| pods::node(pod).unwrap_or_default();
    for pod in pullers {
        if let Some(container) =
            pods::containers(pod).find(|container| pods::lacks_image(container))
        {
            let node = node(pod);
            let image = &container.image;
            return Err(failed(
                problem!("{node} cannot get the image {image}"; "check the version, or mirror the image to your registry"),
            ));
        }
    }
    let is_done =
        |pod| pods::containers(pod).next().is_some() && pods::containers(pod).all(has_image);
    let mut waiting = pullers.iter().filter(|pod| !is_done(pod));
    if let Some((pod, cause)) = waiting.clone().find_map(|pod| Some((pod, rejection(pod)?))) {
        return Err(failed(
            problem!("{} cannot pull images: {cause}", node(pod); "make room on that node, and run the command again"),
        ));
    }
    match waiting.next() {
        Some(pod) => bail!("{} is still pulling", node(pod)),
        None => Ok(()),
    }
}

/// Why the kubelet has refused or evicted the pod, as it does on a full disk. It never runs that pod again.
fn rejection(pod: &Pod) -> Option<&str> {
    let status = pod.status.as_ref().filter(|_| pod::phase(pod) == Some("Failed"))?;
    status.message.as_deref().map(str::trim)
}

/// If the program is missing, containerd makes a container that cannot start. CRI-O makes none, and so
/// gives no image id; but the kubelet tries to make a container only after the pull.
fn has_image(container: &ContainerStatus) -> bool {
    let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
    let reason = waiting.and_then(|waiting| waiting.reason.as_deref());
    !container.image_id.is_empty() || reason == Some("CreateContainerError")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_image_is_pulled_once_the_runtime_has_made_a_container_or_refused_to() {
        let outcome = |id: &str, reason: &str| {
            let container = json!({"name": "image-0", "image": "etcd:3", "imageID": id,
                "ready": false, "restartCount": 0, "state": {"waiting": {"reason": reason}}});
            let pod = from_value(json!({"status": {"containerStatuses": [container]}})).unwrap();
            progress(&[pod]).map_or_else(
                |error| error.is::<crate::util::wait::Failed>().then_some(false),
                |()| Some(true),
            )
        };
        assert_eq!(outcome("", "ContainerCreating"), None);
        assert_eq!(outcome("sha256:1", "RunContainerError"), Some(true));
        assert_eq!(outcome("", "CreateContainerError"), Some(true));
        assert_eq!(outcome("", "ErrImagePull"), Some(false));
    }

    #[test]
    fn a_pod_that_the_kubelet_has_rejected_is_not_waited_for() {
        let on = |node: &str, status| {
            from_value(json!({"spec": {"nodeName": node, "containers": []}, "status": status}))
                .unwrap()
        };
        let message = "Pod was rejected: The node had condition: [DiskPressure]. ";
        let rejected = on("b", json!({"phase": "Failed", "reason": "Evicted", "message": message}));
        let error = progress(&[on("a", json!({"phase": "Pending"})), rejected]).unwrap_err();
        assert!(error.is::<crate::util::wait::Failed>());
        let said = crate::util::error::describe(&error);
        assert!(said.contains("b cannot pull images") && said.contains("DiskPressure"), "{said}");
    }
}

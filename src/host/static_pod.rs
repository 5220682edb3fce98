//! The one way in which a static pod is replaced.
//!
//! A kubelet derives a static pod's uid from its content, so that a change makes a new pod. A new pod
//! starts only after calls about its mirror pod, which hang while etcd is down, and after a reboot
//! not before there is an API. A pod that names its uid is changed in place, with no call at all.

use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;

use super::{containers, preserve};
use crate::util::files::{self, PRIVATE};
use crate::util::{random, text, yaml};

pub fn read(path: &Path) -> Result<Pod> {
    yaml::parse(&files::read(path)?).with_context(|| path.display().to_string())
}

/// Writes a pod that no kubelet has seen.
pub fn create(path: &Path, mut pod: Pod) -> Result<()> {
    pod.metadata.uid = Some(new_uid()?);
    files::write(path, yaml::to_string(&pod)?, PRIVATE).map(drop)
}

/// Has the kubelet run `pod`, replacing any pod at `path`.
pub async fn replace(path: &Path, mut pod: Pod) -> Result<()> {
    let Some(before) = read(path).ok().filter(|before| before.metadata.uid.is_some()) else {
        return create(path, pod);
    };
    pod.metadata.uid.clone_from(&before.metadata.uid);
    files::write(path, yaml::to_string(&pod)?, PRIVATE)?;
    take_effect(path, &before, &pod).await
}

/// A kubelet reads the changed file at once, but lets the containers run on as they are.
pub async fn take_effect(path: &Path, before: &Pod, now: &Pod) -> Result<()> {
    let Some(uid) = &now.metadata.uid else { return Ok(()) };
    if before.metadata.uid != now.metadata.uid || before.spec == now.spec {
        return Ok(());
    }
    if has_same_resources(before, now) {
        containers::restart_as_written(uid).await
    } else {
        renew(path)
    }
}

/// Gives the pod a new uid, so that the kubelet sees a new pod. The rest of the file stays as it is.
pub fn renew(path: &Path) -> Result<()> {
    let Some(uid) = read(path)?.metadata.uid else { return Ok(()) };
    let renewed = text::decode(&files::read(path)?)?.replace(&uid, &new_uid()?);
    preserve::rewrite(path, renewed, PRIVATE)
}

/// A pod's resources cannot change once the kubelet has admitted it.
fn has_same_resources(before: &Pod, now: &Pod) -> bool {
    let resources = |pod: &Pod| {
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        containers.map(|each| (each.name.clone(), each.resources.clone())).collect::<Vec<_>>()
    };
    resources(before) == resources(now)
}

/// The leading letter keeps YAML from reading the uid as a number.
pub fn new_uid() -> Result<String> {
    Ok(format!("b{}", random::hex::<16>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn new_resources_make_a_new_pod_and_spare_the_operators_comments() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("pod.yaml");
        let write = |cpu| {
            let spec =
                format!("{{containers: [{{name: a, resources: {{limits: {{cpu: {cpu}}}}}}}]}}");
            std::fs::write(&path, format!("# mine\nmetadata: {{uid: b01}}\nspec: {spec}")).unwrap();
            read(&path).unwrap()
        };
        let before = write("1m");
        let now = write("2m");
        take_effect(&path, &now, &now).await.unwrap();
        assert_eq!(read(&path).unwrap(), now);

        take_effect(&path, &before, &now).await.unwrap();
        let renewed = read(&path).unwrap();
        assert!(renewed.metadata.uid != now.metadata.uid && renewed.spec == now.spec);
        assert!(files::read(&path).unwrap().starts_with(b"# mine\n"));
    }
}

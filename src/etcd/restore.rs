//! Turns a snapshot into this host's etcd data, with the `etcdutl` of the cluster's own etcd image.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::pod as local;
use crate::config::KUBE_SYSTEM;
use crate::etcd::peer_url;
use crate::host::{Host, logs, systemd, trouble};
use crate::k8s::pod::main_container;
use crate::util::files::{self, PRIVATE};
use crate::util::wait::Deadline;
use crate::util::{say, yaml};

/// `unpack` writes the snapshot to the path that it is given. The data folder must hold no member.
pub async fn run(
    host: &Host,
    pod: &Pod,
    unpack: impl FnOnce(&Path) -> Result<()>,
    deadline: Deadline,
) -> Result<()> {
    // On the data's own file system, so that the result is renamed into place, whole or not at all.
    let (data, manifest) =
        (local::data_dir(pod), host.static_pod_dir.join(local::RESTORE_MANIFEST));
    let work = data.join(".restore");
    files::remove(&manifest)?;
    files::remove(&work)?;
    unpack(&work.join("snapshot.db"))?;
    fs::set_permissions(&work, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;

    // A name of its own keeps the logs of an earlier attempt from passing for this one's.
    let name = format!("restore-etcd-{}", std::time::UNIX_EPOCH.elapsed()?.as_millis());
    files::write(&manifest, yaml::to_string(&restore_pod(&name, host, pod, &work)?)?, PRIVATE)?;
    if host.own_kubelet {
        systemd::enable(&[systemd::KUBELET])?;
    }
    // Without an API, the sign that the init container has succeeded is that the next one has run.
    let has_run = async || {
        logs::last_words(&name, "done")
            .ok_or_else(|| trouble::of_static_pod(&name, "restore", "the backup"))
    };
    let result = deadline.until("restoring the snapshot", has_run).await;
    files::remove(&manifest)?;
    result?;
    files::rename(work.join("data/member"), data.join("member"))?;
    say::step("the snapshot is restored");
    files::remove(&work)
}

fn restore_pod(name: &str, host: &Host, etcd: &Pod, work: &Path) -> Result<serde_json::Value> {
    let spec = etcd.spec.as_ref().context("etcd's pod has no spec")?;
    let image = &main_container(spec, "etcd").context("etcd's pod has no container")?.image;
    let (member, url) = (&host.node.name, peer_url(host.node.address));
    let restore = json!([
        "etcdutl",
        "snapshot",
        "restore",
        "/work/snapshot.db",
        "--data-dir=/work/data",
        format!("--name={member}"),
        format!("--initial-cluster={member}={url}"),
        format!("--initial-advertise-peer-urls={url}"),
        // A new cluster id, so that a member of the old cluster that comes back cannot join this one.
        format!("--initial-cluster-token={name}"),
        // Clients that stayed up have seen later revisions. This makes each of them list anew.
        "--bump-revision=1000000000",
        "--mark-compacted",
    ]);
    let mounts = json!([{"name": "work", "mountPath": "/work"}]);
    Ok(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": KUBE_SYSTEM},
        "spec": {
            "hostNetwork": true,
            "restartPolicy": "Never",
            "priorityClassName": "system-node-critical",
            "securityContext": {"seLinuxOptions": {"type": "spc_t"}},
            "initContainers": [{"name": "restore", "image": image, "command": restore, "volumeMounts": mounts}],
            "containers": [{"name": "done", "image": image, "command": ["etcdutl", "version"]}],
            "volumes": [{"name": "work", "hostPath": {"path": work, "type": "Directory"}}],
        },
    }))
}

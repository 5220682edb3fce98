//! Turns a snapshot into this host's etcd data, with the `etcdutl` of the cluster's own etcd image.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{
    Container, HostPathVolumeSource, Pod, PodSecurityContext, PodSpec, SELinuxOptions, Volume,
    VolumeMount,
};
use kube::api::ObjectMeta;

use super::pod as local;
use crate::config::KUBE_SYSTEM;
use crate::etcd::peer_url;
use crate::host::{LocalHost, logs, systemd, trouble};
use crate::k8s::pod::main_container;
use crate::util::files::{self, PRIVATE};
use crate::util::wait::Deadline;
use crate::util::{say, yaml};

/// `unpack` writes the snapshot to the path that it is given. The data folder must hold no member.
pub async fn run(
    host: &LocalHost,
    pod: &Pod,
    taken: SystemTime,
    unpack: impl FnOnce(&Path) -> Result<()>,
    deadline: Deadline,
) -> Result<()> {
    // Work on the data's own file system, so that the result can be renamed into place atomically.
    let data = local::data_dir(pod);
    let manifest = host.static_pod_dir.join(local::RESTORE_MANIFEST);
    let work = data.join(".restore");
    files::remove(&manifest)?;
    files::remove(&work)?;
    local::claim_data_dir(host, pod)?;
    unpack(&work.join("snapshot.db"))?;
    fs::set_permissions(&work, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;

    // A unique name keeps an earlier attempt's logs from being mistaken for this one's.
    let name = format!("restore-etcd-{}", std::time::UNIX_EPOCH.elapsed()?.as_millis());
    let restoring = restore_pod(&name, host, pod, &work, bump(taken.elapsed().ok()))?;
    files::write(&manifest, yaml::to_string(&restoring)?, PRIVATE)?;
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

/// More revisions than can have passed since the snapshot, those of earlier restores included.
/// `age` is `None` if this host's clock is behind.
fn bump(age: Option<Duration>) -> u128 {
    age.map_or(1_000_000_000, |age| age.as_micros().max(1))
}

fn restore_pod(name: &str, host: &LocalHost, etcd: &Pod, work: &Path, bump: u128) -> Result<Pod> {
    let spec = etcd.spec.as_ref().context("etcd's pod has no spec")?;
    let image = &main_container(spec, "etcd").context("etcd's pod has no container")?.image;
    let container = |name: &str, command: &[&str]| Container {
        name: name.into(),
        image: image.clone(),
        command: Some(command.iter().map(ToString::to_string).collect()),
        ..Container::default()
    };
    let member = &host.node.name;
    let url = peer_url(host.node.address);
    let command = [
        "etcdutl",
        "snapshot",
        "restore",
        "/work/snapshot.db",
        "--data-dir=/work/data",
        &format!("--name={member}"),
        &format!("--initial-cluster={member}={url}"),
        &format!("--initial-advertise-peer-urls={url}"),
        // A new cluster id, so that a member of the old cluster that comes back cannot join this one.
        &format!("--initial-cluster-token={name}"),
        // Clients that stayed up have seen later revisions. This makes each of them list again.
        &format!("--bump-revision={bump}"),
        "--mark-compacted",
    ];
    let mount =
        VolumeMount { name: "work".into(), mount_path: "/work".into(), ..VolumeMount::default() };
    let restore = Container { volume_mounts: Some(vec![mount]), ..container("restore", &command) };
    let folder =
        HostPathVolumeSource { path: work.display().to_string(), type_: Some("Directory".into()) };
    let unconfined = SELinuxOptions { type_: Some("spc_t".into()), ..SELinuxOptions::default() };
    Ok(Pod {
        metadata: ObjectMeta {
            name: Some(name.into()),
            namespace: Some(KUBE_SYSTEM.into()),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            host_network: Some(true),
            restart_policy: Some("Never".into()),
            priority_class_name: Some("system-node-critical".into()),
            security_context: Some(PodSecurityContext {
                se_linux_options: Some(unconfined),
                ..PodSecurityContext::default()
            }),
            init_containers: Some(vec![restore]),
            containers: vec![container("done", &["etcdutl", "version"])],
            volumes: Some(vec![Volume {
                name: "work".into(),
                host_path: Some(folder),
                ..Volume::default()
            }]),
            ..PodSpec::default()
        }),
        status: None,
    })
}

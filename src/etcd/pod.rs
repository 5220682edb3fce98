//! This host's etcd member: its pod, and its data.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{EnvVar, Pod};

use crate::assets::Launch;
use crate::config::flags::ETCD;
use crate::config::{ETCD_CLIENT_PORT, LOCAL};
use crate::etcd::peer_url;
use crate::host::Host;
use crate::host::containers::Containers;
use crate::host::install::Install;
use crate::host::process::Process;
use crate::k8s::pod::{Flags, main_container_mut};
use crate::pki;
use crate::util::error::refuse;
use crate::util::files::{self, PRIVATE, Tree};
use crate::util::layout::host::ETCD_DATA;
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{say, text, yaml};

/// In the data folder: the id of the cluster whose data it is.
const OWNER: &str = ".bootkube-cluster";

/// The static pod that restores a snapshot.
pub const RESTORE_MANIFEST: &str = "restore-etcd.yaml";

fn manifest_path(host: &Host) -> PathBuf {
    host.static_pod_dir.join("etcd.yaml")
}

/// The pod as it is on this host, hand edits included.
pub fn installed(host: &Host) -> Result<Pod> {
    let path = manifest_path(host);
    yaml::parse(&files::read(&path)?).with_context(|| path.display().to_string())
}

/// Returns once the member's process has exited.
pub async fn stop(host: &Host) -> Result<()> {
    files::remove(manifest_path(host))?;
    let has_exited = async || {
        let running = processes().await?;
        // The kubelet, which would do this, may not be running.
        running.iter().copied().for_each(Process::terminate);
        ensure!(running.is_empty(), "it is still running");
        Ok(())
    };
    Deadline::after(Span(Duration::from_secs(60))).until("stopping etcd", has_exited).await
}

async fn processes() -> Result<Vec<Process>> {
    let is_ours = |process: &Process| process.has_variable("ETCD_INITIAL_CLUSTER_STATE");
    Ok(Containers::default().named("etcd").await?.into_iter().filter(is_ours).collect())
}

/// Where on the host the pod keeps its data.
pub fn data_dir(pod: &Pod) -> PathBuf {
    let launch = pod.spec.clone().and_then(|spec| Launch::new(ETCD, "", spec));
    let on_host = |launch: Launch| launch.on_host(launch.value("--data-dir")?.as_ref());
    launch.and_then(on_host).unwrap_or_else(|| ETCD_DATA.into())
}

pub fn has_data(pod: &Pod) -> bool {
    data_dir(pod).join("member").exists()
}

/// Renames the member's data within its folder, which may be a disk of its own.
pub fn set_data_aside(pod: &Pod) -> Result<()> {
    if has_data(pod) {
        let now = text::date(SystemTime::now());
        let aside = data_dir(pod).join(format!("member.{now}"));
        files::rename(data_dir(pod).join("member"), &aside)?;
        say::step(format_args!("moved this host's etcd data to {}", aside.display()));
    }
    Ok(())
}

/// Empties a data folder, if it is one of ours.
pub fn delete_data(dir: &Path) -> Result<()> {
    if dir.join(OWNER).exists() { files::empty_folder(dir) } else { Ok(()) }
}

pub fn check_owner(pod: &Pod, tls: &Tree) -> Result<()> {
    let dir = data_dir(pod);
    if has_data(pod)
        && files::read_if_present(dir.join(OWNER))? != Some(pki::cluster_id(tls)?.into())
    {
        refuse!("{} holds the data of another cluster", dir.display(); "move it away, or use that cluster's assets");
    }
    Ok(())
}

/// Has the kubelet run this host's member. `others` are those that it joins, as `NAME=PEER_URL`.
pub async fn install(host: &mut Host, pod: &Pod, others: &[String]) -> Result<()> {
    let (name, address, dir) = (host.node.name.clone(), host.node.address, data_dir(pod));
    let client = |address| format!("https://{}", SocketAddr::new(address, ETCD_CLIENT_PORT));
    let settings = [
        ("name", name.clone()),
        ("listen-client-urls", format!("{},{}", client(LOCAL), client(address))),
        ("advertise-client-urls", client(address)),
        ("listen-peer-urls", peer_url(address)),
        ("initial-advertise-peer-urls", peer_url(address)),
        (
            "initial-cluster",
            [others, &[format!("{name}={}", peer_url(address))]].concat().join(","),
        ),
        ("initial-cluster-state", if others.is_empty() { "new" } else { "existing" }.into()),
    ];
    let mut pod = pod.clone();
    let container = pod
        .spec
        .as_mut()
        .and_then(|spec| main_container_mut(spec, "etcd"))
        .context("etcd's pod has no container")?;
    // As variables they stay apart from the user's flags, so the pod can be moved to another host.
    for (flag, value) in settings {
        let name = format!("ETCD_{}", flag.to_uppercase().replace('-', "_"));
        let is_given = container.flag(&format!("--{flag}")).is_some();
        let variables = container.env.get_or_insert_default();
        variables.retain(|variable| variable.name != name);
        variables.extend((!is_given).then_some(EnvVar {
            name,
            value: Some(value),
            value_from: None,
        }));
    }
    files::write(dir.join(OWNER), &host.cluster, PRIVATE)?;
    std::fs::set_permissions(&dir, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    let mut install = Install::default();
    install.add(manifest_path(host), yaml::to_string(&pod)?, PRIVATE);
    let replaced = processes().await?;
    let changed = install.commit(host)?;
    // A kubelet stops no pod until it has reached the API.
    replaced.into_iter().filter(|_| changed).for_each(Process::terminate);
    Ok(())
}

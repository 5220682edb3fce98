//! This host's etcd member: its pod, and its data.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{
    Container, EnvVar, HostPathVolumeSource, Pod, Volume, VolumeMount,
};

use crate::assets::{Launch, etcd_flags};
use crate::config::flags::ETCD;
use crate::config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint, LOCAL};
use crate::etcd::peer_url;
use crate::host::containers::Containers;
use crate::host::process::Process;
use crate::host::{LocalHost, install, preserve, static_pod};
use crate::k8s::pod::{Flags, main_container, main_container_mut};
use crate::util::error::refuse;
use crate::util::files::{self, PRIVATE};
use crate::util::layout::host::ETCD_DATA;
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{say, text};

/// A marker file in the data folder, with the id of the cluster that owns the data.
const OWNER: &str = ".bootkube-cluster";
/// The volume that mounts the marker. With its disk unmounted, etcd would otherwise found an empty cluster.
const OWNER_VOLUME: &str = "bootkube-cluster";

/// The flags that differ from one member to the next.
const MEMBER_FLAGS: [&str; 7] = [
    "name",
    "listen-client-urls",
    "advertise-client-urls",
    "listen-peer-urls",
    "initial-advertise-peer-urls",
    "initial-cluster",
    "initial-cluster-state",
];

pub const ADVERTISED_PEER_URL: &str = "ETCD_INITIAL_ADVERTISE_PEER_URLS";

/// The static pod that restores a snapshot.
pub const RESTORE_MANIFEST: &str = "restore-etcd.yaml";

pub fn manifest_path(host: &LocalHost) -> PathBuf {
    host.static_pod_dir.join("etcd.yaml")
}

/// The pod as it is on this host, hand edits included.
pub fn installed(host: &LocalHost) -> Result<Pod> {
    static_pod::read(&manifest_path(host))
}

/// Returns once the member's process has exited.
pub async fn stop(host: &LocalHost) -> Result<()> {
    files::remove(manifest_path(host))?;
    let has_exited = async || {
        let running = processes(&Containers::default()).await?;
        // The kubelet would stop it too, but may not be running.
        running.iter().copied().for_each(Process::terminate);
        ensure!(running.is_empty(), "it is still running");
        Ok(())
    };
    Deadline::after(Span(Duration::from_secs(60))).until("stopping etcd", has_exited).await
}

pub async fn processes(containers: &Containers) -> Result<Vec<Process>> {
    let is_ours =
        |process: &Process| process.variables().contains_key("ETCD_INITIAL_CLUSTER_STATE");
    Ok(containers.named("etcd").await?.into_iter().filter(is_ours).collect())
}

/// Where on the host the pod keeps its data.
pub fn data_dir(pod: &Pod) -> PathBuf {
    let launch = pod.spec.clone().and_then(|spec| Launch::new(ETCD, "", spec));
    let on_host = |launch: Launch| launch.on_host(launch.value("--data-dir")?.as_ref());
    launch.and_then(on_host).unwrap_or_else(|| ETCD_DATA.into())
}

pub fn has_data(pod: &Pod) -> bool {
    holds_data(&data_dir(pod))
}

pub fn holds_data(dir: &Path) -> bool {
    dir.join("member").exists()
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

pub fn check_owner(dir: &Path, is_cluster: impl Fn(&str) -> Result<bool>) -> Result<()> {
    if !holds_data(dir) {
        return Ok(());
    }
    let owner = files::read_if_present(dir.join(OWNER))?.unwrap_or_default();
    if !is_cluster(&String::from_utf8_lossy(&owner))? {
        refuse!("{} holds the data of another cluster", dir.display(); "move it away, or use that cluster's assets");
    }
    Ok(())
}

/// Has the kubelet run this host's member. `others` are the members that it joins, as `NAME=PEER_URL`.
pub async fn install(host: &mut LocalHost, pod: &Pod, others: &[String]) -> Result<()> {
    let pod = for_member(pod, &host.node.name, host.node.address, others)?;
    claim_data_dir(host, &pod)?;
    let path = manifest_path(host);
    install::claim(host, [&*path])?;
    static_pod::replace(&path, pod).await
}

/// Marks the data folder as bootkube's, which allows deleting it.
pub fn claim_data_dir(host: &LocalHost, pod: &Pod) -> Result<()> {
    let dir = data_dir(pod);
    files::write(dir.join(OWNER), &host.cluster, PRIVATE)?;
    Ok(std::fs::set_permissions(&dir, std::os::unix::fs::PermissionsExt::from_mode(0o700))?)
}

/// `pod` with the installed pod's member settings and uid, so that it replaces that pod in place.
pub fn successor(host: &LocalHost, pod: &Pod) -> Result<Pod> {
    let mut pod = for_member(pod, &host.node.name, host.node.address, &[])?;
    let before = installed(host).unwrap_or_default();
    let was = main(&before).into_iter().flat_map(|main| main.env.iter().flatten());
    let main = pod.spec.as_mut().and_then(|spec| main_container_mut(spec, ETCD));
    for now in main.into_iter().flat_map(|main| main.env.iter_mut().flatten()) {
        if let Some(was) = was.clone().find(|old| old.name == now.name && is_member_variable(old)) {
            now.clone_from(was);
        }
    }
    pod.metadata.uid = Some(before.metadata.uid.map_or_else(static_pod::new_uid, Ok)?);
    Ok(pod)
}

/// Where the installed member tells its peers to call it. `None` if a flag of the user's says that.
pub fn advertised_peer_url(host: &LocalHost) -> Option<String> {
    let pod = installed(host).ok()?;
    main(&pod)?.env.iter().flatten().find(|env| env.name == ADVERTISED_PEER_URL)?.value.clone()
}

/// Gives the installed member the host's present address. The rest of its file stays as it is.
pub fn move_member(host: &LocalHost) -> Result<()> {
    let advertised =
        advertised_peer_url(host).and_then(|url| Endpoint::parse("", &url).ok()?.host.ip());
    let Some(old) = advertised.filter(|&old| old != host.node.address) else { return Ok(()) };
    let path = manifest_path(host);
    let moved = [ETCD_CLIENT_PORT, ETCD_PEER_PORT].into_iter().fold(
        text::decode(&files::read(&path)?)?.into_owned(),
        |file, port| {
            let [old, new] = [old, host.node.address]
                .map(|address| format!("//{}", SocketAddr::new(address, port)));
            file.replace(&old, &new)
        },
    );
    preserve::rewrite(&path, moved, PRIVATE)
}

pub fn image(pod: &Pod) -> Option<&String> {
    main(pod)?.image.as_ref()
}

pub fn set_image(pod: &mut Pod, image: &str) {
    if let Some(main) = pod.spec.as_mut().and_then(|spec| main_container_mut(spec, ETCD)) {
        main.image = Some(image.into());
        etcd_flags::fix_up(main);
    }
}

fn main(pod: &Pod) -> Option<&Container> {
    main_container(pod.spec.as_ref()?, ETCD)
}

fn is_member_variable(env: &EnvVar) -> bool {
    MEMBER_FLAGS.map(variable).contains(&env.name)
}

/// The pod as one member runs it.
fn for_member(pod: &Pod, name: &str, address: IpAddr, others: &[String]) -> Result<Pod> {
    let mut pod = portable(pod.clone());
    let marker = data_dir(&pod).join(OWNER);
    let spec = pod.spec.as_mut().context("etcd's pod has no spec")?;
    let container = main_container_mut(spec, ETCD).context("etcd's pod has no container")?;
    // As variables, these settings stay apart from the user's flags, so the pod can move to another host.
    for (flag, value) in MEMBER_FLAGS.into_iter().zip(member_values(name, address, others)) {
        if container.flag(&format!("--{flag}")).is_none() {
            let variable = EnvVar { name: variable(flag), value: Some(value), value_from: None };
            container.env.get_or_insert_default().push(variable);
        }
    }
    // With its data disk unmounted, the first member would found an empty etcd. A kubelet starts no
    // pod that mounts a missing file.
    container.volume_mounts.get_or_insert_default().push(VolumeMount {
        name: OWNER_VOLUME.into(),
        mount_path: format!("/{OWNER}"),
        read_only: Some(true),
        ..VolumeMount::default()
    });
    spec.volumes.get_or_insert_default().push(Volume {
        name: OWNER_VOLUME.into(),
        host_path: Some(HostPathVolumeSource {
            path: marker.display().to_string(),
            type_: Some("File".into()),
        }),
        ..Volume::default()
    });
    Ok(pod)
}

/// The values of [`MEMBER_FLAGS`], in that order.
fn member_values(name: &str, address: IpAddr, others: &[String]) -> [String; MEMBER_FLAGS.len()] {
    let client = |address| format!("https://{}", SocketAddr::new(address, ETCD_CLIENT_PORT));
    [
        name.into(),
        format!("{},{}", client(LOCAL), client(address)),
        client(address),
        peer_url(address),
        peer_url(address),
        [others, &[format!("{name}={}", peer_url(address))]].concat().join(","),
        if others.is_empty() { "new" } else { "existing" }.into(),
    ]
}

/// Takes out all that [`install`] adds, so that the pods of two hosts compare equal.
pub fn portable(mut pod: Pod) -> Pod {
    pod.metadata.uid = None;
    if let Some(spec) = &mut pod.spec {
        remove(&mut spec.volumes, |volume| volume.name == OWNER_VOLUME);
        if let Some(container) = main_container_mut(spec, ETCD) {
            remove(&mut container.volume_mounts, |mount| mount.name == OWNER_VOLUME);
            remove(&mut container.env, is_member_variable);
        }
    }
    pod
}

/// A list that ends up empty becomes `None`.
fn remove<T>(list: &mut Option<Vec<T>>, is_unwanted: impl Fn(&T) -> bool) {
    list.iter_mut().for_each(|items| items.retain(|item| !is_unwanted(item)));
    list.take_if(|items| items.is_empty());
}

fn variable(flag: &str) -> String {
    format!("ETCD_{}", flag.to_uppercase().replace('-', "_"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::format_1;
    use crate::util::yaml;

    fn rendered() -> Pod {
        yaml::parse(&files::read(format_1("assets/static-manifests/etcd.yaml")).unwrap()).unwrap()
    }

    fn first(pod: &Pod) -> Pod {
        for_member(pod, "a", [192, 0, 2, 1].into(), &[]).unwrap()
    }

    #[test]
    fn a_member_has_its_own_settings_and_needs_the_marker_in_its_data_folder() {
        let mut pod = rendered();
        let spec = pod.spec.as_mut().unwrap();
        spec.containers[0].set_flag("--data-dir", "/var/lib/etcd/a");
        spec.containers[0].set_flag("--listen-peer-urls", "https://0.0.0.0:2380");
        let spec = first(&pod).spec.unwrap();

        let variables = spec.containers[0].env.iter().flatten();
        let lines = variables.map(|it| format!("{}={}", it.name, it.value.as_ref().unwrap()));
        let expected = [
            "ETCD_NAME=a",
            "ETCD_LISTEN_CLIENT_URLS=https://127.0.0.1:2379,https://192.0.2.1:2379",
            "ETCD_ADVERTISE_CLIENT_URLS=https://192.0.2.1:2379",
            "ETCD_INITIAL_ADVERTISE_PEER_URLS=https://192.0.2.1:2380",
            "ETCD_INITIAL_CLUSTER=a=https://192.0.2.1:2380",
            "ETCD_INITIAL_CLUSTER_STATE=new",
        ];
        assert_eq!(lines.collect::<Vec<_>>(), expected);

        let volume = spec.volumes.unwrap().pop().unwrap();
        let mount = spec.containers[0].volume_mounts.as_ref().unwrap().last().unwrap();
        assert_eq!((&mount.name, mount.read_only), (&volume.name, Some(true)));
        let marker = volume.host_path.unwrap();
        assert_eq!(marker.path, "/var/lib/etcd/a/.bootkube-cluster");
        assert_eq!(marker.type_.unwrap(), "File");
    }

    #[test]
    fn a_pod_moves_between_hosts_with_only_the_users_variables() {
        let own = EnvVar { name: "ETCD_LOG_LEVEL".into(), ..EnvVar::default() };
        for env in [None, Some(vec![own])] {
            let mut pod = rendered();
            pod.spec.as_mut().unwrap().containers[0].env = env;
            let second =
                for_member(&first(&pod), "b", [192, 0, 2, 2].into(), &["a=x".into()]).unwrap();
            assert_eq!(first(&second), first(&pod));
            assert_eq!(portable(second), pod);
        }
    }
}

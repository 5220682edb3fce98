//! Fixes up pods that could not work with the flags from `extra-arg` and patches.

use std::path::Path;

use anyhow::Result;
use k8s_openapi::api::core::v1::{HostPathVolumeSource, Volume, VolumeMount};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::assets::{Launch, etcd_flags};
use crate::config::flags::{self, ETCD, Rule};
use crate::config::{Cluster, Component};
use crate::k8s::manifest::Manifest;
use crate::k8s::pod::http_probes_mut;
use crate::k8s::pod::{self, Flags, main_container_mut};
use crate::util::files::Tree;
use crate::util::layout::{asset, host};
use crate::util::yaml;

/// A folder above one of these is never mounted for data: `reset --delete-data` would empty it.
const SHARED: [&str; 7] = [
    host::TLS,
    host::KEYS,
    host::STATE,
    host::RUN,
    host::PROGRAM,
    host::POD_LOGS,
    "/usr/local/bin",
];

/// A file that needs nothing keeps its bytes. What is still wrong is left for the cross-checks.
pub fn apply(tree: &mut Tree, cluster: &Cluster) -> Result<()> {
    if cluster.settings.extra_arg.is_empty() && cluster.settings.patches.is_empty() {
        return Ok(());
    }
    let paths = Component::ALL.map(|component| format!("{}/{component}.yaml", asset::MANIFESTS));
    let paths = paths.into_iter().chain([format!("{}/{ETCD}.yaml", asset::STATIC_MANIFESTS)]);
    let manifests: Vec<_> =
        paths.filter_map(|path| Manifest::parse(&path, tree.get(&path)?).ok()?.pop()).collect();
    let all: Vec<_> = manifests.iter().filter_map(Launch::of).collect();
    for mut manifest in manifests {
        let Some(mut launch) = Launch::of(&manifest) else { continue };
        let before = serde_json::to_value(&launch.pod)?;
        let ours = super::flags::ours(cluster, launch.program);
        for (flag, rule) in flags::rules(launch.program) {
            make_room(&mut launch, flag, rule, &ours, &all);
        }
        if launch.program == ETCD {
            etcd_flags::fix_up(&mut launch.container);
        }
        if let Some(container) = main_container_mut(&mut launch.pod, launch.program) {
            *container = launch.container;
        }
        // Applied as a diff, so that fields which the Rust types lack are kept.
        let change = json_patch::diff(&before, &serde_json::to_value(&launch.pod)?);
        if let Some(spec) = manifest.pod_spec_mut().filter(|_| !change.is_empty()) {
            json_patch::patch(spec, &change)?;
            tree.insert(manifest.file, yaml::to_documents([&manifest.object])?.into());
        }
    }
    Ok(())
}

fn make_room(launch: &mut Launch, flag: &str, rule: Rule, ours: &[String], all: &[Launch]) {
    let our = |flag: &str| pod::find_flag(ours, flag);
    let given = launch.value(flag).filter(|&value| Some(value) != our(flag));
    let Some(value) = given.map(str::to_owned) else { return };
    match rule {
        Rule::Replaces(other) | Rule::Voids(other) if launch.value(other) == our(other) => {
            launch.container.remove_flag(other);
        }
        Rule::Negates(other) => {
            if let Some(item) = our(other).filter(|item| launch.items(flag).contains(item)) {
                let word = format!("{other}={item}");
                let command = launch.container.command.iter_mut();
                command.for_each(|words| words.retain(|other| *other != word));
            }
        }
        Rule::Listens(url) if launch.omits_called(flag, url, all) => {
            // The address may already be in use under another scheme.
            let is_taken = ["http", "https"].iter().any(|scheme| {
                let address = url.trim_start_matches(char::is_alphabetic);
                launch.listens(flag, &format!("{scheme}{address}"))
            });
            // etcd refuses a flag that is also set as an environment variable.
            if !is_taken && launch.container.flag(flag).is_some() {
                launch.container.set_flag(flag, format!("{value},{url}"));
            }
        }
        Rule::Port => {
            let component = Component::ALL.into_iter().find(|known| known.name() == launch.program);
            let rendered = our(flag).and_then(|port| port.parse().ok());
            if let Some(from) = rendered.or(component.map(Component::default_port))
                && let Ok(to) = value.parse()
            {
                move_probes(launch, from, to);
            }
        }
        Rule::Stores | Rule::StoresByRename => mount_from_host(launch, flag, rule),
        _ => {}
    }
}

fn move_probes(launch: &mut Launch, from: u16, to: u16) {
    for get in http_probes_mut(&mut launch.container) {
        if get.port == IntOrString::Int(from.into()) {
            get.port = IntOrString::Int(to.into());
        }
    }
}

fn mount_from_host(launch: &mut Launch, flag: &str, rule: Rule) {
    let is_its_own = |folder: &&Path| !SHARED.iter().any(|dir| Path::new(dir).starts_with(folder));
    let folder = launch.store(flag, rule).filter(|path| launch.mount_of(path).is_none());
    let path = folder.filter(is_its_own).map(|path| path.display().to_string());
    // A kubelet expands `$` in a command, but not in a volume.
    let Some(path) = path.filter(|path| !path.contains('$')) else { return };
    let name = flag.trim_start_matches('-').to_owned();
    launch.container.volume_mounts.get_or_insert_default().push(VolumeMount {
        name: name.clone(),
        mount_path: path.clone(),
        ..VolumeMount::default()
    });
    launch.pod.volumes.get_or_insert_default().push(Volume {
        name,
        host_path: Some(HostPathVolumeSource { path, type_: Some("DirectoryOrCreate".into()) }),
        ..Volume::default()
    });
}

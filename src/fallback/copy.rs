//! Derives a component's temporary copy: a static pod that needs nothing from the API.

use std::net::IpAddr;
use std::path::{Component as PathPart, Path, PathBuf};

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    Container, EnvVar, HostPathVolumeSource, Pod, PodSpec, ResourceRequirements, Volume,
    VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;

use super::Spec;
use super::uses::{self, Source, Use};
use crate::config::{Component, KUBE_SYSTEM, PRE_STOP_PORT, TEMPORARY};
use crate::host::containers::UNMIRRORED;
use crate::k8s::pod::{Flags, main_container_mut};
use crate::util::error::{problem, refuse};
use crate::util::files::PUBLIC;
use crate::util::layout::host::{FILES, STATE};
use crate::util::text;

/// The label of a temporary pod.
pub const LABEL: &str = "bootkube.io/temporary";

/// The volume, and where it is mounted, through which a copy reads the files that are not kept.
const HOST_FILES: (&str, &str) = ("bootkube-host-files", "/host-files");

#[derive(Default)]
pub struct Derived {
    pub pod: Pod,
    /// The files that replace mounted Secrets, ConfigMaps and `files/`.
    pub files: Vec<MountedFile>,
    pub folders: Vec<PathBuf>,
    /// Symbolic links, each with its target inside the container.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Differs if anything in the spec does.
    pub fingerprint: String,
}

pub struct MountedFile {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub mode: u32,
}

pub fn mounts_folder(component: Component) -> PathBuf {
    format!("{STATE}/mounts/{component}").into()
}

/// Where a copy has the kept files of its spec. The dot keeps the name apart from any volume's.
pub fn files_folder(component: Component) -> PathBuf {
    mounts_folder(component).join("kept.files")
}

/// Without `address`, the kubelet fills the host's address in.
pub fn derive(component: Component, spec: &Spec, address: Option<IpAddr>) -> Result<Derived> {
    let fingerprint = text::sha256(serde_json::to_vec(&(spec, address))?);
    let mut copy = Derived { fingerprint, ..Derived::default() };
    let mut pod = detached(spec.pod.clone());
    let mut namespace = KUBE_SYSTEM;
    for volume in pod.volumes.iter_mut().flatten() {
        inline_volume(volume, spec, &mounts_folder(component), &mut copy)?;
    }
    mount_kept_files(&mut pod, spec, &files_folder(component), &mut copy)?;
    for container in pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten()) {
        if uses::variables(container).iter().any(|used| used.source == Source::Secret) {
            namespace = UNMIRRORED;
        }
        inline_variables(container, spec, address)?;
        adapt_container(component, container);
    }
    if let Some(main) = main_container_mut(&mut pod, component.name()) {
        set_flags(component, main);
    }
    let metadata = ObjectMeta {
        name: Some(component.temporary_name()),
        namespace: Some(namespace.into()),
        labels: Some(
            [("tier".into(), "control-plane".into()), (LABEL.into(), component.to_string())].into(),
        ),
        ..ObjectMeta::default()
    };
    copy.pod = Pod { metadata, spec: Some(pod), status: None };
    Ok(copy)
}

/// Drops what ties a pod to the scheduler or to other API objects.
fn detached(pod: PodSpec) -> PodSpec {
    PodSpec {
        automount_service_account_token: None,
        image_pull_secrets: None,
        node_selector: None,
        // A kubelet does not look the class up, and shuts pods down by the number.
        priority: match pod.priority_class_name.as_deref() {
            Some("system-node-critical") => Some(2_000_001_000),
            Some("system-cluster-critical") => Some(2_000_000_000),
            _ => pod.priority,
        },
        readiness_gates: None,
        resource_claims: None,
        resources: None,
        runtime_class_name: None,
        service_account: None,
        service_account_name: None,
        termination_grace_period_seconds: pod.termination_grace_period_seconds.map(|s| s.min(30)),
        topology_spread_constraints: None,
        ..pod
    }
}

/// Lets the copy start at once, beside the self-hosted container and with the registry down.
fn adapt_container(component: Component, container: &mut Container) {
    (container.liveness_probe, container.readiness_probe, container.startup_probe) =
        (None, None, None);
    container.ports = None;
    container.lifecycle.take_if(|hooks| {
        let call = hooks.pre_stop.as_ref().and_then(|hook| hook.http_get.as_ref());
        call.is_some_and(|call| call.port == IntOrString::Int(PRE_STOP_PORT.into()))
    });
    if container.image_pull_policy.as_deref() != Some("Never") {
        container.image_pull_policy = Some("IfNotPresent".into());
    }
    // These requests fit on one CPU, with all else that bootkube runs.
    let cpu = if component == Component::ApiServer { "150m" } else { "25m" };
    let requests = Some([("cpu".into(), Quantity(cpu.into()))].into());
    container.resources =
        Some(ResourceRequirements { requests, ..ResourceRequirements::default() });
}

fn set_flags(component: Component, container: &mut Container) {
    if component != Component::ApiServer {
        // The copy does not listen, so whatever answers on the port is the self-hosted controller.
        return container.set_flag("--secure-port", 0);
    }
    container.set_flag("--bind-address", TEMPORARY);
    container.set_flag("--endpoint-reconciler-type", "none");
    // By the time that the copy stops, the door sends no client to it.
    container.set_flag("--shutdown-delay-duration", "0s");
    container.set_flag("--shutdown-watch-termination-grace-period", "250ms");
    if let Some(log) = container.flag("--audit-log-path").filter(|&path| path != "-") {
        // Two servers must not rotate the same log file.
        let own = format!("{}.temporary", log.to_owned());
        container.set_flag("--audit-log-path", own);
    }
}

fn inline_volume(
    volume: &mut Volume,
    spec: &Spec,
    mounts: &Path,
    copy: &mut Derived,
) -> Result<()> {
    let name = volume.name.clone();
    let parts = || volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
    let needs_api = volume.persistent_volume_claim.is_some()
        || volume.ephemeral.is_some()
        || volume.csi.is_some();
    let uses = uses::projections(volume);
    let has_other_parts = parts().any(|part| part.secret.is_none() && part.config_map.is_none());
    if needs_api
        || (has_other_parts
            && (!uses.is_empty() || parts().any(|part| part.downward_api.is_none())))
    {
        refuse!("the volume {name} cannot be mounted while the API is down"; "use a hostPath, Secret or ConfigMap volume");
    }
    if uses.is_empty() {
        return Ok(());
    }
    let default_mode = None
        .or(volume.secret.as_ref().and_then(|source| source.default_mode))
        .or(volume.config_map.as_ref().and_then(|source| source.default_mode))
        .or(volume.projected.as_ref().and_then(|source| source.default_mode));
    let folder = inside(mounts, &name)?;
    for used in &uses {
        for (path, bytes, mode) in resolve(used, spec)? {
            let mode = mode.or(default_mode).map_or(0o644, i32::unsigned_abs) & 0o777;
            copy.files.push(MountedFile { path: inside(&folder, &path)?, bytes, mode });
        }
    }
    *volume = Volume { name, host_path: Some(host_folder(&folder)), ..Volume::default() };
    copy.folders.push(folder);
    Ok(())
}

/// The whole `files/` mount is replaced, as its files refer to each other by path.
fn mount_kept_files(
    pod: &mut PodSpec,
    spec: &Spec,
    folder: &Path,
    copy: &mut Derived,
) -> Result<()> {
    let (name, path) = HOST_FILES;
    let is_files =
        |volume: &&mut Volume| volume.host_path.as_ref().is_some_and(|host| host.path == FILES);
    let found = pod.volumes.iter_mut().flatten().find(is_files);
    let Some(volume) = found.filter(|_| !spec.files.is_empty()) else { return Ok(()) };
    let original = Volume { name: name.into(), ..volume.clone() };
    volume.host_path = Some(host_folder(folder));
    pod.volumes.get_or_insert_default().push(original);
    for container in pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten()) {
        container.volume_mounts.get_or_insert_default().push(VolumeMount {
            name: name.into(),
            mount_path: path.into(),
            read_only: Some(true),
            ..VolumeMount::default()
        });
    }
    copy.folders.push(folder.into());
    for (relative, content) in &spec.files {
        let kept = inside(folder, relative)?;
        match content {
            Some(content) => {
                copy.files.push(MountedFile { path: kept, bytes: content.0.clone(), mode: PUBLIC })
            }
            None => copy.links.push((kept, Path::new(path).join(relative))),
        }
    }
    Ok(())
}

fn host_folder(folder: &Path) -> HostPathVolumeSource {
    HostPathVolumeSource { path: folder.display().to_string(), type_: Some("Directory".into()) }
}

fn inline_variables(container: &mut Container, spec: &Spec, address: Option<IpAddr>) -> Result<()> {
    let mut variables = Vec::new();
    for used in uses::variables(container) {
        for (name, bytes, _) in resolve(&used, spec)? {
            variables.push(literal(&name, &as_literal(&bytes)));
        }
    }
    for variable in container.env.take().into_iter().flatten() {
        let from = variable.value_from.clone().unwrap_or_default();
        let is_address = from
            .field_ref
            .is_some_and(|field| ["status.hostIP", "status.podIP"].contains(&&*field.field_path));
        match address {
            Some(address) if is_address => {
                variables.push(literal(&variable.name, &address.to_string()))
            }
            _ if from.secret_key_ref.is_some() || from.config_map_key_ref.is_some() => {}
            _ => variables.push(variable),
        }
    }
    (container.env, container.env_from) = (Some(variables), None);
    Ok(())
}

/// The name, content and mode of a file or variable.
type Projected = (String, Vec<u8>, Option<i32>);

fn resolve(used: &Use, spec: &Spec) -> Result<Vec<Projected>> {
    let Use { source, name, .. } = used;
    let Some(data) = spec.data(*source, name) else {
        if used.optional {
            return Ok(Vec::new());
        }
        refuse!("it needs the {source:?} {name} of {KUBE_SYSTEM}"; "add that {source:?} to manifests/");
    };
    if used.items.is_empty() {
        let name = |key| format!("{}{key}", used.prefix);
        return Ok(data.iter().map(|(key, value)| (name(key), value.0.clone(), None)).collect());
    }
    let items = used.items.iter().filter(|item| !used.optional || data.contains_key(&item.key));
    items
        .map(|item| match data.get(&item.key) {
            Some(value) => Ok((item.path.clone(), value.0.clone(), item.mode)),
            None => Err(problem!("the {source:?} {name} has no key {}", item.key; "add it")),
        })
        .collect()
}

fn inside(folder: &Path, relative: &str) -> Result<PathBuf> {
    let stays_inside = |part| matches!(part, PathPart::Normal(_) | PathPart::CurDir);
    if relative.is_empty() || !Path::new(relative).components().all(stays_inside) {
        refuse!("the path {relative:?} leaves its volume"; "use a relative path without `..`");
    }
    Ok(folder.join(relative))
}

fn literal(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.into()), value_from: None }
}

/// Blanks the variables that came from Secrets, for a pod that is to be shown.
pub fn hide_secrets(pod: &mut Pod, spec: &Spec) {
    let values = spec.secrets.values().flat_map(|data| data.values());
    let secrets: Vec<String> = values.map(|value| as_literal(&value.0)).collect();
    let Some(pod) = &mut pod.spec else { return };
    let containers = pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten());
    let variables = containers.flat_map(|container| container.env.iter_mut().flatten());
    for value in variables.filter_map(|variable| variable.value.as_mut()) {
        if secrets.contains(value) {
            *value = "(hidden)".into();
        }
    }
}

/// In a literal value, the kubelet would expand `$(NAME)`.
fn as_literal(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace('$', "$$")
}

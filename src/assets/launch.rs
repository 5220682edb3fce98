//! How the assets start one of the programs in the table of flags.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, PodSpec, VolumeMount};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::kubelet::unit_words;
use crate::config::KUBE_SYSTEM;
use crate::config::flags::{self, ETCD, KUBELET, PROGRAMS, Rule};
use crate::k8s::manifest::Manifest;
use crate::k8s::pod::{self, main_container};
use crate::util::layout::asset;

#[derive(Clone)]
pub struct Launch {
    pub program: &'static str,
    pub file: String,
    pub pod: PodSpec,
    pub container: Container,
}

impl Launch {
    /// `None` for another object, a malformed one, or one whose flags are hidden in a script.
    pub fn of(manifest: &Manifest) -> Option<Self> {
        let is_run = |&program: &&str| {
            manifest.is(if program == ETCD { "Pod" } else { "DaemonSet" }, KUBE_SYSTEM, program)
        };
        let program = PROGRAMS.into_iter().filter(|&name| name != KUBELET).find(is_run)?;
        Self::new(
            program,
            &manifest.file,
            serde_json::from_value(manifest.pod_spec()?.clone()).ok()?,
        )
    }

    pub fn new(program: &'static str, file: &str, pod: PodSpec) -> Option<Self> {
        let container = main_container(&pod, program)?.clone();
        let is_script =
            container.command.iter().flatten().next().is_some_and(|word| word.ends_with("sh"));
        (!is_script).then(|| Self { program, file: file.to_owned(), pod, container })
    }

    /// The kubelet has no pod: its command is the words of its unit.
    pub fn of_kubelet(unit: &str) -> Self {
        Self {
            program: KUBELET,
            file: asset::KUBELET_UNIT.into(),
            pod: PodSpec::default(),
            container: Container { command: Some(unit_words(unit)), ..Container::default() },
        }
    }

    fn flags(&self) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
        let words = self.container.command.iter().chain(&self.container.args).flatten();
        // etcd also takes each flag as a variable.
        let variables = self.container.env.iter().flatten().filter(|_| self.program == ETCD);
        let variables = variables.filter_map(|variable| {
            let name = variable.name.strip_prefix("ETCD_")?.to_lowercase().replace('_', "-");
            Some((format!("--{name}").into(), variable.value.as_deref().unwrap_or("$(UNKNOWN)")))
        });
        variables.chain(pod::flags(words))
    }

    /// The flag's last value. `None` if that is empty, which is how a flag is turned off.
    pub fn value(&self, flag: &str) -> Option<&str> {
        let (_, value) = self.flags().filter(|(name, _)| name == flag).last()?;
        Some(value).filter(|value| !value.is_empty())
    }

    /// The flags that match `pattern` and have a value.
    pub fn given(&self, pattern: &str) -> Vec<String> {
        let values: BTreeMap<_, _> =
            self.flags().filter(|(name, _)| flags::matches(pattern, name)).collect();
        let set = values.into_iter().filter(|(_, value)| !value.is_empty());
        set.map(|(name, _)| name.into()).collect()
    }

    /// The items of a list flag. Kubernetes joins the values of a repeated flag, whereas etcd takes the last.
    pub fn items(&self, flag: &str) -> Vec<&str> {
        let values: Vec<_> = if self.program == ETCD {
            self.value(flag).into_iter().collect()
        } else {
            self.flags().filter(|(name, _)| name == flag).map(|(_, value)| value).collect()
        };
        let items = values.into_iter().flat_map(|value| value.split(','));
        items.filter(|item| !item.is_empty()).collect()
    }

    /// The mount that a path in the container is on.
    pub fn mount_of(&self, path: &Path) -> Option<&VolumeMount> {
        let mounts = self.container.volume_mounts.iter().flatten();
        mounts
            .filter(|mount| path.starts_with(&mount.mount_path))
            .max_by_key(|mount| mount.mount_path.len())
    }

    /// Where on the host a path in the container is.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let mount = self.mount_of(path)?;
        let volume = self.pod.volumes.iter().flatten().find(|volume| volume.name == mount.name)?;
        let root = Path::new(&volume.host_path.as_ref()?.path);
        let root = root.join(mount.sub_path.as_deref().unwrap_or_default());
        Some(root.join(path.strip_prefix(&mount.mount_path).ok()?).components().collect())
    }

    /// The folder to mount from the host so that `flag`'s data persists. `None` if relative, or with `..`.
    pub fn store(&self, flag: &str, rule: Rule) -> Option<&Path> {
        let path = Path::new(self.value(flag)?);
        let is_plain =
            path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        let folder = if matches!(rule, Rule::StoresByRename) { path.parent()? } else { path };
        is_plain.then_some(folder)
    }

    /// Whether the URLs of `flag` leave out `url`, although one of `all` calls it.
    pub fn omits_called(&self, flag: &str, url: &str, all: &[Self]) -> bool {
        !self.listens(flag, url) && all.iter().any(|launch| launch.calls(url))
    }

    /// Whether a probe, or the API server's client of etcd, calls `url`.
    fn calls(&self, url: &str) -> bool {
        let mut probed = pod::http_probes(&self.container).filter_map(|get| {
            let IntOrString::Int(port) = get.port else { return None };
            let scheme = get.scheme.as_deref().unwrap_or("http").to_lowercase();
            Some(format!("{scheme}://{}:{port}", get.host.as_ref()?))
        });
        probed.any(|probe| probe == url) || self.items("--etcd-servers").contains(&url)
    }

    /// Whether the URLs of `flag` may cover `url`, which is on 127.0.0.1.
    pub fn listens(&self, flag: &str, url: &str) -> bool {
        let covers = |item: &&str| {
            let on = |host| item.trim_end_matches('/').replace(host, "//127.0.0.1:") == url;
            item.starts_with("$(") || ["//0.0.0.0:", "//[::]:", "//localhost:"].into_iter().any(on)
        };
        self.items(flag).iter().any(covers)
    }
}

//! What this host's container runtime says of its own settings.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use super::cri::{Cri, Unimplemented};

/// Where pod networks put their plugins.
pub const PLUGIN_DIR: &str = "/opt/cni/bin";
/// Where Debian and Fedora put the standard plugins, and have containerd look.
pub const PACKAGED_PLUGIN_DIRS: [&str; 2] = ["/usr/lib/cni", "/usr/libexec/cni"];
/// The plugins that bootkube's pod networks run.
pub const NETWORK_PLUGINS: [&str; 3] = ["bridge", "host-local", "portmap"];
/// containerd runs this plugin for every pod, whatever its network.
pub const LOOPBACK_PLUGIN: &str = "loopback";

/// Why a runtime that answers does not serve CRI.
#[derive(Debug, thiserror::Error)]
pub enum NoCri {
    #[error("the container runtime has CRI turned off, or is older than containerd 1.6")]
    Off,
    /// Holds containerd's own error.
    #[error("containerd could not load its CRI plugin: {0}")]
    Failed(String),
}

#[derive(Debug, Default)]
pub struct Runtime {
    pub name: String,
    pub version: String,
    /// Whether the kubelet can take its cgroup driver from the runtime.
    pub names_its_driver: bool,
    /// `None` if the runtime does not say.
    pub systemd_cgroups: Option<bool>,
    /// Empty if the runtime does not say.
    pub plugin_dirs: Vec<PathBuf>,
    pub runs_loopback_plugin: bool,
    /// The runtime handler for a pod that names no RuntimeClass.
    pub default_handler: String,
    /// `None` if the runtime does not say.
    pub pause_image: Option<String>,
}

impl Runtime {
    pub async fn ask(socket: &str) -> Result<Self> {
        let cri = Cri::connect(socket).await?;
        let identity = match cri.identity().await {
            Err(error) if error.is::<Unimplemented>() => {
                return Err(cri.load_failure().await.map_or(NoCri::Off, NoCri::Failed).into());
            }
            answer => answer?,
        };
        Ok(Self {
            name: identity.name,
            version: identity.version,
            names_its_driver: cri.names_its_driver().await,
            ..Self::of_settings(&cri.settings().await?)
        })
    }

    /// Reads containerd's settings. Another runtime's yield no facts, so no check refuses it.
    fn of_settings(settings: &Value) -> Self {
        let handler = settings["containerd"]["defaultRuntimeName"].as_str().unwrap_or_default();
        let runtime = &settings["containerd"]["runtimes"][handler];
        let is_runc = runtime["runtimeType"].as_str().is_some_and(|kind| kind.contains(".runc."));
        let cni = &settings["cni"];
        let dirs = cni["binDirs"].as_array().into_iter().flatten().chain([&cni["binDir"]]);
        let dirs = dirs.filter_map(Value::as_str).filter(|dir| !dir.is_empty());
        Self {
            systemd_cgroups: is_runc.then(|| runtime["options"]["SystemdCgroup"] == true),
            plugin_dirs: dirs.map(PathBuf::from).collect(),
            runs_loopback_plugin: cni.is_object() && cni["useInternalLoopback"] != true,
            default_handler: handler.to_owned(),
            pause_image: settings["sandboxImage"]
                .as_str()
                .filter(|it| !it.is_empty())
                .map(String::from),
            ..Self::default()
        }
    }

    /// Major, minor and patch, from the likes of `v2.1.9` and `1.7.24~ds1`.
    pub fn containerd_version(&self) -> Option<[u16; 3]> {
        let numbers = self.version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
        let numbers: Vec<u16> = numbers.take(3).map_while(|number| number.parse().ok()).collect();
        numbers.try_into().ok().filter(|_| self.name == "containerd")
    }

    pub fn is_containerd_from(&self, oldest: [u16; 2]) -> bool {
        self.containerd_version().is_some_and(|version| version[..2] >= oldest[..])
    }

    /// Whether containerd knows `bin_dirs`, which replaces `bin_dir`.
    pub fn takes_plugin_dir_list(&self) -> bool {
        self.is_containerd_from([2, 1])
    }

    pub fn looks_in(&self, folder: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        self.plugin_dirs.iter().any(|dir| real(dir) == real(folder))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(options: Value, cni: Value) -> Runtime {
        let runc = json!({"runtimeType": "io.containerd.runc.v2", "options": options});
        let containerd = json!({"defaultRuntimeName": "runc", "runtimes": {"runc": runc}});
        Runtime::of_settings(&json!({"containerd": containerd, "cni": cni}))
    }

    #[test]
    fn the_driver_and_the_plugin_folders_are_read_from_containerd_1_and_2() {
        let debian = of(Value::Null, json!({"binDir": "/usr/lib/cni"}));
        assert_eq!(debian.systemd_cgroups, Some(false));
        assert_eq!(debian.plugin_dirs, [Path::new("/usr/lib/cni")]);

        let two =
            of(json!({"SystemdCgroup": true}), json!({"binDir": "", "binDirs": ["/a", "/b"]}));
        assert_eq!(two.systemd_cgroups, Some(true));
        assert_eq!(two.plugin_dirs, [Path::new("/a"), Path::new("/b")]);

        let other = Runtime::of_settings(&json!({"sandboxImage": "pause"}));
        assert!(other.systemd_cgroups.is_none() && other.plugin_dirs.is_empty());
        assert!(!other.runs_loopback_plugin);
    }

    #[test]
    fn a_version_is_read_as_distributions_write_it() {
        let read = |name: &str, version: &str| {
            Runtime { name: name.into(), version: version.into(), ..Runtime::default() }
                .containerd_version()
        };
        assert_eq!(read("containerd", "1.7.24~ds1"), Some([1, 7, 24]));
        assert_eq!(read("containerd", "v2.2.0-rc.1"), Some([2, 2, 0]));
        assert_eq!(read("containerd", "unknown"), None);
        assert_eq!(read("cri-o", "1.34.0"), None);
    }
}

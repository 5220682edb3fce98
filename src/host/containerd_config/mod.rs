//! containerd's configuration: the main file and its imports. A setting is changed in the file that
//! takes precedence.

mod file;

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::Result;
use toml_edit::{Array, InlineTable, Item, Value};

pub use self::file::File;
use self::file::Setting;
use super::process::Process;
use super::runtime::{PLUGIN_DIR, Runtime};
use crate::config::registries::RegistryLogin;
use crate::k8s::pod::find_flag;
use crate::util::text::join;

const REGISTRY_FOLDER: &str = "/etc/containerd/certs.d";
const DEFAULT_PATH: &str = "/etc/containerd/config.toml";

#[derive(Default, PartialEq)]
pub struct ConfigChanges {
    pub systemd_cgroups: Option<bool>,
    /// Have containerd look for CNI plugins in [`PLUGIN_DIR`].
    pub plugin_dir: bool,
    /// Set only if the configuration names no pause image.
    pub pause_image: Option<String>,
    pub keep_oom_scores: bool,
    pub withhold_devices: bool,
}

/// The main file, and then the imported ones in the order in which containerd reads them.
pub struct Config(Vec<File>);

/// The files whose CRI settings take effect. There is at least one, and the last to have a setting wins.
struct InForce<'a>(&'a mut [File]);

/// The main file of the running containerd, or else the default one.
pub fn main_path() -> PathBuf {
    let arguments = Process::daemon("containerd").map(Process::arguments).unwrap_or_default();
    let given = find_flag(&arguments, "--config").or(find_flag(&arguments, "-c"));
    given.unwrap_or(DEFAULT_PATH).into()
}

/// Names the files, for a hint.
pub fn describe() -> String {
    let main = main_path();
    let files = Config::read(&main).map(|config| config.0).unwrap_or_default();
    let imported = join(files.iter().skip(1).map(|file| file.path.display()), ", ");
    match imported.is_empty() {
        true => main.display().to_string(),
        false => format!("{}, or in an import that overrides it ({imported})", main.display()),
    }
}

/// The hint for a configuration error that only the operator can correct.
pub fn correction() -> String {
    format!("correct that in {}, and restart containerd", describe())
}

impl Config {
    pub fn read(main: &Path) -> Result<Self> {
        let mut files: Vec<File> = Vec::new();
        let mut pending = VecDeque::from([main.to_owned()]);
        // Files may import each other.
        let mut seen = BTreeSet::new();
        while let Some(path) = pending.pop_front() {
            if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
                continue;
            }
            let file = File::read(&path, files.first())?;
            pending.extend(file.imports()?);
            files.push(file);
        }
        Ok(Self(files))
    }

    pub fn changed_files(&self) -> impl Iterator<Item = &File> {
        self.0.iter().filter(|file| !file.changes.is_empty())
    }

    /// Removes the known reasons for which containerd runs without CRI.
    pub fn let_cri_load(&mut self) -> Result<()> {
        // This key is for an obsolete runtime, and CRI refuses it with any other.
        let obsolete = Setting::Runtime(&["systemd_cgroup"]);
        for file in &mut self.0 {
            file.turn_cri_on();
            if file.get(obsolete).and_then(Item::as_bool) == Some(true) {
                file.remove(obsolete)?;
            }
        }
        Ok(())
    }

    pub fn change(&mut self, changes: &ConfigChanges, runtime: &Runtime) -> Result<()> {
        self.set_missing_version();
        let mut config = self.in_force(runtime);
        if changes.plugin_dir {
            config.look_for_plugins(runtime)?;
        }
        if let Some(image) = &changes.pause_image {
            config.set_if_absent(Setting::PauseImage, image)?;
        }
        if changes.keep_oom_scores {
            config.set(Setting::Runtime(&["restrict_oom_score_adj"]), true)?;
        }

        let handler = ["containerd", "runtimes", &runtime.default_handler];
        let handler_key = |path: &[&'static str]| [&handler, path].concat();
        // A handler's entry replaces the built-in one whole.
        if changes.systemd_cgroups.is_some() || changes.withhold_devices {
            let kind = handler_key(&["runtime_type"]);
            config.set_if_absent(Setting::Runtime(&kind), "io.containerd.runc.v2")?;
        }
        if changes.withhold_devices {
            config
                .set(Setting::Runtime(&handler_key(&["privileged_without_host_devices"])), true)?;
        }
        if let Some(systemd) = changes.systemd_cgroups {
            config.set(Setting::Runtime(&handler_key(&["options", "SystemdCgroup"])), systemd)?;
        }
        Ok(())
    }

    /// Returns the folder in which containerd looks for each registry's `hosts.toml`, and names one if need be.
    pub fn registry_folder(&mut self, runtime: &Runtime) -> Result<PathBuf> {
        self.set_missing_version();
        let mut config = self.in_force(runtime);
        let setting = Setting::Registry(&["config_path"]);
        let named =
            config.deciding_file(setting).and_then(|file| config.0[file].get(setting)?.as_str());
        match named.and_then(|folders| folders.split(':').next()).filter(|first| !first.is_empty())
        {
            Some(first) => Ok(first.into()),
            None => config.set(setting, REGISTRY_FOLDER).map(|()| REGISTRY_FOLDER.into()),
        }
    }

    /// `None` removes the login. A file's `changes` then hold a password, and must not be shown.
    pub fn set_login(
        &mut self,
        server: &str,
        login: Option<&RegistryLogin>,
        runtime: &Runtime,
    ) -> Result<()> {
        let path = ["configs", server, "auth"];
        let setting = Setting::Registry(&path);
        let Some(RegistryLogin { username, password }) = login else {
            return self.0.iter_mut().try_for_each(|file| file.remove(setting));
        };
        let pair = InlineTable::from_iter([("username", username), ("password", password)]);
        self.in_force(runtime).set(setting, pair)
    }

    /// A main file with no version counts as the obsolete version 1. Set a newer one, unless a file needs 1.
    fn set_missing_version(&mut self) {
        let needs_version_1 = |file: &File| file.version() < 2 && !file.suits_any_version();
        if self.0[0].suits_any_version() && !self.0.iter().any(needs_version_1) {
            let newest = self.0.iter().map(File::version).fold(2, i64::max);
            self.0[0].set_version(newest);
        }
    }

    /// containerd 2 merges the files key by key. containerd 1 takes all of CRI's settings from the
    /// last file that has any.
    fn in_force(&mut self, runtime: &Runtime) -> InForce<'_> {
        if runtime.is_containerd_from([2, 0]) {
            return InForce(&mut self.0);
        }
        let last = self.0.iter().rposition(|file| file.get(Setting::Runtime(&[])).is_some());
        InForce(&mut self.0[last.unwrap_or(0)..][..1])
    }
}

impl InForce<'_> {
    /// containerd refuses to have both the list and the single folder.
    fn look_for_plugins(&mut self, runtime: &Runtime) -> Result<()> {
        let single = Setting::Runtime(&["cni", "bin_dir"]);
        if !runtime.takes_plugin_dir_list() {
            return self.set(single, PLUGIN_DIR);
        }
        self.0.iter_mut().try_for_each(|file| file.remove(single))?;
        let present = runtime.plugin_dirs.iter().filter_map(|dir| dir.to_str());
        let dirs: Array = [PLUGIN_DIR].into_iter().chain(present).collect();
        self.set(Setting::Runtime(&["cni", "bin_dirs"]), dirs)
    }

    fn deciding_file(&self, setting: Setting) -> Option<usize> {
        self.0.iter().rposition(|file| file.get(setting).is_some())
    }

    fn set(&mut self, setting: Setting, value: impl Into<Value>) -> Result<()> {
        self.0[self.deciding_file(setting).unwrap_or(0)].set(setting, value.into())
    }

    fn set_if_absent(&mut self, setting: Setting, value: impl Into<Value>) -> Result<()> {
        match self.deciding_file(setting) {
            Some(_) => Ok(()),
            None => self.set(setting, value),
        }
    }
}

#[cfg(test)]
mod tests;

//! Whether pods can run on the container runtime as it is set up.

use std::path::{Path, PathBuf};

use anyhow::Error;

use super::Needs;
use crate::host::containerd_config;
use crate::host::runtime::{
    LOOPBACK_PLUGIN, NETWORK_PLUGINS, NoCri, PACKAGED_PLUGIN_DIRS, PLUGIN_DIR, Runtime,
};
use crate::util::error::{Hint, Problems, problem};
use crate::util::say;
use crate::util::text::join;

/// What a verdict depends on, beside the runtime and the cluster.
pub struct MachineFacts {
    pub has_cgroup_v2: bool,
    /// The operator's kubelet has settings of its own, and is known to reach its runtime.
    pub own_kubelet: bool,
    /// `--prepare-host` has run already, so no hint suggests it.
    pub is_prepared: bool,
    pub has_file: fn(&Path) -> bool,
    /// Names the files of containerd's configuration.
    pub containerd_files: fn() -> String,
}

#[derive(Default)]
struct Verdict {
    refusals: Vec<Error>,
    warnings: Vec<String>,
}

pub async fn check(socket: &str, needs: &Needs<'_>, machine: &MachineFacts) -> Problems {
    let mut problems = Problems::default();
    let runtime = match Runtime::ask(socket).await {
        Ok(runtime) => runtime,
        Err(_) if !machine.own_kubelet => Runtime::default(),
        Err(error) => {
            let cure = match error.downcast_ref() {
                Some(fault) => machine.cure_for(fault),
                None => machine.cure(
                    "start containerd, or set containerRuntimeEndpoint in kubelet/config.yaml",
                ),
            };
            problems.check(Err(error).hint(cure)).unwrap_or_default()
        }
    };
    let verdict = judge(&runtime, needs, machine);
    verdict.warnings.iter().for_each(say::warning);
    problems.0.extend(verdict.refusals);
    problems
}

fn judge(runtime: &Runtime, needs: &Needs, machine: &MachineFacts) -> Verdict {
    let mut verdict = Verdict::default();
    if machine.own_kubelet {
        verdict.version(runtime, needs);
        verdict.cgroup_driver(runtime, needs, machine);
    }
    verdict.plugin_folder(runtime, needs, machine);
    verdict.plugins(runtime, needs, machine);
    verdict
}

impl MachineFacts {
    pub fn cure(&self, by_hand: &str) -> String {
        if self.is_prepared {
            by_hand.to_owned()
        } else {
            format!("give --prepare-host, or {by_hand}")
        }
    }

    /// `change` is what to do in containerd's configuration.
    fn cure_in_containerd(&self, change: &str) -> String {
        self.cure(&format!("{change} in {}, and restart containerd", (self.containerd_files)()))
    }

    fn cure_for(&self, fault: &NoCri) -> String {
        match fault {
            NoCri::Off => self.cure_in_containerd("take \"cri\" out of disabled_plugins"),
            NoCri::Failed(cause) if cause.contains("`systemd_cgroup`") => {
                self.cure_in_containerd("remove the obsolete key systemd_cgroup")
            }
            NoCri::Failed(_) => containerd_config::correction(),
        }
    }

    fn finds(&self, plugin: &str, dirs: &[PathBuf]) -> bool {
        dirs.iter().any(|dir| (self.has_file)(&dir.join(plugin)))
    }
}

impl Verdict {
    fn version(&mut self, runtime: &Runtime, needs: &Needs) {
        let Some(version) = runtime.containerd_version() else { return };
        let listed = needs.version.release().containerd;
        if version[..2] < listed[..] {
            self.warnings.push(format!(
                "containerd {} is older than {}, the oldest that its makers list for Kubernetes {}",
                runtime.version,
                join(listed, "."),
                needs.version
            ));
        }
    }

    fn cgroup_driver(&mut self, runtime: &Runtime, needs: &Needs, machine: &MachineFacts) {
        let ours = needs.kubelet.uses_systemd_cgroups();
        if runtime.names_its_driver || runtime.systemd_cgroups != Some(!ours) {
            return;
        }
        let driver = |systemd| if systemd { "systemd" } else { "cgroupfs" };
        let harm = match ours && !machine.has_cgroup_v2 {
            true => "pods would run outside their limits",
            false => "no pod would keep running",
        };
        self.refusals.push(problem!(
            "containerd uses the cgroup driver {}, and the kubelet {}, so {harm}", driver(!ours), driver(ours);
            "{}", machine.cure_in_containerd(&format!("set SystemdCgroup = {ours} for runc"))
        ));
    }

    fn plugin_folder(&mut self, runtime: &Runtime, needs: &Needs, machine: &MachineFacts) {
        let flannel = needs.network.flannel_dir.as_deref();
        let folder = flannel.unwrap_or(PLUGIN_DIR.as_ref());
        if runtime.plugin_dirs.is_empty() || runtime.looks_in(folder) {
            return;
        }
        let cause = format!("containerd looks for CNI plugins in {}", listed(&runtime.plugin_dirs));
        let cure = machine.cure_in_containerd(&match runtime.takes_plugin_dir_list() {
            true => format!("have {folder:?} in bin_dirs, and no bin_dir,"),
            false => format!("set bin_dir = {folder:?}"),
        });
        let folder = folder.display();
        if flannel.is_some() && !machine.finds("flannel", &runtime.plugin_dirs) {
            self.refusals.push(problem!("{cause}, but flannel puts its own in {folder}"; "{cure}"));
        } else if !needs.network.cni_plugins {
            self.warnings
                .push(format!("{cause}, but most networks put theirs in {folder}: {cure}"));
        }
    }

    fn plugins(&mut self, runtime: &Runtime, needs: &Needs, machine: &MachineFacts) {
        // Other networks may bring all that they need.
        if !needs.network.cni_plugins {
            return;
        }
        let usual = || [PLUGIN_DIR].into_iter().chain(PACKAGED_PLUGIN_DIRS).map(PathBuf::from);
        let is_known = !runtime.plugin_dirs.is_empty();
        let dirs = if is_known { runtime.plugin_dirs.clone() } else { usual().collect() };
        let loopback = runtime.runs_loopback_plugin.then_some(LOOPBACK_PLUGIN);
        let needed = NETWORK_PLUGINS.into_iter().chain(loopback);
        let missing: Vec<_> = needed.filter(|name| !machine.finds(name, &dirs)).collect();
        if !missing.is_empty() {
            self.refusals.push(problem!(
                "the CNI plugins {} are not in {}", missing.join(", "), listed(&dirs);
                "{}", machine.cure(&format!("install the standard CNI plugins in {}", listed(&dirs[..1])))
            ));
        }
    }
}

fn listed(dirs: &[PathBuf]) -> String {
    join(dirs.iter().map(|dir| dir.display()), ", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::assets::NetworkNeeds;
    use crate::util::yaml;

    /// Debian 13: plugins in /usr/lib/cni, all but `loopback` in /srv/cni, and none in /opt/cni/bin.
    const DEBIAN: MachineFacts = MachineFacts {
        has_cgroup_v2: true,
        containerd_files: || "config.toml".into(),
        own_kubelet: true,
        is_prepared: false,
        has_file: |path| {
            !path.ends_with("flannel")
                && (path.starts_with("/usr/lib/cni")
                    || (path.starts_with("/srv/cni") && !path.ends_with("loopback")))
        },
    };

    fn containerd(version: &str, systemd: bool, dir: &str) -> Runtime {
        Runtime {
            name: "containerd".into(),
            version: version.into(),
            names_its_driver: version.starts_with('2'),
            systemd_cgroups: Some(systemd),
            plugin_dirs: vec![dir.into()],
            runs_loopback_plugin: true,
            ..Runtime::default()
        }
    }

    #[track_caller]
    fn assert_verdict(runtime: &Runtime, machine: &MachineFacts, cluster: &str, expected: &[&str]) {
        let (network, version) = cluster.split_once(' ').unwrap();
        let network = NetworkNeeds {
            cni_plugins: network != "none",
            flannel_dir: (network == "flannel").then(|| PLUGIN_DIR.into()),
            ..NetworkNeeds::default()
        };
        let needs = Needs {
            supply: &Default::default(),
            offline_images: Default::default(),
            cluster: "",
            trust: "",
            version: &version.parse().unwrap(),
            kubelet: &yaml::parse(b"cgroupDriver: systemd").unwrap(),
            network: &network,
            control_plane: None,
            registry: None,
            virtual_address: None,
        };
        let Verdict { refusals, warnings } = judge(runtime, &needs, machine);
        let said = refusals.iter().map(|it| format!("error: {it}"));
        let said: Vec<_> = said.chain(warnings.iter().map(|it| format!("warning: {it}"))).collect();
        assert_eq!(said.len(), expected.len(), "{said:#?}");
        for (said, expected) in said.iter().zip(expected) {
            assert!(said.starts_with(expected), "{said}");
        }
    }

    #[test]
    fn debians_containerd_is_refused_for_what_cannot_work_and_no_more() {
        let packaged = containerd("1.7.24~ds1", false, "/usr/lib/cni");
        let driver = "containerd uses the cgroup driver cgroupfs";
        let folder = "containerd looks for CNI plugins in /usr/lib/cni";
        let refused = [driver, folder].map(|cause| format!("error: {cause}"));
        assert_verdict(&packaged, &DEBIAN, "flannel 1.34.3", &[&refused[0], &refused[1]]);

        let old_kernel = MachineFacts { has_cgroup_v2: false, ..DEBIAN };
        assert_verdict(&packaged, &old_kernel, "bridge 1.34.3", &[&refused[0]]);
        let operators = MachineFacts { own_kubelet: false, ..DEBIAN };
        assert_verdict(&packaged, &operators, "none 1.34.3", &[&format!("warning: {folder}")]);
    }

    #[test]
    fn a_kubelet_follows_the_driver_of_containerd_2() {
        assert_verdict(&containerd("2.1.9", false, "/usr/lib/cni"), &DEBIAN, "bridge 1.34.3", &[]);
    }

    #[test]
    fn plugins_count_only_where_the_runtime_looks() {
        for (dir, missing) in
            [(PLUGIN_DIR, "bridge, host-local, portmap, loopback"), ("/srv/cni", "loopback")]
        {
            let refusal = format!("error: the CNI plugins {missing} are not in {dir}");
            assert_verdict(&containerd("2.1.9", true, dir), &DEBIAN, "bridge 1.34.3", &[&refusal]);
        }
        assert_verdict(&Runtime::default(), &DEBIAN, "flannel 1.34.3", &[]);
    }

    #[test]
    fn a_containerd_that_is_too_old_for_the_release_draws_only_a_warning() {
        let old = containerd("1.7.24", true, "/usr/lib/cni");
        assert_verdict(&old, &DEBIAN, "bridge 1.37.4", &["warning: containerd 1.7.24 is older"]);
        assert_verdict(&old, &DEBIAN, "bridge 1.36.3", &["warning: containerd 1.7.24 is older"]);
    }
}

//! Starts containerd, and corrects the settings that a kubelet cannot work with.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

use super::{programs, proxy};
use crate::config::programs::HostProgram;
use crate::host::cgroups;
use crate::host::containerd_config::{self, Config, ConfigChanges};
use crate::host::preflight::Needs;
use crate::host::runtime::{NoCri, PACKAGED_PLUGIN_DIRS, PLUGIN_DIR, Runtime};
use crate::host::systemd::{self, CONTAINERD};
use crate::host::{LocalHost, install, preserve, program};
use crate::util::error::Hint;
use crate::util::files::{self, PUBLIC};
use crate::util::layout::host::UNITS;
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

const UNIT: &str = include_str!("../../../templates/host/containerd.service");
const START_TIMEOUT: Span = Span(Duration::from_secs(120));

/// `is_new` says that bootkube has just installed it.
pub async fn set_up(
    host: &mut LocalHost,
    needs: &Needs<'_>,
    pause_image: &str,
    is_new: bool,
) -> Result<()> {
    let socket = needs.kubelet.runtime_socket();
    if is_new {
        let unit =
            UNIT.replace("{{folder}}", &programs::home(HostProgram::Containerd).to_string_lossy());
        files::write(Path::new(UNITS).join(CONTAINERD), unit, PUBLIC)?;
        systemd::reload()?;
    }
    if !Path::new(socket).exists() || is_new {
        systemd::enable(&[CONTAINERD])?;
        say::step("started containerd, which now starts at every boot");
    }

    // A containerd that we installed has no file of the operator's to put back.
    let mut editor = Editor { host, socket, keeps_originals: !is_new };
    let mut runtime = await_runtime(socket).await?;
    let is_first_use = is_new
        || runtime.is_none()
        || !containerd_config::main_path().exists()
            && programs::installed()?.contains_key(&HostProgram::Containerd);
    if runtime.is_none() && editor.edit(Config::let_cri_load)? {
        runtime = editor.restart().await?;
    }
    let runtime = match runtime {
        Some(runtime) => runtime,
        // The error has containerd's own reason.
        None => Runtime::ask(socket).await.hint(containerd_config::correction())?,
    };

    let driver = editor.host.own_kubelet.then(|| needs.kubelet.uses_systemd_cgroups());
    let mut changes = needed(&runtime, driver);
    let mut is_changed = proxy::pass_on(editor.host, needs)?;
    if is_first_use || changes != ConfigChanges::default() {
        changes.pause_image = Some(pause_image.to_owned());
        changes.keep_oom_scores = !may_lower_oom_scores();
        changes.withhold_devices = !has_all_devices();
        is_changed |= editor.edit(|config| config.change(&changes, &runtime))?;
    }
    if is_changed {
        editor.restart().await?;
    }
    Ok(())
}

struct Editor<'a> {
    host: &'a mut LocalHost,
    socket: &'a str,
    keeps_originals: bool,
}

impl Editor<'_> {
    /// Returns whether a file changed.
    fn edit(&mut self, change: impl FnOnce(&mut Config) -> Result<()>) -> Result<bool> {
        let read = Config::read(&containerd_config::main_path());
        let mut config = read.hint("correct that file, or move it away")?;
        change(&mut config).hint("correct that file, or move it away")?;
        for file in config.changed_files() {
            if self.keeps_originals {
                install::claim_for_rewrite(self.host, &file.path)?;
            }
            preserve::rewrite(&file.path, file.text(), PUBLIC)
                .hint("set containerd up by hand: see docs/hosts.md")?;
            say::step(format_args!("changed {}: {}", file.path.display(), file.changes.join(", ")));
        }
        Ok(config.changed_files().next().is_some())
    }

    async fn restart(&self) -> Result<Option<Runtime>> {
        restart_unit()?;
        await_runtime(self.socket).await
    }
}

/// Fails unless it serves CRI again.
pub async fn restart(socket: &str) -> Result<()> {
    restart_unit()?;
    await_runtime(socket).await?;
    Runtime::ask(socket).await.map(drop).hint(containerd_config::correction())
}

fn restart_unit() -> Result<()> {
    systemd::reload()?;
    cgroups::gather_strays();
    // Restarts in quick succession would run into systemd's limit on starts.
    program::run("systemctl", &["reset-failed", CONTAINERD])?;
    systemd::enable(&[CONTAINERD])
}

/// `None` if containerd runs without CRI.
async fn await_runtime(socket: &str) -> Result<Option<Runtime>> {
    let ask = async || match Runtime::ask(socket).await {
        Err(error) if error.is::<NoCri>() => Ok(None),
        answer => answer.map(Some).hint("see `journalctl -u containerd`"),
    };
    Deadline::after(START_TIMEOUT).until("containerd", ask).await
}

/// A plugin folder other than a distribution's is the operator's choice, and stays.
fn needed(runtime: &Runtime, systemd_cgroups: Option<bool>) -> ConfigChanges {
    let is_packaged = PACKAGED_PLUGIN_DIRS.iter().any(|dir| runtime.looks_in(dir.as_ref()));
    ConfigChanges {
        systemd_cgroups: systemd_cgroups.filter(|&ours| runtime.systemd_cgroups == Some(!ours)),
        plugin_dir: is_packaged && !runtime.looks_in(PLUGIN_DIR.as_ref()),
        ..ConfigChanges::default()
    }
}

/// A host that is itself a container may lack this capability, and access to some devices.
fn may_lower_oom_scores() -> bool {
    capability_is_in_bounding_set(CapabilitySet::SYS_RESOURCE).unwrap_or(true)
}

fn has_all_devices() -> bool {
    let allowed = fs::read_to_string("/sys/fs/cgroup/devices/devices.list");
    allowed.map_or(true, |allowed| allowed.starts_with("a *:*"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_wrong_is_changed() {
        let needed = |systemd, dir: &str, ours| {
            let plugin_dirs = vec![dir.into()];
            let runtime = Runtime { systemd_cgroups: systemd, plugin_dirs, ..Runtime::default() };
            let changes = needed(&runtime, ours);
            (changes.systemd_cgroups, changes.plugin_dir)
        };
        assert_eq!(needed(Some(false), "/usr/lib/cni", Some(true)), (Some(true), true));
        assert_eq!(needed(Some(true), "/opt/cni/bin", Some(true)), (None, false));
        assert_eq!(needed(None, "/srv/plugins", Some(true)), (None, false));
        assert_eq!(needed(Some(false), "/usr/libexec/cni", None), (None, true));
    }
}

//! This host's boot, and its end.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;

use super::program;
use crate::util::wait::{off_thread, within};

/// Debian, Ubuntu and Flatcar; SUSE; Fedora CoreOS.
const REBOOT_MARKS: [&str; 3] =
    ["/run/reboot-required", "/run/reboot-needed", "/run/ostree/staged-deployment"];
/// A copy waits for this answer before it starts.
const LOGIND_TIMEOUT: Duration = Duration::from_secs(1);
const DNF_TIMEOUT: Duration = Duration::from_secs(8);

pub fn boot_id() -> Result<String> {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    Ok(id.context("cannot read this boot's id")?.trim().into())
}

/// Whether the distribution has left a file that asks for a reboot.
pub fn is_marked_for_reboot() -> bool {
    REBOOT_MARKS.iter().any(|mark| Path::new(mark).exists())
}

/// RHEL and Fedora leave no such file, and take seconds to work the answer out.
pub async fn dnf_asks_for_reboot() -> bool {
    let mut ask = Command::new("needs-restarting");
    let answer = within(DNF_TIMEOUT, ask.arg("--reboothint").kill_on_drop(true).output()).await;
    answer.is_ok_and(|answer| answer.status.code() == Some(1) && !answer.stdout.is_empty())
}

pub async fn reboot() -> Result<()> {
    off_thread(|| program::run("systemctl", &["reboot"]).map(drop)).await
}

/// Whether a shutdown has been asked for, and waits for the kubelet to stop its pods.
pub async fn is_about_to_shut_down() -> bool {
    const LOGIND: [&str; 3] =
        ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"];
    let question = [&["get-property"], &LOGIND[..], &["PreparingForShutdown"]].concat();
    let answer =
        within(LOGIND_TIMEOUT, off_thread(move || program::run("busctl", &question))).await;
    answer.is_ok_and(|answer| answer.trim() == "b true")
}

/// Whether systemd is stopping every unit. It blocks.
pub fn is_shutting_down() -> bool {
    let state = program::run("systemctl", &["show", "--value", "--property", "SystemState"]);
    state.is_ok_and(|state| state.trim() == "stopping")
}

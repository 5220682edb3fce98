//! The units of this host.

use std::path::Path;

use anyhow::Result;

use super::program::run;
use crate::k8s::log;
use crate::util::error::Hint;
use crate::util::layout::host::UNITS;

pub const KUBELET: &str = "kubelet.service";
pub const CONTAINERD: &str = "containerd.service";
pub const AGENT: &str = "bootkube-agent.service";
pub const DOOR: &str = "bootkube-door.service";
/// The unit with which user data runs `start` or `join`.
pub const BOOT: &str = "bootkube-boot.service";

/// Starts or restarts units, and has them start at every boot.
pub fn enable(units: &[&str]) -> Result<()> {
    run("systemctl", &[&["enable"], units].concat())?;
    run("systemctl", &[&["restart"], units].concat())
        .hint(format_args!("see `journalctl -u {}`", units.join(" -u ")))?;
    Ok(())
}

/// Stops a unit, if there is one, and keeps it from starting at boot.
pub fn disable(unit: &str) -> Result<()> {
    if Path::new(UNITS).join(unit).exists() {
        run("systemctl", &["disable", "--now", unit])?;
    }
    Ok(())
}

pub fn start(unit: &str) -> Result<()> {
    run("systemctl", &["start", unit]).map(drop)
}

/// Stops a unit, if there is one.
pub fn stop(unit: &str) -> Result<()> {
    if Path::new(UNITS).join(unit).exists() {
        run("systemctl", &["stop", unit])?;
    }
    Ok(())
}

/// Restarts a unit that is running.
pub fn restart(unit: &str) -> Result<()> {
    run("systemctl", &["try-restart", unit]).map(drop)
}

/// Restarts a unit that is running, without waiting for it.
pub fn restart_soon(unit: &str) -> Result<()> {
    run("systemctl", &["try-restart", "--no-block", unit]).map(drop)
}

/// The same, in whatever state it is.
pub fn start_anew(unit: &str) -> Result<()> {
    run("systemctl", &["restart", "--no-block", unit]).map(drop)
}

/// One of a unit's numbers, such as `MainPID`.
pub fn number(unit: &str, property: &str) -> Result<i32> {
    Ok(run("systemctl", &["show", "--value", "--property", property, unit])?.trim().parse()?)
}

pub fn reload() -> Result<()> {
    run("systemctl", &["daemon-reload"]).map(drop)
}

pub fn is_active(unit: &str) -> bool {
    run("systemctl", &["is-active", "--quiet", unit]).is_ok()
}

/// The last errors that a unit logged, or else its last lines.
pub fn last_lines(unit: &str) -> Vec<String> {
    let journal = run("journalctl", &["--unit", unit, "--boot", "--lines=300", "--output=cat"])
        .unwrap_or_default();
    let is_error = |line: &&str| {
        line.starts_with(['E', 'F']) && !line.contains("dial tcp") && !line.contains("NetworkReady")
    };
    let errors: Vec<_> = journal.lines().filter(is_error).collect();
    log::telling_lines(if errors.is_empty() { journal.lines().collect() } else { errors })
}

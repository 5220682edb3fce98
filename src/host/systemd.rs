//! Running programs of the host, systemd above all.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use crate::error::Hint;
use crate::layout::host::UNITS;

pub const KUBELET: &str = "kubelet.service";
pub const AGENT: &str = "bootkube-agent.service";
/// The unit with which user data runs `start` or `join`.
pub const BOOT: &str = "bootkube-boot.service";

/// Runs a program to its end, and returns what it printed.
pub fn run(program: impl AsRef<OsStr>, arguments: &[&str]) -> Result<String> {
    let line = format!("`{} {}`", program.as_ref().display(), arguments.join(" "));
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {line}"))?;
    if !output.status.success() {
        bail!("{line} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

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
    super::logs::telling_lines(if errors.is_empty() { journal.lines().collect() } else { errors })
}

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

/// Starts or restarts a unit, without waiting for it.
pub fn start_anew(unit: &str) -> Result<()> {
    run("systemctl", &["restart", "--no-block", unit]).map(drop)
}

/// A numeric property of a unit, such as `MainPID`.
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
    let journal =
        run("journalctl", &["--unit", unit, "--boot", "--lines=300", "--output=short-unix"]);
    log::telling_lines(of_last_runs(&journal.unwrap_or_default()))
}

/// Reads the last two runs: the last may be too young to have failed, and older ones may be another program's.
fn of_last_runs(journal: &str) -> Vec<&str> {
    let starts = journal.rmatch_indices(" systemd[1]: Started ");
    let lines = journal[starts.map(|(at, _)| at).nth(1).unwrap_or_default()..].lines();
    let entries = lines.filter_map(|line| line.split_once("]: "));
    let (systemds, own): (Vec<_>, Vec<_>) =
        entries.partition(|(source, _)| source.ends_with(" systemd[1"));
    let is_error = |line: &str| {
        line.starts_with(['E', 'F']) && !line.contains("dial tcp") && !line.contains("NetworkReady")
    };
    let errors = own.iter().copied().filter(|(_, message)| is_error(message)).collect();
    let exits = systemds.into_iter().filter(|(_, message)| message.contains("status=")).collect();
    let telling = [errors, own, exits].into_iter().find(|lines| !lines.is_empty());
    telling.into_iter().flatten().map(|(_, message)| message).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_crashes_is_not_quoted_with_the_errors_of_the_one_before() {
        let started = "1.0 host systemd[1]: Started kubelet.service.\n";
        let exit = "kubelet.service: Main process exited, code=killed, status=11/SEGV";
        let journal = |said: &[&str]| {
            let said = said.iter().map(|it| format!("1.0 host kubelet[8]: {it}\n"));
            let crash = format!("{}1.0 host systemd[1]: {exit}\n", String::from_iter(said));
            ["", "1.0 host kubelet[7]: E0101 harmless\n", &crash, &crash, ""].join(started)
        };
        assert_eq!(of_last_runs(&journal(&["E0101 bad flag", "usage"])), ["E0101 bad flag"]);
        assert_eq!(of_last_runs(&journal(&["panic: nil"])), ["panic: nil"]);
        assert_eq!(of_last_runs(&journal(&[])), [exit]);
    }
}

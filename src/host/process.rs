//! The processes of this host. Unlike pod status, they are never stale and need no API.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use procfs::Current;
use rustix::process::{Pid, Signal};

/// The start time tells a process from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process {
    pid: i32,
    started_ticks: u64,
}

impl Process {
    /// Those of that name on the host's network, which leaves out clusters nested in pods.
    pub fn named(name: &str) -> Vec<Self> {
        // The kernel keeps the first 15 bytes of a name.
        let name = name.get(..15).unwrap_or(name);
        let network = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let has_name = |pid: &String| {
            fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.trim_end() == name)
        };
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|pid| pid.starts_with(|c: char| c.is_ascii_digit()) && has_name(pid))
            .filter(|pid| network(pid) == network("self"))
            .filter_map(|pid| stat(pid.parse().ok()?))
            .map(|stat| Self { pid: stat.pid, started_ticks: stat.starttime })
            .collect()
    }

    pub fn is_running(self) -> bool {
        stat(self.pid).is_some_and(|it| it.starttime == self.started_ticks && it.state != 'Z')
    }

    pub fn started(self) -> Option<SystemTime> {
        let since_boot =
            Duration::from_millis(self.started_ticks * 1000 / procfs::ticks_per_second());
        Some(
            SystemTime::now()
                - procfs::Uptime::current().ok()?.uptime_duration().saturating_sub(since_boot),
        )
    }

    pub fn program(self) -> PathBuf {
        format!("/proc/{}/exe", self.pid).into()
    }

    pub fn arguments(self) -> Vec<String> {
        procfs::process::Process::new(self.pid)
            .and_then(|process| process.cmdline())
            .unwrap_or_default()
    }

    pub fn has_variable(self, name: &str) -> bool {
        let environment =
            procfs::process::Process::new(self.pid).and_then(|process| process.environ());
        environment.is_ok_and(|environment| environment.contains_key(std::ffi::OsStr::new(name)))
    }

    pub fn terminate(self) {
        self.signal(Signal::TERM);
    }

    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    fn signal(self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid).filter(|_| self.is_running()) {
            // It can only fail because the process has just ended.
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
}

fn stat(pid: i32) -> Option<procfs::process::Stat> {
    procfs::process::Process::new(pid).and_then(|process| process.stat()).ok()
}

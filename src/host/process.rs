//! The processes of this host. Unlike pod status, they are never stale and need no API.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use procfs::Current;
use procfs::process::FDTarget;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tokio::net::unix::pipe::Receiver;

/// The start time tells a process from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pid: i32,
    started_ticks: u64,
}

impl Process {
    pub fn of(pid: i32) -> Option<Self> {
        stat(pid).map(|stat| Self { pid, started_ticks: stat.starttime })
    }

    /// The process that root runs from a program of that name. This reads all of /proc, so call it seldom.
    pub fn daemon(name: &str) -> Option<Self> {
        let is_genuine = |process: &procfs::process::Process| {
            // Through a link, anyone can give that name to a program that becomes root.
            let program = process.exe().unwrap_or_default();
            program.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name))
                && process.status().is_ok_and(|status| status.ruid == 0 && status.euid == 0)
        };
        let all = procfs::process::all_processes().ok()?.flatten();
        all.filter(is_genuine)
            .filter_map(|process| Self::of(process.pid))
            .find(|process| process.is(name) && process.is_on_host_network())
    }

    pub fn is(self, name: &str) -> bool {
        // The kernel keeps the first 15 bytes of a name.
        let name = name.get(..15).unwrap_or(name);
        fs::read_to_string(format!("/proc/{}/comm", self.pid))
            .is_ok_and(|comm| comm.trim_end() == name)
    }

    /// This leaves out clusters that are nested in pods.
    pub fn is_on_host_network(self) -> bool {
        let network = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        network(&self.pid.to_string()) == network("self")
    }

    pub fn is_running(self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.starttime == self.started_ticks && stat.state != 'Z')
    }

    /// Returns as soon as the process exits. Before Linux 5.3 it never returns, so callers also poll.
    pub async fn exited(self) {
        // A pidfd is no pipe, but becomes readable as one does, and tokio has no other safe way to wait.
        match self.handle().and_then(|handle| Receiver::from_owned_fd_unchecked(handle).ok()) {
            Some(handle) => drop(handle.readable().await),
            None if self.is_running() => std::future::pending().await,
            None => {}
        }
    }

    /// The threads' voluntary context switches. `None` while a thread runs, or waits for a core or a disk.
    pub fn rest_count(self) -> Option<u64> {
        let threads = procfs::process::Process::new(self.pid).ok()?.tasks().ok()?;
        let count = |status: procfs::process::Status| {
            status.voluntary_ctxt_switches.filter(|_| !status.state.starts_with(['R', 'D']))
        };
        threads.map(|thread| count(thread.ok()?.status().ok()?)).sum()
    }

    /// Handles to the process's own sockets: a change to one affects the process. Empty before Linux 5.6.
    pub fn sockets(self) -> impl Iterator<Item = Socket> {
        let handle = self.handle();
        let open = procfs::process::Process::new(self.pid).and_then(|process| process.fd());
        let sockets = open.into_iter().flatten().flatten();
        sockets.filter(|open| matches!(open.target, FDTarget::Socket(_))).filter_map(move |open| {
            pidfd_getfd(handle.as_ref()?, open.fd, PidfdGetfdFlags::empty()).ok().map(Socket::from)
        })
    }

    pub fn started(self) -> Option<SystemTime> {
        let since_boot =
            Duration::from_millis(self.started_ticks * 1000 / procfs::ticks_per_second());
        let now = SystemTime::now();
        Some(now - procfs::Uptime::current().ok()?.uptime_duration().saturating_sub(since_boot))
    }

    pub fn program(self) -> PathBuf {
        format!("/proc/{}/exe", self.pid).into()
    }

    pub fn arguments(self) -> Vec<String> {
        procfs::process::Process::new(self.pid)
            .and_then(|process| process.cmdline())
            .unwrap_or_default()
    }

    pub fn variables(self) -> HashMap<String, String> {
        let all = procfs::process::Process::new(self.pid).and_then(|process| process.environ());
        let text = |it: OsString| it.to_string_lossy().into_owned();
        all.into_iter().flatten().map(|(name, value)| (text(name), text(value))).collect()
    }

    pub fn terminate(self) {
        self.signal(Signal::TERM);
    }

    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    fn handle(self) -> Option<OwnedFd> {
        let handle = pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok();
        handle.filter(|_| self.is_running())
    }

    fn signal(self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid).filter(|_| self.is_running()) {
            // The signal can only fail because the process has just ended.
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
}

fn stat(pid: i32) -> Option<procfs::process::Stat> {
    procfs::process::Process::new(pid).and_then(|process| process.stat()).ok()
}

//! A systemd unit that a handler restarts, and watches for a crash loop.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use crate::fallback::proof::NotProved;
use crate::host::process::Process;
use crate::host::runtime::{NoCri, Runtime};
use crate::host::{cgroups, kubelet, systemd};
use crate::util::error::describe;
use crate::util::wait::off_thread;

/// A program that has run for this long is not the one that keeps exiting.
const SETTLED_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct WatchedUnit {
    unit: &'static str,
    name: &'static str,
    before_restart: fn(),
}

pub const KUBELET: WatchedUnit =
    WatchedUnit { unit: systemd::KUBELET, name: "the kubelet", before_restart: || () };
pub const CONTAINERD: WatchedUnit = WatchedUnit {
    unit: systemd::CONTAINERD,
    name: "containerd",
    before_restart: cgroups::gather_strays,
};

impl WatchedUnit {
    pub async fn exits(self) -> Result<i32> {
        off_thread(move || systemd::number(self.unit, "NRestarts")).await
    }

    pub async fn restart_if_older(self, since: SystemTime) -> Result<()> {
        if self.started().await? < Some(since) {
            let restart = move || {
                systemd::reload()?;
                (self.before_restart)();
                systemd::start_anew(self.unit)
            };
            off_thread(restart).await?;
        }
        Ok(())
    }

    /// Returns when it started, once that is after `since`.
    pub async fn prove(
        self,
        exits_before: i32,
        since: SystemTime,
    ) -> Result<SystemTime, NotProved> {
        let (exits, started) = (self.exits().await?, self.started().await?);
        if keeps_exiting(exits_before, exits, started.and_then(|at| at.elapsed().ok())) {
            let last_line = off_thread(move || Ok(systemd::last_lines(self.unit).pop())).await?;
            return Err(NotProved::Failed(format!(
                "{} keeps exiting; last line: {}",
                self.name,
                last_line.unwrap_or_default()
            )));
        }
        started
            .filter(|&started| started >= since)
            .ok_or_else(|| NotProved::Pending(format!("{} has not started", self.name)))
    }

    async fn started(self) -> Result<Option<SystemTime>> {
        let pid = off_thread(move || systemd::number(self.unit, "MainPID")).await?;
        Ok(Process::of(pid).and_then(Process::started))
    }
}

/// A restart that coincides with systemd's own does not reset the count, so only a young process is blamed.
fn keeps_exiting(exits_before: i32, exits: i32, age: Option<Duration>) -> bool {
    exits > 1 && exits != exits_before && age < Some(SETTLED_AFTER)
}

/// Succeeds once containerd has started after `since`, and serves CRI.
pub async fn prove_runtime(exits_before: i32, since: SystemTime) -> Result<(), NotProved> {
    CONTAINERD.prove(exits_before, since).await?;
    match Runtime::ask(&kubelet::runtime_socket()).await {
        Err(error) if error.is::<NoCri>() => Err(NotProved::Failed(describe(&error))),
        answer => answer.map(drop).map_err(|error| NotProved::Pending(describe(&error))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelet_that_was_put_back_is_not_blamed_for_the_exits_of_the_one_before() {
        let [young, old] = [1, 9].map(|seconds| Some(Duration::from_secs(seconds)));
        assert!(keeps_exiting(0, 2, None) && keeps_exiting(0, 2, young));
        assert!(!keeps_exiting(0, 2, old));
        assert!(!keeps_exiting(2, 2, young) && !keeps_exiting(2, 1, young));
    }
}

//! This host's backup schedule, the backups that it holds, and the process that takes one.
//!
//! That process is outside the agent's unit: it would hold up failover, and the kubelet waits for that unit.

pub mod names;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::sync::oneshot;

use crate::config::backups::{CREDENTIALS, SCHEDULE, Schedule};
use crate::config::credentials::BucketCredentials;
use crate::util::layout::host::{FILES, PROGRAM};
use crate::util::{files, yaml};

/// This lock keeps a backup from overlapping another, or a defragmentation.
pub const LOCK: &str = "backup";

/// `None` if the assets had no schedule.
pub fn schedule() -> Result<Option<Schedule>> {
    read(SCHEDULE, yaml::parse)
}

pub fn credentials() -> Result<Option<BucketCredentials>> {
    read(CREDENTIALS, BucketCredentials::parse)
}

fn read<T>(file: &str, parse: fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
    let path = format!("{FILES}/{file}");
    files::read_if_present(&path)?.map(|bytes| parse(&bytes).context(path)).transpose()
}

/// The cluster's scheduled backups in a folder, with their dates. An unreadable folder counts as empty.
///
/// A network folder may hang, so a detached thread lists it. That blocks neither failover nor, as
/// Tokio's blocking threads would, the agent's exit.
pub async fn scheduled_in(folder: &Path, cluster: &str) -> Vec<(SystemTime, PathBuf)> {
    let (folder, cluster) = (folder.to_owned(), cluster.to_owned());
    let (answer, answered) = oneshot::channel();
    let list = move || {
        let dated = |entry: fs::DirEntry| {
            Some((names::date_of(entry.file_name().to_str()?, &cluster)?, entry.path()))
        };
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let _ = answer.send(entries.filter_map(dated).collect());
    };
    let _detached = std::thread::Builder::new().spawn(list);
    answered.await.unwrap_or_default()
}

/// Runs `bootkube backup` in its own scope, and returns its output. Inside the agent it would delay
/// failover, and inside the agent's unit it would delay the kubelet, which waits for that unit.
pub async fn take(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("systemd-run");
    command.args(["--scope", "--quiet", "--collect", PROGRAM, "backup"]).args(arguments);
    let ran = command.kill_on_drop(true).output().await.context("cannot run systemd-run")?;
    let stderr = String::from_utf8_lossy(&ran.stderr);
    let error = stderr.split_once("error: ");
    let cause = error.map_or(ran.status.to_string(), |(_, cause)| cause.trim().into());
    ensure!(ran.status.success(), "{}", cause.replace("\nhint:", "\n  to cure:"));
    Ok(String::from_utf8_lossy(&ran.stdout).trim().into())
}

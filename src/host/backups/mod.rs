//! This host's orders for backups, those that it holds, and the process that takes one.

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

/// The lock that keeps two backups, or one and a defragmentation, apart.
pub const LOCK: &str = "backup";

/// `None` if the assets had none.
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

/// The cluster's scheduled backups in a folder, each with its date. One that cannot be read has none.
///
/// A network's folder may hang. That must stop neither the guards nor, as Tokio's own threads would,
/// the agent's exit.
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

/// Runs `bootkube backup`, and returns what it prints. In the agent it would hold up the guards, and in
/// the agent's unit the kubelet.
pub async fn take(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("systemd-run");
    command.args(["--scope", "--quiet", "--collect", PROGRAM, "backup"]).args(arguments);
    let ran = command.kill_on_drop(true).output().await.context("cannot run systemd-run")?;
    let said = String::from_utf8_lossy(&ran.stderr);
    let cause = said.split_once("error: ").map_or(ran.status.to_string(), |it| it.1.trim().into());
    ensure!(ran.status.success(), "{}", cause.replace("\nhint:", "\n  to cure:"));
    Ok(String::from_utf8_lossy(&ran.stdout).trim().into())
}

//! This host's orders for backups, and the process that takes one.

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::config::backups::{CREDENTIALS, SCHEDULE, Schedule};
use crate::config::credentials::Credentials;
use crate::util::layout::host::{FILES, PROGRAM};
use crate::util::{files, yaml};

/// The lock that keeps two backups, or one and a defragmentation, apart.
pub const LOCK: &str = "backup";

/// `None` if the assets had none.
pub fn schedule() -> Result<Option<Schedule>> {
    read(SCHEDULE, yaml::parse)
}

pub fn credentials() -> Result<Option<Credentials>> {
    read(CREDENTIALS, Credentials::parse)
}

fn read<T>(file: &str, parse: fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
    let path = format!("{FILES}/{file}");
    files::read_if_present(&path)?.map(|bytes| parse(&bytes).context(path)).transpose()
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

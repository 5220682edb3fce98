//! Asks the agents for a backup, if the cluster takes backups at all.

use anyhow::{Context, Result, ensure};
use kube::Client;

use crate::cluster::backups::Log;
use crate::cluster::record;
use crate::rollout::BackupPurpose;
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::wait::Deadline;

pub async fn take(client: &Client, purpose: BackupPurpose, deadline: Deadline) -> Result<()> {
    let (failure, cure) = match purpose {
        BackupPurpose::BeforeChange => {
            ("no backup could be taken first", "fix that, or give --no-backup to go on without one")
        }
        BackupPurpose::Trial => (
            "the assets are applied, but a backup with their settings fails",
            "correct the backup settings, and apply again",
        ),
    };
    ask(client, deadline, cure).await.context(failure)
}

async fn ask(client: &Client, deadline: Deadline, cure: &str) -> Result<()> {
    let (hosts, now) = deadline.until("the hosts", async || record::all(client).await).await?;
    if !hosts.iter().any(|host| host.is_alive(now) && host.backs_up_every().is_some()) {
        return Ok(());
    }
    let asked = Log::change(client, deadline, |log| log.asked = log.answered + 1).await?.asked;
    let answer = async || {
        let log = Log::fetch(client).await?;
        ensure!(log.answered >= asked, "no host has finished a backup");
        Ok(log)
    };
    let log = deadline.gently("a backup", async || answer().await.hint(cure)).await?;
    if let Some(failure) = log.failure {
        refuse!("on {}: {}", failure.node, failure.cause; "{cure}");
    }
    if let Some(last) = log.last {
        say::step(format_args!("{} has backed up to {}", last.node, last.location));
    }
    Ok(())
}

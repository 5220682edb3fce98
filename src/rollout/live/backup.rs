//! Has the agents take a backup, in a cluster that takes any.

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
        BackupPurpose::BeforeChange => (
            "no backup could be taken first",
            "mend that, or give --no-backup to go on without one",
        ),
        BackupPurpose::Trial => (
            "the assets are applied, but a backup by them fails",
            "correct the backup settings, and apply again",
        ),
    };
    ask(client, deadline, cure).await.context(failure)
}

async fn ask(client: &Client, deadline: Deadline, cure: &str) -> Result<()> {
    let (records, now) = deadline.until("the hosts", async || record::all(client).await).await?;
    if !records.iter().any(|it| it.is_alive(now) && it.backs_up_every().is_some()) {
        return Ok(());
    }
    let asked = Log::change(client, deadline, |log| log.asked = log.answered + 1).await?.asked;
    let answer = async || {
        let log = Log::fetch(client).await?;
        ensure!(log.answered >= asked, "no host has ended one");
        Ok(log)
    };
    match deadline.gently("a backup", async || answer().await.hint(cure)).await? {
        Log { failure: Some(it), .. } => refuse!("on {}: {}", it.node, it.cause; "{cure}"),
        Log { last, .. } => last.iter().for_each(|it| {
            say::step(format_args!("{} has backed up to {}", it.node, it.location));
        }),
    }
    Ok(())
}

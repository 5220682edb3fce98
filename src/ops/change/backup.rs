//! Has the agents take a backup, in a cluster that takes any.

use anyhow::{Context, Result, ensure};
use kube::Client;

use crate::cluster::backups::Log;
use crate::cluster::record;
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::wait::Deadline;

#[derive(clap::Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub struct Precaution {
    /// Take no backup before an upgrade or a rotation, as when backups are failing
    #[arg(long)]
    no_backup: bool,
}

impl Precaution {
    pub async fn take(self, client: &Client, deadline: Deadline) -> Result<()> {
        if self.no_backup {
            return Ok(());
        }
        let cure = "mend that, or give --no-backup to go on without one";
        ask(client, deadline, cure)
            .await
            .context("nothing was changed, as no backup could be taken first")
    }
}

pub async fn ask(client: &Client, deadline: Deadline, cure: &str) -> Result<()> {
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

//! `bootkube agent`, and its `door`

use std::time::Duration;

use anyhow::{Context, Result};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::host::{self, LocalHost};
use crate::ops::agent::install_here;
use crate::util::error::Hint;
use crate::util::failures::Failures;
use crate::{agent, door, migrate};

/// systemd starts an agent that has failed again at once.
const PAUSE_WITHOUT_RECORD: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Replace this host's agent with this bootkube; the one before comes back if it fails
    #[arg(long)]
    install: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let _only_one = host::lock(if args.install { "command" } else { "agent" })?;
    let host = agent::mend::local_host();
    if host.is_err() && !args.install {
        tokio::time::sleep(PAUSE_WITHOUT_RECORD).await;
    }
    let host = LocalHost::require(host?)?;
    if args.install {
        return install_here(host).await;
    }
    log_to_journal()?;
    // A failed migration is only logged: this host's components must be covered all the same.
    Failures::new("convert this host's records", Duration::ZERO)
        .note(migrate::host::add_revision(&host));
    tokio::select! {
        outcome = agent::run(host.clone()) => outcome,
        () = Box::pin(migrate::beside_the_agent(&host)) => Ok(()),
    }
}

pub async fn door() -> Result<()> {
    let _only_door = host::lock("door")?;
    log_to_journal()?;
    door::run().await
}

fn log_to_journal() -> Result<()> {
    let journal = tracing_journald::layer().context("the journal does not answer");
    let journal = journal.hint("start systemd-journald")?;
    let only_ours = Targets::new().with_target("bootkube", Level::INFO);
    Ok(tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(journal).with(only_ours),
    )?)
}

//! `bootkube history`

use anyhow::Result;

use super::Output;
use crate::cluster::history::{Entry, History};
use crate::k8s::{self, Access};
use crate::util::say;
use crate::util::text::{join, printable};

/// The table counts the rest. JSON names more.
const NAMES_IN_TABLE: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    access: Access,

    /// How to print it
    #[arg(long, short, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

pub async fn run(args: Args) -> Result<()> {
    let client = k8s::greeted(args.access.config().await?).await?;
    let entries = History::fetch(&client).await?.spec.entries;
    match args.output {
        Output::Json => say::json(&entries),
        Output::Table => {
            let header = ["BEGAN", "COMMAND", "USER", "LOCAL USER", "COMMIT", "OUTCOME", "CHANGED"];
            say::data(printable(&say::table(header, entries.into_iter().map(row).collect())))
        }
    }
}

fn row(entry: Entry) -> [String; 7] {
    let commit = entry.short_commit().unwrap_or("-".into());
    let mut changed = join(entry.changed.iter().take(NAMES_IN_TABLE), ", ");
    if entry.changes > NAMES_IN_TABLE {
        changed += &format!(" and {} more", entry.changes - NAMES_IN_TABLE);
    }
    let outcome = format!("{:?}", entry.outcome).to_lowercase();
    [entry.began, entry.command, entry.user, entry.local_user, commit, outcome, changed]
}

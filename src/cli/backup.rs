//! `bootkube backup`

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::ops::backup::{self, BackupAccess, StoredBackup};
use crate::ops::desk::through_host::ThroughHost;
use crate::remote::Errand;
use crate::util::error::refuse;
use crate::util::say;
use crate::util::text::printable;

#[derive(clap::Args)]
#[command(mut_group("access-to-backups", |group| group.requires("verify")))]
pub struct Args {
    /// The file to write; it holds the cluster's keys, unencrypted [default: as the schedule says]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Instead, check this file or s3:// URL, or the newest backup in such a folder; needs no cluster
    #[arg(long, value_name = "BACKUP", conflicts_with = "output")]
    verify: Option<PathBuf>,

    #[command(flatten)]
    access: BackupAccess,
    #[command(flatten)]
    through: ThroughHost,
}

pub async fn run(args: Args) -> Result<()> {
    match (&args.verify, &args.output) {
        (Some(given), _) => verify(&StoredBackup::open(given, &args.access).await?),
        (None, Some(output)) => to_file(output, args.through).await,
        (None, None) if args.through.is_wanted() => {
            let mut location = Vec::new();
            args.through.run(Errand::of(["backup"]), None, &mut location).await?;
            say::data(printable(&String::from_utf8_lossy(&location)))
        }
        (None, None) => say::data(format!("{}\n", backup::as_scheduled().await?)),
    }
}

async fn to_file(output: &Path, through: ThroughHost) -> Result<()> {
    let is_url = output.to_string_lossy().contains("://");
    if is_url || output.as_os_str() == "-" || (output.exists() && !output.is_file()) {
        refuse!("--output is not a file"; "give the path of a file, and copy that where you want it");
    }
    match through.is_wanted() {
        true => through.fetch_backup(output).await?,
        false => backup::to_file(output).await?,
    }
    say::note(format_args!(
        "Wrote {}. It holds the cluster's keys: keep it secret, and off this host.",
        output.display()
    ));
    Ok(())
}

fn verify(source: &StoredBackup) -> Result<()> {
    let backup = source.read(&mut io::sink())?;
    let data = match backup.snapshot_bytes {
        0 => "is not in it, as etcd is external".into(),
        bytes => format!("{} MiB", bytes.div_ceil(1 << 20)),
    };
    say::data(format!(
        "{} is whole.\n  taken       {}\n  cluster     {}\n  Kubernetes  {}\n  etcd's data {data}\n",
        source.location,
        backup.created,
        backup.revision.cluster,
        backup.specs.version()?,
    ))
}

//! `bootkube backup`

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::etcd::Etcd;
use crate::host::store::Store;
use crate::host::{self, Host};
use crate::ops::backup::Backup;
use crate::util::error::{Hint, refuse};
use crate::util::{files, say};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write; it holds the cluster's keys
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
}

pub async fn run(Args { output }: Args) -> Result<()> {
    let (host, plane) = Host::load_control_plane()?;
    if output.as_os_str() == "-" || (output.exists() && !output.is_file()) {
        refuse!("--output {} is not a file", output.display(); "give the path of a file, and copy that where you want it");
    }
    let backup = Backup::of(&Store::host(), &host)?;
    let snapshot = match plane.runs_etcd {
        true => Some(
            snapshot(&Etcd::new(&host::read_tls()?, backup.addresses.clone())?, &output).await?,
        ),
        false => {
            say::warning(
                "etcd is external, so its data is not in this backup: back it up with its own tools",
            );
            None
        }
    };
    backup.write(&output, snapshot)?;
    say::note(format_args!(
        "Wrote {}. It holds the cluster's keys: keep it secret, and off this host.",
        output.display()
    ));
    Ok(())
}

/// Into a file with no name beside `output`: an archive must know each size before the content.
async fn snapshot(etcd: &Etcd, output: &Path) -> Result<File> {
    let folder = files::folder_of(output);
    let file = tempfile::tempfile_in(folder)
        .with_context(|| format!("cannot write in {}", folder.display()));
    let mut out = BufWriter::new(file.hint("give --output a path in a folder that exists")?);
    etcd.snapshot(&mut out)
        .await
        .context("cannot take a snapshot")
        .hint("see `bootkube status`, and check the disk's free space")?;
    Ok(out.into_inner()?)
}

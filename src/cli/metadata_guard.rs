//! `bootkube metadata-guard`

use std::net::IpAddr;

use anyhow::Result;

use crate::host::{self, LocalHost, metadata_guard};
use crate::util::say;
use crate::util::text::join;

#[derive(clap::Args)]
pub struct Args {
    /// Guard these addresses alone [default: those of the well-known clouds]
    #[arg(long, value_name = "IPS", value_delimiter = ',')]
    address: Vec<IpAddr>,

    /// Let every pod and user reach the metadata service again
    #[arg(long, conflicts_with = "address")]
    remove: bool,

    /// What the guard's unit runs.
    #[arg(long, hide = true, requires = "address")]
    load: bool,
}

pub fn run(args: &Args) -> Result<()> {
    host::require_root()?;
    if args.remove {
        metadata_guard::remove()?;
        say::note("Every pod and user of this host can now read its user data.");
        return Ok(());
    }
    let mut addresses: Vec<_> = args.address.iter().map(IpAddr::to_canonical).collect();
    if args.load {
        return metadata_guard::load(&addresses);
    }
    if addresses.is_empty() {
        let ranges = LocalHost::load()?.map(|host| host.network.ranges).unwrap_or_default();
        addresses = metadata_guard::addresses(&[], &ranges);
    }
    metadata_guard::install(&addresses)?;
    say::note(format_args!("Only root now reaches TCP port 80 of {}.", join(addresses, ", ")));
    Ok(())
}

//! bootkube boots self-hosted Kubernetes. docs/architecture.md is the map of these modules.
//!
//! There is no library: the promise is the commands, flags, output and stored formats.

mod agent;
mod assets;
mod cli;
mod cluster;
mod config;
mod door;
mod etcd;
mod fallback;
mod host;
mod k8s;
mod migrate;
mod ops;
mod pki;
mod plan;
mod remote;
mod revision;
mod rollout;
#[cfg(test)]
mod sim;
mod util;

use std::process::ExitCode;

use crate::util::say;

fn main() -> ExitCode {
    match cli::run() {
        Ok(status) => status,
        Err(error) => {
            say::error(&error);
            hopeless(&error).unwrap_or(ExitCode::FAILURE)
        }
    }
}

/// A boot config's unit tries again after any failure, but for the status that its script names.
fn hopeless(error: &anyhow::Error) -> Option<ExitCode> {
    let status: u8 = std::env::var("BOOTKUBE_HOPELESS").ok()?.parse().ok()?;
    error.is::<host::prepare::WrongChecksum>().then(|| status.into())
}

//! bootkube boots self-hosted Kubernetes. docs/architecture.md is the map of these modules.

mod agent;
mod api;
mod assets;
mod backup;
mod boot;
mod bridge;
mod charts;
mod cli;
mod cluster;
mod commands;
mod dns;
mod error;
mod etcd;
mod files;
mod format;
#[cfg(test)]
mod fuzz;
mod host;
mod https;
mod join;
mod kubeconfig;
mod layout;
mod manifest;
mod overview;
mod pki;
mod plane;
mod pod;
mod random;
mod render;
mod say;
mod teardown;
#[cfg(test)]
mod testing;
mod text;
mod upgrade;
mod userdata;
mod wait;
mod yaml;

use std::process::ExitCode;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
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

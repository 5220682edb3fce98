//! bootkube boots self-hosted Kubernetes. docs/architecture.md is the map of these modules.

mod agent;
mod api;
mod assets;
mod boot;
mod bridge;
mod cli;
mod cluster;
mod commands;
mod error;
mod files;
mod host;
mod https;
mod kubeconfig;
mod layout;
mod manifest;
mod overview;
mod pki;
mod plane;
mod pod;
mod render;
mod say;
#[cfg(test)]
mod testing;
mod text;
mod wait;
mod yaml;

use std::process::ExitCode;

/// The version of all that bootkube stores: asset directories, host state and backups.
const FORMAT: u32 = 1;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say::error(&error);
            ExitCode::FAILURE
        }
    }
}

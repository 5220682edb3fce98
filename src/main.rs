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
            ExitCode::FAILURE
        }
    }
}

//! The command line.

mod agent;
mod airgap;
mod apply;
mod assets_and_cluster;
mod backup;
mod backup_first;
mod bridge;
mod certs;
mod config;
mod diff;
mod history;
mod images;
mod join;
mod kubeconfig;
mod metadata_guard;
mod reboot;
mod render;
mod rotate;
mod status;
mod token;
mod upgrade;
mod userdata;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::releases::{NEWEST, OLDEST};
use crate::ops::{check_host, recover, renumber, reset, revert, start, support};
use crate::util::say;

/// Boots self-hosted Kubernetes clusters that stay up
#[derive(Parser)]
#[command(name = "bootkube", version = version(), max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check the settings, issue certificates and write an asset directory
    Render(Box<config::RenderArgs>),
    /// Print the JSON Schema of the config file, for editors
    Schema,
    /// Boot the cluster on its first control-plane host
    Start(start::Args),
    /// Show what `apply` would change; exits 0 for nothing, 1 for changes and 2 for an error
    Diff(assets_and_cluster::AssetsAndCluster),
    /// Bring the cluster and its hosts to the assets, from blank hosts on; undoes a step that fails
    Apply(apply::Args),
    /// List the last 100 changes by `apply`, `upgrade`, `rotate` and `reboot`: who made each, and how it ended
    History(history::Args),
    /// List every image that the assets use
    Images(images::Args),
    /// Write the programs and images that hosts would download to one file, for a site with no network
    Airgap(airgap::Args),
    /// Print a cloud-init or Ignition config for a host
    Userdata(userdata::Args),
    /// Keep pods, and users other than root, from this host's user data; a boot config runs this
    MetadataGuard(metadata_guard::Args),
    /// Show how each host is; exits 1 if the control plane is degraded or backups fail
    Status(status::Args),
    /// Add this host to a cluster, as a worker or a control-plane host
    Join(join::Args),
    /// Create, list and delete the tokens with which workers join
    #[command(subcommand)]
    Token(token::Command),
    /// Print a short-lived kubeconfig for a user, with a key of its own
    Kubeconfig(kubeconfig::Args),
    /// Undo all that bootkube did to this host, or remove a dead one from the cluster
    Reset(reset::Args),
    /// Move the control plane and kube-proxy, or all with --kubelets, to another version; rolls back if that fails
    Upgrade(upgrade::Args),
    /// Drain and reboot hosts in a safe order, and wait until each is well; needs no login
    Reboot(reboot::Args),
    /// Move this host to another address, or tell a worker where the control plane has moved
    Renumber(renumber::Args),
    /// Serve a component on this host from the spec before, until its DaemonSet changes; needs no API
    Revert(revert::Args),
    /// Check and renew certificates
    #[command(subcommand)]
    Certs(certs::Command),
    /// Replace the CAs or other keys of a cluster that runs, and of its assets
    Rotate(rotate::Args),
    /// Write etcd's data, the keys and the healthy specs to one file, or check such a file
    Backup(backup::Args),
    /// Rebuild the cluster on this host from a backup
    Recover(recover::Args),
    /// Collect status, versions, specs and the last logs in one file, with no secret; needs no API
    Support(support::Args),
    /// Keep this host in its cluster, and a control-plane host's components covered; systemd runs this
    Agent(agent::Args),
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Bridge(bridge::Args),
    #[command(hide = true)]
    CheckHost(check_host::Args),
    #[command(hide = true)]
    Door,
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    #[command(hide = true)]
    PostRender { alterations: PathBuf },
    #[cfg(feature = "fake-hosts")]
    #[command(hide = true)]
    FakeHosts { join_kubeconfig: PathBuf, count: u32 },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Output {
    Table,
    Json,
}

/// Exits with status 2 on a wrong call.
pub fn run() -> Result<ExitCode> {
    let matches = Cli::command().get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let (_, matches) = matches.subcommand().context("a command is required")?;
    let outcome = match command {
        Command::Diff(target) => return Ok(diff::exit_status(block_on(diff::run(target)))),
        Command::Apply(args) => block_on(apply::run(args)),
        Command::History(args) => block_on(history::run(args)),
        Command::PostRender { alterations } => apply::post_render(&alterations),
        Command::Render(args) => render::run(args.config(matches)?),
        Command::Schema => say::json(&crate::config::schema::of_config()),
        Command::Start(args) => block_on(start::run(args)),
        Command::Images(args) => images::run(&args),
        Command::Airgap(args) => block_on(airgap::run(args)),
        Command::Userdata(args) => userdata::run(&args),
        Command::MetadataGuard(args) => metadata_guard::run(&args),
        Command::Status(args) => block_on(status::run(args)),
        Command::Join(args) => block_on(join::run(args)),
        Command::Token(command) => block_on(token::run(command)),
        Command::Kubeconfig(args) => block_on(kubeconfig::run(args)),
        Command::Reset(args) => block_on(reset::run(args)),
        Command::Upgrade(args) => block_on(upgrade::run(args)),
        Command::Reboot(args) => block_on(reboot::run(args)),
        Command::Renumber(args) => block_on(renumber::run(args)),
        Command::Revert(args) => block_on(revert::run(args)),
        Command::Certs(command) => block_on(certs::run(command)),
        Command::Rotate(args) => block_on(rotate::run(args)),
        Command::Backup(args) => block_on(backup::run(args)),
        Command::Recover(args) => block_on(recover::run(args)),
        Command::Support(args) => block_on(support::run(args)),
        Command::Agent(args) => block_on(agent::run(args)),
        Command::CheckHost(args) => block_on(check_host::run(args)),
        Command::Door => block_on(agent::door()),
        Command::Completions { shell } => completions(shell),
        Command::ManPages { folder } => Ok(clap_mangen::generate_to(Cli::command(), folder)?),
        Command::Bridge(args) => block_on(bridge::run(args)),
        #[cfg(feature = "fake-hosts")]
        Command::FakeHosts { join_kubeconfig, count } => {
            block_on(crate::agent::fake_hosts::run(join_kubeconfig, count))
        }
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(Box::pin(command))
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "bootkube", &mut script);
    say::data(script)
}

fn version() -> String {
    format!("{} (Kubernetes 1.{} to 1.{})", env!("CARGO_PKG_VERSION"), OLDEST.minor, NEWEST.minor)
}

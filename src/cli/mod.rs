//! The command line.

mod config;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::cluster::SUPPORTED_MINORS;
use crate::commands::{agent, bridge, render, start, status};
use crate::say;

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
    /// Boot the cluster on its first control-plane host
    Start(start::Args),
    /// Show how each control-plane host is; exits 1 if any is degraded
    Status(status::Args),
    /// Keep this control-plane host's components covered; systemd runs this
    Agent,
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Bridge(bridge::Args),
}

/// Exits with status 2 on a wrong call.
pub fn run() -> Result<()> {
    let matches = Cli::command().get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let (_, matches) = matches.subcommand().context("a command is required")?;
    match command {
        Command::Render(args) => render::run(args.settings(matches)?),
        Command::Start(args) => block_on(start::run(args)),
        Command::Status(args) => block_on(status::run(args)),
        Command::Agent => block_on(agent::run()),
        Command::Completions { shell } => completions(shell),
        Command::Bridge(args) => block_on(bridge::run(args)),
    }
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(Box::pin(command))
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "bootkube", &mut script);
    say::data(script)
}

fn version() -> String {
    let (oldest, newest) = SUPPORTED_MINORS.into_inner();
    format!("{} (Kubernetes 1.{oldest} to 1.{newest})", env!("CARGO_PKG_VERSION"))
}

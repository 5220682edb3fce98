//! What a host is to become, and the command that makes it so.

use anyhow::Result;
use clap::Args;

use super::FOLDER;
use crate::cluster::Endpoint;
use crate::commands::start;
use crate::error::refuse;
use crate::layout::asset::JOIN_KUBECONFIG;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Role {
    /// The first control-plane host, which runs `bootkube start`
    ControlPlane,
    /// A further one, which runs `bootkube join --control-plane`
    ControlPlaneJoin,
    /// A host that runs `bootkube join`
    Worker,
}

impl Role {
    /// The arguments of the host's bootkube, with the user's `flags` at the end.
    pub fn arguments(self, flags: &[String]) -> Result<Vec<String>> {
        let (assets, kubeconfig) =
            (&format!("{FOLDER}/assets"), &format!("{FOLDER}/assets/{JOIN_KUBECONFIG}"));
        let (name, ours): (_, &[&str]) = match self {
            Self::ControlPlane => ("start", &["--asset-dir", assets]),
            Self::ControlPlaneJoin => ("join", &["--control-plane", "--asset-dir", assets]),
            Self::Worker => ("join", &["--kubeconfig", kubeconfig]),
        };
        let ours = [name].into_iter().chain(ours.iter().copied()).map(str::to_owned);
        let arguments: Vec<_> = ours.chain(flags.iter().cloned()).collect();

        // A host would repeat a wrong call for ever.
        let command = clap::Command::new(name).disable_help_flag(true);
        let command = match self {
            Self::ControlPlane => start::Args::augment_args(command),
            Self::ControlPlaneJoin | Self::Worker => {
                command.arg(clap::Arg::new("flags").num_args(0..).allow_hyphen_values(true))
            }
        };
        if let Err(error) = command.try_get_matches_from(&arguments) {
            let error = error.to_string();
            let cause =
                error.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            refuse!("`bootkube {name}` would refuse the flags after --: {cause}"; "see `bootkube {name} --help`");
        }
        if flags.iter().any(|flag| flag == "--dry-run") {
            refuse!("with --dry-run, the host would boot no cluster"; "leave the flag out");
        }
        Ok(arguments)
    }
}

/// Refuses an endpoint that only the first host can reach.
pub fn require_shared(endpoint: &Endpoint) -> Result<()> {
    if endpoint.host.is_loopback() {
        refuse!(
            "the endpoint is {endpoint}, which no other host can reach";
            "render again with --api-servers https://NAME:{}, where NAME leads to the control plane from every host", endpoint.port
        );
    }
    Ok(())
}

//! What a host is to become, and the command that makes it so.

use anyhow::Result;
use clap::{Args, Command};

use super::FOLDER;
use crate::cluster::dns_name;
use crate::commands::{join, start};
use crate::error::{problem, refuse};
use crate::join::Registration;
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
        let assets = &format!("{FOLDER}/assets");
        let ours: &[&str] = match self {
            Self::ControlPlane => &["start", "--asset-dir", assets],
            Self::ControlPlaneJoin => &["join", "--control-plane", "--asset-dir", assets],
            Self::Worker => &["join", "--kubeconfig", &format!("{assets}/{JOIN_KUBECONFIG}")],
        };
        let arguments: Vec<_> =
            ours.iter().map(ToString::to_string).chain(flags.iter().cloned()).collect();
        self.check(&arguments)?;
        Ok(arguments)
    }

    /// A host would repeat a wrong call for ever, with nobody watching.
    fn check(self, arguments: &[String]) -> Result<()> {
        let command = match self {
            Self::ControlPlane => start::Args::augment_args(Command::new("start")),
            Self::ControlPlaneJoin | Self::Worker => join::Args::augment_args(Command::new("join")),
        };
        let name = command.get_name().to_owned();
        let call = command.disable_help_flag(true).try_get_matches_from(arguments).map_err(|error| {
            let error = error.to_string();
            let cause = error.trim_start_matches("error: ").lines().next().unwrap_or_default();
            problem!("`bootkube {name}` would refuse the flags after --: {cause}"; "see `bootkube {name} --help`")
        })?;
        if matches!(call.try_get_one("dry_run"), Ok(Some(true))) {
            refuse!("with --dry-run, the host would boot no cluster"; "leave the flag out");
        }
        let values = |flag| -> Vec<String> {
            call.try_get_many(flag).into_iter().flatten().flatten().cloned().collect()
        };
        for name in values("node_name") {
            dns_name("--node-name", &name)?;
        }
        Registration::parse("NAME", &values("node_labels"), &values("node_taints")).map(drop)
    }
}

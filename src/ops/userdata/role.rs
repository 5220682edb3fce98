//! What a host is to become, and the command that makes it so.

use super::FOLDER;
use crate::util::layout::asset::JOIN_KUBECONFIG;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum BootRole {
    /// The first control-plane host, which runs `bootkube start`
    ControlPlane,
    /// A further one, which runs `bootkube join --control-plane`
    ControlPlaneJoin,
    /// A host that runs `bootkube join`
    Worker,
}

impl BootRole {
    /// The arguments of the host's bootkube, with the user's `flags` at the end.
    pub fn arguments(self, flags: &[String]) -> Vec<String> {
        let assets = &format!("{FOLDER}/assets");
        let ours: &[&str] = match self {
            Self::ControlPlane => &["start", "--asset-dir", assets],
            Self::ControlPlaneJoin => &["join", "--control-plane", "--asset-dir", assets],
            Self::Worker => &["join", "--kubeconfig", &format!("{assets}/{JOIN_KUBECONFIG}")],
        };
        let ours = ours.iter().chain(&["--prepare-host"]);
        ours.map(ToString::to_string).chain(flags.iter().cloned()).collect()
    }
}

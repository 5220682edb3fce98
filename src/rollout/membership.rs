//! The machines that a plan installs, and the hosts that it removes.

use crate::config::hosts::ListedHost;
use crate::config::programs::ProgramRelease;

/// A listed machine that is to become a host.
#[derive(Clone, Debug, PartialEq)]
pub struct Newcomer {
    pub listed: ListedHost,
    /// The name that its Node will have.
    pub name: String,
    pub architecture: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Leaver {
    pub name: String,
    /// Where it was installed.
    pub ssh: String,
    pub on_control_plane: bool,
    /// Nothing of it runs any more, so it can be neither drained nor reset.
    pub is_dead: bool,
}

/// What a member's Host is to say of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Enrolment {
    pub name: String,
    pub ssh: Option<String>,
    pub pool: String,
}

/// A host that is to be sent its part of an air-gap file.
#[derive(Clone, Debug, PartialEq)]
pub struct Delivery {
    pub ssh: String,
    pub releases: Vec<ProgramRelease>,
}

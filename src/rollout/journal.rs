//! The journal: how far a rollout has come, and what its undo needs. It is kept in the cluster, and
//! written before the step that it describes.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::reboot::Boots;
use super::workload::{Workload, Write};
use crate::cluster::blob::Blob;
use crate::config::Version;
use crate::util::error::refuse;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    /// The resource version of the Secret that the journal was read from.
    #[serde(skip)]
    pub version: Option<String>,
    /// Who last took the lock. Any earlier holder stops when it sees another name here.
    pub holder: String,
    pub unfinished: Option<Rollout>,
    /// Blobs that a rollout has uploaded or is replacing. At its end it deletes all but the revision's.
    pub blobs: Vec<Blob>,
    /// The control plane was upgraded to this version without the kubelets.
    pub kubelets_held_behind: Option<Version>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub command: String,
    /// The last step that was begun.
    pub step: String,
    /// How to undo the steps that are not final yet, in the order in which they began.
    pub restores: Vec<Restore>,
    /// The cause, once the undo has begun.
    pub failure: Option<String>,
    pub left_out: BTreeSet<String>,
    /// By these, a `reboot` that is run again knows which hosts it is done with.
    #[serde(default, skip_serializing_if = "Boots::is_empty")]
    pub boots: Boots,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restore {
    /// Every host runs the cluster's revision again.
    Hosts {
        subject: String,
    },
    Workload {
        workload: Workload,
        write: Write,
        was_well: bool,
    },
}

impl Journal {
    /// Refuses `command` while another command's rollout has steps that it may have to undo.
    pub fn check_may_begin(&self, command: &str) -> Result<()> {
        match &self.unfinished {
            Some(other) if other.command != command && !other.restores.is_empty() => {
                refuse!("{other}"; "{}", other.way_on())
            }
            _ => Ok(()),
        }
    }

    /// Whether an unfinished rollout has begun to change this workload, which may thus be half changed.
    pub fn is_changing(&self, workload: &Workload) -> bool {
        let mut restores = self.unfinished.iter().flat_map(|rollout| &rollout.restores);
        restores.any(|restore| restore.workload() == Some(workload))
    }
}

impl Rollout {
    pub fn way_on(&self) -> String {
        format!("to go on, run `bootkube {}` again", self.command)
    }
}

impl fmt::Display for Rollout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.failure {
            Some(_) => {
                write!(f, "`bootkube {}` is unfinished, in its undo of {}", self.command, self.step)
            }
            None => write!(f, "`bootkube {}` is unfinished, at {}", self.command, self.step),
        }
    }
}

impl Restore {
    /// `None` for [`Self::Hosts`].
    pub fn workload(&self) -> Option<&Workload> {
        match self {
            Self::Hosts { .. } => None,
            Self::Workload { workload, .. } => Some(workload),
        }
    }

    pub fn subject(&self) -> &str {
        match self {
            Self::Hosts { subject } => subject,
            Self::Workload { workload, .. } => &workload.name,
        }
    }
}

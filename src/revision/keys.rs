//! What a revision says in public of its keys. Until the first rotation it says nothing.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::pki::rotation::{Phase, Subject};
use crate::util::text::join;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    /// How many have begun.
    pub rotations: u32,
    pub underway: Option<Rotation>,
    /// Whenever it changes, each kubelet starts again, with the revision's CAs and new tokens.
    pub kubelets: Option<String>,
    /// The certificate of the CA that must have signed a kubelet's.
    pub signer: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub subjects: BTreeSet<Subject>,
    /// The last that is done.
    pub phase: Phase,
    /// A pod that was made later knows the new CA.
    pub spread: Option<SystemTime>,
}

impl Keys {
    pub fn are_the_first(&self) -> bool {
        self.rotations == 0
    }

    pub fn phase(&self) -> Option<Phase> {
        self.underway.as_ref().map(|it| it.phase)
    }
}

impl fmt::Display for Rotation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a rotation of {} is under way", join(&self.subjects, ", "))?;
        self.phase.next().map_or(Ok(()), |next| write!(f, ", at {next}"))
    }
}

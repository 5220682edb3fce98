//! The public facts about a revision's keys. They are empty until the first rotation.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::pki::rotation::{Phase, Subject};
use crate::util::error::refuse;
use crate::util::text::join;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    /// How many rotations have begun.
    pub rotations: u32,
    pub underway: Option<Rotation>,
    /// A rotation of the CA whose last phase waits for old pods, while another is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Rotation>,
    /// When this changes, each kubelet restarts, with the revision's CAs and new tokens.
    pub kubelets: Option<String>,
    /// The certificate of the CA that must have signed each kubelet's certificate.
    pub signer: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub subjects: BTreeSet<Subject>,
    /// The last phase that is done.
    pub phase: Phase,
    /// When the new CA had spread: a pod that was made later trusts it.
    pub spread: Option<SystemTime>,
    /// The workers that the rotation leaves out. They take no revision until it has ended.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub left_out: BTreeSet<String>,
}

impl Keys {
    pub fn are_the_first(&self) -> bool {
        self.rotations == 0
    }

    pub fn phase(&self) -> Option<Phase> {
        self.underway.as_ref().map(|rotation| rotation.phase)
    }

    pub fn left_out(&self) -> BTreeSet<String> {
        self.underway.iter().flat_map(|rotation| rotation.left_out.clone()).collect()
    }

    /// The phase with which a rotation of `subjects` begins, or goes on.
    pub fn next_phase(&self, subjects: &BTreeSet<Subject>) -> Result<Phase> {
        let Some(rotation) = &self.underway else { return Ok(Phase::Begin) };
        if rotation.subjects == *subjects {
            return Ok(rotation.phase.next().unwrap_or(Phase::End));
        }
        // The first phase changes no key, so another rotation may still take its place.
        if rotation.phase == Phase::Begin
            || (rotation.only_waits() && !subjects.contains(&Subject::Ca))
        {
            return Ok(Phase::Begin);
        }
        let named = rotation.subjects.first().filter(|_| rotation.subjects.len() == 1);
        refuse!("{rotation}"; "finish that first: bootkube rotate {}", named.map_or("all".into(), Subject::to_string))
    }

    /// The keys once a rotation of `subjects` has done `phase`. `without` adds to the workers left out.
    pub fn after(
        &self,
        subjects: &BTreeSet<Subject>,
        phase: Phase,
        without: &BTreeSet<String>,
    ) -> Self {
        let mut keys = self.clone();
        let earlier = keys.underway.take();
        let left_out = self.left_out().union(without).cloned().collect();
        let mut rotation = Rotation { subjects: subjects.clone(), phase, spread: None, left_out };
        if phase == Phase::Begin {
            keys.rotations += 1;
            keys.waiting = earlier.filter(Rotation::only_waits).or(keys.waiting);
        } else {
            rotation.spread = earlier.and_then(|earlier| earlier.spread);
        }
        keys.underway = if phase == Phase::End { keys.waiting.take() } else { Some(rotation) };
        keys
    }

    /// Copies the time of the spread from `current`, as a plan is made before that time is known.
    /// Returns the rotation if it still has no such time, which means that it is spreading its keys now.
    pub fn lacks_time_of_spread(&mut self, current: &Self) -> Option<&mut Rotation> {
        let rotation = self.underway.as_mut()?;
        if rotation.phase < Phase::Spread || rotation.spread.is_some() {
            return None;
        }
        rotation.spread = current.underway.as_ref().and_then(|current| current.spread);
        rotation.spread.is_none().then_some(rotation)
    }
}

impl Rotation {
    /// Whether the old keys are refused already, and only the wait for old pods is left. That may take days.
    fn only_waits(&self) -> bool {
        self.phase == Phase::Revoke && self.subjects.contains(&Subject::Ca)
    }
}

impl fmt::Display for Rotation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a rotation of {} is under way", join(&self.subjects, ", "))?;
        self.phase.next().map_or(Ok(()), |next| write!(f, ", at {next}"))
    }
}

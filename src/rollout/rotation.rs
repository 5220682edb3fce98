//! The conditions for a phase of a rotation, without which it would lock somebody out.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::fleet::FleetHost;
use crate::pki::CA_CROSS;
use crate::pki::rotation::{Phase, Subject};
use crate::revision::RevisionData;
use crate::util::error::problem;
use crate::util::files::Tree;
use crate::util::text::some_of;
use crate::util::wait::failed;

pub struct Gate {
    pub phase: Phase,
    pub subjects: BTreeSet<Subject>,
    /// The shared keys, as the previous phase leaves them.
    pub tls: Tree,
    /// Do not wait for anything that still needs an old key.
    pub now: bool,
    pub left_out: BTreeSet<String>,
}

impl Gate {
    pub fn rotates(&self, subject: Subject) -> bool {
        self.subjects.contains(&subject)
    }

    /// Whether the new CA is cross-signed by the old one, for clients that trust only the old.
    pub fn is_crossed(&self) -> bool {
        self.rotates(Subject::Ca) && self.tls.contains_key(CA_CROSS)
    }

    /// Whether this is the phase that cuts off every client that trusts only the old CA.
    pub fn switches_ca_at_once(&self) -> bool {
        self.phase == Phase::Use && self.rotates(Subject::Ca) && !self.is_crossed()
    }

    /// `current` is the cluster's revision. A worker can skip phases, but not one that locks it out.
    pub fn check_hosts(&self, fleet: &[FleetHost], current: &RevisionData) -> Result<()> {
        let names = |is_one: &dyn Fn(&FleetHost) -> bool| {
            let counted = fleet.iter().filter(|host| !self.left_out.contains(&host.name));
            some_of(counted.filter(|host| is_one(host)).map(|host| &host.name))
        };
        if let Some(off) = names(&|host| host.on_control_plane && !host.can_change()) {
            return Err(failed(problem!(
                "a rotation needs every control-plane host, and {off} does not report";
                "bring it back, or go on without it: bootkube reset --node NAME"
            )));
        }
        // A host with a turn was given this very phase, by a command that was then cut short.
        let is_behind = |host: &FleetHost| {
            self.phase > Phase::Begin && host.orders.turn.is_none() && !host.runs(current)
        };
        let uses_workers = self.rotates(Subject::Ca) || self.rotates(Subject::ServiceAccount);
        let locks_out = self.switches_ca_at_once() || (uses_workers && self.phase == Phase::Revoke);
        let is_at_stake =
            |host: &FleetHost| locks_out && (host.kubelet_reports || self.rotates(Subject::Ca));
        let stays_behind =
            |host: &FleetHost| (is_behind(host) && !host.can_change()) || !host.owns_kubelet();
        if let Some(lost) = names(&|host| is_at_stake(host) && stays_behind(host)) {
            return Err(failed(problem!(
                "the next phase would lock out {lost}: it is off, or its kubelet is not bootkube's to restart";
                "bring it back and run the command again, or give --without NAME, and then reset it and join it again"
            )));
        }
        match names(&|host| is_behind(host) && (host.on_control_plane || is_at_stake(host))) {
            Some(late) => bail!(problem!(
                "{late} has not caught up with the last phase";
                "see `bootkube status`; `bootkube apply` makes the host try again, and --without NAME leaves a worker out"
            )),
            None => Ok(()),
        }
    }
}

//! `rotate`: each phase is a gate and then a revision, after which the assets get its keys.
//!
//! Each phase works with the next, so one that fails is undone like any revision.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::json;

use super::Found;
use super::found::{check_admission, hosts_step};
use crate::pki::rotation::{Maker, Phase, Subject};
use crate::pki::table::CA;
use crate::pki::{self, Pair};
use crate::revision::RevisionData;
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::workload::RunningWorkload;
use crate::rollout::rotation::Gate;
use crate::rollout::workload::Write;
use crate::rollout::{BackupPurpose, Plan, Step, Task, WorkloadChange};
use crate::util::error::refuse;
use crate::util::text::sha256;

/// On an add-on's pod template: the number of the rotation whose CA its pods trust.
const KNOWS_CA: &str = "bootkube.io/ca";

pub struct RotateRequest {
    /// `None` rotates everything.
    pub subject: Option<Subject>,
    pub own_ca: Option<Pair>,
    /// Do not wait for anything that still needs an old key.
    pub now: bool,
    /// Workers that may be locked out.
    pub without: BTreeSet<String>,
    pub backs_up: bool,
}

/// The remaining phases of a rotation.
pub struct Phases {
    pub subjects: BTreeSet<Subject>,
    /// The revision that each phase leads to.
    pub revisions: Vec<(Phase, RevisionData)>,
}

impl RotateRequest {
    pub fn command(&self) -> String {
        format!("rotate {}", self.subject.map_or("all".into(), |subject| subject.to_string()))
    }

    /// What is rotated, and the phase to go on with.
    pub fn place(&self, current: &RevisionData) -> Result<(BTreeSet<Subject>, Phase)> {
        let has_etcd = current.control_plane.runs_etcd;
        let mut subjects: BTreeSet<_> = Subject::value_variants().iter().copied().collect();
        subjects.retain(|&subject| self.subject.is_none_or(|named| named == subject));
        subjects.retain(|&subject| has_etcd || subject != Subject::EtcdCa);
        if subjects.is_empty() {
            refuse!("etcd is external, and bootkube does not hold its CA's key"; "rotate it there, and then replace the etcd-client files in the assets and on the hosts");
        }
        current.keys.next_phase(&subjects).map(|phase| (subjects, phase))
    }

    /// Makes every revision up front, so that a foreseeable error comes before any change. `begun` is a
    /// revision that an earlier run gave to some hosts: reusing its keys spares them another restart.
    pub fn phases(&self, current: &RevisionData, begun: Option<RevisionData>) -> Result<Phases> {
        let (subjects, first) = self.place(current)?;
        self.check_own_ca(current, first)?;
        let is_as_wanted = |begun: &RevisionData| {
            let rotation = begun.keys.underway.as_ref();
            first == Phase::Trust
                && rotation.is_some_and(|rotation| {
                    rotation.phase == first
                        && rotation.subjects == subjects
                        && rotation.left_out.is_superset(&self.without)
                })
                && self.check_own_ca(begun, Phase::Spread).is_ok()
        };
        let mut begun = begun.filter(is_as_wanted);
        let mut revisions: Vec<(Phase, RevisionData)> = Vec::new();
        for phase in std::iter::successors(Some(first), |phase| phase.next()) {
            let from = revisions.last().map_or(current, |(_, revision)| revision);
            let next = begun.take().map_or_else(|| self.advance(from, &subjects, phase), Ok)?;
            revisions.push((phase, next));
        }
        Ok(Phases { subjects, revisions })
    }

    fn check_own_ca(&self, current: &RevisionData, next: Phase) -> Result<()> {
        let Some(own) = &self.own_ca else { return Ok(()) };
        let is_trusted =
            pki::chain(&current.private()?.tls, CA)?.iter().any(|ca| ca.belongs_to(&own.key));
        match (next <= Phase::Trust, is_trusted) {
            (true, true) => {
                refuse!("the cluster has that CA's key already"; "give a CA with a new key")
            }
            (false, false) => {
                refuse!("the rotation that is under way has another new CA"; "finish it first, without --ca-certificate-path")
            }
            _ => Ok(()),
        }
    }

    fn advance(
        &self,
        from: &RevisionData,
        subjects: &BTreeSet<Subject>,
        phase: Phase,
    ) -> Result<RevisionData> {
        let mut private = from.private()?.clone();
        let maker = Maker {
            policy: &private.policy()?,
            own_ca: self.own_ca.as_ref(),
            now: SystemTime::now(),
        };
        maker.advance(&mut private.tls, subjects, phase)?;
        private.tls = private.current_tls()?;

        let mut to = from.public();
        to.keys = from.keys.after(subjects, phase, &self.without);
        to.trust = pki::trust(&private.tls, CA)?;
        let has = |subject| subjects.contains(&subject);
        let renews = phase == Phase::Renew && (has(Subject::Ca) || has(Subject::ServiceAccount));
        if renews || to.trust != from.trust {
            to.keys.kubelets =
                Some(sha256(format!("{} {phase:?} {}", to.keys.rotations, to.trust)));
        }
        if renews && has(Subject::Ca) {
            to.keys.signer = Some(pki::certificate(&private.tls, CA)?.pem());
        }
        to.with(private.shared()?)
    }

    /// `current` is the cluster's revision, with its private part.
    pub fn plan(
        &self,
        found: &Found,
        current: &RevisionData,
        phases: &Phases,
    ) -> Result<Plan<'static>> {
        let left_out: BTreeSet<_> = found.left_out().union(&self.without).cloned().collect();
        let is_needed = |name: &&String| {
            found.fleet.iter().any(|host| host.on_control_plane && host.name == **name)
        };
        if let Some(needed) = left_out.iter().find(is_needed) {
            refuse!("--without names {needed}, and a rotation needs every control-plane host"; "bring it back, or remove it: bootkube reset --node {needed}");
        }
        let keep = |revision: &RevisionData| Step::Task(Task::KeepKeys(Box::new(revision.clone())));
        let mut restarts_add_ons = phases.subjects.contains(&Subject::Ca);
        // The assets may be a phase behind, after a command that was cut short.
        let mut steps = Vec::from_iter(current.keys.underway.is_some().then(|| keep(current)));
        // A host that has failed to follow the last phase by itself tries again only in a turn.
        let is_behind = |host: &FleetHost| {
            host.can_change()
                && host.orders.turn.is_none()
                && !host.runs(current)
                && !left_out.contains(&host.name)
        };
        if current.keys.underway.is_some() && found.fleet.iter().any(is_behind) {
            steps.push(hosts_step("the keys", current, current, false));
        }
        let mut from = current;
        for &(phase, ref to) in &phases.revisions {
            if phase > Phase::Spread && std::mem::take(&mut restarts_add_ons) {
                let restart = |running| restart(running, found, to.keys.rotations);
                steps.extend(found.workloads.iter().filter_map(restart));
            }
            let gate = Gate {
                phase,
                subjects: phases.subjects.clone(),
                tls: from.private()?.tls.clone(),
                now: self.now,
                left_out: left_out.clone(),
            };
            steps.extend([Step::Task(Task::CheckAgents), Step::Gate(Box::new(gate))]);
            if phase == Phase::Begin && self.backs_up {
                steps.push(Step::Task(Task::BackUp(BackupPurpose::BeforeChange)));
            }
            // Hosts use a new key only from the next phase on, so the assets have it by then.
            steps.extend([hosts_step("the keys", from, to, false), keep(to)]);
            from = to;
        }
        steps.insert(0, check_admission(&steps));
        Ok(Plan { command: self.command(), steps, left_out })
    }
}

/// Replaces the pods of an add-on, as Kubernetes' clients read their CA only when they start.
fn restart(running: &RunningWorkload, found: &Found, rotation: u32) -> Option<Step<'static>> {
    let mark = |value: Option<&String>| {
        Write::Template(json!({"metadata": {"annotations": {KNOWS_CA: value}}}))
    };
    let (present, wanted) = (running.annotations.get(KNOWS_CA), rotation.to_string());
    let is_due = present != Some(&wanted) || found.journal.is_changing(&running.workload);
    if !is_due || running.workload.component().is_some() {
        return None;
    }
    Some(Step::Workload(WorkloadChange {
        workload: running.workload.clone(),
        write: mark(Some(&wanted)),
        before: Some(mark(present)),
        was_well: running.is_well,
    }))
}

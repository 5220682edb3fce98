//! What the runner does next, as pure functions of the journal and the plan.

use super::journal::{Restore, Rollout};
use super::step::{Plan, Step, Undo};
use crate::util::wait::Failed;

/// What follows from a step that did not succeed.
#[derive(Debug, PartialEq)]
pub enum OnFailure {
    /// All that is not final yet is put back.
    Undo,
    /// The step may yet come right, or has left hosts between two states. The journal stays open.
    Pause,
    /// Nothing is halfway, so the rollout ends here.
    Stop,
}

/// The last change of an earlier run that this plan does not take up again, and so must put back.
pub fn abandoned<'a>(unfinished: Option<&'a Rollout>, plan: &Plan) -> Option<&'a Restore> {
    let restores = &unfinished?.restores;
    restores.iter().rfind(|restore| !plan.steps.iter().any(|step| takes_up(step, restore)))
}

/// The journal's entry while `step` runs. `None` for as long as nothing has changed.
pub fn begin(unfinished: Option<Rollout>, plan: &Plan, step: &Step) -> Option<Rollout> {
    let restore = match step.undo() {
        Undo::Needless => return unfinished,
        Undo::By(restore) => Some(restore),
        Undo::None(_) => None,
    };
    let mut restores = unfinished.map(|earlier| earlier.restores).unwrap_or_default();
    // What an earlier run noted was so before any of this began. What the plan saw may be halfway.
    let is_noted = restores.iter().any(|earlier| takes_up(step, earlier));
    restores.extend(restore.filter(|_| !is_noted));
    Some(Rollout {
        command: plan.command.clone(),
        step: step.to_string(),
        restores,
        failure: None,
        left_out: plan.left_out.clone(),
    })
}

/// The steps that become final when the one at `index` has succeeded.
pub fn made_final<'a, 'b>(plan: &'a Plan<'b>, index: usize) -> &'a [Step<'b>] {
    let (done, later) = plan.steps.split_at(index + 1);
    match done.iter().rev().take_while(|step| step.is_of_control_plane()).count() {
        0 => &done[index..],
        _ if later.first().is_some_and(Step::is_of_control_plane) => &[],
        components => &done[done.len() - components..],
    }
}

pub fn takes_up(step: &Step, restore: &Restore) -> bool {
    match (step, restore.workload()) {
        (Step::Workload(change), Some(workload)) => change.workload == *workload,
        (Step::Hosts(_), None) => true,
        _ => false,
    }
}

pub fn after_failure(step: &Step, error: &anyhow::Error) -> OnFailure {
    // A component that is late has a temporary pod serving in its place, which must not last.
    let is_hopeless = error.is::<Failed>() || step.is_of_control_plane();
    match (step.undo(), step) {
        (Undo::By(_), _) if is_hopeless => OnFailure::Undo,
        (Undo::By(_), _) | (_, Step::Hosts(_)) => OnFailure::Pause,
        _ => OnFailure::Stop,
    }
}

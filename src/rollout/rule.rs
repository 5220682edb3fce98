//! What the runner does next, as pure functions of the journal and the plan.

use super::journal::{Restore, Rollout};
use super::step::{Plan, Step, Undo};
use super::workload::Workload;
use crate::util::wait::Failed;

/// What the runner does after a step has failed.
#[derive(Debug, PartialEq)]
pub enum OnFailure {
    /// Undo every step that is not final yet.
    Undo,
    /// The step may still succeed, or has left hosts between two states. The journal stays open.
    Pause,
    /// Nothing is halfway, so the rollout ends here.
    Stop,
}

/// The last change of an earlier run that this plan does not resume, and so must undo.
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
    let (mut restores, mut boots) =
        unfinished.map(|earlier| (earlier.restores, earlier.boots)).unwrap_or_default();
    match step {
        Step::Reboot(reboots) => boots.extend(reboots.boots.clone()),
        _ => boots.clear(),
    }
    // Keep an earlier run's undo: it has the original state, while this plan may have seen a half-changed one.
    let is_noted = restores.iter().any(|earlier| takes_up(step, earlier));
    restores.extend(restore.filter(|_| !is_noted));
    if step.is_of_control_plane() {
        // The API server goes back last, even if an earlier run began with another component.
        restores.sort_by_key(|restore| restore.workload().and_then(Workload::component));
    }
    Some(Rollout {
        command: plan.command.clone(),
        step: step.to_string(),
        restores,
        failure: None,
        left_out: plan.left_out.clone(),
        boots,
    })
}

/// The steps that become final once the step at `index` has succeeded.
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
    // While a component is late, its temporary copy serves in its place, and that must not last.
    let is_hopeless = error.is::<Failed>() || step.is_of_control_plane();
    match (step.undo(), step) {
        (Undo::By(_), _) if is_hopeless => OnFailure::Undo,
        (Undo::By(_), _) | (_, Step::Hosts(_) | Step::Reboot(_)) => OnFailure::Pause,
        _ => OnFailure::Stop,
    }
}

//! Decides which revision this host takes, and reports the outcome.

use std::collections::BTreeMap;
use std::io;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;

use super::Goal;
use super::machine::Machine;
use crate::cluster::published::RevisionSpec;
use crate::cluster::turn::{OrderState, Progress};
use crate::etcd;
use crate::revision::RevisionData;
use crate::revision::parts::{self, Given, Part};
use crate::util::error::describe;
use crate::util::wait::Failed;
use crate::util::yaml;

/// How each order has ended, by its id: with the cause if it failed.
pub(super) const OUTCOMES: &str = "outcomes";
type Outcomes = BTreeMap<String, Option<String>>;

/// This host is as it was, and will not try that order again.
#[derive(Debug, thiserror::Error)]
#[error("it has refused a change")]
pub struct Refused;

/// A revision to take. Its `id` is the turn's id, or the fingerprint of the cluster's revision.
struct Target {
    id: String,
    spec: RevisionSpec,
    force: bool,
}

struct Targets {
    turn: Option<Target>,
    current: Target,
}

/// Ends what a power cut has interrupted, which needs no API, and then takes the next order.
pub async fn round(machine: &impl Machine) -> Result<()> {
    report(machine)?;
    let outcome = async {
        machine.attempt(None).await?;
        obey(machine).await
    }
    .await;
    let error = outcome.as_ref().err().filter(|error| !error.is::<Refused>());
    if let Some((error, turn)) = error.zip(orders(machine).and_then(|orders| orders.turn)) {
        say_working(machine, &turn.id, describe(error));
    }
    let fault = error.filter(|error| is_own_fault(error)).map(describe);
    machine.tell(|status| status.settings.get_or_insert_default().fault = fault);
    report(machine).and(outcome)
}

fn orders(machine: &impl Machine) -> Option<Targets> {
    let (turn, spec) = machine.orders()?;
    Some(Targets {
        turn: turn.map(|turn| Target { id: turn.id, spec: turn.spec, force: turn.force }),
        current: Target { id: fingerprint_here(machine, &spec.revision), spec, force: false },
    })
}

fn fingerprint_here(machine: &impl Machine, revision: &RevisionData) -> String {
    revision.fingerprint(&machine.pool(revision))
}

async fn obey(machine: &impl Machine) -> Result<()> {
    let Some(Targets { turn, current }) = orders(machine) else { return Ok(()) };
    let mut outcomes: Outcomes = machine.load(OUTCOMES)?.unwrap_or_default();
    outcomes.retain(|id, _| turn.iter().chain([&current]).any(|order| order.id == *id));
    machine.save(OUTCOMES, &outcomes).await?;

    let own = machine.revision()?;
    let current = Some(current).filter(|target| {
        why_it_holds_still(machine, own.as_ref(), &target.spec.revision).is_none()
    });
    let has_failed = |order: &Target| matches!(outcomes.get(&order.id), Some(Some(_)));
    let Some(mut order) = turn.into_iter().chain(current).find(|order| !has_failed(order)) else {
        return Ok(());
    };
    // Force applies only once, so a later hand edit stays.
    order.force &= !outcomes.contains_key(&order.id);
    let fingerprint = fingerprint_here(machine, &order.spec.revision);
    take(machine, &order, &fingerprint, own).await?;
    // A turn that has brought this host to a revision also cures an earlier failure to follow it.
    outcomes.remove(&fingerprint);
    outcomes.insert(order.id, None);
    machine.save(OUTCOMES, &outcomes).await
}

fn why_it_holds_still(
    machine: &impl Machine,
    own: Option<&RevisionData>,
    current: &RevisionData,
) -> Option<String> {
    if own.is_some_and(|own| own.number > current.number) {
        // This happens to a worker after the cluster was recovered from an older backup.
        let number = current.number;
        return Some(format!(
            "it is ahead of the cluster's revision {number}, and holds still until `bootkube apply`"
        ));
    }
    let is_left_out = current.keys.left_out().contains(machine.name());
    is_left_out.then(|| "a rotation goes on without it; reset it, and join it again".into())
}

async fn take(
    machine: &impl Machine,
    order: &Target,
    fingerprint: &str,
    own: Option<RevisionData>,
) -> Result<()> {
    let public = &order.spec.revision;
    let runs_it = given(machine)?.fingerprint.as_deref() == Some(fingerprint);
    if let Some(own) = own.as_ref().filter(|_| runs_it && !order.force)
        && !machine.has_wrong_server(public)?
    {
        let revision = RevisionData { private: own.private.clone(), ..public.clone() };
        return machine.save_revision(&revision).await;
    }
    let mut goal = match machine.goal(&order.spec, own.as_ref()).await {
        Err(error) if error.is::<Failed>() => {
            return refuse(machine, &order.id, describe(&error)).await;
        }
        goal => Goal { order: order.id.clone(), force: order.force, ..goal? },
    };
    keep_newer_etcd(machine, &mut goal)?;
    if goal.rekey.is_due() {
        set_fingerprint(machine, None).await?;
    }
    machine.attempt(Some(&goal)).await?;
    machine.finish(&goal).await?;
    machine.save_revision(&goal.revision).await?;
    set_fingerprint(machine, Some(fingerprint)).await
}

/// A member never goes back a minor version, as the newer one may have moved the data on. That holds
/// whatever the order says, so an upgrade that has stopped halfway harms no member.
fn keep_newer_etcd(machine: &impl Machine, goal: &mut Goal) -> Result<()> {
    let Some(wanted) = goal.parts.get_mut(parts::ETCD) else { return Ok(()) };
    let minor =
        |part: &[u8]| etcd::version::minor_of(etcd::pod::image(&yaml::parse::<Pod>(part).ok()?)?);
    if let Some(present) = machine.part(Part::Etcd)?.filter(|present| present != wanted)
        && minor(&present).zip(minor(wanted)).is_some_and(|(present, wanted)| present > wanted)
    {
        *wanted = present;
    }
    Ok(())
}

pub fn report(machine: &impl Machine) -> Result<()> {
    let own = machine.revision()?;
    let fingerprint = given(machine)?.fingerprint;
    let outcomes: Outcomes = machine.load(OUTCOMES)?.unwrap_or_default();
    let orders = orders(machine);
    let turn = orders.as_ref().and_then(|orders| orders.turn.as_ref());
    let current = orders.as_ref().map(|orders| &orders.current);

    let failure =
        turn.into_iter().chain(current).find_map(|order| outcomes.get(&order.id)?.as_ref());
    let warning = match (failure, turn, current) {
        (Some(cause), ..) => Some(format!("it has gone back from a change: {cause}")),
        (_, Some(_), _) => Some("it is trying a change that is not the cluster's yet".into()),
        (_, _, current) => current
            .and_then(|target| why_it_holds_still(machine, own.as_ref(), &target.spec.revision)),
    };
    let ended = turn.and_then(|turn| {
        let state = outcomes.get(&turn.id)?.clone().map_or(OrderState::Done, OrderState::Failed);
        Some(Progress { id: turn.id.clone(), state })
    });
    machine.tell(|status| {
        status.revision = own.map_or(0, |own| own.number);
        status.warn("revision", warning);
        let settings = status.settings.get_or_insert_default();
        settings.fingerprint = fingerprint;
        settings.turn = ended.or(settings.turn.take());
    });
    Ok(())
}

/// Whether the error is local, such as a full or read-only disk. An unreachable API is not.
fn is_own_fault(error: &anyhow::Error) -> bool {
    let is_from = |test: fn(&(dyn std::error::Error + 'static)) -> bool| error.chain().any(test);
    is_from(|cause| cause.is::<io::Error>()) && !is_from(|cause| cause.is::<kube::Error>())
}

pub(super) fn given(machine: &impl Machine) -> Result<Given> {
    Ok(machine.load(parts::GIVEN)?.unwrap_or_default())
}

async fn set_fingerprint(machine: &impl Machine, fingerprint: Option<&str>) -> Result<()> {
    let given = Given { fingerprint: fingerprint.map(String::from), ..given(machine)? };
    machine.save(parts::GIVEN, &given).await
}

pub(super) async fn refuse(machine: &impl Machine, order: &str, cause: String) -> Result<()> {
    let mut outcomes: Outcomes = machine.load(OUTCOMES)?.unwrap_or_default();
    outcomes.insert(order.into(), Some(cause));
    machine.save(OUTCOMES, &outcomes).await?;
    Err(Refused.into())
}

/// Reports progress to the command that waits for this host.
pub(super) fn say_working(machine: &impl Machine, order: &str, on: String) {
    let progress = Progress { id: order.into(), state: OrderState::Working(on) };
    machine.tell(|status| status.settings.get_or_insert_default().turn = Some(progress));
}

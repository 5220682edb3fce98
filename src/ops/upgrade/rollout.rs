//! Rolls a plan's DaemonSets forward or back, each only once the one before is healthy.

use anyhow::{Context, Result};
use kube::Client;

use super::Plan;
use super::plan::{Change, Rollout};
use crate::ops::change::Failed;
use crate::ops::change::workload::Workload;
use crate::util::error::{Hint, describe, problem};
use crate::util::say;
use crate::util::span::Span;

/// All of it or, if that fails, none.
pub async fn control_plane(client: &Client, plan: &mut Plan, timeout: Span) -> Result<()> {
    if plan.failure.is_none() {
        let each = async {
            for step in plan.steps.iter().filter(|it| it.is_of_control_plane()) {
                forward(client, step, timeout).await?;
            }
            Ok(())
        };
        plan.failure = each.await.err().as_ref().map(describe);
    }
    let Some(failure) = &plan.failure else {
        // From here on it is final.
        plan.steps.retain(|it| !it.is_of_control_plane());
        return plan.save(client).await;
    };
    say::step(format_args!("rolling back, because {failure}"));
    plan.save(client).await?;
    // Last step first, so that nothing is ever newer than the API server.
    for step in plan.steps.iter().rev().filter(|it| it.is_of_control_plane()) {
        roll(client, step, |it| &it.from, timeout).await.context("the rollback is unfinished")?;
    }
    Plan::clear(client).await?;
    Err(
        problem!("the upgrade to {} was rolled back: {failure}", plan.target; "remove that cause, and run the command again"),
    )
}

/// One that fails is put back, and one that is slow is left to roll.
pub async fn add_ons(client: &Client, plan: &Plan, timeout: Span) -> Result<()> {
    for step in &plan.steps {
        let outcome = forward(client, step, timeout).await;
        if outcome.as_ref().is_err_and(|error| error.is::<Failed>()) {
            say::step(format_args!("putting {} back", step.daemon_set));
            roll(client, step, |it| &it.from, timeout).await?;
            Plan::clear(client).await?;
        }
        outcome
            .with_context(|| {
                format!("the control plane stays at {}, and the rest is paused", plan.target)
            })
            .hint("remove that cause, and run the command again")?;
    }
    Plan::clear(client).await
}

async fn forward(client: &Client, step: &Rollout, timeout: Span) -> Result<()> {
    say::step(format_args!("upgrading {}", step.daemon_set));
    roll(client, step, |it| &it.to, timeout).await
}

async fn roll(
    client: &Client,
    step: &Rollout,
    image: fn(&Change) -> &String,
    timeout: Span,
) -> Result<()> {
    Workload::daemon_set(&step.daemon_set).roll(client, step.patch(image), timeout).await
}

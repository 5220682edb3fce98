//! Takes the cluster's next backup when that is due, unless another host does.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::time::sleep;

use super::Plane;
use crate::agent::control::{self, Again, Controller};
use crate::cluster::backups::Log;
use crate::cluster::lock::{Held, Lock};
use crate::host::backups;
use crate::k8s::feed;
use crate::util::error::describe;
use crate::util::span::Span;
use crate::util::wait::{Deadline, within};

/// The clock may jump, and the schedule may be edited.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const LONGEST_BACKUP: Duration = Duration::from_secs(3600);
const NOTING: Span = Span(Duration::from_secs(60));
const TURN: Duration = Duration::from_secs(1);

pub async fn run(plane: &Plane<'_>) {
    let controller = Controller::new("take backups").taking_at_most(Duration::MAX);
    // The status changes with each revision, which may bring another schedule.
    let controller = controller.on(&plane.backups).on(&plane.agent.status.subscribe());
    controller.run(async || round(plane).await).await;
}

async fn round(plane: &Plane<'_>) -> Result<Again> {
    let agent = plane.agent;
    let schedule = backups::schedule();
    agent.warn("backups", schedule.as_ref().err().map(describe));
    let every = schedule?.and_then(|it| it.interval());
    control::update(&agent.status, |status| status.backs_up_every = every.map(Span));
    let Some((every, map)) = every.zip(feed::only(&plane.backups)) else {
        return Ok(Some(LONGEST_SLEEP));
    };
    let wait = |log: &Log| log.wait(every, agent.name(), agent.host.first_boot, SystemTime::now());
    let log = Log::of(map.as_ref());
    if !wait(&log).is_zero() {
        return Ok(Some(wait(&log).min(LONGEST_SLEEP)));
    }
    if !(plane.is_member() && agent.is_set_up()?) {
        return Ok(Some(TURN));
    }
    // When all are overdue or asked at once, the last taker still goes first.
    if log.failure.is_none() && log.last.is_some_and(|it| it.node != agent.name()) {
        sleep(TURN).await;
    }
    let take_if_due = async {
        let seen = Log::fetch(&plane.admin).await?;
        if wait(&seen).is_zero() { take(plane, &seen).await } else { Ok(()) }
    };
    match Lock::on_backups(&plane.admin).hold("backup", take_if_due).await {
        Err(error) if !error.is::<Held>() => Err(error),
        _ => Ok(Some(TURN)),
    }
}

async fn take(plane: &Plane<'_>, seen: &Log) -> Result<()> {
    let ended = within(LONGEST_BACKUP, backups::take(&[])).await.map_err(|error| describe(&error));
    match &ended {
        Ok(location) => tracing::info!("backed up to {location}"),
        Err(cause) => tracing::warn!("a backup has failed: {cause}"),
    }
    let ended = ended.as_deref().map_err(String::as_str);
    let now = SystemTime::now();
    let note = |log: &mut Log| log.note(seen, plane.agent.name(), now, ended);
    Log::change(&plane.admin, Deadline::after(NOTING), note).await.map(drop)
}

//! Takes a backup when one is due: in the cluster's bucket, or else in this host's folder.
//!
//! A folder's content decides when the next is due. So each host has backups of its own, and hosts that share a
//! folder take one between them.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::time::sleep;

use super::Plane;
use crate::agent::control::{self, Again, Controller};
use crate::cluster::backups::{Failure, Folder, Log, Taken};
use crate::cluster::lock::{self, Held, IfHeld, Lock};
use crate::config::backups::{Location, Schedule};
use crate::host::backups;
use crate::k8s::cache;
use crate::util::error::describe;
use crate::util::span::Span;
use crate::util::wait::{Deadline, within};

/// A backup that loses the API for longer is given up.
const MAX_OUTAGE: Span = Span(Duration::from_secs(120));
/// Bounds each sleep: the clock may jump, the schedule may be edited, and a file may be deleted.
const MAX_SLEEP: Duration = Duration::from_secs(30);
const BACKUP_TIMEOUT: Duration = Duration::from_secs(3600);
const LOG_WRITE_TIMEOUT: Span = Span(Duration::from_secs(60));
const DUE_POLL: Duration = Duration::from_secs(1);

/// This host's own attempts under one schedule. Another host's success must not hide their failure.
#[derive(Default)]
struct Attempts {
    schedule: Option<Schedule>,
    succeeded: Option<SystemTime>,
    failure: Option<Failure>,
}

pub async fn run(plane: &Plane<'_>) {
    let controller = Controller::new("take backups").taking_at_most(Duration::MAX);
    // The status changes with each revision, which may bring another schedule.
    let controller = controller.on(&plane.backups).on(&plane.agent.status.subscribe());
    let mut attempts = Attempts::default();
    controller.run(async || round(plane, &mut attempts).await).await;
}

async fn round(plane: &Plane<'_>, attempts: &mut Attempts) -> Result<Again> {
    let agent = plane.agent;
    let schedule = backups::schedule();
    agent.warn("backups", schedule.as_ref().err().map(describe));
    let schedule = schedule?;
    let every = schedule.as_ref().and_then(Schedule::interval);
    if attempts.schedule != schedule {
        *attempts = Attempts { schedule, ..Attempts::default() };
    }
    let folder = attempts.folder(plane).await;
    attempts.failure = folder.as_ref().and_then(|folder| folder.failure.clone());
    control::update(&agent.status, |status| {
        status.backs_up_every = every.map(Span);
        status.backup_folder.clone_from(&folder);
    });
    let Some((every, map)) = every.zip(cache::only(&plane.backups)) else {
        return Ok(Some(MAX_SLEEP));
    };
    let succeeded = attempts.succeeded;
    let wait = |log: &Log, folder: Option<&Folder>| {
        let (born, now) = (agent.host.first_boot, SystemTime::now());
        match folder {
            Some(folder) if !log.is_asked() => folder.wait(every, succeeded.unwrap_or(born), now),
            _ => log.wait(every, agent.name(), born, now),
        }
    };
    let log = Log::of(map.as_ref());
    let left = wait(&log, folder.as_ref());
    if !left.is_zero() {
        return Ok(Some(left.min(MAX_SLEEP)));
    }
    if !(plane.is_member() && agent.is_set_up()?) {
        return Ok(Some(DUE_POLL));
    }
    // When a command asks all hosts at once, those whose folder works go first.
    if folder.is_some_and(|folder| folder.failure.is_some()) {
        sleep(2 * DUE_POLL).await;
    }
    let if_due = async {
        let seen = Log::fetch(&plane.admin).await?;
        let is_due = wait(&seen, attempts.folder(plane).await.as_ref()).is_zero();
        if is_due { attempts.take(plane, &seen).await } else { Ok(()) }
    };
    let lock = Lock::on_backups(&plane.admin);
    match lock::hold(&lock, "backup", IfHeld::Refuse, MAX_OUTAGE, async |_| if_due.await).await {
        Err(error) if !error.is::<Held>() => Err(error),
        _ => Ok(Some(DUE_POLL)),
    }
}

impl Attempts {
    /// `None` unless backups go to a folder.
    async fn folder(&self, plane: &Plane<'_>) -> Option<Folder> {
        let Location::Disk(path) = &self.schedule.as_ref()?.to else { return None };
        let node = plane.agent.name();
        let found = backups::scheduled_in(path, &plane.agent.host.cluster).await;
        let taken = found.into_iter().map(|(at, file)| Taken {
            at,
            node: node.into(),
            location: file.display().to_string(),
        });
        Some(Folder::of(taken, self.failure.clone(), SystemTime::now()))
    }

    async fn take(&mut self, plane: &Plane<'_>, seen: &Log) -> Result<()> {
        let node = plane.agent.name();
        let ended = within(BACKUP_TIMEOUT, backups::take(&[])).await;
        let ended = ended.map_err(|error| describe(&error));
        let now = SystemTime::now();
        match &ended {
            Ok(location) => {
                tracing::info!("backed up to {location}");
                (self.succeeded, self.failure) = (Some(now), None);
            }
            Err(cause) => {
                tracing::warn!("a backup has failed: {cause}");
                self.failure = Some(Failure::after(self.failure.as_ref(), node, now, cause));
            }
        }
        // A command that waits for this backup must find it in `status` too.
        let folder = self.folder(plane).await;
        control::update(&plane.agent.status, |status| status.backup_folder = folder);
        let ended = ended.as_deref().map_err(String::as_str);
        let note = |log: &mut Log| log.note(seen, node, now, ended);
        Log::change(&plane.admin, Deadline::after(LOG_WRITE_TIMEOUT), note).await.map(drop)
    }
}

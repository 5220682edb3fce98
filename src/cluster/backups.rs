//! The history of backups, which decides when the next is due, and on which host.
//!
//! The [`Log`] is the cluster's, and times the backups to a bucket. A [`Folder`] is one host's.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use crate::config::KUBE_SYSTEM;
use crate::config::backups::Location;
use crate::util::span::Span;
use crate::util::text;
use crate::util::wait::Deadline;

pub const NAME: &str = "bootkube-backups";
const KEY: &str = "log.json";
/// A new cluster backs up this soon, so that a wrong bucket shows while the operator is still there.
const FIRST_BACKUP_DELAY: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(600);
/// One host gets this head start, so that not all reach for the lock at once.
const HEAD_START: Duration = Duration::from_secs(3);
/// A single failure may be due to a restart of etcd.
const FAILURES_TO_REPORT: u32 = 2;
const TIME_TOLERANCE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Log {
    pub last: Option<Taken>,
    /// The newest failure since the last success.
    pub failure: Option<Failure>,
    /// A command increments this to ask for a backup now.
    pub asked: u64,
    /// The value of `asked` when the newest attempt began.
    pub answered: u64,
}

/// What one host finds in its folder of backups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Folder {
    pub newest: Option<Taken>,
    /// This host's newest failure since that backup.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Taken {
    #[serde(with = "date")]
    pub at: SystemTime,
    pub node: String,
    pub location: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(with = "date")]
    pub at: SystemTime,
    pub node: String,
    pub cause: String,
    /// The number of failures in a row.
    pub count: u32,
}

impl Log {
    pub fn api(client: &Client) -> Api<ConfigMap> {
        Api::namespaced(client.clone(), KUBE_SYSTEM)
    }

    /// A missing or damaged log counts as empty, which only makes a backup due.
    pub fn of(map: Option<&ConfigMap>) -> Self {
        let read = || serde_json::from_str(map?.data.as_ref()?.get(KEY)?).ok();
        read().unwrap_or_default()
    }

    pub async fn fetch(client: &Client) -> Result<Self> {
        Ok(Self::of(Self::api(client).get_opt(NAME).await?.as_ref()))
    }

    /// Returns the changed log.
    pub async fn change(
        admin: &Client,
        deadline: Deadline,
        change: impl Fn(&mut Self),
    ) -> Result<Self> {
        let maps = Self::api(admin);
        let how = PostParams::default();
        let attempt = async || {
            let before = maps.get_opt(NAME).await?;
            let mut log = Self::of(before.as_ref());
            change(&mut log);
            let data = Some([(KEY.into(), serde_json::to_string_pretty(&log)?)].into());
            let metadata = ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() };
            match before {
                Some(before) => maps.replace(NAME, &how, &ConfigMap { data, ..before }).await?,
                None => maps.create(&how, &ConfigMap { metadata, data, ..<_>::default() }).await?,
            };
            Ok(log)
        };
        deadline.until("the log of backups", attempt).await
    }

    /// Notes how an attempt ended: with a location, or a cause. `seen` is the log from when it began.
    pub fn note(&mut self, seen: &Self, node: &str, at: SystemTime, ended: Result<&str, &str>) {
        self.failure =
            ended.err().map(|cause| Failure::after(seen.failure.as_ref(), node, at, cause));
        if let Ok(location) = ended {
            self.last = Some(Taken { at, node: node.into(), location: location.into() });
        }
        self.answered = seen.asked;
    }

    /// Whether a command waits for a backup.
    pub fn is_asked(&self) -> bool {
        self.asked > self.answered
    }

    /// How long until `node`, which was set up at `born`, takes its next backup.
    pub fn wait(&self, every: Duration, node: &str, born: SystemTime, now: SystemTime) -> Duration {
        let (since, pause, goes_first) = match (&self.failure, &self.last) {
            _ if self.is_asked() => return Duration::ZERO,
            (Some(failure), _) => (failure.at, failure.pause(), failure.node != node),
            (None, Some(last)) => (last.at, every, last.node == node),
            (None, None) => (born, FIRST_BACKUP_DELAY, true),
        };
        let delay = if goes_first { Duration::ZERO } else { HEAD_START };
        left_of(pause.min(every) + delay, since, now)
    }

    /// What is wrong, given that a backup is due `every` so often.
    pub fn problem(&self, every: Duration, now: SystemTime) -> Option<String> {
        let lateness = || self.last.as_ref()?.lateness("", every, now);
        self.failure.as_ref().and_then(Failure::problem).or_else(lateness)
    }
}

impl Folder {
    /// A backup that is newer than `failure`, such as one taken by hand, clears the failure.
    pub fn of(
        present: impl Iterator<Item = Taken>,
        failure: Option<Failure>,
        now: SystemTime,
    ) -> Self {
        // A backup dated by a clock that was far ahead would stay the newest for a long time.
        let newest =
            present.filter(|taken| taken.at <= now + TIME_TOLERANCE).max_by_key(|taken| taken.at);
        let is_current = |failure: &Failure| newest.iter().all(|taken| taken.at < failure.at);
        Self { failure: failure.filter(is_current), newest }
    }

    /// How long until the host takes its next backup. `rested` is when it was set up or last took one:
    /// a folder that is emptied as soon as it is filled must not keep the host busy.
    pub fn wait(&self, every: Duration, rested: SystemTime, now: SystemTime) -> Duration {
        let scheduled = match (&self.failure, &self.newest) {
            (Some(failure), _) => return left_of(failure.pause().min(every), failure.at, now),
            (None, Some(newest)) => left_of(every, newest.at, now),
            (None, None) => Duration::ZERO,
        };
        scheduled.max(left_of(FIRST_BACKUP_DELAY.min(every), rested, now))
    }

    pub fn problem(&self, every: Duration, now: SystemTime) -> Option<String> {
        let lateness = || {
            let newest = self.newest.as_ref()?;
            newest.lateness(&format!(" on {}", newest.node), every, now)
        };
        self.failure.as_ref().and_then(Failure::problem).or_else(lateness)
    }
}

/// A date from a clock that was far ahead must not hold backups up until then.
fn left_of(pause: Duration, since: SystemTime, now: SystemTime) -> Duration {
    if since > now + TIME_TOLERANCE {
        return Duration::ZERO;
    }
    (since + pause).duration_since(now).unwrap_or_default()
}

impl Failure {
    pub fn after(before: Option<&Self>, node: &str, at: SystemTime, cause: &str) -> Self {
        let count = before.map_or(0, |before| before.count).saturating_add(1);
        Self { at, node: node.into(), cause: cause.into(), count }
    }

    fn pause(&self) -> Duration {
        FIRST_RETRY.saturating_mul(2u32.saturating_pow(self.count)).min(LONGEST_RETRY)
    }

    fn problem(&self) -> Option<String> {
        let Self { node, cause, count, .. } = self;
        (*count >= FAILURES_TO_REPORT)
            .then(|| format!("Backups are failing, {count} times so far. On {node}: {cause}"))
    }
}

impl Taken {
    pub fn age(&self, now: SystemTime) -> Span {
        Span::rounded(now.duration_since(self.at).unwrap_or_default())
    }

    pub fn is_in_bucket(&self) -> bool {
        matches!(self.location.clone().try_into(), Ok(Location::Bucket { .. }))
    }

    /// A warning if two scheduled backups have been missed since this one.
    fn lateness(&self, place: &str, every: Duration, now: SystemTime) -> Option<String> {
        let (age, period) = (self.age(now), Span(every));
        (self.at + 2 * every + TIME_TOLERANCE < now).then(|| {
            format!("No backup was taken{place} for {age}, and one is due every {period}.")
        })
    }
}

mod date {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(at: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&text::date(*at))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(from)?).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn the_last_taker_goes_first_unless_it_has_failed_and_failures_are_retried_ever_later() {
        let now = SystemTime::now();
        let mut log = Log::default();
        let waits = |log: &Log| ["a", "b"].map(|it| log.wait(HOUR, it, now, now).as_secs());
        assert_eq!(waits(&log), [60, 60]);
        log.note(&log.clone(), "a", now, Ok("/x"));
        assert_eq!(waits(&log), [3600, 3603]);

        log.note(&log.clone(), "a", now, Err("full"));
        assert_eq!((waits(&log), log.problem(HOUR, now)), ([13, 10], None));
        (0..99).for_each(|_| log.note(&log.clone(), "b", now, Err("full")));
        assert_eq!(waits(&log), [600, 603]);
        assert!(log.problem(HOUR, now).unwrap().contains("100 times so far. On b: full"));

        log.note(&log.clone(), "b", now, Ok("/y"));
        assert_eq!(log.problem(HOUR, now + 2 * HOUR), None);
        assert!(log.problem(HOUR, now + 3 * HOUR).unwrap().contains("for 3h"));
        log.note(&log.clone(), "b", now + 99 * HOUR, Ok("/z"));
        assert_eq!(waits(&log), [0, 0]);
    }

    #[test]
    fn a_folder_is_due_by_the_newest_backup_that_it_holds_whoever_took_that() {
        let now = SystemTime::now();
        let long_ago = now - 9 * HOUR;
        let wait = |dates: &[SystemTime], failure, rested| {
            let taken = |&at| Taken { at, node: "a".into(), location: "/x".into() };
            Folder::of(dates.iter().map(taken), failure, now).wait(HOUR, rested, now).as_secs()
        };
        assert_eq!([wait(&[], None, now), wait(&[], None, long_ago)], [60, 0]);
        assert_eq!(wait(&[now - HOUR / 2, long_ago], None, long_ago), 1800);
        assert_eq!(wait(&[now + 99 * HOUR, now], None, long_ago), 3600);

        let failed = |at| Some(Failure::after(None, "a", at, "full"));
        assert_eq!(wait(&[long_ago], failed(now), long_ago), 10);
        assert_eq!(wait(&[now], failed(long_ago), long_ago), 3600);
    }

    #[test]
    fn only_a_backup_that_began_after_a_request_answers_it() {
        let now = SystemTime::now();
        let seen = Log::default();
        let mut log = Log { asked: 1, ..Log::default() };
        log.note(&seen, "a", now, Ok("/x"));
        assert!(log.wait(HOUR, "a", now, now).is_zero());
        log.note(&log.clone(), "a", now, Ok("/y"));
        assert_eq!(log.wait(HOUR, "a", now, now), HOUR);
    }
}

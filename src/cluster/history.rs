//! The kind `History`: who changed the cluster, when, and how that ended. It holds no secret.

use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::PostParams;
use kube::{Api, Client, CustomResource};
use serde::{Deserialize, Serialize};

use super::NEEDS_READER;
use super::blob::Blob;
use crate::assets::Checkout;
use crate::host;
use crate::util::error::Hint;
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{random, text};

const NAME: &str = "current";
const MAX_ENTRIES: usize = 100;
/// With more in each entry, the history might not fit in one object.
const MAX_NAMES: usize = 20;
/// Long enough for a handover of the API server.
const WRITE_TIMEOUT: Span = Span(Duration::from_secs(60));

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize)]
#[kube(group = "bootkube.io", version = "v1", kind = "History", plural = "histories")]
#[kube(schema = "disabled", derive = "PartialEq")]
pub struct HistorySpec {
    /// The oldest first.
    pub entries: Vec<Entry>,
    /// What `start` and `apply` have applied, item by item.
    pub applied: Option<Blob>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub id: String,
    pub began: String,
    pub ended: Option<String>,
    /// What follows `bootkube` on its command line.
    pub command: String,
    /// As the API knows them.
    pub user: String,
    /// As `USER@HOST`.
    pub local_user: String,
    pub commit: Option<String>,
    /// Whether git's working tree had no change.
    pub clean: Option<bool>,
    /// The first [`MAX_NAMES`] of what it set out to change.
    pub changed: Vec<String>,
    /// How many there are in all.
    pub changes: usize,
    pub outcome: Outcome,
}

/// No cause is kept, as an error can quote anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It is running, or waits to be run again.
    #[default]
    Unfinished,
    Done,
    /// A step failed and was undone. The steps before it stay done.
    Undone,
    Failed,
    /// It was left unfinished, and a later command ended it.
    Interrupted,
}

impl History {
    /// Empty if nothing has been recorded yet.
    pub async fn fetch(client: &Client) -> Result<Self> {
        match Api::all(client.clone()).get(NAME).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                Ok(Self::new(NAME, HistorySpec::default()))
            }
            Err(kube::Error::Api(status)) if status.code == 403 => {
                Err(kube::Error::Api(status)).hint(NEEDS_READER)
            }
            found => found.context("cannot read the history").hint("see `bootkube status`"),
        }
    }

    /// Changes the history by compare-and-swap. `change` must be safe to repeat.
    pub async fn change(admin: &Client, change: impl Fn(&mut HistorySpec)) -> Result<()> {
        let deadline = Deadline::after(WRITE_TIMEOUT);
        let histories = Api::all(admin.clone());
        let once = async || {
            let before = Self::fetch(admin).await?;
            let mut next = before.clone();
            change(&mut next.spec);
            let written = match before.metadata.resource_version {
                _ if next == before => return Ok(()),
                Some(_) => histories.replace(NAME, &PostParams::default(), &next).await,
                None => histories.create(&PostParams::default(), &next).await,
            };
            if matches!(&written, Err(kube::Error::Api(status)) if status.code == 404) {
                super::install(admin, deadline).await?;
            }
            Ok(written.map(drop)?)
        };
        deadline.until("the history", once).await
    }
}

impl HistorySpec {
    /// Adds `entry`, or replaces the one with its id.
    pub fn put(&mut self, entry: &Entry) {
        self.entries.retain(|other| other.id != entry.id);
        self.end_unfinished();
        self.entries.push(entry.clone());
        self.entries.drain(..self.entries.len().saturating_sub(MAX_ENTRIES));
    }

    pub fn end_unfinished(&mut self) {
        for entry in self.entries.iter_mut().filter(|entry| entry.outcome == Outcome::Unfinished) {
            entry.outcome = Outcome::Interrupted;
        }
    }
}

impl Entry {
    /// A change that begins now.
    pub async fn new(
        client: &Client,
        command: &str,
        checkout: Option<&Checkout>,
        changed: impl IntoIterator<Item = String>,
    ) -> Result<Self> {
        let mut changed = changed.into_iter();
        let first: Vec<_> = changed.by_ref().take(MAX_NAMES).collect();
        let ask = async || api_user(client).await;
        Ok(Self {
            id: random::hex::<6>()?,
            began: text::date(SystemTime::now()),
            command: command.into(),
            user: Deadline::after(WRITE_TIMEOUT).until("this user's name", ask).await?,
            local_user: local_user(),
            commit: checkout.map(|checkout| checkout.commit.clone()),
            clean: checkout.map(|checkout| checkout.is_clean),
            changes: first.len() + changed.count(),
            changed: first,
            ..Self::default()
        })
    }

    pub fn is_anothers_unfinished_apply(&self) -> bool {
        let is_unfinished = [Outcome::Unfinished, Outcome::Interrupted].contains(&self.outcome);
        is_unfinished && self.command == "apply" && self.local_user != local_user()
    }

    /// The commit as git abbreviates it, marked if the tree was not clean.
    pub fn short_commit(&self) -> Option<String> {
        let dirty = if self.clean == Some(true) { "" } else { "-dirty" };
        self.commit.as_ref().map(|commit| format!("{commit:.7}{dirty}"))
    }
}

/// Who made the change, when, and from which commit.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}) at {}", self.user, self.local_user, self.began)?;
        self.short_commit().iter().try_for_each(|commit| write!(f, ", from commit {commit}"))
    }
}

async fn api_user(client: &Client) -> Result<String> {
    let reviews = Api::<SelfSubjectReview>::all(client.clone());
    let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await?;
    Ok(review.status.and_then(|status| status.user_info?.username).unwrap_or_default())
}

/// From the environment, as asking NSS would crash a static binary.
fn local_user() -> String {
    let name =
        ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    let name = name.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
    format!("{name}@{}", host::hostname())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_hundred_are_kept_and_only_the_newest_can_be_unfinished() {
        let mut history = HistorySpec::default();
        for id in 0..=MAX_ENTRIES {
            let entry = Entry { id: id.to_string(), ..Entry::default() };
            history.put(&entry);
            history.put(&entry);
            if id % 2 == 1 {
                history.put(&Entry { outcome: Outcome::Done, ..entry });
            }
        }
        let seen: Vec<_> = history.entries.iter().map(|it| (&*it.id, it.outcome)).collect();
        assert_eq!((seen.len(), seen[0]), (MAX_ENTRIES, ("1", Outcome::Done)));
        assert_eq!(
            seen[97..],
            [("98", Outcome::Interrupted), ("99", Outcome::Done), ("100", Outcome::Unfinished)]
        );
    }

    #[test]
    fn the_readers_role_can_change_nothing_and_read_no_secret() {
        let objects = crate::cluster::own_objects().unwrap();
        let role = objects.iter().find(|object| object.name() == "bootkube:reader").unwrap();
        for rule in role.object["rules"].as_array().unwrap() {
            assert!(rule["verbs"].as_array().unwrap().iter().all(|it| it == "get" || it == "list"));
            assert!(
                !["secrets", "*", "/"].iter().any(|it| rule["resources"].to_string().contains(it))
            );
        }
    }
}

//! Changes the files of one handler: stage, switch, prove, and keep or go back.
//!
//! Both sides of the change are on disk before it begins, so it ends after any power cut, with no API.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use k8s_openapi::ByteString;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::rule::{self, refuse, say_working};
use super::{Goal, Machine};
use crate::fallback::proof::NotProved;
use crate::host::store::Store;
use crate::revision::parts::{GIVEN, Given, Part};
use crate::util::error::describe;
use crate::util::files::{self, Tree};
use crate::util::span::Span;
use crate::util::text::sha256;

/// The folder that holds a record of each attempt under way.
const ATTEMPTS: &str = "attempts";
/// A slow host takes minutes to start an API server.
const PROOF_TIMEOUT: Duration = Duration::from_secs(300);
const PROOF_POLL: Duration = Duration::from_millis(300);
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);
/// File times and process start times are both coarse.
const CLOCK_SLACK: Duration = Duration::from_millis(100);

/// Restarts and proves the programs that read some parts of a revision.
pub trait Handler {
    /// The state before the change, which the proof compares with.
    type Before: Serialize + DeserializeOwned;
    const NAME: &'static str;

    /// How long the proof must keep passing.
    fn min_passing_time(before: &Self::Before) -> Duration;

    fn reads(part: Part) -> bool;

    /// Adds the files that change beside the revision's parts.
    async fn complete(&self, _: &Goal, _: &mut Writes) -> Result<()> {
        Ok(())
    }

    /// Checks and downloads all that it can before anything changes. Pending or inconclusive means a retry.
    async fn stage(&self, goal: &Goal, writes: &Writes) -> Result<Self::Before, NotProved>;

    async fn make_way(&self, _: &Self::Before) -> Result<()> {
        Ok(())
    }

    /// Makes whatever started before `since` read its files again.
    async fn restart(&self, before: &Self::Before, since: SystemTime) -> Result<()>;

    /// [`NotProved::Inconclusive`] says that the old settings would do no better, and resets the timeout.
    async fn prove(&self, before: &Self::Before, since: SystemTime) -> Result<(), NotProved>;

    /// Whether going back would do harm by now.
    async fn is_final(&self, _: &Self::Before) -> bool {
        false
    }

    async fn finish(&self, _: &Self::Before, _is_kept: bool) -> Result<()> {
        Ok(())
    }
}

/// The content of each file, or `None` if it must not be there.
pub type Writes = BTreeMap<PathBuf, Option<ByteString>>;

#[derive(Serialize, Deserialize)]
struct Attempt<B> {
    order: String,
    began: SystemTime,
    forth: Writes,
    back: Writes,
    /// What this host will have been given, once the change is kept.
    given: Given,
    before: B,
    /// Set once the attempt is going back.
    failure: Option<String>,
    /// Set once going back would do harm. The handler may be unable to tell that later.
    #[serde(default)]
    is_final: bool,
}

/// Ends any attempt that was interrupted, and then makes the one that `goal` calls for.
pub async fn run<H: Handler>(
    machine: &impl Machine,
    handler: &H,
    goal: Option<&Goal>,
) -> Result<()> {
    if let Some(attempt) = machine.load(&record::<H>())? {
        carry_out(machine, handler, attempt).await?;
    }
    let Some(goal) = goal else { return Ok(()) };
    let mut given = rule::given(machine)?;
    let mut forth = Writes::new();
    let names = given.parts.keys().chain(goal.parts.keys()).filter(|name| H::reads(Part::of(name)));
    for name in names.cloned().collect::<BTreeSet<_>>() {
        let part = Part::of(&name);
        if must_write(&name, &mut given, machine.part(part)?, &goal.parts, goal.force) {
            let file = goal.parts.get(&name).map(|content| machine.file_for(part, content));
            forth.insert(machine.path_of(part), file.transpose()?.map(ByteString));
        }
    }
    handler.complete(goal, &mut forth).await?;
    if forth.is_empty() {
        return machine.save(GIVEN, &given).await;
    }

    say_working(machine, &goal.order, format!("it is preparing to change {}", H::NAME));
    let before = match handler.stage(goal, &forth).await {
        Ok(before) => before,
        Err(NotProved::Failed(cause)) => return refuse(machine, &goal.order, cause).await,
        Err(NotProved::Pending(cause) | NotProved::Inconclusive(cause)) => {
            return Err(anyhow!("it waits: {cause}"));
        }
    };
    let mut back = Writes::new();
    for path in forth.keys() {
        back.insert(path.clone(), machine.read(path)?.map(ByteString));
        machine.claim(path).await?;
    }
    let (order, began) = (goal.order.clone(), machine.now());
    let attempt =
        Attempt { order, began, forth, back, given, before, failure: None, is_final: false };
    machine.save(&record::<H>(), &attempt).await?;
    tracing::info!("changing {}", H::NAME);
    carry_out(machine, handler, attempt).await
}

/// Only what differs between two revisions is written, and over a hand edit only by force.
fn must_write(
    name: &str,
    given: &mut Given,
    found: Option<Vec<u8>>,
    all: &Tree,
    force: bool,
) -> bool {
    let found = found.map(sha256);
    let wanted = all.get(name).map(sha256);
    let written = match &wanted {
        Some(digest) => given.parts.insert(name.into(), digest.clone()),
        None => given.parts.remove(name),
    };
    if written != wanted {
        given.fingerprint = None;
    }
    found != wanted && (force || found == written)
}

async fn carry_out<H: Handler>(
    machine: &impl Machine,
    handler: &H,
    mut attempt: Attempt<H::Before>,
) -> Result<()> {
    let mut late_failure = None;
    if attempt.failure.is_none()
        && let Err(error) = switch(machine, handler, &mut attempt).await
    {
        let cause = describe(&error);
        if attempt.is_final || handler.is_final(&attempt.before).await {
            late_failure = Some(format!("{cause}; it is too late to go back"));
        } else {
            tracing::warn!("going back, because {cause}");
            (attempt.failure, attempt.began) = (Some(cause), machine.now());
            // On a full disk the files must go back all the same.
            let _ = machine.save(&record::<H>(), &attempt).await;
        }
    }
    if attempt.failure.is_none() {
        machine.save(GIVEN, &attempt.given).await?;
    } else if let Err(error) = switch(machine, handler, &mut attempt).await {
        write(machine, &attempt.back).await?;
        tracing::warn!("{} is as it was, but {}", H::NAME, describe(&error));
    }
    handler.finish(&attempt.before, attempt.failure.is_none()).await?;
    let outcome = match attempt.failure.or(late_failure) {
        Some(cause) => refuse(machine, &attempt.order, cause).await,
        None => Ok(()),
    };
    machine.remove(&record::<H>()).await?;
    outcome
}

/// Writes the new files, or the old ones after a failure, and returns once they have proved themselves.
async fn switch<H: Handler>(
    machine: &impl Machine,
    handler: &H,
    attempt: &mut Attempt<H::Before>,
) -> Result<()> {
    // If a file is rewritten only to force a restart, its content does not show how far the attempt got.
    let is_rewrite = attempt.forth == attempt.back;
    let is_going_back = attempt.failure.is_some();
    let writes = if is_going_back { &attempt.back } else { &attempt.forth };
    let is_there = |(path, content): (&PathBuf, &Option<ByteString>)| {
        machine.read(path).is_ok_and(|found| found.map(ByteString) == *content)
    };
    if !is_going_back && (is_rewrite || !writes.iter().all(is_there)) {
        handler.make_way(&attempt.before).await?;
    }
    write(machine, writes).await?;
    let written = writes.keys().filter_map(|path| machine.modified(path));
    let since = written.fold(attempt.began, SystemTime::max) - CLOCK_SLACK;

    let (order, steady) = (attempt.order.clone(), H::min_passing_time(&attempt.before));
    let mut is_restarted = false;
    let check = async || {
        if !is_restarted {
            handler.restart(&attempt.before, since).await?;
            is_restarted = true;
        }
        if !is_going_back && !attempt.is_final && handler.is_final(&attempt.before).await {
            attempt.is_final = true;
            machine.save(&record::<H>(), attempt).await?;
        }
        match handler.prove(&attempt.before, since).await {
            // The failure that caused the way back may still show for a moment.
            Err(NotProved::Failed(cause)) if is_going_back => Err(NotProved::Pending(cause)),
            outcome => outcome,
        }
    };
    let prefix = if is_going_back { "it goes back: " } else { "" };
    let tell = |cause: &str| say_working(machine, &order, format!("{prefix}{cause}"));
    hold(steady, check, tell).await
}

/// Returns once `check` has passed without a break for `steady`.
async fn hold(
    steady: Duration,
    mut check: impl AsyncFnMut() -> Result<(), NotProved>,
    tell: impl Fn(&str),
) -> Result<()> {
    let mut began = Instant::now();
    let mut passed = None;
    loop {
        let outcome = tokio::time::timeout(CHECK_TIMEOUT, check()).await;
        match outcome.unwrap_or_else(|_| Err(NotProved::Pending("it has not answered".into()))) {
            Ok(()) if passed.get_or_insert_with(Instant::now).elapsed() >= steady => return Ok(()),
            Ok(()) => {}
            Err(NotProved::Failed(cause)) => return Err(anyhow!(cause)),
            Err(NotProved::Pending(cause)) if began.elapsed() > PROOF_TIMEOUT => {
                return Err(anyhow!("after {}, {cause}", Span(PROOF_TIMEOUT)));
            }
            Err(NotProved::Pending(cause)) => {
                passed = None;
                tell(&cause);
            }
            Err(NotProved::Inconclusive(cause)) => {
                (began, passed) = (Instant::now(), None);
                tell(&cause);
            }
        }
        sleep(PROOF_POLL).await;
    }
}

async fn write(machine: &impl Machine, writes: &Writes) -> Result<()> {
    for (path, content) in writes {
        machine.write(path, content.as_ref().map(|bytes| &bytes.0[..])).await?;
    }
    Ok(())
}

/// Drops all attempts and outcomes, before a host's files are replaced whole. The agent must not be running.
pub fn forget_all(store: &Store) -> Result<()> {
    files::remove(store.0.join(ATTEMPTS))?;
    store.remove(rule::OUTCOMES)
}

fn record<H: Handler>() -> String {
    format!("{ATTEMPTS}/{}", H::NAME.replace(' ', "-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_is_written_and_a_hand_edit_stays_unless_it_is_forced() {
        #[rustfmt::skip]
        let table = [
            // Given, found, wanted, and whether it is written without and with force.
            ("old", "old",    "old", [false, false]),
            ("old", "old",    "new", [true,  true]),
            ("old", "new",    "new", [false, false]),
            ("old", "edited", "old", [false, true]),
            ("old", "edited", "new", [false, true]),
            ("old", "",       "old", [false, true]),
            ("old", "old",    "",    [true,  true]),
            ("",    "",       "new", [true,  true]),
            ("",    "theirs", "new", [false, true]),
        ];
        let tree =
            |text: &str| Tree::from_iter((!text.is_empty()).then(|| ("f".into(), text.into())));
        let digests = |text| tree(text).into_iter().map(|(name, it)| (name, sha256(it))).collect();
        for (written, found, wanted, expected) in table {
            let outcomes = [false, true].map(|force| {
                let mut given = Given { fingerprint: Some("x".into()), parts: digests(written) };
                let must =
                    must_write("f", &mut given, tree(found).remove("f"), &tree(wanted), force);
                assert_eq!(given.parts, digests(wanted));
                assert_eq!(given.fingerprint.is_some(), written == wanted);
                must
            });
            assert_eq!(outcomes, expected, "{written} {found} {wanted}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_proof_must_hold_without_a_break_and_an_outage_does_not_count_against_it() {
        let at = async |outcome: fn(u64) -> Result<(), NotProved>| {
            let began = Instant::now();
            let check = async || outcome(began.elapsed().as_secs());
            (hold(Duration::from_secs(5), check, |_| {}).await.is_ok(), began.elapsed().as_secs())
        };
        assert_eq!(at(|_| Ok(())).await, (true, 5));
        assert_eq!(
            at(|t| if t == 3 { Err(NotProved::Pending("".into())) } else { Ok(()) }).await,
            (true, 9)
        );
        assert_eq!(
            at(|t| if t < 3 { Ok(()) } else { Err(NotProved::Failed("".into())) }).await,
            (false, 3)
        );
        assert_eq!(at(|_| Err(NotProved::Pending("".into()))).await, (false, 300));
        assert_eq!(
            at(|t| if t < 900 { Err(NotProved::Inconclusive("".into())) } else { Ok(()) }).await,
            (true, 905)
        );
    }
}

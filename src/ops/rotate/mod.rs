//! `rotate`: each phase is a revision, and the assets follow each.
//!
//! All of its state is in the cluster's revision, so running it again goes on from there.

mod desk;
mod gates;
mod plan;
mod secrets;

use anyhow::Result;

pub use self::desk::Desk;
use self::gates::Gates;
pub use self::plan::Wish;
use super::change::backup::Precaution;
use super::change::fleet;
use super::change::turns::Turns;
use crate::cluster::{lock, record};
use crate::pki::rotation::{PHASES, Phase};
use crate::util::error::{describe, hint_of, refuse};
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::join;

pub struct Rotate {
    pub desk: Desk,
    pub wish: Wish,
    /// Nothing that still needs an old key is waited for.
    pub now: bool,
    /// Workers that may be locked out.
    pub without: Vec<String>,
    pub precaution: Precaution,
    pub timeout: Span,
}

impl Rotate {
    pub async fn run(&self, yes: bool) -> Result<()> {
        let current = self.desk.revision(&self.desk.client().await?).await?;
        let (subjects, first) = self.wish.rehearse(&current)?;
        let phases = PHASES.iter().map(|it| it.0).filter(|&it| it >= first);
        let listed = join(phases.clone().map(|it| format!("  {it}\n")), "");
        say::data(format!("Rotate {}:\n{listed}", join(&subjects, ", ")))?;
        say::confirm(yes, "Whatever the old keys have signed will be refused.").await?;
        for phase in phases {
            // The CA may change on the way, so each phase signs in anew.
            let client = &self.desk.client().await?;
            let turns = &Turns { client, timeout: self.timeout, force: false };
            match lock::hold(client, "rotate", self.take(turns, phase)).await {
                Err(error) if phase == Phase::End && error.is::<gates::OldPods>() => {
                    say::note("The keys are rotated, and the old ones are refused.");
                    say::warning(format_args!("the last phase waits: {}", describe(&error)));
                    say::note(hint_of(&error).unwrap_or_default());
                    return Ok(());
                }
                outcome => outcome?,
            }
        }
        say::note("The keys are rotated, and the old ones are refused. Take a new backup.");
        Ok(())
    }

    async fn take(&self, turns: &Turns<'_>, phase: Phase) -> Result<()> {
        let current = &self.desk.revision(turns.client).await?;
        let (subjects, due) = &self.wish.place(current)?;
        if ![Some(*due), current.keys.phase().and_then(Phase::next)].contains(&Some(phase)) {
            refuse!("another bootkube is rotating keys"; "wait for it to end");
        }
        // Hosts use a key only from the phase after the one that brings it, so it is safe here by then.
        if phase != Phase::Begin {
            self.desk.keep(current)?;
        }
        say::step(phase);
        fleet::check(turns.client, &turns.fleet().await?).await?;
        Gates { rotate: self, turns, current, subjects }.open(phase).await?;
        if phase == Phase::Begin {
            self.precaution.take(turns.client, turns.deadline()).await?;
        }
        let ask = async || record::all(turns.client).await;
        let (_, now) = turns.deadline().until("the API's time", ask).await?;
        let next = self.wish.advance(current, phase, now)?;
        turns.roll("the keys", &next).await?;
        self.desk.keep(&next)
    }
}

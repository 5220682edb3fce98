//! Logs a duty's failure once, rather than at every round.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::ROUND;
use crate::util::error::describe;
use crate::util::say;

pub struct Log<'a> {
    duty: &'a str,
    /// A failure that passes within this time is not worth a line.
    patience: Duration,
    failing_since: Option<Instant>,
    logged: Option<String>,
}

impl<'a> Log<'a> {
    pub fn new(duty: &'a str) -> Self {
        Self { duty, patience: Duration::ZERO, failing_since: None, logged: None }
    }

    /// For a duty that uses the API, which fails for a moment whenever it changes hands.
    pub fn patient(duty: &'a str) -> Self {
        Self { patience: ROUND, ..Self::new(duty) }
    }

    pub fn outcome(&mut self, result: Result<()>) {
        let Err(error) = result else { return (self.failing_since, self.logged) = (None, None) };
        let (failure, since) =
            (describe(&error), self.failing_since.get_or_insert_with(Instant::now));
        if since.elapsed() >= self.patience && self.logged.as_ref() != Some(&failure) {
            say::warning(format_args!("cannot {}: {failure}", self.duty));
            self.logged = Some(failure);
        }
    }
}

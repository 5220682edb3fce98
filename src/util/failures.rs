//! Logging the failures of work that repeats.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::error::describe;

/// Logs a failure once, rather than at every round.
pub struct Failures {
    duty: String,
    /// A failure that ends within this time is not logged.
    patience: Duration,
    since: Option<Instant>,
    logged: Option<String>,
}

impl Failures {
    pub fn new(duty: &str, patience: Duration) -> Self {
        Self { duty: duty.to_owned(), patience, since: None, logged: None }
    }

    pub fn note(&mut self, outcome: Result<()>) {
        let Err(error) = outcome else {
            (self.since, self.logged) = (None, None);
            return;
        };
        let failure = describe(&error);
        let since = self.since.get_or_insert_with(Instant::now);
        if since.elapsed() >= self.patience && self.logged.as_ref() != Some(&failure) {
            tracing::warn!("cannot {}: {failure}", self.duty);
            self.logged = Some(failure);
        }
    }
}

//! Waiting, within a deadline, for something to come true.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use crate::util::error::{describe, hint_of, problem};
use crate::util::say;
use crate::util::span::Span;

const POLL: Duration = Duration::from_millis(100);
const ATTEMPT: Duration = Duration::from_secs(15);
/// A wait this long starts to say what it is seeing, and looks less often.
const LONG: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub struct Deadline {
    at: Instant,
    length: Span,
}

impl Deadline {
    pub fn after(length: Span) -> Self {
        Self { at: Instant::now() + length.0, length }
    }

    pub fn elapsed(&self) -> Duration {
        (self.at - self.length.0).elapsed()
    }

    pub fn has_passed(&self) -> bool {
        Instant::now() >= self.at
    }

    /// Calls `check` until it succeeds. Its error says what it saw, and the last one is reported.
    pub async fn until<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.poll(what, check, |_| POLL).await
    }

    /// The same for a check that lists much. A busy control plane would spend its time on that.
    pub async fn gently<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.poll(what, check, |took| (2 * took).clamp(5 * POLL, 50 * POLL)).await
    }

    async fn poll<T>(
        &self,
        what: &str,
        mut check: impl AsyncFnMut() -> Result<T>,
        pause: fn(Duration) -> Duration,
    ) -> Result<T> {
        let began = Instant::now();
        let mut said = None;
        loop {
            let asked = Instant::now();
            let error = match within(ATTEMPT, check()).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let seen = describe(&error);
            if self.has_passed() {
                let hint = hint_of(&error)
                    .unwrap_or("run the command again, if need be with a longer --timeout");
                return Err(
                    problem!("gave up on {what} after {}\n  {seen}", self.length; "{hint}"),
                );
            }
            let is_long = began.elapsed() > LONG;
            if is_long && said.is_none_or(|at: Instant| at.elapsed() > LONG) {
                say::step(format_args!("still waiting for {what}: {seen}"));
                said = Some(Instant::now());
            }
            sleep(pause(asked.elapsed()).max(if is_long { 5 * POLL } else { POLL })).await;
        }
    }
}

/// Gives up on a call that hangs, as one to a host that lost power does.
pub async fn within<T, E: Into<anyhow::Error>>(
    limit: Duration,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    timeout(limit, call)
        .await
        .map_err(|_| anyhow!("no answer within {}", Span(limit)))?
        .map_err(Into::into)
}

/// Turns SIGINT and SIGTERM into an error for as long as `work` runs, so that it can be undone.
pub async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let result = tokio::select! {
        result = work => result,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("interrupted")),
    };
    // A signal handler cannot be taken back, so from here on it does what no handler would.
    tokio::spawn(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        std::process::exit(1);
    });
    result
}

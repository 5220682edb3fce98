//! Waiting, within a deadline, for something to come true.
//!
//! Commands poll, and only agents watch: a wait must outlast the API server that it talks to, and say what it last saw.

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use crate::util::error::{describe, hint_of, problem};
use crate::util::say;
use crate::util::span::Span;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const SLOW_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A call to a host that has lost power hangs, so each check is given up after this.
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);
/// After this long, a wait checks less often.
const LONG_WAIT: Duration = Duration::from_secs(20);
/// The manual promises a line of output every 10 s.
pub const MAX_SILENCE: Duration = Duration::from_secs(9);

/// Marks an error that waiting will not cure. Any other error of a check only means "not yet".
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failed(pub String);

/// Marks `error` as [`Failed`].
pub fn failed(error: anyhow::Error) -> anyhow::Error {
    let cause = describe(&error);
    error.context(Failed(cause))
}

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

    /// Calls `check` until it succeeds or has [`Failed`]. At the deadline, reports its last error.
    pub async fn until<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.poll(what, check, CHECK_TIMEOUT, |_| CHECK_INTERVAL).await
    }

    /// Like `until`, with longer pauses: for a check whose large lists would load a busy control plane.
    pub async fn gently<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let pause = |took: Duration| (2 * took).clamp(SLOW_CHECK_INTERVAL, Duration::from_secs(5));
        self.poll(what, check, CHECK_TIMEOUT, pause).await
    }

    /// Like `until`, but one call may take the whole deadline, as an upload on a slow link does.
    pub async fn patiently<T>(
        &self,
        what: &str,
        work: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        self.poll(what, work, self.length.0.max(CHECK_TIMEOUT), |_| SLOW_CHECK_INTERVAL).await
    }

    async fn poll<T>(
        &self,
        what: &str,
        mut check: impl AsyncFnMut() -> Result<T>,
        limit: Duration,
        pause: fn(Duration) -> Duration,
    ) -> Result<T> {
        let began = Instant::now();
        let seen = RefCell::new("no answer yet".to_owned());
        let checks = async {
            loop {
                let asked = Instant::now();
                let error = match within(limit, check()).await {
                    Err(error) if !error.is::<Failed>() => error,
                    outcome => return outcome,
                };
                seen.replace(describe(&error));
                if self.has_passed() {
                    let hint = hint_of(&error)
                        .unwrap_or("run the command again, if need be with a longer --timeout");
                    return Err(
                        problem!("gave up on {what} after {}\n  {}", self.length, seen.borrow(); "{hint}"),
                    );
                }
                let is_long = began.elapsed() > LONG_WAIT;
                let least = if is_long { SLOW_CHECK_INTERVAL } else { CHECK_INTERVAL };
                sleep(pause(asked.elapsed()).max(least)).await;
            }
        };
        telling(|| format!("still waiting for {what}: {}", seen.borrow()), checks).await
    }
}

/// Runs `work`, and prints `line` after some seconds of no output. Of nested calls, the innermost prints.
pub fn telling<T>(
    line: impl Fn() -> String,
    work: impl Future<Output = T>,
) -> impl Future<Output = T> {
    // An `async fn` would hold `work` twice, and nested waits would fill the stack.
    let work = Box::pin(work);
    async {
        tokio::select! { biased; outcome = work => outcome, never = keep_telling(line) => match never {} }
    }
}

async fn keep_telling(line: impl Fn() -> String) -> Infallible {
    let began = Instant::now();
    loop {
        let silence = say::last_said().map_or(began.elapsed(), |at| at.elapsed());
        match MAX_SILENCE.checked_sub(silence).filter(|left| !left.is_zero()) {
            Some(left) => sleep(left).await,
            // A wait that has only just begun has nothing to report yet.
            None if began.elapsed() < SLOW_CHECK_INTERVAL => sleep(SLOW_CHECK_INTERVAL).await,
            None => say::step(line()),
        }
    }
}

/// Gives up on a call that hangs, as one to a host that lost power does.
pub fn within<T, E: Into<anyhow::Error>>(
    limit: Duration,
    call: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T>> {
    let call = Box::pin(call);
    async move {
        timeout(limit, call)
            .await
            .map_err(|_| anyhow!("no answer within {}", Span(limit)))?
            .map_err(Into::into)
    }
}

/// Runs blocking work, such as another program, on another thread. On this one it would stall every
/// other future, and in the agent those include failover and the heartbeat.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Returns at SIGINT or SIGTERM. Once this is first polled, those signals no longer end the process.
pub async fn interruption() -> anyhow::Error {
    let handlers = signal(SignalKind::interrupt())
        .and_then(|interrupt| Ok((interrupt, signal(SignalKind::terminate())?)));
    match handlers {
        Ok((mut interrupt, mut terminate)) => {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            anyhow!("interrupted")
        }
        Err(error) => error.into(),
    }
}

/// Turns SIGINT and SIGTERM into an error for as long as `work` runs, so that it can be undone.
pub async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result =
        tokio::select! { biased; error = interruption() => Err(error), result = work => result };
    // A signal handler cannot be removed, so from here on a signal ends the process by this task.
    tokio::spawn(async {
        interruption().await;
        std::process::exit(1);
    });
    result
}

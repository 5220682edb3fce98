//! The loop of every controller: a round whenever an input changes, or when the last round asked for one.
//!
//! All controllers share one thread, and failover is among them. So a round waits for other programs, and
//! for a disk, on another thread.

use std::time::Duration;

use anyhow::Result;
use futures::stream::{self, LocalBoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::Instrument;

pub use crate::util::failures::Failures;
use crate::util::wait::within;

/// The default limit of a round. A handover of the API makes calls fail for less time than this.
const ROUND_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(250);

/// The delay before the next round, unless an input changes first. `None` waits for an input.
pub type Again = Option<Duration>;

pub struct Controller {
    duty: String,
    inputs: SelectAll<LocalBoxStream<'static, ()>>,
    limit: Duration,
}

impl Controller {
    /// `duty` completes "cannot …".
    pub fn new(duty: impl Into<String>) -> Self {
        let inputs = stream::select_all([stream::pending().boxed_local()]);
        Self { duty: duty.into(), inputs, limit: ROUND_TIMEOUT }
    }

    pub fn on<T: 'static>(mut self, input: &watch::Receiver<T>) -> Self {
        let next =
            async |mut input: watch::Receiver<T>| input.changed().await.ok().map(|()| ((), input));
        self.inputs.push(stream::unfold(input.clone(), next).boxed_local());
        self
    }

    pub fn taking_at_most(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Never returns. A round that fails is retried with exponential back-off.
    pub async fn run(mut self, mut round: impl AsyncFnMut() -> Result<Again>) {
        let span = tracing::info_span!("controller", duty = self.duty);
        let mut failures = Failures::new(&self.duty, ROUND_TIMEOUT);
        let mut retry = FIRST_RETRY;
        loop {
            while self.inputs.next().now_or_never().is_some() {}
            let outcome = within(self.limit, round()).instrument(span.clone()).await;
            let again = *outcome.as_ref().unwrap_or(&Some(retry));
            retry = if outcome.is_ok() { FIRST_RETRY } else { (2 * retry).min(ROUND_TIMEOUT / 2) };
            failures.note(outcome.map(drop));
            tokio::select! {
                _ = self.inputs.next() => {}
                () = sleep(again.unwrap_or_default()), if again.is_some() => {}
            }
        }
    }
}

/// Changes a shared value, and wakes its receivers only if the value differs.
pub fn update<T: Clone + PartialEq>(shared: &watch::Sender<T>, change: impl FnOnce(&mut T)) {
    shared.send_if_modified(|value| {
        let before = value.clone();
        change(value);
        *value != before
    });
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_controller_rests_until_an_input_changes_and_backs_off_while_it_fails() {
        let (input, receiver) = watch::channel(0);
        let began = Instant::now();
        let mut rounds = Vec::new();
        let controller = Controller::new("test").on(&receiver).run(async || {
            rounds.push(began.elapsed().as_millis());
            anyhow::ensure!(!(2..=3).contains(&rounds.len()), "not yet");
            Ok(None)
        });
        let world = async {
            sleep(Duration::from_secs(60)).await;
            update(&input, |value| *value = 0);
            sleep(Duration::from_secs(60)).await;
            update(&input, |value| *value = 1);
            sleep(Duration::from_secs(60)).await;
        };
        tokio::select! { () = controller => {}, () = world => {} }
        assert_eq!(rounds, [0, 120_000, 120_250, 120_750]);
    }
}

//! Goes back from a spec that was cleared to serve, and then keeps crashing.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use kube::ResourceExt;

use super::{Candidate, CandidateStage, Verifier};
use crate::fallback::crash;
use crate::host::cri::Run;
use crate::host::logs::LastWords;
use crate::host::{containers, logs};
use crate::k8s::pod::main_container;
use crate::k8s::pods::OUT_OF_MEMORY;
use crate::util::error::describe;

/// Two crashes within this time are no accident.
const CRASH_WINDOW: Duration = Duration::from_secs(600);
/// The runtime learns of an exit a moment after it.
const RUNTIME_EXIT_LAG: Duration = Duration::from_millis(500);

/// The pod that crashed last, and when.
#[derive(Default)]
pub struct Crashes(Option<(String, SystemTime)>);

impl Crashes {
    fn is_second(&mut self, pod: String, at: SystemTime) -> bool {
        let last = self.0.replace((pod.clone(), at));
        last.is_some_and(|(last, before)| last == pod && at < before + CRASH_WINDOW)
    }
}

impl Verifier<'_> {
    pub(super) async fn note_exit(&mut self, ended: &Candidate) -> Result<()> {
        let main = main_container(&ended.spec.pod, self.component.name());
        let has_served = !matches!(ended.stage, CandidateStage::OnProof(..));
        let Some((main, pod)) = main.zip(ended.pod.uid()).filter(|_| has_served) else {
            return Ok(());
        };
        tokio::time::sleep(RUNTIME_EXIT_LAG).await;
        let Some(run) = containers::last_run(&pod, &main.name).await? else { return Ok(()) };
        let words = logs::last_words(&ended.pod.name_any(), &main.name);
        // A pod that is deleted ends only once.
        if let Some(cause) = self.blame(&run, words.as_ref())
            && self.crashes.is_second(pod, run.finished())
        {
            let reason = cause.clone();
            match self.history.change(move |history| history.go_back(&reason)).await {
                Ok(_) => tracing::warn!("going back to an earlier {}: {cause}", self.component),
                Err(error) => tracing::warn!("{cause}, but {}", describe(&error)),
            }
        }
        Ok(())
    }

    fn blame(&self, run: &Run, words: Option<&LastWords>) -> Option<String> {
        let last_line = words.and_then(|words| words.lines.last()).map_or("", String::as_str);
        let log = words.and_then(|words| words.file.as_deref());
        let view = self.plane.view.borrow();
        let steady = view.steady_since(self.component);
        let ran_pre_stop = self.lease.is_none() && view.last_pre_stop > Some(run.started());
        if run.reason == OUT_OF_MEMORY {
            Some("it keeps running out of memory; see its memory limit".into())
        } else if ran_pre_stop && steady.is_some_and(|since| since <= run.started()) {
            Some("its kubelet keeps ending it; see its liveness probe".into())
        } else if crash::is_its_fault(run, steady) && !log.is_some_and(crash::is_loss_of_lease) {
            Some(format!("it keeps exiting with status {}; last line: {last_line}", run.exit_code))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_crashes_of_one_pod_in_a_short_time_count() {
        let mut crashes = Crashes::default();
        let counts = [("a", 0), ("b", 1), ("b", 20), ("b", 25)].map(|(pod, minute)| {
            crashes.is_second(pod.into(), SystemTime::UNIX_EPOCH + Duration::from_mins(minute))
        });
        assert_eq!(counts, [false, false, false, true]);
    }
}

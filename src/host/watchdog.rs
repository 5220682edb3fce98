//! Tells a process that hangs from one that is starved, or waits for its disk or for etcd.

use super::process::Process;

/// The suspects of the last check, each with its count of context switches at that time.
#[derive(Default)]
pub struct Watchdog(Vec<(Process, u64)>);

impl Watchdog {
    /// Kills each process that was a suspect at the last check too, and has not run since.
    pub fn check(&mut self, name: &str, suspects: impl IntoIterator<Item = Process>) {
        let count = |process: Process| Some((process, process.rest_count()?));
        let now: Vec<_> = suspects.into_iter().filter_map(count).collect();
        for (process, _) in now.iter().filter(|entry| self.0.contains(entry)) {
            tracing::warn!("killed {name}, which hung: it neither answered nor ran");
            process.kill();
        }
        self.0 = now;
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_silent_process_is_killed_only_if_nothing_in_it_runs() {
        let scripts = ["while :; do :; done", "while :; do sleep 0.001; done", "kill -STOP $$"];
        let mut children = scripts.map(|it| Command::new("sh").args(["-c", it]).spawn().unwrap());
        let [busy, waiting, stopped] =
            children.each_ref().map(|it| Process::of(it.id().try_into().unwrap()).unwrap());
        let mut watchdog = Watchdog::default();
        let probes = async {
            loop {
                watchdog.check("sh", [busy, waiting, stopped]);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! { () = stopped.exited() => {}, () = probes => {} }
        assert_eq!([busy, waiting, stopped].map(Process::is_running), [true, true, false]);
        children.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

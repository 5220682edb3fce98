//! Tells a process that hangs from one that is starved, or waits for its disk or for etcd.

use super::process::Process;

/// The process that did not answer the last probe, and how often its threads had run by then.
#[derive(Default)]
pub struct Pulse(Option<(Process, u64)>);

impl Pulse {
    /// Call it after each probe. It kills a process in which nothing has stirred between two silent ones.
    pub fn check(&mut self, name: &str, silent: Option<Process>) {
        let now = silent.and_then(|process| Some((process, process.rest_count()?)));
        if let Some((process, _)) = now.filter(|_| now == self.0) {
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
        let mut pulses: [Pulse; 3] = Default::default();
        let probes = async {
            loop {
                let processes = pulses.iter_mut().zip([busy, waiting, stopped]);
                processes.for_each(|(pulse, process)| pulse.check("sh", Some(process)));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! { () = stopped.exited() => {}, () = probes => {} }
        assert_eq!([busy, waiting, stopped].map(Process::is_running), [true, true, false]);
        children.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

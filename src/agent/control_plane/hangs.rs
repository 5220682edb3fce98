//! Ends a process that hangs where no probe finds it: before it listens, or as a copy.
//!
//! A kubelet would leave the former for minutes, and the latter for ever.

use anyhow::Result;

use crate::agent::control::Controller;
use crate::config::timing::SILENCE;
use crate::host::process::Process;
use crate::host::watchdog::Watchdog;

pub async fn run(program: &str, processes: impl AsyncFn() -> Result<Vec<Process>>) {
    let mut watchdog = Watchdog::default();
    let round = async || {
        // The program's own timers keep it active, but a wrapper around it may be idle and yet healthy.
        watchdog
            .check(program, processes().await?.into_iter().filter(|process| process.is(program)));
        Ok(Some(SILENCE))
    };
    Controller::new(format!("see whether {program} hangs")).run(round).await;
}

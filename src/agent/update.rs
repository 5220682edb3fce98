//! Replaces this agent's program when the Host object asks for that.

use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use flate2::write::GzDecoder;
use tokio::sync::Notify;

use super::Agent;
use super::control::{self, Controller, Failures};
use crate::cluster::record::Update;
use crate::host::agent as program;
use crate::k8s::cache;
use crate::util::wait::off_thread;

/// How long a new agent must last once it is ready.
const AGENT_TRIAL_TIME: Duration = Duration::from_secs(5);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// The record that holds the id of the last update that was switched to.
const TRIED: &str = "update";

/// Returns once a new program is in place, for systemd to start it.
pub async fn run(agent: &Agent) -> Result<()> {
    let switched = Notify::new();
    let round = async || {
        let own = agent.status.borrow().agent.clone();
        let asked = cache::only(&agent.record).flatten().and_then(|host| host.spec.update);
        let asked = asked.filter(|update| update.build.sha256 != own.sha256);
        let tried = agent.store.load::<String>(TRIED)?;
        let has_failed = asked.as_ref().is_some_and(|update| Some(&update.id) == tried.as_ref());
        control::update(&agent.status, |status| {
            status.failed_update = tried.filter(|_| has_failed)
        });
        if let Some(update) = asked.filter(|_| !has_failed) {
            let architecture = &update.build.architecture;
            ensure!(*architecture == own.architecture, "the new agent is built for {architecture}");
            switch(agent, &update).await?;
            switched.notify_one();
            std::future::pending::<()>().await;
        }
        Ok(None)
    };
    let controller =
        Controller::new("replace this agent").on(&agent.record).taking_at_most(DOWNLOAD_TIMEOUT);
    tokio::select! { () = controller.run(round) => {}, () = switched.notified() => {} }
    Ok(())
}

async fn switch(agent: &Agent, update: &Update) -> Result<()> {
    let mut unpacked = GzDecoder::new(BufWriter::new(program::scratch_file()?));
    update.program.get(&agent.client, &mut unpacked).await?;
    let mut file = unpacked.finish()?;
    file.flush()?;
    off_thread(move || program::stage(file.get_mut())).await?;
    let id = update.id.clone();
    agent.store.change(move |store| store.save(TRIED, &id)).await?;
    tracing::info!("switching to the agent {}", update.build.version);
    program::switch()
}

pub async fn pass_trial(agent: &Agent) {
    if agent.is_on_trial() {
        tokio::time::sleep(AGENT_TRIAL_TIME).await;
        Failures::new("end this agent's trial", Duration::ZERO).note(program::end_trial());
        control::update(&agent.status, |status| status.on_trial = false);
    }
}

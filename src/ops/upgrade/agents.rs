//! Gives hosts this bootkube as their agent: one from its own shell, or all through the API.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::cluster::blob::Blob;
use crate::cluster::record::{self, Record, Update};
use crate::host::agent::{self, Build, THIS_PROGRAM};
use crate::host::{Host, install, systemd};
use crate::ops::status::Overview;
use crate::util::error::{Hint, problem, refuse};
use crate::util::layout::host::{PROGRAM, UNITS};
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{random, say};

/// The unit gives a new agent a minute to come up.
const TRIAL: Span = Span(Duration::from_secs(120));

pub async fn install_here(mut host: Host) -> Result<()> {
    let build = Build::this()?;
    let had_agent = Path::new(UNITS).join(systemd::AGENT).exists();
    let is_new = !build.is_installed();
    if !is_new && had_agent && systemd::is_active(systemd::AGENT) && !agent::is_on_trial() {
        agent::install_units(&mut host)?;
        say::note(format_args!("This host's agent is {} already.", build.version));
        return Ok(());
    }
    install::claim(&mut host, [PROGRAM.as_ref()])?;
    agent::stage(&mut File::open(THIS_PROGRAM)?)?;
    agent::install_units(&mut host)?;
    // Were it to fail from here on, its unit would take that for the new one's failure.
    systemd::stop(systemd::AGENT)?;
    agent::switch()?;
    let started = systemd::enable(&[systemd::AGENT]);
    let is_over = async || {
        ensure!(!agent::is_on_trial(), "it is still on trial");
        Ok(())
    };
    Deadline::after(TRIAL).until("the new agent", is_over).await?;
    if !build.is_installed() {
        if !had_agent {
            systemd::disable(systemd::AGENT)?;
        }
        refuse!("the agent {} did not come up, and the one before is back", build.version; "see `journalctl -u bootkube-agent`");
    }
    started?;
    say::note(format_args!("This host's agent is {}.", build.version));
    Ok(())
}

pub async fn upgrade_all(client: &Client, is_dry_run: bool, timeout: Span) -> Result<()> {
    let overview = Overview::of(client)
        .await
        .context("the API does not answer")
        .hint("see `bootkube status`")?;
    super::check_healthy(&overview)?;
    let build = Build::this()?;
    let (records, _) = record::all(client).await?;
    let mut behind = Vec::new();
    let mut rows = Vec::new();
    for host in overview.hosts.iter().map(|it| &it.host).chain(&overview.workers) {
        let record = records.iter().find(|record| record.name_any() == host.node);
        let theirs = record.and_then(|record| Some(&record.status.as_ref()?.agent));
        let plan = obstacle(theirs, host.reachable, &build).unwrap_or_else(|| {
            behind.push(&host.node);
            format!("gets {}", build.version)
        });
        rows.push([host.node.clone(), host.agent.clone().unwrap_or_else(|| "-".into()), plan]);
    }
    say::data(say::table(["HOST", "AGENT", "PLAN"], rows))?;
    if is_dry_run || behind.is_empty() {
        return Ok(());
    }

    say::step("sending this program to the cluster");
    let program = Blob::put(client, &gzipped_program()?).await.hint("run the command again")?;
    let update = Update { id: random::hex::<8>()?, build, program };
    let each = async {
        for node in behind {
            replace(client, node, &update, Deadline::after(timeout)).await?;
            say::step(format_args!("{node} runs the agent {}", update.build.version));
        }
        Ok(())
    };
    let outcome = each.await;
    outcome.and(update.program.delete(client).await)
}

/// Why a host with the agent `theirs` does not get `ours`.
fn obstacle(theirs: Option<&Build>, is_reachable: bool, ours: &Build) -> Option<String> {
    Some(match theirs {
        Some(theirs) if theirs.sha256 == ours.sha256 => "has it".into(),
        _ if !is_reachable => "left alone: it does not report".into(),
        None => "left alone: run `bootkube agent --install` on it".into(),
        Some(theirs) if theirs.architecture != ours.architecture => {
            let theirs = theirs.architecture.escape_debug();
            let ours = &ours.architecture;
            format!("left alone: it is {theirs}, and this bootkube is for {ours}")
        }
        Some(_) => return None,
    })
}

fn gzipped_program() -> Result<Vec<u8>> {
    let mut gzipped = GzEncoder::new(Vec::new(), Compression::fast());
    io::copy(&mut File::open(THIS_PROGRAM)?, &mut gzipped)?;
    Ok(gzipped.finish()?)
}

async fn replace(client: &Client, node: &str, update: &Update, deadline: Deadline) -> Result<()> {
    let records = Api::<Record>::all(client.clone());
    let ask = async |update: Option<&Update>| {
        let patch = Patch::Merge(json!({"spec": {"update": update}}));
        Ok(records.patch(node, &PatchParams::default(), &patch).await.map(drop)?)
    };
    let what = format!("the agent of {node}");
    deadline.until(&what, async || ask(Some(update)).await).await?;
    let outcome = async || {
        let status = records.get(node).await?.status.unwrap_or_default();
        if status.failed_update.as_ref() == Some(&update.id) {
            return Ok(Err(problem!(
                "the agent {} did not come up on {node}, and the one before is back", update.build.version;
                "see `journalctl -u bootkube-agent` there; a build by hack/release runs on any host"
            )));
        }
        match status.agent.sha256 == update.build.sha256 {
            true if status.on_trial || status.stopped => bail!("it is on trial"),
            true => Ok(Ok(())),
            false => bail!("it has not been replaced yet"),
        }
    };
    let outcome = deadline.until(&what, outcome).await;
    Deadline::after(TRIAL).until(&what, async || ask(None).await).await?;
    outcome?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reachable_agent_of_this_architecture_and_another_build_is_replaced() {
        let build = |sha256: &str, architecture: &str| Build {
            version: String::new(),
            sha256: sha256.into(),
            architecture: architecture.into(),
        };
        let ours = build("new", "linux-x86_64");
        let why =
            |theirs: Option<Build>, is_reachable| obstacle(theirs.as_ref(), is_reachable, &ours);
        assert_eq!(why(Some(build("old", "linux-x86_64")), true), None);
        assert_eq!(why(Some(ours.clone()), true).unwrap(), "has it");
        assert!(
            why(Some(build("old", "linux-aarch64")), true).unwrap().contains("it is linux-aarch64")
        );
        assert!(
            why(Some(build("old", "linux-x86_64")), false).unwrap().contains("does not report")
        );
        assert!(why(None, true).unwrap().contains("agent --install"));
    }
}

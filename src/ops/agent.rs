//! `agent --install`: makes this bootkube the agent of the host that it runs on.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::host::agent::{self, Build, THIS_PROGRAM};
use crate::host::{LocalHost, install, systemd};
use crate::util::error::refuse;
use crate::util::layout::host::{PROGRAM, UNITS};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// The unit gives a new agent a minute to come up.
const NEW_AGENT_TIMEOUT: Span = Span(Duration::from_secs(120));

pub async fn install_here(mut host: LocalHost) -> Result<()> {
    let build = Build::this()?;
    let had_agent = Path::new(UNITS).join(systemd::AGENT).exists();
    let had_door = systemd::is_active(systemd::DOOR);
    let is_new = !build.is_installed();
    if !is_new && had_agent && systemd::is_active(systemd::AGENT) && !agent::is_on_trial() {
        agent::install_units(&mut host)?;
        say::note(format_args!("This host's agent is {} already.", build.version));
        return Ok(());
    }
    install::claim(&mut host, [PROGRAM.as_ref()])?;
    agent::stage(&mut File::open(THIS_PROGRAM)?)?;
    agent::install_units(&mut host)?;
    // Stop the old agent first: if it failed after the switch, its unit would blame the new one.
    systemd::stop(systemd::AGENT)?;
    agent::switch()?;
    let started = systemd::enable(&[systemd::AGENT]);
    let is_over = async || {
        ensure!(!agent::is_on_trial(), "it is still on trial");
        Ok(())
    };
    Deadline::after(NEW_AGENT_TIMEOUT).until("the new agent", is_over).await?;
    if !build.is_installed() {
        if !had_agent {
            systemd::disable(systemd::AGENT)?;
        }
        if !had_door {
            systemd::stop(systemd::DOOR)?;
        }
        refuse!("the agent {} did not come up, and the one before is back", build.version; "see `journalctl -u bootkube-agent`");
    }
    started?;
    say::note(format_args!("This host's agent is {}.", build.version));
    Ok(())
}

//! `bootkube revert`

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::config::Component;
use crate::fallback::History;
use crate::fallback::report::{Mode, Report};
use crate::host::containers::Containers;
use crate::host::store::Store;
use crate::host::{self, LocalHost, systemd};
use crate::util::error::Hint;
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

const CAUSE: &str = "`bootkube revert` was run on this host";
/// A copy that was serving already may answer for a moment more.
const OLD_COPY_EXIT_DELAY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The component
    component: Component,

    /// How long to wait for its copy
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    timeout: Span,
}

pub async fn run(Args { component, timeout }: Args) -> Result<()> {
    let (host, _) = LocalHost::load_control_plane()?;
    let _only_change = host::lock("command")?;
    // The agent is the only other writer of the history. The door stays as it is while the agent is stopped.
    systemd::stop(systemd::AGENT)?;
    let spec = History { store: &Store::host(), component }.go_back(CAUSE);
    systemd::enable(&[systemd::AGENT])?;
    let revision = spec?.revision.unwrap_or_default();
    say::step(format_args!("going back to revision {revision} of {component}"));
    tokio::time::sleep(OLD_COPY_EXIT_DELAY).await;

    let copy_pod = crate::fallback::CopyPod { host: &host, component };
    let containers = Containers::default();
    let has_taken_over = async || {
        let reports = Report::read_local()?.components;
        let report = reports.into_iter().find(|report| report.name == component);
        let report = report.context("the agent does not report it")?;
        ensure!(report.mode == Mode::Temporary, "it is {}", report.mode);
        ensure!(
            copy_pod.self_hosted(&containers).await?.is_empty(),
            "the self-hosted one still runs"
        );
        Ok(())
    };
    let check = async || has_taken_over().await.hint("see `bootkube status`");
    Deadline::after(timeout).until("the copy", check).await?;
    say::note(format_args!(
        "A copy of that spec serves on this host until the DaemonSet changes. `bootkube status` tells how to undo the edit."
    ));
    Ok(())
}

//! `bootkube reboot`

use std::time::Duration;

use anyhow::{Result, ensure};
use kube::Client;

use crate::cluster::roll_call::RollCall;
use crate::host::power;
use crate::k8s::Access;
use crate::plan::reboot::{RebootPlan, RebootRequest};
use crate::rollout::Runner;
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::{Credentials, Live, drain, fleet, journal};
use crate::util::error::describe;
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::some_of;
use crate::util::wait::Deadline;

/// A host that has not answered by then counts as off.
const ROLL_CALL_TIMEOUT: Span = Span(Duration::from_secs(12));

#[derive(clap::Args)]
pub struct Args {
    /// The hosts, by the names of their Nodes [default: all]
    #[arg(value_name = "HOST")]
    hosts: Vec<String>,

    /// The hosts of this pool
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,

    /// Of those, only the hosts whose distribution asks for a reboot
    #[arg(long)]
    if_required: bool,

    /// Print the plan, but change nothing
    #[arg(long)]
    dry_run: bool,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    /// How long to wait for each drain, and for each host to come back
    #[arg(long, value_name = "DURATION", default_value = "15m")]
    timeout: Span,

    #[command(flatten)]
    access: Access,
}

pub async fn run(args: Args) -> Result<()> {
    let request = RebootRequest {
        hosts: args.hosts.into_iter().collect(),
        pool: args.pool,
        if_required: args.if_required,
        own_boot: power::boot_id().ok(),
    };
    let client = &args.access.client().await?;
    if args.dry_run {
        return say::data(show_plan(client, &request).await?.plan.to_string());
    }
    let work = async |runner: &Runner<Live>| {
        if let Some(earlier) = runner.finish_undo().await? {
            say::warning(describe(&earlier));
        }
        let RebootPlan { plan, due, .. } = show_plan(client, &request).await?;
        if plan.steps.is_empty() {
            say::note("No host is to be rebooted.");
            return Ok(());
        }
        say::confirm(args.yes || due.is_empty(), "These hosts will be drained and rebooted.")
            .await?;
        runner.run_in_history(&plan).await?;
        say::note("The hosts have rebooted, and are well.");
        Ok(())
    };
    Live::new(client.clone(), Credentials::Kubeconfig(&args.access), args.timeout)
        .hold("reboot", work)
        .await
}

async fn show_plan(client: &Client, request: &RebootRequest) -> Result<RebootPlan> {
    let journal = journal::load(client).await?;
    journal.check_may_begin(&request.command())?;
    let planned = request.plan(&present_fleet(client).await?, &journal)?;
    say::data(&planned.table)?;
    planned.warnings.iter().for_each(say::warning);
    if let Some(pods) = some_of(drain::unowned_pods(client, &planned.due).await?) {
        say::warning(format_args!(
            "these pods have no controller, and a reboot may end them for good: {pods}"
        ));
    }
    Ok(planned)
}

/// The hosts as they are now, and not as at their last heartbeats.
async fn present_fleet(client: &Client) -> Result<Vec<FleetHost>> {
    let roll_call = RollCall::begin(client).await?;
    let deadline = Deadline::after(ROLL_CALL_TIMEOUT);
    let answers = async || {
        let silent = roll_call.silent(client).await?;
        let mut hosts = fleet::list(client).await?;
        for host in
            hosts.iter_mut().filter(|host| host.agent_reports && silent.contains(&host.name))
        {
            ensure!(deadline.has_passed(), "{} has not answered", host.name);
            host.agent_reports = false;
        }
        Ok(hosts)
    };
    Deadline::after(Span(2 * ROLL_CALL_TIMEOUT.0)).until("the hosts", answers).await
}

//! `bootkube status`

use std::fmt::Write;
use std::time::SystemTime;

use anyhow::{Result, bail};

use super::Output;
use crate::cluster::record::Role;
use crate::k8s::Access;
use crate::ops::status::{Backups, HostSummary, Overview};
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::join;

/// With more workers than this, only those that have a warning are listed.
const FEW_WORKERS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    access: Access,

    /// How to print it
    #[arg(long, short, value_name = "FORMAT", default_value = "table")]
    output: Output,

    /// Wait until every host, workers too, has said anew that it is well
    #[arg(long)]
    wait: bool,

    /// How long to wait for that
    #[arg(long, value_name = "DURATION", default_value = "10m", requires = "wait")]
    timeout: Span,
}

pub async fn run(args: Args) -> Result<()> {
    let (overview, waited) = match args.wait {
        true => Overview::await_well(&args.access, args.timeout).await?,
        false => (Overview::gather(&args.access).await?, Ok(())),
    };
    match args.output {
        Output::Json => say::json(&overview)?,
        Output::Table => say::data(text(&overview)?)?,
    }
    overview.warnings.iter().for_each(say::warning);
    waited?;
    if !overview.healthy {
        bail!("the control plane is degraded");
    }
    Ok(())
}

fn text(overview: &Overview) -> Result<String> {
    let mut text = components(overview) + "\n";
    text += &hosts(overview.hosts.iter().map(|plane| &plane.host), &overview.workers);
    if let Some(etcd) = &overview.etcd {
        let members = etcd.members.iter().map(|summary| {
            let role = if summary.member.learner { ", a learner" } else { "" };
            let state = if summary.healthy { "up" } else { "not known to be up" };
            format!("{} ({state}{role})", summary.member.name)
        });
        writeln!(text, "\netcd's members: {}.", join(members, ", "))?;
        let up = etcd.healthy_voters;
        let all = etcd.voters;
        writeln!(text, "{up} of {all} voters are up, and a quorum is {}.", all / 2 + 1)?;
    }
    for host in overview.hosts.iter().map(|plane| &plane.host) {
        if let Some(address) = host.virtual_address {
            writeln!(text, "\n{} holds the virtual address {address}.", host.node)?;
        }
    }
    overview.rotation.iter().try_for_each(|keys| writeln!(text, "\nKeys: {keys}."))?;
    if let Some(rollout) = overview.rollout.as_ref().filter(|rollout| rollout.running) {
        let doing = if rollout.undoing { "undoing" } else { "at" };
        writeln!(
            text,
            "\n`bootkube {}` is running, and is {doing} {}.",
            rollout.command, rollout.step
        )?;
    }
    if let Some(found) = &overview.backups {
        writeln!(text, "\n{}", backups(found))?;
    }
    let expiries = overview
        .hosts
        .iter()
        .filter_map(|plane| Some((plane.report.certificate.as_ref()?, &plane.host.node)));
    if let Some((nearest, node)) = expiries.min_by_key(|(expiry, _)| &expiry.expires) {
        let name = &nearest.name;
        let date = &nearest.expires;
        writeln!(text, "\nThe first certificate to expire is {name} on {node}, at {date}.")?;
    }
    overview.problems.iter().try_for_each(|problem| writeln!(text, "\n{problem}"))?;
    Ok(text)
}

fn backups(backups: &Backups) -> String {
    let Some(last) = &backups.last else {
        let is_lost = backups.warning.is_some();
        return if is_lost { "No backup is left." } else { "No backup has been taken yet." }.into();
    };
    let now = SystemTime::now();
    let (age, node, location) = (last.age(now), &last.node, &last.location);
    let mut text = format!("The last backup is {age} old. {node} wrote it to {location}.");
    if backups.on_hosts.len() > 1 {
        let ages =
            backups.on_hosts.iter().map(|own| format!("{} ({} old)", own.node, own.age(now)));
        text += &format!("\nHosts with a backup: {}.", join(ages, ", "));
    }
    text
}

fn components(overview: &Overview) -> String {
    let mut rows = Vec::new();
    for (host, report) in overview.hosts.iter().map(|plane| (&plane.host, &plane.report)) {
        // The last report of an unreachable host may be out of date.
        let mut row = |name: &str, state: &str, version: Option<&str>| {
            let state = if host.reachable { state } else { "unknown" };
            rows.push([&host.node, name, state, version.unwrap_or("-")].map(String::from));
        };
        for component in &report.components {
            row(component.name.name(), &component.mode.to_string(), component.version.as_deref());
        }
        match &report.etcd {
            Some(etcd) => row("etcd", if etcd.healthy { "healthy" } else { "unhealthy" }, None),
            None if report.components.is_empty() => row("-", "", None),
            None => row("etcd", "external", None),
        }
    }
    say::table(["HOST", "COMPONENT", "STATE", "VERSION"], rows)
}

fn hosts<'a>(
    control_plane: impl Iterator<Item = &'a HostSummary>,
    workers: &'a [HostSummary],
) -> String {
    let row = |host: &HostSummary| {
        let role = if host.role == Role::Worker { "worker" } else { "control-plane" };
        let revision = host.revision.map(|number| number.to_string());
        let cells = [
            Some(&*host.node),
            Some(role),
            revision.as_deref(),
            host.kubelet.as_deref(),
            host.agent.as_deref(),
            Some(&*host.pool),
        ];
        cells.map(|cell| cell.unwrap_or("-").to_owned())
    };
    let (listed, counted): (Vec<_>, Vec<_>) =
        workers.iter().partition(|host| workers.len() <= FEW_WORKERS || !host.warnings.is_empty());
    let rows = control_plane.chain(listed).map(row).collect();
    let table = say::table(["HOST", "ROLE", "REVISION", "KUBELET", "AGENT", "POOL"], rows);
    match counted.len() {
        0 => table,
        well => {
            format!("{table}{well} of the {} workers are well, and not listed.\n", workers.len())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_workers_are_counted_and_only_those_in_trouble_listed() {
        let worker = |number| HostSummary {
            virtual_address: None,
            node: format!("w{number}"),
            reachable: number != 7,
            trouble: None,
            role: Role::Worker,
            pool: "gpu".into(),
            revision: Some(1),
            kubelet: None,
            agent: None,
            warnings: Vec::from_iter((number == 7).then(String::new)),
        };
        let workers: Vec<_> = (0..1000).map(worker).collect();
        assert_eq!(
            hosts([].into_iter(), &workers),
            "HOST  ROLE    REVISION  KUBELET  AGENT  POOL\nw7    worker  1         -        -      gpu\n\
             999 of the 1000 workers are well, and not listed.\n"
        );
        assert_eq!(hosts([].into_iter(), &workers[..FEW_WORKERS]).lines().count(), 1 + FEW_WORKERS);
    }
}

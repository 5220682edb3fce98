//! `bootkube status`

use std::fmt::Write;

use anyhow::{Result, bail};

use super::Output;
use crate::k8s::Access;
use crate::ops::overview::{HostStatus, Overview};
use crate::util::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    access: Access,

    /// How to print it
    #[arg(long, short, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

pub async fn run(args: Args) -> Result<()> {
    let overview = Overview::gather(&args.access).await?;
    match args.output {
        Output::Json => say::json(&overview)?,
        Output::Table => say::data(table(&overview)?)?,
    }
    if !overview.healthy {
        bail!("the control plane is degraded");
    }
    Ok(())
}

fn table(overview: &Overview) -> Result<String> {
    let mut rows = Vec::new();
    for HostStatus { report, reachable } in &overview.hosts {
        // What a silent host last said is no longer known to hold.
        let mut row = |name: &str, state: String, version: Option<&str>| {
            let state = if *reachable { state } else { "unknown".into() };
            rows.push([
                report.node.clone(),
                name.to_owned(),
                state,
                version.unwrap_or("-").to_owned(),
            ]);
        };
        report
            .components
            .iter()
            .for_each(|it| row(it.name.name(), it.mode.to_string(), it.version.as_deref()));
        match &report.etcd {
            Some(etcd) => {
                row("etcd", if etcd.healthy { "healthy" } else { "unhealthy" }.into(), None)
            }
            None if report.components.is_empty() => row("-", String::new(), None),
            None => row("etcd", "external".into(), None),
        }
    }
    let mut text = say::table(["HOST", "COMPONENT", "STATE", "VERSION"], rows);
    let expiries = overview
        .hosts
        .iter()
        .filter_map(|host| Some((host.report.certificate.as_ref()?, &host.report.node)));
    if let Some((nearest, node)) = expiries.min_by_key(|(expiry, _)| &expiry.expires) {
        writeln!(
            text,
            "\nThe first certificate to expire is {} on {node}, at {}.",
            nearest.name, nearest.expires
        )?;
    }
    overview.problems.iter().try_for_each(|problem| writeln!(text, "\n{problem}"))?;
    Ok(text)
}

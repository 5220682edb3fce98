//! Installs new releases in a running cluster. One that does not come up is removed again.

use anyhow::{Context, Result};
use kube::Client;

use super::{ChartChange, Installer};
use crate::assets::charts::{self, InstallStage, InstallStep, record};
use crate::k8s::apply::Applier;
use crate::k8s::manifest::ApplyPhase;
use crate::rollout::Undone;
use crate::rollout::live::pods::{self, Patience};
use crate::rollout::workload::Workload;
use crate::util::error::{Problems, describe, hint_of, problem};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// All objects go in before any release is checked, as one may need another, such as the network.
pub async fn install(
    client: &Client,
    new: &[&ChartChange<'_>],
    order: &[InstallStep<'_>],
    timeout: Span,
) -> Result<()> {
    let releases = || new.iter().map(|chart| chart.release).collect();
    let installer = || Installer::of(client, releases(), Deadline::after(timeout));
    let mut steps = order.iter().filter(|(_, stage)| *stage != InstallStage::Record).peekable();
    let mut failure = None;
    while let Some(step) = steps.peek().filter(|_| failure.is_none()) {
        match installer().take(&[**step]).await {
            Ok(()) => drop(steps.next()),
            Err(error) => failure = Some(error),
        }
    }
    let unfinished: Vec<_> = steps.map(|(release, _)| &release.name).collect();

    let mut failures = Problems::default();
    let mut failed = Vec::new();
    for &chart in new {
        let name = &chart.release.name;
        if unfinished.contains(&name) {
            failed.push((chart, failure.take_if(|_| unfinished[0] == name)));
        } else if let Err(error) = chart.check(client, timeout).await {
            failed.push((chart, Some(error)));
        } else {
            failures.check(installer().take(&[(chart.release, InstallStage::Record)]).await);
        }
    }
    for (chart, error) in failed.into_iter().rev() {
        let removed = chart.remove(client, timeout).await;
        failures.0.extend(error.map(|error| chart.explain(&error, removed)));
    }
    failures.finish()
}

impl ChartChange<'_> {
    async fn check(&self, client: &Client, timeout: Span) -> Result<()> {
        let workloads = self.release.objects.iter().filter_map(Workload::of);
        let watched: Vec<_> = workloads.map(|workload| (workload, Patience::FirstStart)).collect();
        pods::await_all(client, &watched, timeout).await
    }

    /// Deletes the objects that the installation has made. Returns false for the network, which stays.
    async fn remove(&self, client: &Client, timeout: Span) -> Result<bool> {
        if charts::is_network(&self.release.objects, self.assets) {
            return Ok(false);
        }
        say::step(format_args!("removing release {} again", self.release.name));
        let applier = Applier::new(client.clone(), Deadline::after(timeout), true);
        // An object that was there already is the release's only if a run that was cut short made it.
        let is_its_own = |live| record::is_marked(self.release, live);
        let made = self.objects.iter().filter(|object| object.live.as_ref().is_none_or(is_its_own));
        let mut made: Vec<_> =
            made.map(|object| &*object.given).filter(|it| !it.holds_data()).collect();
        made.sort_by_key(|manifest| ApplyPhase::of(manifest));
        for manifest in made.into_iter().rev() {
            if applier.find(manifest).await?.is_some() {
                applier.delete(manifest).await.with_context(|| manifest.subject())?;
            }
        }
        Ok(true)
    }

    fn explain(&self, error: &anyhow::Error, removed: Result<bool>) -> anyhow::Error {
        let what = format!("the installation of release {}", self.release.name);
        let cause = describe(error);
        let hint = hint_of(error).unwrap_or("correct that, and run the command again");
        match removed {
            Ok(true) => Undone::because(&what, &cause),
            Ok(false) => {
                problem!("{what} has failed, because {cause}; it stays, as it is the pod network"; "{hint}")
            }
            Err(left) => {
                problem!("{what} has failed, because {cause}; it is not wholly removed: {}", describe(&left); "{hint}")
            }
        }
    }
}

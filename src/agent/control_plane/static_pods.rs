//! The handler for the user's static pods: each that has changed must start, and not fail.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::agent::follow::Goal;
use crate::agent::follow::attempt::{Handler, Writes};
use crate::fallback::proof::NotProved;
use crate::host::{LocalHost, containers, static_pod};
use crate::revision::parts::Part;

pub struct StaticPods<'a>(pub &'a LocalHost);

impl Handler for StaticPods<'_> {
    /// The manifests that change.
    type Before = Vec<PathBuf>;
    const NAME: &'static str = "static pods";

    fn min_passing_time(_: &Self::Before) -> Duration {
        Duration::from_secs(3)
    }

    fn reads(part: Part) -> bool {
        matches!(part, Part::StaticPod(_))
    }

    async fn stage(&self, _: &Goal, writes: &Writes) -> Result<Self::Before, NotProved> {
        Ok(writes.keys().cloned().collect())
    }

    /// A kubelet replaces a changed pod by itself, unless the manifest sets a uid.
    async fn restart(&self, paths: &Self::Before, _: SystemTime) -> Result<()> {
        for uid in present(paths).filter_map(|pod| pod.uid()) {
            containers::restart(&uid).await?;
        }
        Ok(())
    }

    async fn prove(&self, paths: &Self::Before, since: SystemTime) -> Result<(), NotProved> {
        for name in present(paths).map(|pod| pod.name_any()) {
            let mut runs = containers::runs_in(&self.running_name(&name)).await?;
            runs.retain(|run| run.started() >= since);
            if let Some(status) = runs.iter().map(|run| run.exit_code).find(|&status| status != 0) {
                let cause = format!("the static pod {name} exits with status {status}");
                return Err(NotProved::Failed(cause));
            }
            if runs.is_empty() {
                return Err(NotProved::Pending(format!("the static pod {name} has not started")));
            }
        }
        Ok(())
    }
}

impl StaticPods<'_> {
    /// Restarts a pod whose manifest is unchanged, unless it has started since `since`. A run that has
    /// failed goes in any case: it may have begun just before a change was taken back, and would count against that.
    pub async fn restart_unchanged(&self, path: &Path, since: SystemTime) -> Result<()> {
        let name = self.running_name(&static_pod::read(path)?.name_any());
        if containers::runs_in(&name)
            .await?
            .iter()
            .any(|run| run.started() < since || run.exit_code != 0)
        {
            containers::restart_named(&name).await?;
        }
        Ok(())
    }

    fn running_name(&self, name: &str) -> String {
        format!("{name}-{}", self.0.node.name)
    }
}

fn present(paths: &[PathBuf]) -> impl Iterator<Item = Pod> {
    paths.iter().filter_map(|path| static_pod::read(path).ok())
}

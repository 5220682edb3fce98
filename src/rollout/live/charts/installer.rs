//! Installs Helm releases. Each step is safe to take again, and Helm's record comes last.

use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::ListParams;
use kube::{Api, Client};
use serde_json::json;

use crate::assets::charts::{Hook, HookState, InstallStage, InstallStep, Release, record};
use crate::k8s::apply::Applier;
use crate::k8s::manifest::ApplyPhase;
use crate::k8s::{MANAGER, pods};
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::text::sha256;
use crate::util::wait::Deadline;

/// Under any other field manager, a server-side `helm upgrade` would conflict with our fields.
pub const HELM: &str = "helm";
/// Identifies a hook's run, to tell an interrupted one from that of another event or an older manifest.
const RUN: &str = "bootkube.io/hook-run";

pub struct Installer<'a> {
    client: Client,
    applier: Applier,
    deadline: Deadline,
    /// The releases of which Helm has no record.
    missing: Vec<&'a Release>,
}

impl<'a> Installer<'a> {
    pub async fn new(client: &Client, releases: &'a [Release], deadline: Deadline) -> Result<Self> {
        let mut missing = Vec::new();
        for release in releases {
            let secrets = Api::<Secret>::namespaced(client.clone(), release.namespace());
            let records = ListParams::default().labels(&record::selector(&release.name));
            let list = async || Ok(secrets.list_metadata(&records).await?.items);
            if deadline.until("Helm's records", list).await?.is_empty() {
                missing.push(release);
            } else {
                say::step(format_args!("release {} exists, and is left as it is", release.name));
            }
        }
        Ok(Self::of(client, missing, deadline))
    }

    pub fn of(client: &Client, missing: Vec<&'a Release>, deadline: Deadline) -> Self {
        let applier = Applier::new(client.clone(), deadline, true);
        Self { client: client.clone(), applier, deadline, missing }
    }

    /// Creates the namespaces and CRDs of all releases, which the user's manifests may need too.
    pub async fn define(&self) -> Result<()> {
        for &release in &self.missing {
            // A separate field manager: reusing one would drop the labels that it had set on the namespace.
            self.applier.apply([&release.namespace_object()], &format!("{MANAGER}-charts")).await?;
            self.applier.apply(&release.crds, HELM).await?;
            self.apply_objects(release, |phase| phase == ApplyPhase::Definitions).await?;
        }
        Ok(())
    }

    pub async fn take(&self, steps: &[InstallStep<'_>]) -> Result<()> {
        for &(release, stage) in steps {
            if self.missing.iter().any(|missing| missing.name == release.name) {
                let taken = self.take_one(release, stage).await;
                taken.with_context(|| format!("release {} is not installed", release.name))?;
            }
        }
        Ok(())
    }

    async fn take_one(&self, release: &Release, stage: InstallStage) -> Result<()> {
        match stage {
            InstallStage::Hooks(event) => self.run_hooks(release, event, "").await,
            InstallStage::Objects => {
                let is_between =
                    |phase| ApplyPhase::Definitions < phase && phase < ApplyPhase::Interceptors;
                self.apply_objects(release, is_between).await
            }
            InstallStage::Interceptors => {
                self.apply_objects(release, |phase| phase == ApplyPhase::Interceptors).await
            }
            InstallStage::Record => {
                self.applier.apply([&record::secret(release, SystemTime::now())?], HELM).await?;
                let name = &release.name;
                let namespace = release.namespace();
                say::step(format_args!("installed release {name} in {namespace}"));
                Ok(())
            }
        }
    }

    async fn apply_objects(
        &self,
        release: &Release,
        wanted: impl Fn(ApplyPhase) -> bool,
    ) -> Result<()> {
        let objects = release.objects.iter().filter(|object| wanted(ApplyPhase::of(object)));
        let (custom, built_in): (Vec<_>, Vec<_>) = objects
            .map(|object| record::marked(release, object))
            .partition(|object| ApplyPhase::of(object) == ApplyPhase::Custom);
        // An operator among the workloads may be what defines the custom kinds.
        self.applier.apply(&built_in, HELM).await?;
        self.applier.await_kinds(&custom).await?;
        self.applier.apply(&custom, HELM).await.map(drop)
    }

    /// `occasion` tells one upgrade from the next.
    pub async fn run_hooks(&self, release: &Release, event: &str, occasion: &str) -> Result<()> {
        let hooks = Hook::of_event(&release.hooks, event);
        for &hook in &hooks {
            if !hook.runs() {
                self.applier.apply([hook.0], HELM).await?;
            } else if self.run(hook, event, occasion).await? == HookState::Failed {
                let seen = self.trouble(hook).await;
                self.clean_up(hook, "hook-failed").await?;
                refuse!(
                    "its {event} hook, {}, failed: {seen}", hook.0;
                    "correct the release's values and render again; the command then runs the hook anew"
                );
            }
        }
        // Not sooner: a hook may be the account that a later one runs as.
        for &hook in hooks.iter().rev() {
            self.clean_up(hook, "hook-succeeded").await?;
        }
        Ok(())
    }

    /// Runs a Job or a Pod to its end, or picks up the run that an interrupted `start` began.
    async fn run(&self, hook: Hook<'_>, event: &str, occasion: &str) -> Result<HookState> {
        let run = sha256(format!("{event}{occasion}{}", hook.0.object));
        let mut manifest = hook.0.clone();
        json_patch::merge(&mut manifest.object, &json!({"metadata": {"annotations": {RUN: run}}}));
        let what = format!("the {event} hook {manifest}");
        say::step(format_args!("running {what}"));

        let earlier =
            self.deadline.until(&what, async || self.applier.get(&manifest).await).await?;
        let is_under_way = earlier.is_some_and(|live| {
            live["metadata"]["annotations"][RUN] == run && HookState::of(&live) != HookState::Failed
        });
        if !is_under_way {
            self.applier.delete(&manifest).await?;
            self.applier.apply([&manifest], HELM).await?;
        }
        let end = async || match self.applier.get(&manifest).await?.as_ref().map(HookState::of) {
            Some(HookState::Running) => bail!("{}", self.trouble(hook).await),
            Some(end) => Ok(end),
            None => bail!("it was deleted before its end was seen"),
        };
        let hint = "if its pod cannot start here, give the release `tolerations` or `host-network`, or give --no-taint; then run the command again";
        self.deadline.until(&what, async || end().await.hint(hint)).await
    }

    async fn clean_up(&self, hook: Hook<'_>, policy: &str) -> Result<()> {
        // Deleting a CRD or a namespace would delete everything in it.
        let may_go = ApplyPhase::of(hook.0) != ApplyPhase::Definitions;
        if may_go && hook.delete_policies().iter().any(|listed| listed == policy) {
            self.applier.delete(hook.0).await?;
        }
        Ok(())
    }

    /// Why the hook's pods fail, or else the command that shows more.
    async fn trouble(&self, Hook(hook): Hook<'_>) -> String {
        let its_pods = match hook.kind() {
            "Job" => ListParams::default().labels(&format!("job-name={}", hook.name())),
            _ => ListParams::default().fields(&format!("metadata.name={}", hook.name())),
        };
        let listed = Api::<Pod>::namespaced(self.client.clone(), hook.namespace());
        let failure = listed.list(&its_pods).await.iter().flatten().find_map(pods::failure);
        failure.unwrap_or_else(|| {
            format!(
                "see `kubectl -n {} describe {} {}`",
                hook.namespace(),
                hook.kind(),
                hook.name()
            )
        })
    }
}

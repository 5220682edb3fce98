//! Upgrades a release with the real `helm`, and rolls it back if that fails.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Map, Value, json};

use super::{ChartChange, HELM, HelmRecord, Installer, UPGRADING, dropped_keys};
use crate::assets::charts::alter::{self, Alterations};
use crate::assets::charts::helm::HelmClient;
use crate::assets::charts::record::{APPLIED, INSTALLED};
use crate::assets::charts::{POST_UPGRADE, PRE_UPGRADE, Release};
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{Manifest, secret};
use crate::k8s::redact::Redactor;
use crate::k8s::{MANAGER, gone};
use crate::rollout::Undone;
use crate::rollout::live::Object;
use crate::rollout::live::pods::{self, Patience, Pods};
use crate::rollout::workload::Workload;
use crate::util::error::{describe, problem};
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{say, yaml};

impl ChartChange<'_> {
    pub async fn upgrade(
        &self,
        client: &Client,
        helm: &HelmClient<'_>,
        timeout: Span,
    ) -> Result<()> {
        let release = self.release;
        let applier = Applier::new(client.clone(), Deadline::after(timeout), true);
        let Some(deployed) = self.deployed.as_ref().filter(|_| self.origin.is_some()) else {
            let edited = self.changing().map(|object| &*object.wanted);
            return applier.apply(edited, HELM).await.map(drop);
        };
        say::step(format_args!("upgrading release {}", release.name));
        let watched = self.restarted_workloads(client).await;
        applier.apply(&release.crds, HELM).await?;
        let spared: Vec<_> =
            self.dropped.iter().filter(|object| self.must_stay(object)).map(spared).collect();
        applier.apply(&spared, &format!("{MANAGER}-charts")).await?;
        for pending in HelmRecord::all(client, &release.full_name())
            .await?
            .into_iter()
            .filter(HelmRecord::is_pending)
        {
            pending.delete(client).await?;
        }
        deployed.patch(client, json!({"metadata": {"annotations": {UPGRADING: ""}}})).await?;

        let wanted = release.objects.iter().map(|object| self.as_wanted(object)).collect();
        let alterations = Alterations::of(release, wanted)?;
        let upgraded =
            self.try_upgrade(client, helm, timeout, &alterations, &watched, deployed.number());
        let Err(error) = upgraded.await else {
            self.remove_dropped_keys(client, deployed).await?;
            return mark_newest(client, release, &release.digest()).await;
        };
        let cause = describe(&error);
        say::step(format_args!("rolling release {} back, because {cause}", release.name));
        let rolled = self.roll_back(client, helm, timeout, &alterations, deployed).await;
        rolled.with_context(|| format!("{cause}; the rollback is unfinished"))?;
        mark_newest(client, release, deployed.mark(APPLIED).unwrap_or_default()).await?;
        Err(Undone::because(&format!("the upgrade of release {}", release.name), &cause))
    }

    async fn try_upgrade(
        &self,
        client: &Client,
        helm: &HelmClient<'_>,
        timeout: Span,
        alterations: &Alterations,
        watched: &[(Workload, Patience)],
        from: u64,
    ) -> Result<()> {
        let release = self.release;
        let runs_own_hooks = alter::has_altered_hooks(release)?;
        let own_hooks = async |event| match runs_own_hooks {
            true => {
                Installer::of(client, Vec::new(), Deadline::after(timeout))
                    .run_hooks(release, event, &from.to_string())
                    .await
            }
            false => Ok(()),
        };
        own_hooks(PRE_UPGRADE).await?;
        let upgraded = helm.upgrade(release, alterations, !runs_own_hooks, timeout).await;
        // With the overrides in its record, Helm would take them away at the next upgrade or rollback.
        let newest = HelmRecord::newest(client, &release.full_name()).await?;
        if newest.number() > from && !alterations.is_empty() {
            let manifest = alterations.reversed().carry(newest.manifest())?;
            newest.set_manifest(client, manifest).await?;
        }
        upgraded?;
        pods::await_all(client, watched, timeout).await?;
        own_hooks(POST_UPGRADE).await
    }

    /// Helm rolls back from one record to another, and knows nothing of our overrides. So during the
    /// rollback the failed record holds what was really written, and the deployed one what really ran.
    async fn roll_back(
        &self,
        client: &Client,
        helm: &HelmClient<'_>,
        timeout: Span,
        alterations: &Alterations,
        deployed: &HelmRecord,
    ) -> Result<()> {
        let release = self.release;
        let failed = HelmRecord::newest(client, &release.full_name()).await?;
        if failed.number() == deployed.number() {
            return Ok(());
        }
        // Helm refuses to restore an object that exists, but is missing from the failed record.
        let kept = self.dropped.iter().map(|object| format!("\n---\n{}\n", object.given.object));
        let written = [alterations.carry(failed.manifest())?].into_iter().chain(kept).collect();
        failed.set_manifest(client, written).await?;

        let as_it_ran = |recorded: Manifest| match self.object_for(&recorded) {
            Some(found) if found.differs() => found.as_live().unwrap_or(recorded).object,
            Some(found) => found.wanted.object.clone(),
            None => recorded.object,
        };
        let ran: Vec<_> = release.read(deployed.manifest())?.into_iter().map(as_it_ran).collect();
        deployed.set_manifest(client, yaml::to_documents(&ran)?).await?;
        let rolled = helm.roll_back(release, deployed.number(), timeout).await;
        for record in HelmRecord::all(client, &release.full_name()).await? {
            if record.number() == deployed.number() || record.number() > failed.number() {
                record.set_manifest(client, deployed.manifest().into()).await?;
            }
        }
        rolled
    }

    /// Helm removes a key only from `stringData`, which the API never stores, so the key would stay in `data`.
    async fn remove_dropped_keys(&self, client: &Client, before: &HelmRecord) -> Result<()> {
        let release = self.release;
        let old = release.read(before.manifest())?;
        // Through `lookup`, Helm may have rendered more keys than the assets have.
        let mut new =
            release.read(HelmRecord::newest(client, &release.full_name()).await?.manifest())?;
        new.extend(release.objects.iter().cloned());
        for (secret, keys) in dropped_keys(&old, &new) {
            let nulls: Map<_, _> = keys.into_iter().map(|key| (key.clone(), Value::Null)).collect();
            let patch = Patch::Merge(json!({"data": nulls}));
            let as_helm =
                PatchParams { field_manager: Some(HELM.into()), ..PatchParams::default() };
            let api = Api::<Secret>::namespaced(client.clone(), secret.namespace());
            gone(api.patch(secret.name(), &as_helm, &patch).await).map_err(|error| {
                let why = Redactor::of([secret]).hide(&describe(&error));
                problem!("{} keeps keys that its chart has dropped: {why}", secret.name(); "remove them from that Secret with kubectl")
            })?;
        }
        Ok(())
    }

    /// Helm resets every field that its chart sets, so it is given the values that controllers have set.
    fn as_wanted(&self, manifest: &Manifest) -> Manifest {
        let mut wanted = manifest.clone();
        let Some(Object { live: Some(live), taken, .. }) = self.object_for(manifest) else {
            return wanted;
        };
        alter::drop_overrides(&mut wanted, live);
        for field in taken {
            wanted.object = secret::as_sent(&wanted);
            if let Some(value) = wanted.object.pointer_mut(field.pointer.as_str()) {
                value.clone_from(&field.live);
            }
        }
        wanted
    }

    /// The workloads that get new pods.
    async fn restarted_workloads(&self, client: &Client) -> Vec<(Workload, Patience)> {
        let mut all = Vec::new();
        let restarted =
            self.objects.iter().filter(|object| object.restarts() || object.live.is_none());
        for workload in restarted.filter_map(|object| Workload::of(&object.given)) {
            let pods = Pods::of(client, &workload, &BTreeSet::new()).await;
            let is_well = pods.is_ok_and(|pods| pods.are_all_ready());
            all.push((workload, if is_well { Patience::Usual } else { Patience::FirstStart }));
        }
        all
    }
}

async fn mark_newest(client: &Client, release: &Release, digest: &str) -> Result<()> {
    let records = HelmRecord::all(client, &release.full_name()).await?;
    let installed = records.iter().any(HelmRecord::shows_our_install).then_some("true");
    let marks = json!({"annotations": {APPLIED: digest, UPGRADING: null}, "labels": {INSTALLED: installed}});
    let newest = records.last().context("Helm has no record of the release")?;
    newest.patch(client, json!({"metadata": marks})).await
}

/// The annotation that keeps Helm from deleting an object that its chart has dropped.
fn spared(object: &Object) -> Manifest {
    let mut marked = object.given.name_only();
    marked.object["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
    marked
}

//! Compares a Helm release with its record in the cluster, and upgrades it with the real `helm`.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Map, Value, json};

use super::installer::HELM;
use super::pods::{self, Pods};
use super::{Difference, Installer, Object, Origin};
use crate::assets::charts::alter::{self, Alterations};
use crate::assets::charts::helm::HelmClient;
use crate::assets::charts::record::{self, APPLIED, BY_US};
use crate::assets::charts::{POST_UPGRADE, PRE_UPGRADE, Release};
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{Manifest, secret};
use crate::k8s::redact::Redactor;
use crate::k8s::{MANAGER, gone};
use crate::rollout::workload::{Expectation, Workload};
use crate::util::error::{describe, problem, refuse};
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{say, yaml};

/// Marks the record that our upgrade starts from, so that a pending record after it is known to be ours.
const UPGRADING: &str = "bootkube.io/upgrading";

pub struct ChartChange<'a> {
    pub release: &'a Release,
    /// `None` if the release is new.
    deployed: Option<HelmRecord>,
    /// Why the release needs an upgrade, if it does.
    origin: Option<Origin>,
    pub objects: Vec<Object>,
    /// The objects in Helm's record that the assets no longer have.
    dropped: Vec<Object>,
    /// The user's own manifests, to which a dropped object may have moved.
    manifests: &'a [Manifest],
}

/// One revision of a release, as Helm stores it.
struct HelmRecord {
    secret: Secret,
    content: Value,
}

impl<'a> ChartChange<'a> {
    pub async fn of(
        client: &Client,
        applier: &Applier,
        release: &'a Release,
        manifests: &'a [Manifest],
    ) -> Result<Self> {
        let mut records = HelmRecord::all(client, release).await?;
        let is_pending = records.last().is_some_and(HelmRecord::is_pending);
        let has_any = !records.is_empty();
        let deployed = records.extract_if(.., |record| record.status() == "deployed").last();
        let is_busy = |deployed: &HelmRecord| is_pending && deployed.mark(UPGRADING).is_none();
        if has_any && deployed.as_ref().is_none_or(is_busy) {
            let name = &release.name;
            let namespace = release.namespace();
            refuse!("Helm has not finished with release {name}"; "see `helm -n {namespace} history {name}`; wait for it, or roll it back");
        }
        let marked = release.objects.iter().map(|object| record::marked(release, object));
        let mut objects =
            Object::inspect_all(applier, release.crds.iter().cloned().chain(marked), HELM).await?;
        let mut origin = Some(Origin::Assets);
        let mut dropped = Vec::new();
        if let Some(deployed) = &deployed {
            origin = deployed.reason_to_upgrade(release)?;
            let recorded = release.read(deployed.manifest())?;
            for (secret, keys) in dropped_keys(&recorded, &release.objects) {
                let is_same = |object: &&mut Object| object.given.identity() == secret.identity();
                if let Some(object) = objects.iter_mut().find(is_same) {
                    secret::remove_keys(&mut object.next, keys);
                }
            }
            let is_dropped =
                |old: &Manifest| release.manifests().all(|kept| kept.identity() != old.identity());
            for manifest in recorded.into_iter().filter(|old| origin.is_some() && is_dropped(old)) {
                dropped.push(Object::find(applier, manifest).await?);
            }
            dropped.retain(|object| object.live.is_some());
        }
        Ok(Self { release, deployed, origin, objects, dropped, manifests })
    }

    pub fn is_new(&self) -> bool {
        self.deployed.is_none()
    }

    /// Also true if only a hand edit of one of its objects is to be overwritten.
    pub fn needs_upgrade(&self) -> bool {
        self.needs_helm() || (!self.is_new() && self.changing().next().is_some())
    }

    pub fn needs_helm(&self) -> bool {
        !self.is_new() && self.origin.is_some()
    }

    /// If the release is unchanged, only kubectl's edits count: Helm or an operator wrote the rest.
    pub fn changing(&self) -> impl Iterator<Item = &Object> {
        let counts = |object: &Object| self.origin.is_some() || by_kubectl(object).is_some();
        self.objects.iter().filter(move |object| object.differs() && counts(object))
    }

    pub fn differences(&self) -> Result<Vec<Difference>> {
        let name = &self.release.name;
        let whole = self.origin.clone().map(|origin| {
            let number = self.deployed.as_ref().map(HelmRecord::number);
            let line = |number: u64| format!("revision {number}\n").into();
            let old = number.map(line).unwrap_or_default();
            let new = line(number.unwrap_or_default() + 1);
            Ok(Difference {
                subject: format!("release {name}"),
                source: format!("charts/{name}"),
                old,
                new,
                origin,
            })
        });
        let origin = |object| by_kubectl(object).unwrap_or(Origin::Assets);
        let changed = self.changing().map(|object| object.difference(origin(object)));
        let deleted = self.dropped.iter().filter(|object| !self.must_stay(object));
        let dropped = deleted.map(|object| object.difference(Origin::Dropped));
        whole.into_iter().chain(changed).chain(dropped).collect()
    }

    pub async fn upgrade(
        &self,
        client: &Client,
        helm: &HelmClient<'_>,
        timeout: Span,
    ) -> Result<()> {
        let release = self.release;
        let applier = Applier::new(client.clone(), Deadline::after(timeout), true);
        let Some(deployed) = self.deployed.as_ref().filter(|_| self.origin.is_some()) else {
            let edited = self.changing().map(|object| &object.wanted);
            return applier.apply(edited, HELM).await.map(drop);
        };
        say::step(format_args!("upgrading release {}", release.name));
        let watched = self.well_workloads(client).await?;
        applier.apply(&release.crds, HELM).await?;
        let spared: Vec<_> =
            self.dropped.iter().filter(|object| self.must_stay(object)).map(spared).collect();
        applier.apply(&spared, &format!("{MANAGER}-charts")).await?;
        for pending in
            HelmRecord::all(client, release).await?.into_iter().filter(HelmRecord::is_pending)
        {
            let name = pending.secret.name_any();
            gone(secrets(client, release).delete(&name, &DeleteParams::default()).await)?;
        }
        deployed
            .patch(client, release, json!({"metadata": {"annotations": {UPGRADING: ""}}}))
            .await?;

        let live = |wanted: &Manifest| self.object_for(wanted)?.live.as_ref();
        let alterations = Alterations::of(release, live)?;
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
        Err(
            problem!("the upgrade of release {} was undone, because {cause}", release.name; "correct that, and run the command again"),
        )
    }

    async fn try_upgrade(
        &self,
        client: &Client,
        helm: &HelmClient<'_>,
        timeout: Span,
        alterations: &Alterations,
        watched: &[Workload],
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
        let newest = HelmRecord::newest(client, release).await?;
        if newest.number() > from && !alterations.is_empty() {
            let manifest = alterations.reversed().carry(newest.manifest())?;
            newest.set_manifest(client, release, manifest).await?;
        }
        upgraded?;
        for workload in watched {
            let expected = Expectation { may_wait_for_room: false, left_out: &BTreeSet::new() };
            pods::await_rollout(client, workload, expected, timeout).await?;
        }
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
        let failed = HelmRecord::newest(client, release).await?;
        if failed.number() == deployed.number() {
            return Ok(());
        }
        // Helm refuses to restore an object that exists, but is missing from the failed record.
        let kept = self.dropped.iter().map(|object| format!("\n---\n{}\n", object.given.object));
        let written = [alterations.carry(failed.manifest())?].into_iter().chain(kept).collect();
        failed.set_manifest(client, release, written).await?;

        let as_it_ran = |recorded: Manifest| match self.object_for(&recorded) {
            Some(found) if found.differs() => found.as_live().unwrap_or(recorded).object,
            Some(found) => found.wanted.object.clone(),
            None => recorded.object,
        };
        let ran: Vec<_> = release.read(deployed.manifest())?.into_iter().map(as_it_ran).collect();
        deployed.set_manifest(client, release, yaml::to_documents(&ran)?).await?;
        let rolled = helm.roll_back(release, deployed.number(), timeout).await;
        for record in HelmRecord::all(client, release).await? {
            if record.number() == deployed.number() || record.number() > failed.number() {
                record.set_manifest(client, release, deployed.manifest().into()).await?;
            }
        }
        rolled
    }

    /// Helm removes a key only from `stringData`, which the API never stores, so the key would stay in `data`.
    async fn remove_dropped_keys(&self, client: &Client, before: &HelmRecord) -> Result<()> {
        let release = self.release;
        let old = release.read(before.manifest())?;
        // Through `lookup`, Helm may have rendered more keys than the assets have.
        let mut new = release.read(HelmRecord::newest(client, release).await?.manifest())?;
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

    /// Whether Helm must be kept from deleting an object that the chart has dropped.
    fn must_stay(&self, dropped: &Object) -> bool {
        let given = &dropped.given;
        given.holds_data() || self.manifests.iter().any(|own| own.identity() == given.identity())
    }

    fn object_for(&self, manifest: &Manifest) -> Option<&Object> {
        self.objects.iter().find(|object| object.given.identity() == manifest.identity())
    }

    async fn well_workloads(&self, client: &Client) -> Result<Vec<Workload>> {
        let mut well = Vec::new();
        let restarted = self.objects.iter().filter(|object| object.restarts());
        for workload in restarted.filter_map(|object| Workload::of(&object.given)) {
            let pods = Pods::of(client, &workload, &BTreeSet::new()).await;
            if pods.is_ok_and(|pods| pods.are_all_ready()) {
                well.push(workload);
            }
        }
        Ok(well)
    }
}

impl HelmRecord {
    /// Every record of `release`, the oldest first.
    async fn all(client: &Client, release: &Release) -> Result<Vec<Self>> {
        let listed = secrets(client, release)
            .list(&ListParams::default().labels(&record::selector(release)))
            .await?;
        let read = |secret: Secret| {
            let encoded = secret.data.as_ref().and_then(|data| data.get("release"));
            let content = encoded.context("it is empty").and_then(|bytes| record::decode(&bytes.0));
            Ok(Self {
                content: content
                    .with_context(|| format!("cannot read Helm's record {}", secret.name_any()))?,
                secret,
            })
        };
        let mut all = listed.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        all.sort_by_key(Self::number);
        Ok(all)
    }

    async fn newest(client: &Client, release: &Release) -> Result<Self> {
        Self::all(client, release).await?.pop().context("Helm has no record of the release")
    }

    fn reason_to_upgrade(&self, release: &Release) -> Result<Option<Origin>> {
        let description = self.content["info"]["description"].as_str().unwrap_or_default();
        let has_its_inputs = record::has_inputs_of(&self.content, release);
        Ok(match self.mark(APPLIED) {
            Some(digest) => (digest != release.digest()).then_some(Origin::Assets),
            // An upgrade of ours that has not proved itself has no mark either.
            None if self.number() > 1 && description.ends_with(BY_US) => Some(Origin::Assets),
            None if has_its_inputs && record::has_output_of(&self.content, release)? => None,
            None if has_its_inputs || description.ends_with(BY_US) => Some(Origin::Assets),
            None => Some(Origin::Edit("in the cluster, by helm".into())),
        })
    }

    async fn patch(&self, client: &Client, release: &Release, patch: Value) -> Result<()> {
        secrets(client, release)
            .patch(&self.secret.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await?;
        Ok(())
    }

    async fn set_manifest(&self, client: &Client, release: &Release, text: String) -> Result<()> {
        let mut content = self.content.clone();
        content["manifest"] = text.into();
        let patch = json!({"stringData": {"release": record::encode(&content)?}});
        self.patch(client, release, patch).await
    }

    fn manifest(&self) -> &str {
        self.content["manifest"].as_str().unwrap_or_default()
    }

    fn number(&self) -> u64 {
        self.content["version"].as_u64().unwrap_or_default()
    }

    fn status(&self) -> &str {
        self.content["info"]["status"].as_str().unwrap_or_default()
    }

    fn is_pending(&self) -> bool {
        self.status().starts_with("pending")
    }

    fn mark(&self, name: &str) -> Option<&str> {
        self.secret.annotations().get(name).map(String::as_str)
    }
}

async fn mark_newest(client: &Client, release: &Release, digest: &str) -> Result<()> {
    let marks = json!({"metadata": {"annotations": {APPLIED: digest, UPGRADING: null}}});
    HelmRecord::newest(client, release).await?.patch(client, release, marks).await
}

/// Each Secret that is in both `old` and `new`, with the keys of its old `stringData` that it has lost.
fn dropped_keys<'a>(old: &'a [Manifest], new: &[Manifest]) -> Vec<(&'a Manifest, Vec<&'a String>)> {
    let of_secret = |secret: &'a Manifest| {
        let same: Vec<_> = new.iter().filter(|new| new.identity() == secret.identity()).collect();
        let keys = secret.object["stringData"].as_object()?.keys();
        let keys: Vec<_> = keys.filter(|key| !same.iter().any(|new| new.has_key(key))).collect();
        (!same.is_empty() && !keys.is_empty()).then_some((secret, keys))
    };
    old.iter().filter(|manifest| manifest.is_secret()).filter_map(of_secret).collect()
}

/// Only kubectl's writes count as hand edits, as a chart's operator writes to its objects too.
fn by_kubectl(object: &Object) -> Option<Origin> {
    let editor = object.editors().into_iter().find(|name| name.starts_with("kubectl"))?;
    Some(Origin::Edit(format!("in the cluster, by {editor}")))
}

/// The annotation that keeps Helm from deleting an object that its chart has dropped.
fn spared(object: &Object) -> Manifest {
    let mut marked = object.given.name_only();
    marked.object["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
    marked
}

fn secrets(client: &Client, release: &Release) -> Api<Secret> {
    Api::namespaced(client.clone(), release.namespace())
}

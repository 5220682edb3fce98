//! `diff` and `apply`: compares the assets with the cluster and its hosts. The comparison writes nothing.

pub mod hosts;
mod preview;
mod refusals;
mod settings;
mod stale;
mod steps;
mod units;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kube::{Client, ResourceExt};

use self::hosts::HostChanges;
pub use self::preview::Preview;
#[cfg(test)]
pub use self::refusals::check_version;
pub use self::settings::SettingsChange;
use self::stale::Stale;
use self::steps::Offline;
pub use self::steps::{COMMAND, Changes, Options};
use super::Found;
use super::programs::{self, NextPrograms};
use crate::assets::Assets;
use crate::assets::charts::ReleaseName;
use crate::assets::charts::helm::HelmClient;
use crate::cluster::history::Entry;
use crate::cluster::{ClusterKey, pools};
use crate::config::Version;
use crate::config::programs::Supply;
use crate::fallback::Specs;
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::secret;
use crate::pki;
use crate::revision::RevisionData;
use crate::rollout::Plan;
use crate::rollout::fleet::FleetHost;
use crate::rollout::journal::Journal;
use crate::rollout::live::Provisions;
use crate::rollout::live::applied::item::{self, Items};
use crate::rollout::live::applied::{Achieved, Applied, Desk};
use crate::rollout::live::{
    ChartChange, Difference, Inventory, Leftover, LeftoverRelease, Object, Origin, is_token,
};
use crate::rollout::workload::Workload;
use crate::util::error::{Hint, Problems, problem, refuse};
use crate::util::span::Span;
use crate::util::text::{join, some_of};
use crate::util::wait::Deadline;

const DRY_RUN_TIMEOUT: Span = Span(Duration::from_secs(15));

pub struct Comparison<'a> {
    assets: &'a Assets,
    pub changes: Changes<'a>,
    differences: Vec<Difference>,
    items: Items<'a>,
    applied: Applied,
}

impl<'a> Comparison<'a> {
    pub async fn of(
        client: &Client,
        helm: &HelmClient<'_>,
        assets: &'a Assets,
        provisions: &Provisions,
        hosts: HostChanges,
    ) -> Result<Self> {
        let mut given = RevisionData::from_assets(assets, &Specs::from_assets(assets)?)?;
        let key = ClusterKey::of(&assets.tls)?;
        let (found, mut inventory, mut applied, leftover_releases) = tokio::try_join!(
            Found::in_cluster(client),
            Inventory::load(client),
            Applied::load(client),
            LeftoverRelease::all(client, assets),
        )?;
        let current = open_revision(client, assets, &found, &key).await?;
        let items = item::all_of(assets, &given)?;
        applied.adopt_all(&inventory, &current, &items)?;
        given.moved = moves(&current, &hosts, &found.fleet);
        let unsettled = unsettled_nodes(client, &current).await?;
        let version = assets.facts.version.clone();
        let settings = SettingsChange {
            current,
            given,
            programs: next_programs(&provisions.supply, &version, &found),
        };

        let applier = &Applier::new(client.clone(), Deadline::after(DRY_RUN_TIMEOUT), true);
        let manifests =
            assets.manifests.iter().filter(|manifest| !is_token(manifest)).map(Cow::Borrowed);
        let mut objects = Object::inspect_all(applier, manifests, MANAGER, &applied).await?;
        let leftovers = Leftover::all(applier, assets, &mut inventory).await?;
        compare_with_inventory(&mut objects, &mut inventory, &found.journal);
        units::mark(applier, &mut objects).await;
        let chart = |release| ChartChange::of(client, applier, helm, release, assets, &applied);
        let charts = try_join_all(assets.releases.iter().map(chart)).await?;
        for (subject, deployed) in
            charts.iter().filter_map(|it| Some((it.subject(), it.deployed_item()?)))
        {
            applied.adopt(subject, &deployed.checksum(), &items);
        }

        let mut problems = Problems::default();
        problems.check(refusals::of_settings(&settings));
        problems.check(refusals::of_objects(assets, &objects, &leftovers, &found.fleet));
        problems.finish()?;
        check_accepted(&objects, &charts)?;
        let order = assets.install_order();
        let install_order = [order.early, order.late].concat();
        let mut changes = Changes {
            found,
            version,
            settings,
            inventory,
            objects,
            leftovers,
            charts,
            leftover_releases,
            install_order,
            hosts,
            unsettled,
            offline: Offline::of(provisions)?,
            edited_workers: BTreeSet::new(),
        };
        let differences = differences(&changes, &key)?;
        for difference in &differences {
            if let Origin::WorkerEdit(worker) = &difference.origin {
                changes.edited_workers.insert(worker.clone());
            }
        }
        Ok(Self { assets, differences, changes, items, applied })
    }

    pub fn has_changes(&self, prune: bool) -> bool {
        self.to_resolve(prune).next().is_some() || !self.unfinished().is_empty()
    }

    /// Leftovers count only if they are to be pruned.
    fn to_resolve(&self, prune: bool) -> impl Iterator<Item = &Difference> {
        self.differences.iter().filter(move |diff| prune || !diff.is_left_over())
    }

    /// What `apply` would change.
    pub fn subjects(&self, prune: bool) -> impl Iterator<Item = String> {
        self.to_resolve(prune).map(|diff| diff.subject.clone())
    }

    /// What still differs after an `apply`.
    pub fn left_over(&self, prune: bool) -> BTreeSet<String> {
        let left = self.differences.iter().filter(|diff| !prune && diff.is_left_over());
        left.map(|diff| diff.subject.clone()).collect()
    }

    pub fn stale(&self, prune: bool, desk: &Desk) -> Stale {
        Stale::among(self.to_resolve(prune), &self.items, &self.applied, desk)
    }

    /// The record of what is applied, after a run that has left the subjects in `differs` unresolved.
    pub fn into_record(
        mut self,
        entry: &Entry,
        differs: &BTreeSet<String>,
        desk: &mut Desk,
    ) -> Applied {
        let differed = &self.subjects(true).collect();
        self.applied.record(&self.items, &Achieved { entry, differed, differs }, desk);
        self.applied.defaults = self.assets.defaults.clone().or(self.applied.defaults);
        self.applied
    }

    /// Says which fields of the assets are left to controllers.
    pub fn taken_fields(&self) -> Option<String> {
        let Changes { objects, charts, .. } = &self.changes;
        let all = objects.iter().chain(charts.iter().flat_map(|chart| &chart.objects));
        let fields = all.flat_map(|object| {
            let subject = object.given.subject();
            object
                .taken
                .iter()
                .map(move |field| format!("{} of {subject} ({})", field.pointer, field.manager))
        });
        some_of(fields)
            .map(|fields| format!("These fields stay as controllers have set them: {fields}"))
    }

    pub fn warnings(&self) -> Vec<String> {
        let Changes { found: Found { fleet, .. }, version, settings, .. } = &self.changes;
        let mut warnings: Vec<_> = fleet.iter().filter_map(FleetHost::warning).collect();
        warnings.extend(self.changes.hosts.warnings.clone());
        warnings.extend(programs::left_alone(fleet, version));
        warnings.extend(settings.programs.warnings(fleet));
        let is_behind =
            |host: &FleetHost| host.can_change() && host.owns_kubelet() && host.is_behind(version);
        if settings.programs.kubelet.is_none() && fleet.iter().any(is_behind) {
            warnings.push(format!("`upgrade` has left kubelets behind {version}; `bootkube upgrade --kubelets` replaces them"));
        }
        warnings
    }

    pub fn check_no_edit(&self) -> Result<()> {
        let edits = self.differences.iter().filter(|diff| diff.is_edit());
        let edited: Vec<_> = edits.map(|diff| &diff.subject).collect();
        if !edited.is_empty() {
            refuse!(
                "this would overwrite edits, so nothing was changed: {}", join(edited, ", ");
                "put each edit into the config and render again, or give --force to discard it"
            );
        }
        Ok(())
    }

    /// Checks that the releases can be changed as planned, and that this machine has what that needs.
    pub fn check_releases(&self, prune: bool) -> Result<()> {
        for chart in self.changes.charts.iter().filter(|chart| chart.needs_helm()) {
            chart.release.archive()?;
            HelmClient::is_version_3()?;
        }
        for leftover in self.changes.leftover_releases.iter().filter(|it| prune && it.is_ours) {
            if leftover.is_network {
                let ReleaseName { namespace, name } = &leftover.name;
                refuse!(
                    "release {name} is the pod network, and without it the pods that run would be cut off";
                    "put it back in the config; if you are sure, run `helm -n {namespace} uninstall {name}` yourself"
                );
            }
            HelmClient::is_version_3()?;
        }
        Ok(())
    }

    /// The differences, and the steps of `plan` that resolve them.
    pub fn text(&self, plan: &Plan) -> Result<String> {
        let Changes { found, settings, objects, leftovers, charts, .. } = &self.changes;
        let mut text: String =
            self.differences.iter().map(|difference| difference.text() + "\n").collect();
        text += &self.unfinished().iter().map(|line| format!("# {line}\n")).collect::<String>();
        if !text.is_empty() {
            let workloads = (objects.iter())
                .chain(charts.iter().flat_map(ChartChange::changing))
                .chain(leftovers.iter().map(|leftover| &leftover.object));
            let restarted = workloads.filter(|object| object.restarts());
            let mut restarts: BTreeSet<_> =
                restarted.map(|object| object.given.name().to_owned()).collect();
            restarts.extend(settings.restarts(self.assets, &found.fleet)?);
            let restarts =
                if restarts.is_empty() { "nothing".into() } else { join(restarts, ", ") };
            text += &format!("{plan}# Will restart: {restarts}\n");
        }
        Ok(text)
    }

    fn unfinished(&self) -> Vec<String> {
        let Changes { found, settings, .. } = &self.changes;
        let left_out = found.left_out();
        let counted =
            found.fleet.iter().filter(|host| host.can_change() && !left_out.contains(&host.name));
        let apart = counted.filter(|host| !host.runs(&settings.current));
        let apart = apart.map(|host| format!("{} does not run the cluster's revision.", host.name));
        let unsettled = some_of(&self.changes.unsettled)
            .map(|nodes| format!("The labels or taints of {nodes} are not those of their pools."));
        let rollout = found.journal.unfinished.iter().map(|rollout| format!("{rollout}."));
        let moving = some_of(settings.current.moved.keys())
            .map(|workers| format!("The move of {workers} to another pool is unfinished."));
        let lacking =
            found.fleet.iter().filter(|host| self.changes.lacks_site(host)).map(|host| &host.name);
        let lacking = some_of(lacking)
            .map(|hosts| format!("The images of the air-gap file are to be sent to {hosts}."));
        apart.chain(lacking).chain(unsettled).chain(moving).chain(rollout).collect()
    }
}

/// No kubelet is replaced after an `upgrade` that was meant to leave them behind.
pub fn next_programs(asked: &Supply, version: &Version, found: &Found) -> NextPrograms {
    let is_held = found.journal.kubelets_held_behind.as_ref() == Some(version)
        && found.version().is_ok_and(|running| running == *version);
    NextPrograms::of(
        asked,
        Some(version).filter(|_| !is_held),
        &found.published.revision,
        &found.fleet,
    )
}

/// The workers that are to be in another pool than their Hosts name. An unfinished move goes on.
fn moves(
    current: &RevisionData,
    hosts: &HostChanges,
    fleet: &[FleetHost],
) -> BTreeMap<String, String> {
    let move_of = |host: &FleetHost| {
        let listed = hosts.pools.get(&host.name).map(String::as_str);
        let pool = listed.unwrap_or(host.pool_in(current));
        (pool != host.pool()).then(|| (host.name.clone(), pool.to_owned()))
    };
    fleet.iter().filter_map(move_of).collect()
}

async fn unsettled_nodes(client: &Client, current: &RevisionData) -> Result<Vec<String>> {
    if current.pools.is_empty() {
        return Ok(Vec::new());
    }
    Ok(pools::unsettled(client, current).await?.iter().map(ResourceExt::name_any).collect())
}

/// Marks which objects are unchanged in the assets since the last apply, and prepares the inventory.
pub fn compare_with_inventory(
    objects: &mut [Object],
    inventory: &mut Inventory,
    journal: &Journal,
) {
    for object in &mut *objects {
        object.is_under_way =
            Workload::of(&object.given).is_some_and(|workload| journal.is_changing(&workload));
        object.is_as_applied =
            inventory.has(&object.given) && !object.is_under_way && !has_stranded_keys(object);
        object.live.iter().for_each(|live| inventory.record_found(&object.given, live));
    }
    inventory.expect(objects.iter().map(|object| &*object.given));
    inventory.mark_changing(
        objects.iter().filter(|object| object.differs()).map(|object| &*object.given),
    );
}

fn differences(changes: &Changes, key: &ClusterKey) -> Result<Vec<Difference>> {
    let mut all = changes.settings.differences(&changes.found.fleet, key)?;
    all.extend(changes.hosts.differences(&changes.found.fleet));
    for object in changes.objects.iter().filter(|object| object.differs()) {
        all.push(object.difference(object.origin())?);
    }
    for chart in &changes.charts {
        all.extend(chart.differences()?);
    }
    for leftover in &changes.leftovers {
        all.push(leftover.difference()?);
    }
    all.extend(changes.leftover_releases.iter().map(LeftoverRelease::difference));
    Ok(all)
}

async fn open_revision(
    client: &Client,
    assets: &Assets,
    found: &Found,
    key: &ClusterKey,
) -> Result<RevisionData> {
    let spec = &found.published;
    if !pki::is_cluster(&assets.tls, &spec.revision.cluster)? || spec.reader != key.recipient() {
        refuse!(
            "these assets belong to another cluster";
            "give that cluster's --kubeconfig, or render with this one's keys: a control-plane host has them in /etc/kubernetes/tls"
        );
    }
    spec.open(client, key)
        .await
        .context("cannot read the cluster's revision")
        .hint("run the command again")
}

/// A Secret may still have keys that left the assets before their last apply. That is no edit.
fn has_stranded_keys(object: &Object) -> bool {
    let live = object.live.as_ref().filter(|_| object.given.is_secret());
    live.is_some_and(|live| !secret::stranded_keys(live, &object.given, MANAGER).is_empty())
}

/// Reports the dry run's rejections. Those of custom objects are ignored if their CRD may change too.
fn check_accepted(objects: &[Object], releases: &[ChartChange]) -> Result<()> {
    let defines =
        objects.iter().any(|object| object.given.defined_group().is_some() && object.differs())
            || releases.iter().any(|chart| chart.changing().next().is_some());
    let mut problems = Problems::default();
    for object in objects.iter().filter(|object| object.given.is_built_in() || !defines) {
        let Object { given, live, rejection: Some(why), .. } = object else { continue };
        let other_cure = if live.is_some() {
            "; to change what is immutable, delete the object first"
        } else {
            ""
        };
        problems.0.push(
            problem!("the API would reject {given}: {why}"; "correct {}{other_cure}", given.file),
        );
    }
    problems.finish()
}

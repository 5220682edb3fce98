//! The assets against the cluster and its hosts. Making one writes nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kube::Client;

use super::difference::{Difference, Origin};
use super::ledger::{self, Ledger};
use super::leftover::Leftover;
use super::object::{Object, is_token};
use super::release::Survey;
use super::settings::SettingsChange;
use super::{own, refusals};
use crate::assets::Assets;
use crate::cluster::HostKey;
use crate::cluster::published::Published;
use crate::fallback::Specs;
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::secret;
use crate::ops::change::fleet::{self, Host};
use crate::ops::change::kubelets::{self, KubeletSource};
use crate::ops::upgrade;
use crate::pki;
use crate::revision::Revision;
use crate::util::error::{Hint, Problems, problem, refuse};
use crate::util::span::Span;
use crate::util::text::join;
use crate::util::wait::{Deadline, within};

const CALL: Duration = Duration::from_secs(15);

pub struct Plan<'a> {
    pub(super) assets: &'a Assets,
    pub(super) key: HostKey,
    /// As it must be saved before the first change.
    pub(super) ledger: Ledger,
    pub(super) fleet: Vec<Host>,
    pub(super) settings: SettingsChange,
    pub(super) objects: Vec<Object>,
    /// What was applied once, and is no longer in the assets.
    pub(super) leftovers: Vec<Leftover>,
    pub(super) releases: Vec<Survey<'a>>,
    differences: Vec<Difference>,
}

impl<'a> Plan<'a> {
    pub async fn of(client: &Client, assets: &'a Assets, source: &KubeletSource) -> Result<Self> {
        let given = Revision::from_assets(assets, &Specs::from_assets(assets)?)?;
        let key = HostKey::of_cluster(&assets.tls)?;
        let current = open_revision(client, assets, &key).await?;
        let (mut ledger, fleet, upgrade) = tokio::try_join!(
            Ledger::load(client),
            fleet::list(client),
            upgrade::Plan::load(client)
        )?;
        if let Some(upgrade) = upgrade {
            return Err(upgrade.unfinished());
        }
        let kubelet = source.release(&assets.facts.version, &current, &fleet);
        let settings = SettingsChange { current, given, kubelet };

        let applier = &Applier::new(client.clone(), Deadline::after(Span(CALL)), true);
        let manifests = assets.manifests.iter().filter(|it| !is_token(it)).cloned();
        let mut objects = Object::survey_all(applier, manifests, MANAGER).await?;
        let leftovers = Leftover::all(applier, assets, &mut ledger).await?;
        for object in &mut objects {
            object.is_as_applied = ledger.has(&object.given) && !has_stranded_keys(object);
            object.is_under_way = ledger.undo.contains_key(&ledger::key(&object.given));
            object.live.iter().for_each(|live| ledger.record_found(&object.given, live));
        }
        ledger.expect(objects.iter().map(|object| &object.given));
        own::mark(applier, &mut objects).await?;
        let survey = |release| Survey::of(client, applier, release, &assets.manifests);
        let releases = try_join_all(assets.releases.iter().map(survey)).await?;

        let mut problems = Problems::default();
        problems.check(refusals::of_settings(&settings));
        problems.check(refusals::of_objects(assets, &objects, &leftovers, &fleet));
        problems.finish()?;
        check_accepted(&objects, &releases)?;
        let mut plan = Self {
            assets,
            key,
            ledger,
            fleet,
            settings,
            objects,
            leftovers,
            releases,
            differences: Vec::new(),
        };
        plan.differences = plan.differences()?;
        Ok(plan)
    }

    /// Leftovers count only if they are to be pruned.
    pub fn has_changes(&self, prune: bool) -> bool {
        self.differences.iter().any(|it| {
            prune || !matches!(it.origin, Origin::Leftover | Origin::Disowned | Origin::Spared)
        }) || !self.unfinished().is_empty()
    }

    pub fn warnings(&self) -> Vec<String> {
        let passed_over = self.fleet.iter().filter_map(Host::warning);
        passed_over.chain(kubelets::left_alone(&self.fleet, &self.assets.facts.version)).collect()
    }

    pub fn check_no_edit(&self) -> Result<()> {
        let edited: Vec<_> =
            self.differences.iter().filter(|it| it.is_edit()).map(|it| &it.subject).collect();
        if !edited.is_empty() {
            refuse!(
                "this would overwrite edits, so nothing was changed: {}", join(edited, ", ");
                "put each edit into the config and render again, or give --force to discard it"
            );
        }
        Ok(())
    }

    pub fn text(&self) -> Result<String> {
        let mut text: String = self.differences.iter().map(|it| it.text() + "\n").collect();
        text += &self.unfinished().iter().map(|it| format!("# {it}\n")).collect::<String>();
        if !text.is_empty() {
            let workloads = (self.objects.iter())
                .chain(self.releases.iter().flat_map(Survey::changing))
                .chain(self.leftovers.iter().map(|leftover| &leftover.object));
            let mut restarts: BTreeSet<_> =
                workloads.filter(|it| it.restarts()).map(|it| it.given.name().to_owned()).collect();
            restarts.extend(self.settings.restarts(self.assets, &self.fleet)?);
            let restarts =
                if restarts.is_empty() { "nothing".into() } else { join(restarts, ", ") };
            text += &format!("# Will restart: {restarts}\n");
        }
        Ok(text)
    }

    fn differences(&self) -> Result<Vec<Difference>> {
        let mut all = self.settings.differences(&self.fleet, &self.key)?;
        for object in self.objects.iter().filter(|it| it.differs()) {
            all.push(object.difference(object.origin())?);
        }
        for release in &self.releases {
            all.extend(release.differences()?);
        }
        for leftover in &self.leftovers {
            all.push(leftover.difference()?);
        }
        Ok(all)
    }

    fn unfinished(&self) -> Vec<String> {
        let apart =
            self.fleet.iter().filter(|it| it.can_change() && !it.runs(&self.settings.current));
        let apart = apart.map(|it| format!("{} does not run the cluster's revision.", it.name));
        apart.chain(self.ledger.is_unfinished().then(|| "An apply is unfinished.".into())).collect()
    }
}

async fn open_revision(client: &Client, assets: &Assets, key: &HostKey) -> Result<Revision> {
    let published = within(CALL, Published::fetch(client)).await;
    let published = published.context("cannot read the revision").hint("see `bootkube status`")?;
    let Some(spec) = published.map(|it| it.spec).filter(|it| it.reader.is_some()) else {
        refuse!(
            "the cluster has no revision that this kubeconfig may read";
            "give an administrator's; if the cluster is of format 1, run `bootkube agent --install` on each host"
        );
    };
    if !pki::is_cluster(&assets.tls, &spec.revision.cluster)?
        || spec.reader != Some(key.recipient())
    {
        refuse!(
            "the assets have other keys than this cluster, and so are of another";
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

/// A custom object may be of a definition that changes with it, so only the API can tell.
fn check_accepted(objects: &[Object], releases: &[Survey]) -> Result<()> {
    let defines = objects.iter().any(|it| it.given.defined_group().is_some() && it.differs())
        || releases.iter().any(|it| it.changing().next().is_some());
    let rejected = objects.iter().filter(|it| it.given.is_built_in() || !defines).filter_map(|it| {
        let given = &it.given;
        let why = it.rejection.as_ref()?;
        let other_cure = if it.live.is_some() { "; to change what is immutable, delete the object first" } else { "" };
        Some(problem!("the API would reject {given}: {why}"; "correct {}{other_cure}", given.file))
    });
    Problems(rejected.collect()).finish()
}

//! Helm releases in the cluster: how each differs from the assets, and installing, upgrading and removing it.

mod helm_record;
mod install;
mod installer;
mod leftover;
mod upgrade;

use std::borrow::Cow;

use anyhow::Result;
use kube::Client;

use self::helm_record::HelmRecord;
pub use self::install::install;
use self::installer::HELM;
pub use self::installer::Installer;
pub use self::leftover::LeftoverRelease;
use super::applied::Applied;
use super::applied::item::{self, Item};
use super::{Difference, Object, Origin};
use crate::assets::Assets;
use crate::assets::charts::alter::Alterations;
use crate::assets::charts::helm::HelmClient;
use crate::assets::charts::{Release, record};
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{Manifest, secret};
use crate::util::error::{describe, refuse};
use crate::util::say;

/// Marks the record that our upgrade starts from, so that a pending record after it is known to be ours.
const UPGRADING: &str = "bootkube.io/upgrading";

pub struct ChartChange<'a> {
    pub release: &'a Release,
    /// `None` if the release is new.
    deployed: Option<HelmRecord>,
    /// Why the release needs an upgrade, if it does.
    origin: Option<Origin>,
    pub objects: Vec<Object<'a>>,
    /// The objects in Helm's record that the assets no longer have.
    dropped: Vec<Object<'a>>,
    /// The rest of the assets, to which a dropped object may have moved.
    assets: &'a Assets,
}

impl<'a> ChartChange<'a> {
    pub async fn of(
        client: &Client,
        applier: &Applier,
        helm: &HelmClient<'_>,
        release: &'a Release,
        assets: &'a Assets,
        applied: &Applied,
    ) -> Result<Self> {
        let deployed = deployed_record(client, release).await?;
        let origin = match &deployed {
            Some(deployed) => deployed.reason_to_upgrade(release)?,
            None => Some(Origin::Assets),
        };
        let wanted = match deployed.is_some() && origin.is_some() {
            true => as_upgraded(helm, release).await,
            false => release.objects.clone(),
        };
        let marked = wanted.iter().map(|object| record::marked(release, object));
        let all = release.crds.iter().map(Cow::Borrowed).chain(marked.map(Cow::Owned));
        let mut objects = Object::inspect_all(applier, all, HELM, applied).await?;
        let mut dropped = Vec::new();
        if let Some(deployed) = &deployed {
            let recorded = release.read(deployed.manifest())?;
            for (secret, keys) in dropped_keys(&recorded, &wanted) {
                let is_same = |object: &&mut Object| object.given.identity() == secret.identity();
                if let Some(object) = objects.iter_mut().find(is_same) {
                    let mut next = object.next().clone();
                    secret::remove_keys(&mut next, keys);
                    object.set_next(next);
                }
            }
            let is_dropped = |old: &Manifest| {
                release.manifests().chain(&wanted).all(|kept| kept.identity() != old.identity())
            };
            for manifest in recorded.into_iter().filter(|old| origin.is_some() && is_dropped(old)) {
                dropped.push(Object::find(applier, Cow::Owned(manifest)).await?);
            }
            dropped.retain(|object| object.live.is_some());
        }
        Ok(Self { release, deployed, origin, objects, dropped, assets })
    }

    pub fn subject(&self) -> String {
        item::release_subject(self.release.namespace(), &self.release.name)
    }

    /// The release as Helm has deployed it.
    pub fn deployed_item(&self) -> Option<Item<'static>> {
        Some(Item::of_release(&self.release.name, self.deployed.as_ref()?.inputs()))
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

    /// If the release is unchanged, only hand edits count: Helm or an operator wrote the rest.
    pub fn changing(&self) -> impl Iterator<Item = &Object<'a>> {
        let counts = |object: &Object| self.origin.is_some() || by_hand(object).is_some();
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
                subject: self.subject(),
                source: format!("charts/{name}"),
                old,
                new,
                origin,
            })
        });
        let origin = |object| by_hand(object).unwrap_or(Origin::Assets);
        let changed = self.changing().map(|object| object.difference(origin(object)));
        let deleted = self.dropped.iter().filter(|object| !self.must_stay(object));
        let dropped = deleted.map(|object| object.difference(Origin::Dropped));
        whole.into_iter().chain(changed).chain(dropped).collect()
    }

    /// Whether Helm must be kept from deleting an object that the chart has dropped.
    fn must_stay(&self, dropped: &Object) -> bool {
        dropped.given.holds_data() || self.assets.has(&dropped.given)
    }

    fn object_for(&self, manifest: &Manifest) -> Option<&Object<'a>> {
        self.objects.iter().find(|object| object.given.identity() == manifest.identity())
    }
}

/// `None` if the release is new.
async fn deployed_record(client: &Client, release: &Release) -> Result<Option<HelmRecord>> {
    let mut records = HelmRecord::all(client, &release.full_name()).await?;
    let is_pending = records.last().is_some_and(HelmRecord::is_pending);
    let has_any = !records.is_empty();
    let deployed = records.extract_if(.., |record| record.status() == "deployed").last();
    let is_busy = |deployed: &HelmRecord| is_pending && deployed.mark(UPGRADING).is_none();
    if has_any && deployed.as_ref().is_none_or(is_busy) {
        let name = &release.name;
        let namespace = release.namespace();
        refuse!("Helm has not finished with release {name}"; "see `helm -n {namespace} history {name}`; wait for it, or roll it back");
    }
    Ok(deployed)
}

/// The release's objects as an upgrade would leave them. Only then can a chart look up its passwords.
async fn as_upgraded(helm: &HelmClient<'_>, release: &Release) -> Vec<Manifest> {
    let tried = async {
        let alterations = Alterations::of(release, release.objects.clone())?;
        release.read(&alterations.carry(&helm.try_upgrade(release).await?)?)
    };
    tried.await.unwrap_or_else(|error| {
        say::warning(format_args!(
            "what release {} looks up in the cluster, such as a password, may wrongly show as changed: {}",
            release.name,
            describe(&error)
        ));
        release.objects.clone()
    })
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

fn by_hand(object: &Object) -> Option<Origin> {
    let is_ours = |name: &str| name == HELM || name.starts_with(MANAGER);
    let editor = object.editors().into_iter().find(|&name| !is_ours(name))?;
    Some(Origin::Edit(format!("in the cluster, by {editor}")))
}

//! What was last applied, item by item: its text with secrets hidden, its earlier values, and who changed it.
//!
//! From this, `apply` knows assets that would take back a change which they have never seen, and a user
//! who may read no Secret gets a `diff`.

mod desk;
pub mod item;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::desk::Desk;
use self::item::{Item, Items};
use super::Inventory;
use crate::assets::Assets;
use crate::cluster::history::Entry;
use crate::k8s::manifest::Manifest;
use crate::k8s::mask::HIDDEN;
use crate::revision::RevisionData;
use crate::util::text::sha256;
use crate::util::yaml;

const MAX_EARLIER_VALUES: usize = 32;
const MAX_COMMITS: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct Applied {
    /// The text of the assets' `defaults.yaml`, which a render with no `secrets-dir` lacks.
    pub defaults: Option<String>,
    /// By subject.
    items: BTreeMap<String, ItemRecord>,
    /// By the id of a change.
    authors: BTreeMap<String, Author>,
    /// From the inventory, which is a Secret. A reader has none.
    #[serde(skip)]
    salt: Option<String>,
    /// Someone else's `apply` that was cut short, and so may have made changes that are in no record.
    #[serde(skip)]
    cut_short: Option<Entry>,
}

#[derive(Default, Serialize, Deserialize)]
struct ItemRecord {
    /// `None` once the item is removed.
    value: Option<Fingerprint>,
    shown: Option<String>,
    /// The release that it is a part of.
    release: Option<String>,
    earlier: Vec<Fingerprint>,
    /// The id of its last change. `None` if it is as it was first found, which all assets have seen.
    change: Option<String>,
    /// The commits that are known to have that change.
    seen_from: Vec<String>,
}

/// Stands for one value of an item, and gives away no secret.
#[derive(Serialize, Deserialize)]
struct Fingerprint {
    salted: String,
    /// The checksum of its text, if that hides nothing.
    open: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Author {
    /// Who, when, and from which commit.
    text: String,
    /// The change is in a commit, so git alone can tell whether a checkout has it.
    is_in_git: bool,
}

/// What one `apply` has done.
pub struct Achieved<'a> {
    pub entry: &'a Entry,
    /// The subjects that differed before it.
    pub differed: &'a BTreeSet<String>,
    /// Those that still do.
    pub differs: &'a BTreeSet<String>,
}

impl Applied {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// The subjects of the items that the cluster has.
    pub fn subjects(&self) -> impl Iterator<Item = &String> {
        self.items.iter().filter(|(_, record)| record.value.is_some()).map(|(subject, _)| subject)
    }

    pub fn leave_out_release(&mut self, name: &str) {
        self.items.retain(|_, record| record.release.as_deref() != Some(name));
    }

    /// The outer `None` means that there is no such item, and the inner that its text is not kept.
    pub fn shown(&self, subject: &str) -> Option<Option<&str>> {
        let record = self.items.get(subject).filter(|record| record.value.is_some())?;
        Some(record.shown.as_deref())
    }

    /// Whether the assets have the field at `pointer` as they had it when they were last applied.
    pub fn has_field_of(&self, manifest: &Manifest, pointer: &str) -> bool {
        let field =
            |text: &str| yaml::parse::<Value>(text.as_bytes()).ok()?.pointer(pointer).cloned();
        let before = self.shown(&manifest.subject()).flatten().and_then(field);
        before.is_some() && before == Item::Object(manifest).shown().as_deref().and_then(field)
    }

    /// Takes the inventory's salt, and [catches up](Self::catch_up) with its objects and the parts of `current`.
    pub fn adopt_all(
        &mut self,
        inventory: &Inventory,
        current: &RevisionData,
        wanted: &Items,
    ) -> Result<()> {
        self.salt = Some(inventory.salt.clone());
        for listed in inventory.all() {
            if let Some(checksum) = inventory.checksum_of(&listed) {
                self.catch_up(listed.subject(), checksum, wanted);
            }
        }
        for (subject, part) in item::of_hosts(current)? {
            self.catch_up(subject, &part.checksum(), wanted);
        }
        Ok(())
    }

    /// The record of a new cluster.
    pub fn of_start(
        assets: &Assets,
        revision: &RevisionData,
        inventory: &Inventory,
    ) -> Result<Self> {
        let (defaults, salt) = (assets.defaults.clone(), Some(inventory.salt.clone()));
        let mut applied = Self { defaults, salt, ..Self::default() };
        let items = item::all_of(assets, revision)?;
        for (subject, item) in &items {
            applied.adopt(subject.clone(), &item.checksum(), &items);
        }
        Ok(applied)
    }

    /// Records an item that has no record as it was found, by the [`Item::checksum`] that it had.
    pub fn adopt(&mut self, subject: String, checksum: &str, wanted: &Items) {
        if !self.items.contains_key(&subject) {
            self.set_as_found(subject, checksum, wanted);
        }
    }

    /// Like [`Self::adopt`], but an item that differs from its record is the change of an `apply` that was cut short.
    fn catch_up(&mut self, subject: String, checksum: &str, wanted: &Items) {
        let recorded = self.items.get(&subject).and_then(|record| record.value.as_ref());
        let differs = recorded.is_none_or(|value| value.salted != self.salted(checksum));
        let Some(entry) = self.cut_short.clone().filter(|_| differs) else {
            return self.adopt(subject, checksum, wanted);
        };
        let commit = entry.commit.clone().filter(|_| entry.clean == Some(true));
        let author = Author { text: entry.to_string(), is_in_git: commit.is_some() };
        self.authors.insert(entry.id.clone(), author);
        let record = self.set_as_found(subject, checksum, wanted);
        (record.change, record.seen_from) = (Some(entry.id), Vec::from_iter(commit));
    }

    fn set_as_found(&mut self, subject: String, checksum: &str, wanted: &Items) -> &mut ItemRecord {
        let item = wanted.get(&subject).filter(|item| item.checksum() == checksum);
        let salted = self.salted(checksum);
        let record = self.items.entry(subject).or_default();
        record.set(item, salted.clone());
        record.value.get_or_insert(Fingerprint { salted, open: None });
        record
    }

    /// If making `wanted` of the item would take back a change that `desk` has not seen: who made that.
    pub fn unseen_change(&self, subject: &str, wanted: Option<&Item>, desk: &Desk) -> Option<&str> {
        let record = self.items.get(subject)?;
        let change = record.change.as_ref()?;
        let author = self.authors.get(change)?;
        // A folder's memory outlives a `git checkout` of something older.
        let is_remembered = desk.seen.get(subject) == Some(change)
            && !(author.is_in_git && desk.checkout.is_some());
        if is_remembered || desk.builds_on_any(&record.seen_from) {
            return None;
        }
        let takes_back = match wanted {
            None => record.value.is_some(),
            Some(item) => {
                let is_it = self.matcher(item);
                !record.value.iter().any(&is_it) && record.earlier.iter().any(is_it)
            }
        };
        takes_back.then_some(&author.text)
    }

    /// Records each item that is now as `wanted` has it, and that `desk` has seen it so.
    pub fn record(&mut self, wanted: &Items, achieved: &Achieved, desk: &mut Desk) {
        let Achieved { entry, differed, differs } = achieved;
        let subjects: BTreeSet<_> = self.items.keys().chain(wanted.keys()).cloned().collect();
        for subject in subjects.into_iter().filter(|subject| !differs.contains(subject)) {
            let item = wanted.get(&subject);
            let salted = item.map(|item| self.salted(&item.checksum()));
            let is_known = self.items.contains_key(&subject) || differed.contains(&subject);
            let record = self.items.entry(subject.clone()).or_default();
            if record.value.as_ref().map(|value| &value.salted) != salted.as_ref() {
                record.set(item, salted.unwrap_or_default());
                record.change = is_known.then(|| entry.id.clone());
                record.seen_from.clear();
            }
            let Some(change) = &record.change else { continue };
            if !desk.builds_on_any(&record.seen_from) {
                record.seen_from.extend(desk.exact_commit().cloned());
                if record.seen_from.len() > MAX_COMMITS {
                    // The first is the commit of the change itself.
                    record.seen_from.remove(1);
                }
            }
            desk.seen.insert(subject, change.clone());
        }
        desk.seen.retain(|subject, _| self.items.contains_key(subject));
        let author = Author { text: entry.to_string(), is_in_git: desk.exact_commit().is_some() };
        self.authors.insert(entry.id.clone(), author);
        let changes: BTreeSet<_> = self.items.values().flat_map(|record| &record.change).collect();
        self.authors.retain(|change, _| changes.contains(change));
    }

    /// A removed item is remembered only for as long as its removal is recent.
    fn forget_removed(&mut self, is_recent: impl Fn(&String) -> bool) {
        self.items
            .retain(|_, record| record.value.is_some() || record.change.iter().any(&is_recent));
    }

    fn matcher(&self, item: &Item) -> impl Fn(&Fingerprint) -> bool {
        let salted = self.salt.is_some().then(|| self.salted(&item.checksum()));
        let open = salted.is_none().then(|| open_checksum(item, item.shown().as_deref())).flatten();
        move |value| {
            Some(&value.salted) == salted.as_ref() || (open.is_some() && value.open == open)
        }
    }

    fn salted(&self, checksum: &str) -> String {
        sha256(format!("{} {checksum}", self.salt.as_deref().unwrap_or_default()))[..16].into()
    }
}

impl ItemRecord {
    fn set(&mut self, item: Option<&Item>, salted: String) {
        self.earlier.extend(self.value.take());
        self.earlier.retain(|value| value.salted != salted);
        self.earlier.drain(..self.earlier.len().saturating_sub(MAX_EARLIER_VALUES));
        self.release = item.and_then(Item::release).map(String::from);
        self.shown = item.and_then(Item::shown);
        self.value = item
            .map(|item| Fingerprint { salted, open: open_checksum(item, self.shown.as_deref()) });
    }
}

fn open_checksum(item: &Item, shown: Option<&str>) -> Option<String> {
    let whole =
        shown.filter(|text| !text.contains(HIDDEN) && !matches!(item, Item::Release { .. }));
    whole.map(|text| sha256(text)[..16].into())
}

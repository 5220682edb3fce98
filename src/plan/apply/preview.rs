//! A `diff` with no dry run and no key: the assets, compared with what was last applied.

use std::collections::BTreeSet;

use anyhow::Result;
use similar::{DiffTag, TextDiff};

use super::stale::Stale;
use crate::assets::Assets;
use crate::fallback::Specs;
use crate::k8s::mask::HIDDEN;
use crate::revision::RevisionData;
use crate::rollout::live::applied::item::{self, Item, Items};
use crate::rollout::live::applied::{Applied, Desk};
use crate::rollout::live::{Difference, Origin};
use crate::util::error::refuse;
use crate::util::text::some_of;

const NOT_SHOWN: &str = "(not shown)\n";

pub struct Preview {
    differences: Vec<Difference>,
    stale: Stale,
    /// The items with a part that is secret, or that depends on a key.
    partly_compared: BTreeSet<String>,
}

impl Preview {
    /// `twin` is the same config, rendered with other keys. What differs between the two is not compared.
    pub fn of(assets: &Assets, twin: &Assets, applied: &Applied, desk: &Desk) -> Result<Self> {
        if applied.is_empty() {
            refuse!("the cluster has no record of what was last applied"; "have an administrator run `bootkube apply` once");
        }
        let (wanted, twins) = (items(assets)?, items(twin)?);
        let mut differences = Vec::new();
        let mut partly_compared = BTreeSet::new();
        for (subject, item) in &wanted {
            let [new, other] =
                [Some(item), twins.get(subject)].map(|item| item.and_then(Item::shown));
            let old = applied.shown(subject);
            let is_whole = new.as_ref().is_some_and(|text| !text.contains(HIDDEN)) && new == other;
            if old.is_some_and(|old| old.is_none() || !is_whole) {
                partly_compared.insert(subject.clone());
            }
            let (old, new) = match (old, new) {
                (None, new) => (String::new(), new.unwrap_or(NOT_SHOWN.into())),
                (Some(Some(old)), Some(new)) => {
                    (old.into(), without_noise(old, &new, &other.unwrap_or_default()))
                }
                (Some(_), _) => continue,
            };
            if old != new {
                differences.push(difference(subject, item.source(), old, new, Origin::Assets));
            }
        }
        for subject in applied.subjects().filter(|subject| !wanted.contains_key(*subject)) {
            let old = applied.shown(subject).flatten().unwrap_or(NOT_SHOWN).into();
            differences.push(difference(
                subject,
                "the assets",
                old,
                String::new(),
                Origin::Removed,
            ));
        }
        let stale = Stale::among(differences.iter(), &wanted, applied, desk);
        Ok(Self { differences, stale, partly_compared })
    }

    pub fn has_changes(&self) -> bool {
        !self.differences.is_empty()
    }

    pub fn text(&self) -> String {
        let all: String =
            self.differences.iter().map(|difference| difference.text() + "\n").collect();
        all + &self.stale.text()
    }

    pub fn limits(&self) -> String {
        let secrets =
            some_of(&self.partly_compared).map(|names| format!("\n  what is secret in {names}"));
        format!(
            "This compares with what was last applied. It could not compare:\n  \
             edits in the cluster or on hosts, and whether the API would take the change{}",
            secrets.unwrap_or_default()
        )
    }
}

fn items(assets: &Assets) -> Result<Items<'_>> {
    item::all_of(assets, &RevisionData::from_assets(assets, &Specs::from_assets(assets)?)?)
}

fn difference(subject: &str, source: &str, old: String, new: String, origin: Origin) -> Difference {
    Difference {
        subject: subject.into(),
        source: source.into(),
        old: old.into(),
        new: new.into(),
        origin,
    }
}

/// `new`, with `old`'s lines in place of those that differ in each render, as `twin` shows.
fn without_noise(old: &str, new: &str, twin: &str) -> String {
    if new == twin {
        return new.into();
    }
    let stable: BTreeSet<_> = twin.split_inclusive('\n').collect();
    let diff = TextDiff::from_lines(old, new);
    let mut text = String::new();
    for change in diff.ops() {
        let before = &diff.old_slices()[change.old_range()];
        let after = &diff.new_slices()[change.new_range()];
        let is_noise =
            change.tag() == DiffTag::Replace && !after.iter().any(|line| stable.contains(line));
        text.extend(if is_noise { before } else { after }.iter().copied());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_differs_in_each_render_is_no_change_and_any_other_is() {
        let old = "a: 1\nb: 1\nca: old\n  more\nz: 1\n";
        let rendered = |ca: &str| format!("a: 2\nb: 1\nca: {ca}\nz: 1\nnew: 1\n");
        assert_eq!(
            without_noise(old, &rendered("one"), &rendered("two")),
            "a: 2\nb: 1\nca: old\n  more\nz: 1\nnew: 1\n"
        );
    }
}

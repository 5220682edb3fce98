use serde_json::json;

use super::*;
use crate::assets::Checkout;

/// A cluster's record, and the value of each of its Secrets and ConfigMaps.
#[derive(Default)]
struct Team {
    applied: Applied,
    live: BTreeMap<String, Value>,
    changes: usize,
}

/// `a=1 b=2`. The item `s` is a Secret.
fn manifests(text: &str) -> Vec<Manifest> {
    let manifest = |(name, value)| {
        let kind = if name == "s" { "Secret" } else { "ConfigMap" };
        let object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "data": {"x": value}});
        Manifest { file: String::new(), object }
    };
    text.split(' ').filter_map(|item| item.split_once('=')).map(manifest).collect()
}

fn items(manifests: &[Manifest]) -> Items<'_> {
    manifests.iter().map(|manifest| (manifest.subject(), Item::Object(manifest))).collect()
}

/// A clean checkout with these commits, the newest last.
fn clone(commits: &str) -> Desk {
    let ancestors = commits.split(' ').map(String::from);
    let commit = ancestors.clone().next_back().unwrap();
    let checkout =
        Checkout { commit, is_exact: true, ancestors: ancestors.collect(), ..Checkout::default() };
    let mut desk = Desk::default();
    desk.checkout = Some(checkout);
    desk
}

impl Team {
    fn started_with(text: &str) -> Self {
        let mut team = Self::default();
        team.applied.salt = Some("salt".into());
        let all = manifests(text);
        for manifest in &all {
            team.applied.adopt(manifest.subject(), &manifest.checksum(), &items(&all));
            team.live.insert(manifest.subject(), manifest.object.clone());
        }
        team
    }

    /// Applies with `--prune`, or returns the names of the items for which that is refused.
    fn apply(&mut self, desk: &mut Desk, text: &str) -> String {
        let all = manifests(text);
        let wanted = items(&all);
        let next: BTreeMap<_, _> = all.iter().map(|it| (it.subject(), it.object.clone())).collect();
        let subjects = self.live.keys().chain(next.keys());
        let differed: BTreeSet<_> =
            subjects.filter(|it| self.live.get(*it) != next.get(*it)).cloned().collect();
        let is_stale =
            |it: &&String| self.applied.unseen_change(it, wanted.get(*it), desk).is_some();
        let refused: String =
            differed.iter().filter(is_stale).filter_map(|it| it.chars().last()).collect();
        if refused.is_empty() {
            self.changes += 1;
            let entry = &Entry { id: self.changes.to_string(), ..Entry::default() };
            let achieved = Achieved { entry, differed: &differed, differs: &BTreeSet::new() };
            self.applied.record(&wanted, &achieved, desk);
            self.live = next;
        }
        refused
    }
}

#[test]
fn a_checkout_that_lacks_a_commit_may_take_back_nothing_of_it() {
    let mut team = Team::started_with("a=1 b=1 c=1");
    assert_eq!(team.apply(&mut clone("0 1"), "a=2 c=1 s=1"), "");
    assert_eq!(team.apply(&mut clone("0 2"), "a=1 b=1 c=2"), "abs", "restored, made again, pruned");
    assert_eq!(team.apply(&mut clone("0 2"), "a=3 c=2 s=1"), "", "a new value takes nothing back");
    assert_eq!(team.apply(&mut clone("0 1 2 3"), "a=1 b=1 c=1"), "", "a revert");
}

#[test]
fn what_a_killed_apply_has_changed_or_made_is_guarded_like_any_change() {
    let mut team = Team::started_with("a=1 b=1");
    let commit = Some("1".into());
    team.applied.cut_short =
        Some(Entry { id: "killed".into(), commit, clean: Some(true), ..Entry::default() });
    for found in manifests("a=2 b=1 c=1") {
        team.applied.catch_up(found.subject(), &found.checksum(), &Items::new());
        team.live.insert(found.subject(), found.object);
    }
    assert_eq!(team.apply(&mut clone("0"), "a=1"), "ac");
    assert_eq!(team.apply(&mut clone("0 1 revert"), "a=1 b=1"), "");
}

#[test]
fn a_squash_merge_is_marked_by_the_apply_that_finds_it_done() {
    let mut team = Team::started_with("a=1");
    assert_eq!(team.apply(&mut clone("0 branch"), "a=2"), "");
    assert_eq!(team.apply(&mut clone("0 squash"), "a=2"), "");
    assert_eq!(team.apply(&mut clone("0"), "a=1"), "a");
    assert_eq!(team.apply(&mut clone("0 squash revert"), "a=1"), "");
}

#[test]
fn a_folder_remembers_what_it_has_applied_or_found_but_git_overrules_that() {
    let mut team = Team::started_with("a=1 b=1");
    let [mut mine, mut yours] = [Desk::default(), Desk::default()];
    assert_eq!(team.apply(&mut mine, "a=2"), "", "all have seen what `start` applied");
    assert_eq!(team.apply(&mut yours, "a=1 b=1"), "ab");
    assert_eq!(team.apply(&mut yours, "a=2"), "");
    assert_eq!(team.apply(&mut yours, "a=1 b=1"), "");
    assert_eq!(team.apply(&mut mine, "a=2"), "ab");

    let mut desk = clone("0 1");
    assert_eq!(team.apply(&mut desk, "a=3 b=1"), "");
    desk.checkout = clone("0").checkout;
    assert_eq!(team.apply(&mut desk, "a=1 b=1"), "a");
}

#[test]
fn an_uncommitted_change_is_seen_only_by_its_own_folder() {
    let mut team = Team::started_with("a=1");
    let mut dirty = clone("0");
    dirty.checkout.as_mut().unwrap().is_exact = false;
    assert_eq!(team.apply(&mut dirty, "a=2"), "");
    assert_eq!(team.apply(&mut clone("0"), "a=1"), "a");
    assert_eq!(team.apply(&mut dirty, "a=1"), "");
}

#[test]
fn a_reader_knows_stale_open_items_and_can_guess_no_secret() {
    let mut team = Team::started_with("a=1 s=hunter2");
    team.apply(&mut clone("0 1"), "a=2 s=other");
    let stored = serde_json::to_string(&team.applied).unwrap();
    let old = manifests("a=1 s=hunter2");
    assert!(
        ["hunter2", "salt\"", &old[1].checksum()].iter().all(|secret| !stored.contains(secret))
    );

    let read: Applied = serde_json::from_str(&stored).unwrap();
    let is_stale = |it: &Manifest| {
        read.unseen_change(&it.subject(), Some(&Item::Object(it)), &clone("0")).is_some()
    };
    assert_eq!([is_stale(&old[0]), is_stale(&old[1])], [true, false]);
    assert!(read.has_field_of(&old[0], "/kind") && !read.has_field_of(&old[0], "/data/x"));
}

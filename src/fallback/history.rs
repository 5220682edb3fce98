//! The specs of a component that have proved themselves on this host, and the one that may not run.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Spec, files};
use crate::config::Component;
use crate::host::store::Store;
use crate::k8s::pod::main_container;
use crate::util::error::refuse;
use crate::util::layout::host::FILES;

const MAX_EARLIER_SPECS: usize = 3;

pub struct History<'a> {
    pub store: &'a Store,
    pub component: Component,
}

/// Keeps a revision of the DaemonSet from serving on this host, until the DaemonSet changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bar {
    pub revision: String,
    pub cause: String,
    /// The revision has only failed a proof, which an operator may overrule.
    pub is_open_to_appeal: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Past {
    /// The newest first.
    earlier: Vec<Spec>,
    /// A revision that has been allowed to serve, but is not kept yet.
    unkept: Option<String>,
    bar: Option<Bar>,
}

impl History<'_> {
    /// Runs `change` on another thread, through [`Store::change`].
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(History) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let component = self.component;
        self.store.change(move |store| change(History { store, component })).await
    }

    /// The last spec that proved itself, or else the one that the host was seeded with.
    pub fn current(&self) -> Result<Option<Spec>> {
        match self.store.load(&self.record("specs"))? {
            Some(kept) => Ok(Some(kept)),
            None => self.store.load(&self.record("seeds")),
        }
    }

    /// The specs to make a copy from, in order. Each is tried if the one before crashes.
    pub fn fallback_specs(&self) -> Result<Vec<Spec>> {
        let Some(current) = self.current()? else { return Ok(Vec::new()) };
        let mut first = current.clone();
        if let Some(main) = main_container(&current.pod, self.component.name()) {
            files::follow_reloads(&mut first.files, main);
        }
        let has_older_files = files::first_changed(&current.files, Path::new(FILES)).is_some();
        let second = has_older_files.then_some(current);
        Ok([first].into_iter().chain(second).chain(self.past()?.earlier).collect())
    }

    /// Stores a spec to use until one has proved itself on this host.
    pub fn seed(&self, spec: &Spec) -> Result<()> {
        self.store.save(&self.record("seeds"), &Spec { revision: None, ..spec.clone() }).map(drop)
    }

    /// Records that a revision is about to serve, so that [`Self::go_back`] knows which one to bar.
    pub fn admit(&self, revision: Option<String>) -> Result<()> {
        self.amend(|past| past.unkept = revision)
    }

    /// Makes `spec` the current one, and returns whether it is new.
    pub fn keep(&self, spec: &Spec) -> Result<bool> {
        let last = self.current()?.filter(|last| !spec.is_known_as(last));
        // An older API server may not read what a newer one has stored.
        let minor = |spec: &Spec| spec.version(self.component).map(|version| version.minor);
        self.amend(|past| {
            past.earlier.splice(..0, last.filter(|last| last.revision.is_some()));
            past.earlier.retain(|old| !old.is_alike(spec) && minor(old) == minor(spec));
            past.earlier.truncate(MAX_EARLIER_SPECS);
            past.unkept = None;
        })?;
        let is_new = self.store.save(&self.record("specs"), spec)?;
        self.store.remove(&self.record("seeds"))?;
        Ok(is_new)
    }

    pub fn bar(&self) -> Result<Option<Bar>> {
        Ok(self.past()?.bar)
    }

    pub fn set_bar(&self, bar: Option<Bar>) -> Result<()> {
        self.amend(|past| (past.bar, past.unkept) = (bar, None))
    }

    /// Bars the serving revision, makes the spec before it the current one, and returns that spec.
    pub fn go_back(&self, cause: &str) -> Result<Spec> {
        let mut past = self.past()?;
        let mut current = self.current()?.unwrap_or_default();
        let left = match past.unkept.take().filter(|hash| Some(hash) != current.revision.as_ref()) {
            Some(unkept) => Some(unkept),
            None if past.earlier.is_empty() => refuse!(
                "this host has kept no earlier spec of {}, of this minor version", self.component;
                "correct its DaemonSet, or run `bootkube recover` with a backup"
            ),
            None => std::mem::replace(&mut current, past.earlier.remove(0)).revision,
        };
        // If a revision is barred already, the DaemonSet still runs that one.
        let revision = past.bar.take().map(|bar| bar.revision).or(left).unwrap_or_default();
        past.bar = Some(Bar { revision, cause: cause.into(), is_open_to_appeal: false });
        self.store.save(&self.record("specs"), &current)?;
        self.store.save(&self.record("history"), &past)?;
        Ok(current)
    }

    pub fn forget(&self) -> Result<()> {
        ["history", "specs"].iter().try_for_each(|kind| self.store.remove(&self.record(kind)))
    }

    fn past(&self) -> Result<Past> {
        Ok(self.store.load(&self.record("history"))?.unwrap_or_default())
    }

    fn amend(&self, change: impl FnOnce(&mut Past)) -> Result<()> {
        let mut past = self.past()?;
        change(&mut past);
        self.store.save(&self.record("history"), &past).map(drop)
    }

    fn record(&self, kind: &str) -> String {
        format!("{kind}/{}", self.component)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// `flag` is all that sets it apart, beside its revision.
    fn spec(revision: &str, flag: &str, minor: u8) -> Spec {
        let main = json!({"name": "a", "image": format!("a:v1.{minor}.0"), "args": [flag]});
        let pod = from_value(json!({"containers": [main]})).unwrap();
        Spec { revision: Some(revision.into()), ..Spec::new(pod) }
    }

    fn after(kept: &[Spec], check: impl FnOnce(History)) {
        let dir = tempfile::tempdir().unwrap();
        let history = History { store: &Store(dir.path().into()), component: Component::Scheduler };
        kept.iter().for_each(|spec| assert!(history.keep(spec).unwrap()));
        check(history);
    }

    fn fallback_specs(history: &History) -> Vec<String> {
        history.fallback_specs().unwrap().into_iter().filter_map(|spec| spec.revision).collect()
    }

    #[test]
    fn going_back_bars_the_daemon_sets_revision_and_passes_over_mere_restarts() {
        let kept = [spec("a", "1", 34), spec("b", "2", 34), spec("c", "3", 34), spec("d", "3", 34)];
        after(&kept, |history| {
            assert_eq!(fallback_specs(&history), ["d", "b", "a"]);
            for expected in ["b", "a"] {
                assert_eq!(history.go_back("").unwrap().revision.unwrap(), expected);
                assert_eq!(history.bar().unwrap().unwrap().revision, "d");
            }
            assert!(history.go_back("").is_err());
            assert_eq!(fallback_specs(&history), ["a"]);
        });
    }

    #[test]
    fn going_back_from_a_spec_that_is_not_kept_yet_drops_no_other() {
        after(&[spec("a", "1", 34), spec("b", "2", 34)], |history| {
            history.admit(Some("c".into())).unwrap();
            history.go_back("").unwrap();
            assert_eq!(history.bar().unwrap().unwrap().revision, "c");
            assert_eq!(fallback_specs(&history), ["b", "a"]);
        });
    }

    #[test]
    fn only_a_few_are_kept_and_none_of_an_older_minor_version() {
        let kept = ["a", "b", "c", "d", "e"].map(|name| spec(name, name, 33));
        after(&kept, |history| {
            assert_eq!(fallback_specs(&history), ["e", "d", "c", "b"]);
            history.keep(&spec("f", "f", 34)).unwrap();
            assert_eq!(fallback_specs(&history), ["f"]);
        });
    }
}

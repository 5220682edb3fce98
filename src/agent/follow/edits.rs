//! Notices a hand edit of what a revision has written.

use std::cell::RefCell;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use tokio::sync::watch;

use crate::agent::{Agent, control};
use crate::cluster::turn::Edits;
use crate::config::timing::PROBE_INTERVAL;
use crate::revision::RevisionData;
use crate::revision::parts::{Given, Part};
use crate::util::text::join;

/// When each file last changed, if it is there.
type Stamps = Vec<Option<(i64, i64)>>;

#[derive(Default)]
pub struct Watched {
    paths: RefCell<Vec<PathBuf>>,
    stamps: watch::Sender<Stamps>,
}

impl Watched {
    pub fn changes(&self) -> watch::Receiver<Stamps> {
        self.stamps.subscribe()
    }

    pub async fn run(&self) {
        let stamp =
            |path: &PathBuf| path.metadata().ok().map(|file| (file.ctime(), file.ctime_nsec()));
        loop {
            control::update(&self.stamps, |stamps| {
                *stamps = self.paths.borrow().iter().map(stamp).collect()
            });
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
    }

    /// Returns the hand edits, warns of them in `status`, and watches the given parts from now on.
    pub fn edits(
        &self,
        agent: &Agent,
        given: &Given,
        recipient: Option<&String>,
    ) -> Result<Option<Edits>> {
        let Agent { store, host, .. } = agent;
        let path = |name: &String| Part::of(name).path(host);
        self.paths.replace(given.parts.keys().map(path).collect());
        // Until the host is set up, its files are still being written.
        let found = if agent.is_set_up()? { given.edits(host)? } else { Default::default() };
        let paths = join(found.keys().map(|name| path(name).display().to_string()), ", ");
        let warning = format!("edited by hand: {paths}; see `bootkube diff`");
        agent.warn("edits", (!found.is_empty()).then_some(warning));
        if found.is_empty() {
            return Ok(None);
        }
        let installed = host.control_plane.and_then(|_| RevisionData::installed(store, host).ok());
        Edits::new(found, installed.map(|revision| revision.private_digest), recipient).map(Some)
    }
}

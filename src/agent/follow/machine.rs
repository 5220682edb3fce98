//! All that following a revision can see of a host, and all that it can do to one.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Goal;
use crate::cluster::published::RevisionSpec;
use crate::cluster::record::HostStatus;
use crate::cluster::turn::Turn;
use crate::revision::RevisionData;
use crate::revision::parts::Part;

/// The power may fail between any two of these calls. Each write is whole or has not happened.
pub trait Machine {
    fn name(&self) -> &str;
    /// The pool that `revision` has this host in.
    fn pool(&self, revision: &RevisionData) -> String;
    fn now(&self) -> SystemTime;

    /// This host's turn, and the cluster's revision. `None` until both have been read.
    fn orders(&self) -> Option<(Option<Turn>, RevisionSpec)>;
    /// Changes the status of this host's Host object.
    fn tell(&self, change: impl FnOnce(&mut HostStatus));

    fn load<T: DeserializeOwned>(&self, record: &str) -> Result<Option<T>>;
    async fn save(&self, record: &str, content: &impl Serialize) -> Result<()>;
    async fn remove(&self, record: &str) -> Result<()>;
    /// The last revision that this host has kept.
    fn revision(&self) -> Result<Option<RevisionData>>;
    async fn save_revision(&self, revision: &RevisionData) -> Result<()>;

    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>>;
    /// `None` removes the file.
    async fn write(&self, path: &Path, content: Option<&[u8]>) -> Result<()>;
    fn modified(&self, path: &Path) -> Option<SystemTime>;
    /// Notes a file that is about to be written, so that `reset` can put it back.
    async fn claim(&self, path: &Path) -> Result<()>;
    /// A part as it is now, in the form that a revision has it.
    fn part(&self, part: Part) -> Result<Option<Vec<u8>>>;
    fn path_of(&self, part: Part) -> PathBuf;
    /// The file for this part: `content`, with this host's own values filled in.
    fn file_for(&self, part: Part, content: &[u8]) -> Result<Vec<u8>>;

    /// Whether the kubelet calls another server than `revision` would have it call.
    fn has_wrong_server(&self, revision: &RevisionData) -> Result<bool>;
    /// Works out what a revision means for this host. A `Failed` error refuses the revision.
    async fn goal(&self, spec: &RevisionSpec, own: Option<&RevisionData>) -> Result<Goal>;
    /// Has each handler finish any interrupted attempt, and then make the one that `goal` calls for.
    async fn attempt(&self, goal: Option<&Goal>) -> Result<()>;
    /// Runs once every handler has kept its change.
    async fn finish(&self, goal: &Goal) -> Result<()>;
}

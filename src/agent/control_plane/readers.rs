//! The handler for `files/` and the keys: it restarts and proves whatever reads a changed one.
//!
//! That is one attempt for all readers, so the file goes back, with no API, if any of them fails.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use super::Plane;
use super::components::Components;
use super::etcd::{EtcdHandler, MemberBefore};
use super::static_pods::StaticPods;
use crate::agent::follow::Goal;
use crate::agent::follow::attempt::{Handler, Writes};
use crate::config::Component;
use crate::fallback::files::read_by_pod;
use crate::fallback::proof::NotProved;
use crate::revision::parts::Part;
use crate::util::layout::asset;
use crate::util::layout::host::FILES;
use crate::util::{files, yaml};

pub struct Readers<'a>(pub &'a Plane<'a>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Reader {
    /// With whether it was serving.
    Component(Component, bool),
    /// By its manifest.
    StaticPod(PathBuf),
    Etcd(MemberBefore),
}

impl Handler for Readers<'_> {
    type Before = Vec<Reader>;
    const NAME: &'static str = "files";

    /// A component's proof has a time of its own.
    fn min_passing_time(readers: &Self::Before) -> Duration {
        let time = |reader: &Reader| match reader {
            Reader::Component(..) => Duration::ZERO,
            Reader::StaticPod(path) => StaticPods::min_passing_time(&vec![path.clone()]),
            Reader::Etcd(before) => EtcdHandler::min_passing_time(before),
        };
        readers.iter().map(time).max().unwrap_or_default()
    }

    fn reads(part: Part) -> bool {
        matches!(part, Part::File(_))
    }

    async fn complete(&self, goal: &Goal, writes: &mut Writes) -> Result<()> {
        goal.rekey.add_keys(writes)
    }

    async fn stage(&self, goal: &Goal, writes: &Writes) -> Result<Self::Before, NotProved> {
        let host = &self.0.agent.host;
        let components = Components(self.0).affected(goal, writes).await?.into_iter();
        let mut readers: Vec<_> =
            components.map(|(component, serves)| Reader::Component(component, serves)).collect();
        for (name, manifest) in &goal.parts {
            let part = Part::of(name);
            // A pod whose manifest changes too is restarted by its own handler.
            if !matches!(part, Part::Etcd | Part::StaticPod(_))
                || part.read(host)?.as_ref() != Some(manifest)
                || changed_files_of(&yaml::parse(manifest)?, goal, writes).is_empty()
            {
                continue;
            }
            readers.push(match part {
                Part::Etcd => Reader::Etcd(EtcdHandler(self.0).stage(goal, writes).await?),
                _ => Reader::StaticPod(part.path(host)),
            });
        }
        Ok(readers)
    }

    async fn make_way(&self, readers: &Self::Before) -> Result<()> {
        Components(self.0).make_way(&components(readers)).await?;
        for reader in readers {
            if let Reader::Etcd(before) = reader {
                EtcdHandler(self.0).make_way(before).await?;
            }
        }
        Ok(())
    }

    /// The components come last, as their restart needs the API, and so etcd.
    async fn restart(&self, readers: &Self::Before, since: SystemTime) -> Result<()> {
        for reader in readers {
            match reader {
                Reader::Component(..) => {}
                Reader::StaticPod(path) => {
                    self.static_pods().restart_unchanged(path, since).await?
                }
                Reader::Etcd(before) => EtcdHandler(self.0).restart(before, since).await?,
            }
        }
        Components(self.0).restart(&components(readers), since).await
    }

    async fn prove(&self, readers: &Self::Before, since: SystemTime) -> Result<(), NotProved> {
        for reader in readers {
            match reader {
                Reader::Component(..) => {}
                Reader::StaticPod(path) => {
                    self.static_pods().prove(&vec![path.clone()], since).await?
                }
                Reader::Etcd(before) => EtcdHandler(self.0).prove(before, since).await?,
            }
        }
        Components(self.0).prove(&components(readers), since).await
    }
}

impl Readers<'_> {
    fn static_pods(&self) -> StaticPods<'_> {
        StaticPods(&self.0.agent.host)
    }
}

/// The files among `writes` that a static pod reads.
pub fn changed_files_of(pod: &Pod, goal: &Goal, writes: &Writes) -> Vec<PathBuf> {
    let all = files::subtree(&goal.parts, asset::FILES);
    let read = pod.spec.iter().flat_map(|spec| read_by_pod(&all, spec));
    read.map(|file| Path::new(FILES).join(file)).filter(|path| writes.contains_key(path)).collect()
}

fn components(readers: &[Reader]) -> Vec<(Component, bool)> {
    let component = |reader: &Reader| match *reader {
        Reader::Component(component, served) => Some((component, served)),
        _ => None,
    };
    readers.iter().filter_map(component).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_of_format_2_has_only_components() {
        let stored = serde_json::json!([(Component::ApiServer, true)]);
        let readers: Vec<Reader> = serde_json::from_value(stored).unwrap();
        assert_eq!(components(&readers), [(Component::ApiServer, true)]);
    }
}

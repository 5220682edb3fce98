//! The handler for the registries' mirrors, CAs and logins: an image of each that changes must still pull.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::ByteString;
use kube::Client;
use serde::{Deserialize, Serialize};

use super::Goal;
use super::attempt::{Handler, Writes};
use super::unit::{self, CONTAINERD};
use crate::cluster::logins;
use crate::config::images::ImageName;
use crate::config::registries::{Registries, sources};
use crate::fallback::proof::NotProved;
use crate::host::images::{self, HostImages};
use crate::host::kubelet;
use crate::host::registries::{self, RegistryChange};
use crate::revision::parts::Part;
use crate::util::error::describe;
use crate::util::wait::within;

/// The image is here already, so its pull only asks the registry for a manifest.
const PULL_TIMEOUT: Duration = Duration::from_secs(10);

/// With the kubelet's client.
pub struct RegistriesHandler<'a>(pub &'a Client);

#[derive(Serialize, Deserialize)]
pub struct RegistriesBefore {
    wanted: Registries,
    /// The files of containerd's own configuration that change.
    configs: Vec<PathBuf>,
    exits: i32,
    /// One image of each registry that changes, and whether it could be pulled.
    probes: BTreeMap<String, bool>,
}

impl Handler for RegistriesHandler<'_> {
    type Before = RegistriesBefore;
    const NAME: &'static str = "the registries";

    fn min_passing_time(_: &Self::Before) -> Duration {
        Duration::ZERO
    }

    fn reads(_: Part) -> bool {
        false
    }

    async fn complete(&self, goal: &Goal, writes: &mut Writes) -> Result<()> {
        let wanted = &goal.revision.registries;
        if registries::current()? != *wanted {
            let logins = logins::of(&goal.revision, self.0).await?;
            let change = RegistryChange::to(wanted, &logins, &kubelet::runtime_socket()).await?;
            writes.extend(
                change.writes.into_iter().map(|(path, content)| (path, content.map(ByteString))),
            );
        }
        Ok(())
    }

    async fn stage(&self, goal: &Goal, writes: &Writes) -> Result<RegistriesBefore, NotProved> {
        let (current, wanted) = (&registries::current()?, &goal.revision.registries);
        let is_changed = |name: &str| current.get(name) != wanted.get(name);
        let is_affected = |name: &str| {
            wanted.contains_key(name)
                && (is_changed(name)
                    || sources(name, wanted)
                        .into_iter()
                        .flatten()
                        .any(|it| is_changed(&it.registry)))
        };
        let images = &HostImages::of_kubelet().await?;
        let mut by_registry = BTreeMap::new();
        let mut stored = images.list().await?;
        stored.retain(|image| !image.name.starts_with("sha256:"));
        // The last one stays, and of all images pause is the surest to be in a mirror.
        stored.sort_by_key(|image| image.name.contains("/pause:"));
        for image in stored {
            // By its digest, so that a tag that has moved changes nothing here.
            let name = ImageName {
                suffix: format!("@{}", image.digest()),
                ..ImageName::parse(&image.name)
            };
            by_registry.extend(
                is_affected(&name.registry).then(|| (name.registry.clone(), name.to_string())),
            );
        }
        let probe = async |image: String| {
            let works = within(PULL_TIMEOUT, images.pull(&image)).await.is_ok();
            (image, works)
        };
        Ok(RegistriesBefore {
            probes: join_all(by_registry.into_values().map(probe)).await.into_iter().collect(),
            configs: registries::configs(writes.keys()),
            exits: CONTAINERD.exits().await?,
            wanted: wanted.clone(),
        })
    }

    async fn make_way(&self, before: &RegistriesBefore) -> Result<()> {
        registries::make_private(&before.configs)
    }

    async fn restart(&self, before: &RegistriesBefore, since: SystemTime) -> Result<()> {
        if before.configs.is_empty() { Ok(()) } else { CONTAINERD.restart_if_older(since).await }
    }

    async fn prove(&self, before: &RegistriesBefore, since: SystemTime) -> Result<(), NotProved> {
        if !before.configs.is_empty() {
            unit::prove_runtime(before.exits, since).await?;
        }
        // On the way back nothing is pulled: the registry may have stopped taking the old password.
        if registries::current()? != before.wanted {
            return Ok(());
        }
        let images = &HostImages::of_kubelet().await?;
        let probe = async |(image, did_work): (&String, &bool)| match within(
            PULL_TIMEOUT,
            images.pull(image),
        )
        .await
        {
            Err(error) if *did_work || images::is_refusal(&error) => {
                Err(NotProved::Failed(describe(&error)))
            }
            _ => Ok(()),
        };
        join_all(before.probes.iter().map(probe)).await.into_iter().collect()
    }
}

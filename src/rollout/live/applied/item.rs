//! The assets as a list of items: objects, releases, and the parts of the hosts' settings.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;

use crate::assets::Assets;
use crate::assets::charts::{self, Release};
use crate::k8s::manifest::{Manifest, secret};
use crate::k8s::mask::Mask;
use crate::revision::RevisionData;
use crate::rollout::live::is_token;
use crate::util::layout::asset;
use crate::util::text::sha256;
use crate::util::yaml;

pub const CERTIFICATES: &str = "the hosts' certificates and endpoint";

/// By the subject that `diff` gives each.
pub type Items<'a> = BTreeMap<String, Item<'a>>;

pub enum Item<'a> {
    Object(&'a Manifest),
    /// `source` is its place in the assets.
    Text {
        source: String,
        content: Vec<u8>,
    },
    /// Its values are never shown, as only its chart knows which are secret.
    Release {
        source: String,
        version: String,
        values: Value,
    },
}

/// `revision` is the one that the assets make.
pub fn all_of<'a>(assets: &'a Assets, revision: &RevisionData) -> Result<Items<'a>> {
    let own = assets.manifests.iter().filter(|manifest| !is_token(manifest));
    let objects = own.chain(assets.releases.iter().flat_map(Release::without_hooks));
    let mut items = of_hosts(revision)?;
    for host in &assets.hosts {
        let content = yaml::to_string(host)?.into();
        items.insert(host_subject(&host.ssh), Item::Text { source: asset::HOSTS.into(), content });
    }
    items.extend(objects.map(|manifest| (manifest.subject(), Item::Object(manifest))));
    items.extend(assets.releases.iter().map(|release| {
        (
            release_subject(release.namespace(), &release.name),
            Item::of_release(&release.name, release.inputs()),
        )
    }));
    Ok(items)
}

pub fn of_hosts(revision: &RevisionData) -> Result<Items<'static>> {
    let part =
        |(source, content): (String, _)| (part_subject(&source), Item::Text { source, content });
    let summary =
        Item::Text { source: asset::SETTINGS.into(), content: revision.summary()?.into() };
    let mut items: Items =
        revision.parts()?.into_iter().map(part).chain([(CERTIFICATES.into(), summary)]).collect();
    for (subject, (source, text)) in of_lists(revision)? {
        items.insert(subject, Item::Text { source: source.into(), content: text.into() });
    }
    Ok(items)
}

/// Each pool and each registry, by its subject: its file in the assets, and its text.
pub fn of_lists(revision: &RevisionData) -> Result<BTreeMap<String, (&'static str, String)>> {
    let pools = revision.pools.iter().map(|(name, pool)| {
        Ok((format!("pool {name}"), (asset::POOLS, yaml::to_string(&pool.setting)?)))
    });
    let registries = revision.registries.iter().map(|(name, it)| {
        Ok((format!("registry {name}"), (asset::REGISTRIES, yaml::to_string(it)?)))
    });
    pools.chain(registries).collect()
}

pub fn host_subject(ssh: &str) -> String {
    format!("host {ssh}")
}

pub fn part_subject(name: &str) -> String {
    format!("the hosts' {name}")
}

pub fn release_subject(namespace: &str, name: &str) -> String {
    format!("release {namespace}/{name}")
}

impl Item<'_> {
    pub fn of_release(name: &str, (version, mut values): (String, Value)) -> Self {
        values.sort_all_objects();
        Self::Release { source: format!("charts/{name}"), version, values }
    }

    pub fn source(&self) -> &str {
        match self {
            Self::Object(manifest) => &manifest.file,
            Self::Text { source, .. } | Self::Release { source, .. } => source,
        }
    }

    /// The name of the release that it is a part of.
    pub fn release(&self) -> Option<&str> {
        self.source().strip_prefix(charts::FOLDER)?.split('/').nth(1)
    }

    /// This must not be stored where a reader could use it to guess a secret.
    pub fn checksum(&self) -> String {
        match self {
            Self::Object(manifest) => manifest.checksum(),
            Self::Text { content, .. } => sha256(content),
            Self::Release { version, values, .. } => sha256(format!("{version} {values}")),
        }
    }

    /// The item with its secrets hidden. `None` if it may not be shown at all.
    pub fn shown(&self) -> Option<String> {
        match self {
            Self::Object(manifest) => {
                let mut object = secret::as_sent(manifest);
                object.sort_all_objects();
                Mask::alone(self.source(), yaml::to_string(&object).ok()?.as_bytes())
            }
            Self::Text { source, content } => Mask::alone(source, content),
            Self::Release { version, .. } => Some(format!("chart version: {version}\n")),
        }
    }
}

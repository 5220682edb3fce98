//! What the assets say of all that hosts download: programs, images, and the registries of those.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Assets;
use super::charts::Release;
use crate::config::images::ImageName;
use crate::config::programs::Supply;
use crate::config::registries::{self, Logins, Registries};
use crate::config::{Component, mirror, releases, split_image};
use crate::util::error::refuse;
use crate::util::files::{self, PRIVATE, Tree};
use crate::util::layout::asset;
use crate::util::yaml;

#[derive(Default)]
pub struct AssetDownloads {
    pub supply: Supply,
    pub registries: Registries,
    pub logins: Option<Logins>,
}

impl AssetDownloads {
    pub fn read(tree: &Tree) -> Result<Self> {
        fn parse<T: DeserializeOwned + Default>(tree: &Tree, path: &'static str) -> Result<T> {
            tree.get(path).map_or(Ok(T::default()), |bytes| yaml::parse(bytes).context(path))
        }
        let (supply, registries): (Supply, Registries) =
            (parse(tree, asset::PROGRAMS)?, parse(tree, asset::REGISTRIES)?);
        supply.check().context(asset::PROGRAMS)?;
        registries
            .keys()
            .try_for_each(|name| registries::check(name, &registries))
            .context(asset::REGISTRIES)?;
        let logins =
            tree.get(asset::LOGINS).and_then(|bytes| serde_json::from_slice::<Logins>(bytes).ok());
        if !logins.clone().unwrap_or_default().are_of(&registries) {
            refuse!("{} does not hold the logins that {} was rendered with", asset::LOGINS, asset::REGISTRIES; "run `bootkube render` again");
        }
        Ok(Self {
            supply,
            logins: logins.filter(|_| registries::logins_id(&registries).is_some()),
            registries,
        })
    }
}

/// A path of this machine is kept apart, so that the assets are the same on every machine.
pub fn save_local_mirror(mirror: Option<&String>, dir: &Path) -> Result<()> {
    let file = dir.join(asset::LOCAL_MIRROR);
    match mirror.filter(|place| mirror::is_path(place)) {
        Some(path) => files::write(file, path, PRIVATE).map(drop),
        None => files::remove(file),
    }
}

pub fn local_mirror(dir: &Path) -> Option<String> {
    String::from_utf8(files::read(dir.join(asset::LOCAL_MIRROR)).ok()?).ok()
}

impl Assets {
    /// Every image that the assets name, as they spell it, and the one that each pod starts with.
    pub fn images(&self) -> BTreeSet<String> {
        let of_charts = self.releases.iter().flat_map(Release::manifests);
        let mut images = BTreeSet::from([releases::pause_image(self.registry().as_deref())]);
        for manifest in self.manifests.iter().chain(&self.static_pods).chain(of_charts) {
            collect(&manifest.object, &mut images);
        }
        images
    }

    /// The images that an air-gap file must have. The hosts may still reach a registry that the config
    /// lists, but the control plane does not rest on that.
    pub fn offline_images(&self) -> BTreeSet<String> {
        let own = ImageName::parse(&releases::pause_image(self.registry().as_deref())).registry;
        let is_served = |image: &ImageName| {
            image.registry != own && self.downloads.registries.contains_key(&image.registry)
        };
        let names = self.images().into_iter().map(|image| ImageName::parse(&image));
        names.filter(|image| !is_served(image)).map(|image| image.to_string()).collect()
    }

    /// The registry that the three components' images come from, if they share one.
    fn registry(&self) -> Option<String> {
        let registry = |component| {
            let image =
                self.daemon_set(component).ok()?.text("/spec/template/spec/containers/0/image")?;
            Some(split_image(image).0.rsplit_once('/')?.0)
        };
        let [first, rest @ ..] = Component::ALL.map(registry);
        first.filter(|_| rest.iter().all(|other| *other == first)).map(String::from)
    }
}

/// Looks at every depth, since custom resources hold pod specs wherever they like.
fn collect(value: &Value, images: &mut BTreeSet<String>) {
    let places =
        [("containers", "/image"), ("initContainers", "/image"), ("volumes", "/image/reference")];
    for (list, pointer) in places {
        let items = value[list].as_array().into_iter().flatten();
        let named = items.filter_map(|item| item.pointer(pointer)?.as_str());
        images.extend(named.filter(|image| !image.is_empty()).map(String::from));
    }
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect(item, images)),
        Value::Object(fields) => fields.values().for_each(|field| collect(field, images)),
        _ => {}
    }
}

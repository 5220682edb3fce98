//! One spec for each component. A host is seeded with these until it has kept its own.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use super::{History, Spec, copy};
use crate::assets::Assets;
use crate::config::{Component, KUBE_SYSTEM, Version, split_image};
use crate::host::store::Store;

#[derive(Clone, Serialize, Deserialize)]
pub struct Specs(pub BTreeMap<Component, Spec>);

impl Specs {
    pub fn from_assets(assets: &Assets) -> Result<Self> {
        Self::of(|component| {
            let spec = Spec::from_assets(assets, component)?;
            let file = &assets.daemon_set(component)?.file;
            copy::derive(component, &spec, None)
                .with_context(|| format!("no temporary copy can be made of {file}"))?;
            Ok(spec)
        })
    }

    /// The specs of the DaemonSets, as they are now.
    pub async fn from_cluster(admin: &Client) -> Result<Self> {
        let mut specs = BTreeMap::new();
        for component in Component::ALL {
            let daemon_sets = Api::<DaemonSet>::namespaced(admin.clone(), KUBE_SYSTEM);
            let pod =
                daemon_sets.get(component.name()).await?.spec.and_then(|set| set.template.spec);
            let mut spec = Spec::new(pod.context("a DaemonSet has a pod template")?);
            spec.fetch_references(admin).await?;
            specs.insert(component, spec);
        }
        Ok(Self(specs))
    }

    /// The specs from which this host would make its copies.
    pub fn load(store: &Store) -> Result<Self> {
        Self::of(|component| {
            let current = History { store, component }.current()?;
            current.with_context(|| format!("this host has no spec of {component}"))
        })
    }

    pub fn seed(&self, store: &Store) -> Result<()> {
        self.0.iter().try_for_each(|(&component, spec)| History { store, component }.seed(spec))
    }

    pub fn version(&self) -> Result<Version> {
        let version =
            self.0.get(&Component::ApiServer).and_then(|spec| spec.version(Component::ApiServer));
        version.context("the API server's image names no version")
    }

    /// The registry that all the images come from, if they share one.
    pub fn registry(&self) -> Option<String> {
        let mut registries = self.0.iter().map(|(&component, spec)| {
            Some(split_image(spec.image(component)?).0.rsplit_once('/')?.0)
        });
        let first = registries.next()?;
        first.filter(|_| registries.all(|other| other == first)).map(String::from)
    }

    fn of(spec: impl Fn(Component) -> Result<Spec>) -> Result<Self> {
        let specs = Component::ALL.into_iter().map(|component| Ok((component, spec(component)?)));
        specs.collect::<Result<_>>().map(Self)
    }
}

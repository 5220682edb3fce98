//! What a temporary copy is made from: a pod, and the Secrets, ConfigMaps and files that it uses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, PodSpec, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use super::files::Files;
use super::uses::Source;
use crate::assets::Assets;
use crate::config::{Component, KUBE_SYSTEM, Version};
use crate::k8s::pod::main_container;

pub type Data = BTreeMap<String, ByteString>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub pod: PodSpec,
    pub secrets: BTreeMap<String, Data>,
    pub config_maps: BTreeMap<String, Data>,
    #[serde(default, skip_serializing_if = "Files::is_empty")]
    pub files: Files,
    /// The DaemonSet's hash of this spec, once it has run on this host.
    pub revision: Option<String>,
}

impl Spec {
    /// Leaves out what differs between the pods of one DaemonSet.
    pub fn new(mut pod: PodSpec) -> Self {
        let is_injected = |name: &str| name.starts_with("kube-api-access-");
        (pod.node_name, pod.affinity, pod.ephemeral_containers) = (None, None, None);
        if let Some(volumes) = &mut pod.volumes {
            volumes.retain(|volume| !is_injected(&volume.name));
        }
        for container in pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten()) {
            if let Some(mounts) = &mut container.volume_mounts {
                mounts.retain(|mount| !is_injected(&mount.name));
            }
        }
        Self { pod, ..Self::default() }
    }

    pub(super) fn from_assets(assets: &Assets, component: Component) -> Result<Self> {
        let mut spec = Self::new(assets.daemon_set(component)?.typed("/spec/template/spec")?);
        for (source, name) in spec.references() {
            let kind = format!("{source:?}");
            let found = assets.manifests.iter().find(|each| each.is(&kind, KUBE_SYSTEM, &name));
            let Some(manifest) = found else { continue };
            match source {
                Source::Secret => spec.add_secret(name, manifest.typed("")?),
                Source::ConfigMap => spec.add_config_map(name, manifest.typed("")?),
            };
        }
        Ok(spec)
    }

    /// Fetches what the pod uses, and returns those objects' metadata.
    pub async fn fetch_references(&mut self, client: &Client) -> Result<Vec<ObjectMeta>> {
        let mut fetched = Vec::new();
        for (source, name) in self.references() {
            fetched.extend(match source {
                Source::Secret => {
                    let found = Api::namespaced(client.clone(), KUBE_SYSTEM).get_opt(&name).await?;
                    found.map(|secret| self.add_secret(name, secret))
                }
                Source::ConfigMap => {
                    let found = Api::namespaced(client.clone(), KUBE_SYSTEM).get_opt(&name).await?;
                    found.map(|config_map| self.add_config_map(name, config_map))
                }
            });
        }
        Ok(fetched)
    }

    pub fn data(&self, source: Source, name: &str) -> Option<&Data> {
        match source {
            Source::Secret => self.secrets.get(name),
            Source::ConfigMap => self.config_maps.get(name),
        }
    }

    pub fn version(&self, component: Component) -> Option<Version> {
        Version::of_image(self.image(component)?)
    }

    pub fn image(&self, component: Component) -> Option<&str> {
        main_container(&self.pod, component.name())?.image.as_deref()
    }

    /// Whether the proof of `kept` holds for this one too.
    pub fn is_known_as(&self, kept: &Self) -> bool {
        let read = |spec: &Self| {
            let files = spec.files.clone().into_iter();
            files.filter(|(_, content)| content.is_some()).collect::<Files>()
        };
        self.revision == kept.revision && read(self) == read(kept)
    }

    /// Whether the two specs differ only in their revision, as after a `rollout restart`.
    pub fn is_alike(&self, other: &Self) -> bool {
        *self == Self { revision: self.revision.clone(), ..other.clone() }
    }

    fn add_secret(&mut self, name: String, secret: Secret) -> ObjectMeta {
        self.secrets.insert(name, merge(secret.data, secret.string_data));
        secret.metadata
    }

    fn add_config_map(&mut self, name: String, config_map: ConfigMap) -> ObjectMeta {
        self.config_maps.insert(name, merge(config_map.binary_data, config_map.data));
        config_map.metadata
    }

    /// The kind and the name of each Secret and ConfigMap that the pod uses.
    pub fn inputs(&self) -> Vec<(String, String)> {
        self.references().into_iter().map(|(source, name)| (format!("{source:?}"), name)).collect()
    }

    fn references(&self) -> BTreeSet<(Source, String)> {
        let volumes = self.pod.volumes.iter().flatten().flat_map(super::uses::projections);
        let containers =
            self.pod.containers.iter().chain(self.pod.init_containers.iter().flatten());
        volumes
            .chain(containers.flat_map(super::uses::variables))
            .map(|used| (used.source, used.name))
            .collect()
    }
}

fn merge(binary: Option<Data>, text: Option<BTreeMap<String, String>>) -> Data {
    let text = text.into_iter().flatten().map(|(key, value)| (key, ByteString(value.into())));
    binary.into_iter().flatten().chain(text).collect()
}

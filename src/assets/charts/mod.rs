//! Helm releases: rendered and upgraded by the real `helm`, and installed as it would.

pub mod alter;
mod apis;
mod archive;
pub mod helm;
mod hook;
mod order;
mod overrides;
pub mod record;
mod render;
mod values;

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::hook::{Hook, HookState, POST_UPGRADE, PRE_UPGRADE};
pub use self::order::{InstallOrder, InstallStage, InstallStep};
pub use self::render::render;
use super::Assets;
use crate::k8s::manifest::Manifest;
use crate::util::error::{Hint, refuse};
use crate::util::files::Tree;
use crate::util::text::sha256;

pub const FOLDER: &str = "charts";
const ORIGIN: &str = "release.json";
/// The chart itself, which only an upgrade needs.
pub const ARCHIVE: &str = "chart.tgz";
const CRDS: &str = "crds.yaml";
const OBJECTS: &str = "objects.yaml";
const HOOKS: &str = "hooks.yaml";

/// One folder of `charts/`.
#[derive(Default)]
pub struct Release {
    pub name: String,
    origin: ChartOrigin,
    /// From the chart's `crds/`. Helm does not own these, and so never deletes them.
    pub crds: Vec<Manifest>,
    pub objects: Vec<Manifest>,
    pub hooks: Vec<Manifest>,
    archive: Option<Vec<u8>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ReleaseName {
    pub namespace: String,
    pub name: String,
}

/// What Helm was given and what it gave back, before any override or patch.
#[derive(Default, Serialize, Deserialize)]
struct ChartOrigin {
    /// The release's place in the config file.
    order: usize,
    namespace: String,
    /// A hash of the inputs and the output together, so that new inputs or a hand edit invalidate it.
    digest: String,
    values: Value,
    output: String,
    chart: Value,
}

impl Release {
    /// The releases of an asset directory, in the order of the config file.
    pub fn all(tree: &Tree) -> Result<Vec<Self>> {
        let names = tree.keys().filter_map(|path| name_in(path));
        let mut releases = names.map(|name| Self::parse(tree, name)).collect::<Result<Vec<_>>>()?;
        releases.sort_by_key(|release| release.origin.order);
        Ok(releases)
    }

    fn parse(tree: &Tree, name: &str) -> Result<Self> {
        let origin = ChartOrigin::read(tree, name)?;
        let read = |file| {
            let path = path(name, file);
            let bytes = tree.get(&path).with_context(|| format!("the assets have no {path}"));
            let mut manifests = Manifest::parse(&path, bytes.hint("run `bootkube render` again")?)?;
            manifests.iter_mut().for_each(|manifest| manifest.default_namespace(&origin.namespace));
            anyhow::Ok(manifests)
        };
        let crds = read(CRDS)?;
        let objects = read(OBJECTS)?;
        let hooks = read(HOOKS)?;
        let archive = tree.get(&path(name, ARCHIVE)).cloned();
        Ok(Self { name: name.to_owned(), origin, crds, objects, hooks, archive })
    }

    pub fn namespace(&self) -> &str {
        &self.origin.namespace
    }

    pub fn full_name(&self) -> ReleaseName {
        ReleaseName { namespace: self.namespace().into(), name: self.name.clone() }
    }

    /// The chart's version, and its values.
    pub fn inputs(&self) -> (String, Value) {
        record::inputs_of(
            &json!({"chart": {"metadata": self.origin.chart["metadata"]}, "config": self.origin.values}),
        )
    }

    pub fn namespace_object(&self) -> Manifest {
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace()}});
        Manifest { file: path(&self.name, ORIGIN), object }
    }

    pub fn manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.without_hooks().chain(&self.hooks)
    }

    pub fn without_hooks(&self) -> impl Iterator<Item = &Manifest> {
        self.crds.iter().chain(&self.objects)
    }

    /// A hash of everything that an upgrade would apply.
    pub fn digest(&self) -> String {
        let objects: Vec<_> = self.manifests().map(|manifest| &manifest.object).collect();
        sha256(json!([self.origin.digest, objects]).to_string())
    }

    pub fn archive(&self) -> Result<&[u8]> {
        let lacking = || format!("the assets have no {}", path(&self.name, ARCHIVE));
        self.archive.as_deref().with_context(lacking).hint("run `bootkube render` again")
    }

    /// Parses Helm's output. Objects that name no namespace get this release's.
    pub fn read(&self, text: &str) -> Result<Vec<Manifest>> {
        alter::read(text, self.namespace())
    }

    /// Refuses a release whose record would not fit in a Secret.
    pub fn check_size(&self) -> Result<()> {
        record::secret(self, std::time::SystemTime::now()).map(drop)
    }
}

impl ChartOrigin {
    fn read(tree: &Tree, release: &str) -> Result<Self> {
        let path = path(release, ORIGIN);
        // serde's message could quote a secret value.
        let origin = tree.get(&path).and_then(|bytes| serde_json::from_slice(bytes).ok());
        origin.with_context(|| format!("{path} is damaged")).hint("run `bootkube render --force`")
    }
}

/// Whether a second render builds on this file of `charts/`.
pub fn is_origin(relative: &str) -> bool {
    name_in(&format!("{FOLDER}/{relative}")).is_some()
}

/// Whether these objects of a release may be the pod network: the assets have none of ours, and one of
/// them installs a CNI plugin, or is an operator that runs before there is a network.
pub fn is_network(objects: &[Manifest], assets: &Assets) -> bool {
    let brings_network = |manifest: &Manifest| {
        let Some(pod) = manifest.pod_spec() else { return false };
        let mut volumes = pod["volumes"].as_array().into_iter().flatten();
        let is_of_cni = |volume: &Value| {
            volume["hostPath"]["path"].as_str().is_some_and(|it| it.contains("/cni"))
        };
        volumes.any(is_of_cni) || (manifest.kind() == "Deployment" && pod["hostNetwork"] == true)
    };
    !assets.facts.network().cni_plugins && objects.iter().any(brings_network)
}

/// Refuses an object that two owners claim: uninstalling one would take it from the other.
pub fn check_owners(releases: &[Release], manifests: &[Manifest]) -> Result<()> {
    let mut owners: HashMap<_, _> =
        manifests.iter().map(|object| (object.identity(), object)).collect();
    for object in releases.iter().flat_map(|release| &release.objects) {
        if let Some(first) =
            owners.insert(object.identity(), object).filter(|first| first.file != object.file)
        {
            refuse!(
                "{first} is also in {}, and an object has one owner", object.file;
                "rename it or turn it off in the chart's values; a network chart needs `network-provider: none`"
            );
        }
    }
    Ok(())
}

fn path(release: &str, file: &str) -> String {
    format!("{FOLDER}/{release}/{file}")
}

fn name_in(path: &str) -> Option<&str> {
    match path.split('/').collect::<Vec<_>>()[..] {
        [FOLDER, name, ORIGIN] => Some(name),
        _ => None,
    }
}

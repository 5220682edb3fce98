//! An asset directory, read back. The files are the only truth, hand edits included.

pub mod charts;
mod check;
mod checkout;
pub mod downloads;
pub mod etcd_flags;
mod facts;
mod kubelet;
mod launch;
pub mod pools;
pub mod render;
pub mod secrets_dir;
mod write;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use self::charts::Release;
pub use self::checkout::Checkout;
use self::downloads::AssetDownloads;
pub use self::facts::{Facts, NetworkNeeds};
pub use self::kubelet::{KubeletConfig, KubeletFiles};
pub use self::launch::Launch;
use self::pools::Pools;
pub use self::write::{Rewrite, archive, mode, update};
use crate::config::hosts::ListedHost;
use crate::config::{Component, KUBE_SYSTEM, Name};
use crate::k8s::kubeconfig::{self, Summary};
use crate::k8s::manifest::Manifest;
use crate::pki::{self, Policy, Renew};
use crate::util::error::{Problems, problem, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::{format, text, yaml};

pub struct Assets {
    pub manifests: Vec<Manifest>,
    pub static_pods: Vec<Manifest>,
    pub releases: Vec<Release>,
    pub tls: Tree,
    /// Copied to every control-plane host.
    pub files: Tree,
    pub kubelet: KubeletFiles,
    pub downloads: AssetDownloads,
    pub pools: Pools,
    /// Empty if the config has no `hosts`.
    pub hosts: Vec<ListedHost>,
    pub facts: Facts,
    /// The text of `defaults.yaml`, which older assets lack.
    pub defaults: Option<String>,
    /// Things that may work, but are likely mistakes.
    pub warnings: Vec<String>,
}

impl Assets {
    pub fn read(dir: &Path) -> Result<Self> {
        Self::parse(&read_files(dir)?)
    }

    /// Parses the files, and refuses them if they contradict each other.
    pub fn parse(tree: &Tree) -> Result<Self> {
        let mut problems = Problems::default();
        let mut objects_in = |folder: &str| -> Vec<Manifest> {
            let files = tree.iter().filter(|(path, _)| is_manifest_in(folder, path));
            files
                .filter_map(|(path, bytes)| problems.check(Manifest::parse(path, bytes)))
                .flatten()
                .collect()
        };
        let mut manifests = objects_in(asset::MANIFESTS);
        manifests.iter_mut().for_each(Manifest::drop_servers_fields);
        let static_pods = objects_in(asset::STATIC_MANIFESTS);
        problems.finish()?;

        let text =
            |path| anyhow::Ok(text::decode(required(tree, path)?).context(path)?.into_owned());
        let kubelet = KubeletFiles::new(text(asset::KUBELET_CONFIG)?, text(asset::KUBELET_UNIT)?);
        let kubelet = kubelet.context(asset::KUBELET_CONFIG)?;
        let join = kubeconfig::summarise(required(tree, asset::JOIN_KUBECONFIG)?)
            .context(asset::JOIN_KUBECONFIG)?;
        let pools = pools::read(tree, &kubelet)?;
        let mut assets = Self {
            hosts: pools::read_hosts(tree, &pools)?,
            pools,
            downloads: AssetDownloads::read(tree)?,
            facts: Facts::gather(&manifests, &static_pods, join.endpoint)?,
            releases: Release::all(tree)?,
            tls: files::subtree(tree, asset::TLS),
            files: files::subtree(tree, asset::FILES),
            manifests,
            static_pods,
            kubelet,
            defaults: text(asset::DEFAULTS).ok(),
            warnings: Vec::new(),
        };
        assets.warnings = check::all(&assets)?;
        charts::check_owners(&assets.releases, &assets.manifests)?;
        Ok(assets)
    }

    pub fn daemon_set(&self, component: Component) -> Result<&Manifest> {
        daemon_set(&self.manifests, component)
    }

    /// `None` if etcd is external.
    pub fn etcd(&self) -> Result<Option<Pod>> {
        etcd(&self.static_pods).map(|manifest| manifest.typed("")).transpose()
    }

    /// Whether the manifests or a release have this object.
    pub fn has(&self, object: &Manifest) -> bool {
        let of_charts = self.releases.iter().flat_map(Release::without_hooks);
        self.manifests.iter().chain(of_charts).any(|own| own.identity() == object.identity())
    }

    pub fn install_order(&self) -> charts::InstallOrder<'_> {
        // Only our own networks set `cni_plugins`.
        charts::InstallOrder::new(&self.releases, self.facts.network().cni_plugins)
    }

    /// The policy of the rendered certificates, plus the names that the manifests now need.
    pub fn pki_policy(&self) -> Result<Policy> {
        let mut policy = Policy::of(&self.tls)?;
        let facts = &self.facts;
        policy.subjects.add_services(
            &self.kubelet.parsed.cluster_domain,
            facts.services.api(),
            facts.etcd_address,
        );
        policy.subjects.api.insert(facts.endpoint.host.clone());
        policy.subjects.api.extend(facts.virtual_address.map(Name::Ip));
        Ok(policy)
    }
}

/// Every file of an asset directory that means something to bootkube.
pub fn read_files(dir: &Path) -> Result<Tree> {
    if !dir.join(asset::MANIFESTS).is_dir() {
        refuse!(
            "{} is not an asset directory: it has no {}/", dir.display(), asset::MANIFESTS;
            "run `bootkube render` first, or give the directory with --asset-dir"
        );
    }
    let tree = files::read_tree(dir, |path| match path.split_once('/') {
        Some((asset::MANIFESTS | asset::STATIC_MANIFESTS, _)) => Manifest::is_manifest(path),
        Some((folder, _)) => {
            [asset::TLS, asset::FILES, "auth", "kubelet", charts::FOLDER].contains(&folder)
        }
        None => [asset::SETTINGS, asset::DEFAULTS].contains(&path) || asset::LISTS.contains(&path),
    })?;
    check_format(&tree)?;
    Ok(tree)
}

/// The files that a second render builds on.
pub fn read_secrets(dir: &Path) -> Result<Tree> {
    if dir.exists() && !dir.is_dir() {
        refuse!("--asset-dir {} is not a directory", dir.display(); "choose another path");
    }
    let mut tree: Tree =
        files::nested(asset::TLS, files::read_tree(dir.join(asset::TLS), |_| true)?).collect();
    let origins = files::read_tree(dir.join(charts::FOLDER), charts::is_origin)?;
    tree.extend(files::nested(charts::FOLDER, origins));
    for path in [
        asset::JOIN_KUBECONFIG,
        asset::POOL_TOKENS,
        asset::LOGINS,
        asset::SETTINGS,
        asset::DEFAULTS,
    ] {
        tree.extend(files::read_if_present(dir.join(path))?.map(|bytes| (path.to_owned(), bytes)));
    }
    check_format(&tree)?;
    Ok(tree)
}

/// Reissues the certificates of an asset directory by `policy`, with the kubeconfig that holds one.
pub fn renew(
    dir: &Path,
    policy: &Policy,
    renew: Renew,
    now: SystemTime,
) -> Result<Vec<&'static str>> {
    let present = read_secrets(dir)?;
    if has_secrets_dir(&present) {
        refuse!(
            "{} has its certificates from a `secrets-dir`, so the next render would undo this", dir.display();
            "give that folder as --asset-dir, and then render again"
        );
    }
    let mut tls = files::subtree(&present, asset::TLS);
    let issued = policy.issue(&mut tls, renew, now)?;
    if issued.is_empty() {
        return Ok(issued);
    }
    let mut changed = Tree::new();
    if issued.contains(&pki::table::ADMIN) {
        let join = kubeconfig::summarise(required(&present, asset::JOIN_KUBECONFIG)?)?;
        changed.insert(
            asset::ADMIN_KUBECONFIG.into(),
            kubeconfig::admin(&join.cluster, &join.endpoint, &tls)?.into(),
        );
    }
    changed.extend(
        files::nested(asset::TLS, tls).filter(|(path, bytes)| present.get(path) != Some(bytes)),
    );
    update(dir, changed)?;
    Ok(issued)
}

/// Writes the hosts' shared keys to each of `dirs`, all with the same certificates and kubeconfigs.
pub fn adopt_keys(dirs: &[&PathBuf], shared: &Tree, now: SystemTime) -> Result<()> {
    let Some(first) = dirs.first() else { return Ok(()) };
    let present = read_secrets(first)?;
    let tls = files::subtree(&present, asset::TLS);
    let tls = Policy::of(&tls)?.adopt(&tls, shared, now)?;
    let Summary { cluster, endpoint, token } =
        kubeconfig::summarise(required(&present, asset::JOIN_KUBECONFIG)?)?;
    let token = token.with_context(|| format!("{} holds no token", asset::JOIN_KUBECONFIG))?;
    let trust = pki::trust(&tls, pki::table::CA)?;
    let mut wanted = Tree::from([
        (asset::ADMIN_KUBECONFIG.into(), kubeconfig::admin(&cluster, &endpoint, &tls)?.into()),
        (
            asset::JOIN_KUBECONFIG.into(),
            kubeconfig::join(&cluster, &endpoint, trust.as_bytes(), &token)?.into(),
        ),
    ]);
    wanted.extend(files::nested(asset::TLS, tls));
    for dir in dirs {
        let found = files::nested(asset::TLS, files::subtree(&read_secrets(dir)?, asset::TLS));
        let gone: Vec<_> =
            found.map(|(path, _)| path).filter(|path| !wanted.contains_key(path)).collect();
        write::update_and_remove(dir, wanted.clone(), &gone)?;
    }
    Ok(())
}

pub fn has_secrets_dir(tree: &Tree) -> bool {
    settings(tree).is_some_and(|saved| render::saved::is_partial(&saved))
}

fn check_format(tree: &Tree) -> Result<()> {
    format::check("the asset directory", settings(tree).and_then(|saved| saved["format"].as_u64()))
}

fn settings(tree: &Tree) -> Option<Value> {
    yaml::parse(tree.get(asset::SETTINGS)?).ok()
}

fn is_manifest_in(folder: &str, path: &str) -> bool {
    path.split_once('/').is_some_and(|(first, _)| first == folder) && Manifest::is_manifest(path)
}

fn required<'a>(tree: &'a Tree, path: &str) -> Result<&'a [u8]> {
    let bytes = tree.get(path).map(Vec::as_slice);
    bytes.ok_or_else(
        || problem!("the assets have no {path}"; "put it back, or run `bootkube render` again"),
    )
}

fn find<'a>(manifests: &'a [Manifest], kind: &str, name: &str) -> Option<&'a Manifest> {
    manifests.iter().find(|manifest| manifest.is(kind, KUBE_SYSTEM, name))
}

pub fn is_etcd(static_pod: &Manifest) -> bool {
    static_pod.is("Pod", KUBE_SYSTEM, "etcd")
}

fn etcd(static_pods: &[Manifest]) -> Option<&Manifest> {
    static_pods.iter().find(|pod| is_etcd(pod))
}

fn daemon_set(manifests: &[Manifest], component: Component) -> Result<&Manifest> {
    find(manifests, "DaemonSet", component.name()).ok_or_else(|| {
        problem!(
            "{}/ has no DaemonSet {component} in {KUBE_SYSTEM}", asset::MANIFESTS;
            "put {component}.yaml back, or run `bootkube render` again"
        )
    })
}

//! The assets that one host needs, as a small archive that is the same for the same assets.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::{gzip, without_comments, worker};
use crate::assets::{self, Assets, charts};
use crate::fallback::Specs;
use crate::pki::Policy;
use crate::pki::table::{API_SERVER, CA, ETCD_SERVER};
use crate::revision::Private;
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::yaml;

pub struct Bundle(Vec<u8>);

impl Bundle {
    /// `assets` are those that `tree` parses to.
    pub fn for_control_plane(mut tree: Tree, assets: &Assets) -> Result<Self> {
        // Find what would stop `start` here, not on a host that nobody watches.
        Specs::from_assets(assets)?;
        Private::from_assets(assets)?.current_tls()?;

        let policy = assets.pki_policy()?;
        tree.retain(|path, _| is_needed(path, &policy));
        for (path, bytes) in &mut tree {
            let is_manifest = [asset::MANIFESTS, asset::STATIC_MANIFESTS].contains(&folder(path));
            if let Some(shorter) =
                (is_manifest || path == asset::DEFAULTS).then(|| shorten(bytes)).flatten()
            {
                *bytes = shorter;
            } else if path == asset::JOIN_KUBECONFIG {
                *bytes = with_ca_path(bytes)?;
            }
        }
        Self::pack(&tree)
    }

    /// A kubeconfig with a token and nothing more: the rendered one, unless another is given.
    pub fn for_worker(
        tree: &Tree,
        assets: &Assets,
        kubeconfig: Option<&Path>,
        pool: &str,
        urls: &[String],
    ) -> Result<Self> {
        let kubeconfig = worker::kubeconfig(tree, assets, kubeconfig, pool, urls)?;
        Self::pack(&Tree::from([(asset::JOIN_KUBECONFIG.into(), kubeconfig)]))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn pack(tree: &Tree) -> Result<Self> {
        let (encoded, plain): (Vec<_>, Vec<_>) =
            tree.iter().partition(|(path, _)| [asset::TLS, "auth"].contains(&folder(path)));
        // YAML and base64 compress better apart, as each then gets its own Huffman code.
        Ok(Self(gzip(&assets::archive(plain.into_iter().chain(encoded))?)?))
    }
}

/// A host issues its own leaf certificates, and needs only the two that record the alternative names.
fn is_needed(path: &str, policy: &Policy) -> bool {
    match path.split_once('/') {
        Some((asset::TLS, file)) => {
            !policy.is_leaf(file)
                || matches!(file.strip_suffix(".crt"), Some(API_SERVER | ETCD_SERVER))
        }
        Some(("auth", _)) => [asset::JOIN_KUBECONFIG, asset::LOGINS].contains(&path),
        Some((charts::FOLDER, file)) => !file.ends_with(charts::ARCHIVE),
        _ => ![asset::SETTINGS, asset::HOSTS].contains(&path),
    }
}

/// Strips a manifest's comments. `None` if a line that looks like a comment is part of a value.
fn shorten(manifest: &[u8]) -> Option<Vec<u8>> {
    let shorter = without_comments(str::from_utf8(manifest).ok()?).into_bytes();
    (yaml::documents(&shorter).ok()? == yaml::documents(manifest).ok()?).then_some(shorter)
}

/// Refers to the CA's file instead of embedding it: a base64 copy does not compress, and costs 700 bytes.
fn with_ca_path(kubeconfig: &[u8]) -> Result<Vec<u8>> {
    let mut config: Value = yaml::parse(kubeconfig)?;
    if let Some(Value::Object(cluster)) = config.pointer_mut("/clusters/0/cluster") {
        cluster.remove("certificate-authority-data");
        let file = format!("../{}/{CA}.crt", asset::TLS);
        cluster.insert("certificate-authority".into(), file.into());
    }
    Ok(yaml::to_string(&config)?.into())
}

fn folder(path: &str) -> &str {
    path.split_once('/').map_or("", |(folder, _)| folder)
}

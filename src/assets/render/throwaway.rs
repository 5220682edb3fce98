//! Settings that render with no key or password of the cluster's. The result is only for comparing.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use tempfile::TempDir;

use crate::config::{Cluster, Settings};
use crate::pki::table::{ETCD_CA, ETCD_CLIENT};
use crate::util::files::{self, PRIVATE, Tree};
use crate::util::layout::asset;
use crate::util::text::sha256;

const CREDENTIALS: &str = "AWS_ACCESS_KEY_ID=none\nAWS_SECRET_ACCESS_KEY=none\nAWS_REGION=none\n";

/// Takes out the charts that have values in the `secrets-dir`, and returns their names.
pub fn drop_secret_charts(settings: &mut Settings) -> Vec<String> {
    let is_secret =
        |file: &PathBuf| settings.secrets_dir.iter().any(|dir| files::overlap(file, dir));
    let secret = settings.charts.extract_if(.., |chart| chart.values_files.iter().any(is_secret));
    secret.map(|chart| chart.name).collect()
}

/// Replaces each setting that names a secret. Files that stand in for secrets go in `scratch`.
pub fn settings(mut settings: Settings, scratch: &TempDir) -> Result<Settings> {
    let put = |name: &str, bytes: &[u8]| -> Result<Option<PathBuf>> {
        let path = scratch.path().join(name);
        files::write(&path, bytes, PRIVATE).map(|_| Some(path))
    };
    (settings.secrets_dir, settings.cluster_id) = (None, None);
    (settings.ca_certificate_path, settings.ca_private_key_path) = (None, None);
    if settings.backup_credentials_path.is_some() {
        settings.backup_credentials_path = put("credentials", CREDENTIALS.as_bytes())?;
    }
    for (name, registry) in
        settings.registries.iter_mut().filter(|(_, it)| it.credentials.is_some())
    {
        let logins = serde_json::json!({"auths": {name: {"username": "none", "password": "none"}}});
        registry.credentials = put(&sha256(name), logins.to_string().as_bytes())?;
    }
    if settings.etcd_private_key_path.is_some() {
        let other = Cluster::new(Settings::default(), None)?;
        let tls = files::subtree(
            &super::secrets::make(&other, &Tree::new(), SystemTime::now())?,
            asset::TLS,
        );
        let copy = |name: String| put(&name, tls.get(&name).map_or(&[], Vec::as_slice));
        settings.etcd_ca_path = copy(format!("{ETCD_CA}.crt"))?;
        settings.etcd_certificate_path = copy(format!("{ETCD_CLIENT}.crt"))?;
        settings.etcd_private_key_path = copy(format!("{ETCD_CLIENT}.key"))?;
    }
    Ok(settings)
}

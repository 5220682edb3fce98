//! Has a user's certificate signed: by the CA of the assets, or by the cluster.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::assets::Assets;
use crate::cluster::published::Revision;
use crate::config::Endpoint;
use crate::k8s::{self, Access, csr};
use crate::pki::table::CA;
use crate::pki::{self, Certificate, User};
use crate::util::error::{Hint, refuse};
use crate::util::span::Span;
use crate::util::wait::within;

/// Kubernetes refuses a shorter `expirationSeconds`.
const MIN_TTL: Span = Span(Duration::from_secs(600));

pub struct Grant {
    pub endpoint: Endpoint,
    /// The cluster's CAs, as PEM.
    pub trusted: String,
    pub certificate: Certificate,
}

pub fn by_assets(dir: &Path, user: &User, ttl: Span) -> Result<Grant> {
    let Assets { tls, facts, .. } = Assets::read(dir)?;
    let now = SystemTime::now();
    let ca = pki::signer(&tls, CA)?.into_authority(now).context("tls/ca.crt")?;
    let certificate = user.certify(&ca, now, ttl.0)?;
    Ok(Grant { endpoint: facts.endpoint, trusted: pki::trust(&tls, CA)?, certificate })
}

pub async fn by_cluster(access: &Access, user: &User, ttl: Span) -> Result<Grant> {
    if ttl < MIN_TTL {
        refuse!("a cluster signs for no less than {MIN_TTL}"; "give a longer --ttl, or --asset-dir");
    }
    let config = access.config().await?;
    let trusted = k8s::trusted_ca(&config)?;
    let client = k8s::client(config)?;
    let grant = async {
        let revision = Revision::require(&client).await?.spec.revision;
        let endpoint = Endpoint::parse("the endpoint", &revision.endpoint)?;
        let certificate =
            csr::obtain(&client, csr::USER, user.request(&BTreeSet::new())?, Some(ttl)).await?;
        anyhow::Ok(Grant { endpoint, trusted, certificate })
    };
    within(2 * csr::SIGNING_TIMEOUT.0, grant)
        .await
        .context("the cluster has not signed the certificate")
        .hint("check that it is up, and that the kubeconfig is an administrator's")
}

//! Has a user's certificate signed: by the CA of the assets, or by the cluster.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::assets::Assets;
use crate::cluster::published::Published;
use crate::config::Endpoint;
use crate::k8s::{self, Access};
use crate::pki::table::CA;
use crate::pki::{self, Certificate, User};
use crate::util::error::{Hint, refuse};
use crate::util::span::Span;
use crate::util::wait::{Deadline, within};

/// Kubernetes signs for no less.
const SHORTEST: Span = Span(Duration::from_secs(600));
/// The controller manager that signs may first have to take over from one that has died.
const PATIENCE: Span = Span(Duration::from_secs(60));

pub struct Grant {
    pub endpoint: Endpoint,
    /// As PEM.
    pub trusted: String,
    pub certificate: Certificate,
}

pub fn by_assets(dir: &Path, user: &User, ttl: Span) -> Result<Grant> {
    let (Assets { tls, facts, .. }, now) = (Assets::read(dir)?, SystemTime::now());
    let ca = pki::signer(&tls, CA)?.into_authority(now).context("tls/ca.crt")?;
    let certificate = user.certify(&ca, now, ttl.0)?;
    Ok(Grant { endpoint: facts.endpoint, trusted: pki::trust(&tls, CA)?, certificate })
}

pub async fn by_cluster(access: &Access, user: &User, ttl: Span) -> Result<Grant> {
    if ttl < SHORTEST {
        refuse!("a cluster signs for no less than {SHORTEST}"; "give a longer --ttl, or --asset-dir");
    }
    let config = access.config().await?;
    let reached = config.cluster_url.to_string();
    let (trusted, client) = (k8s::trusted_ca(&config)?, k8s::client(config)?);
    let grant = async {
        let published = Published::fetch(&client).await?.and_then(|it| it.spec.revision.endpoint);
        let endpoint = Endpoint::parse("the endpoint", &published.unwrap_or(reached))?;
        let certificate = sign(&Api::all(client), user, ttl).await?;
        anyhow::Ok(Grant { endpoint, trusted, certificate })
    };
    within(2 * PATIENCE.0, grant)
        .await
        .context("the cluster has not signed the certificate")
        .hint("check that it is up, and that the kubeconfig is an administrator's")
}

async fn sign(
    requests: &Api<CertificateSigningRequest>,
    user: &User,
    ttl: Span,
) -> Result<Certificate> {
    let request = serde_json::from_value(json!({
        "metadata": {"generateName": "bootkube-user-"},
        "spec": {
            "signerName": "kubernetes.io/kube-apiserver-client",
            "usages": ["client auth", "digital signature"],
            "expirationSeconds": i32::try_from(ttl.0.as_secs()).unwrap_or(i32::MAX),
            "request": ByteString(user.request()?.into()),
        },
    }))?;
    let name = &requests.create(&PostParams::default(), &request).await?.name_any();
    let signed = async {
        let approved = json!({"type": "Approved", "status": "True", "reason": "Bootkube"});
        let patch = Patch::Merge(json!({"status": {"conditions": [approved]}}));
        requests.patch_subresource("approval", name, &PatchParams::default(), &patch).await?;
        let issued = async || {
            let issued = requests.get(name).await?.status.and_then(|it| it.certificate);
            issued.context("no controller manager has signed it")
        };
        let ByteString(pem) = Deadline::after(PATIENCE).until("the certificate", issued).await?;
        Ok(Certificate::parse_all(&pem)?.swap_remove(0))
    };
    let signed = signed.await;
    // If this fails, Kubernetes deletes it within a day.
    let _ = requests.delete(name, &DeleteParams::default()).await;
    signed
}

//! Requests for certificates.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestSpec,
};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use x509_parser::prelude::{FromDer, ParsedExtension, X509CertificationRequest};

use crate::config::Name;
use crate::config::token::GROUP;
use crate::pki::{self, Certificate};
use crate::util::span::Span;
use crate::util::wait::Deadline;

pub const USER: &str = "kubernetes.io/kube-apiserver-client";
pub const CLIENT: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const SERVING: &str = "kubernetes.io/kubelet-serving";
/// As an annotation, why an agent leaves a request pending; as a label, a way to list such requests.
pub const REFUSED: &str = "bootkube.io/refused";

/// The controller manager that signs may first have to take over from one that has died.
pub const SIGNING_TIMEOUT: Span = Span(Duration::from_secs(60));

/// Has the cluster sign the PEM `request`. A user's request is approved here, as nothing else approves it.
pub async fn obtain(
    client: &Client,
    signer: &str,
    request: String,
    ttl: Option<Span>,
) -> Result<Certificate> {
    let requests = Api::<CertificateSigningRequest>::all(client.clone());
    let request = serde_json::from_value(json!({
        "metadata": {"generateName": "bootkube-"},
        "spec": {
            "signerName": signer,
            "usages": [if signer == SERVING { "server auth" } else { "client auth" }, "digital signature"],
            "expirationSeconds": ttl.map(|ttl| i32::try_from(ttl.0.as_secs()).unwrap_or(i32::MAX)),
            "request": ByteString(request.into()),
        },
    }))?;
    let name = &requests.create(&PostParams::default(), &request).await?.name_any();
    let signed = async {
        if signer == USER {
            let approved = json!({"type": "Approved", "status": "True", "reason": "Bootkube"});
            let patch = Patch::Merge(json!({"status": {"conditions": [approved]}}));
            requests.patch_subresource("approval", name, &PatchParams::default(), &patch).await?;
        }
        let issued = async || {
            let issued = requests.get(name).await?.status.and_then(|status| status.certificate);
            issued.context("no controller manager has signed it")
        };
        let ByteString(pem) =
            Deadline::after(SIGNING_TIMEOUT).until("the certificate", issued).await?;
        Ok(Certificate::parse_all(&pem)?.swap_remove(0))
    };
    let signed = signed.await;
    // If this fails, Kubernetes deletes the request within a day.
    let _ = requests.delete(name, &DeleteParams::default()).await;
    signed
}

/// A kubelet's request.
pub struct Parsed {
    /// The node whose identity it asks for.
    pub node: String,
    pub names: Vec<Name>,
}

impl Parsed {
    pub fn of(request: &CertificateSigningRequestSpec) -> Result<Self> {
        let der = pem::parse(&request.request.0).context("it is not PEM")?;
        let (_, parsed) = X509CertificationRequest::from_der(der.contents())
            .context("it is not a certificate request")?;
        let subject = &parsed.certification_request_info.subject;
        let users: Vec<_> = subject.iter_common_name().map(|name| name.as_str().ok()).collect();
        let groups: Vec<_> = subject.iter_organization().map(|group| group.as_str().ok()).collect();
        let node = users.first().and_then(|user| (*user)?.strip_prefix("system:node:"));
        let node =
            node.filter(|node| crate::config::dns_name("", node).is_ok_and(|name| name == *node));
        let node = node.context("its subject is not a node")?.to_owned();
        ensure!(
            users.len() == 1 && groups == [Some("system:nodes")],
            "its subject is not just a node"
        );

        let mut names = Vec::new();
        for extension in parsed.requested_extensions().into_iter().flatten() {
            match extension {
                ParsedExtension::SubjectAlternativeName(all) => {
                    names.extend(all.general_names.iter().map(pki::name))
                }
                ParsedExtension::ParseError { .. } => {
                    bail!("it has an extension that cannot be read")
                }
                _ => {}
            }
        }
        let names = names.into_iter().collect::<Option<_>>();
        Ok(Self {
            node,
            names: names.context("it has a name that is neither a host name nor an address")?,
        })
    }
}

/// Kubernetes itself approves a node's renewal, and whatever else an operator has bound a role for.
pub fn is_ours_to_decide(request: &CertificateSigningRequest) -> bool {
    let spec = &request.spec;
    let is_by_token = spec.groups.iter().flatten().any(|group| group == GROUP);
    is_pending(request)
        && (spec.signer_name == SERVING || (spec.signer_name == CLIENT && is_by_token))
}

/// Kubernetes keeps a request for an hour after it is decided.
fn is_pending(request: &CertificateSigningRequest) -> bool {
    request.status.iter().flat_map(|status| status.conditions.iter().flatten()).next().is_none()
}

/// The name of each pending request for `node` that an agent has refused, and the reason.
pub async fn refusals(client: &Client, node: &str) -> Vec<(String, String)> {
    let refusal = |request: CertificateSigningRequest| {
        let reason = request.annotations().get(REFUSED)?.clone();
        (Parsed::of(&request.spec).ok()?.node == node).then(|| (request.name_any(), reason))
    };
    let listed = Api::all(client.clone()).list(&ListParams::default().labels(REFUSED)).await;
    listed.into_iter().flatten().filter(is_pending).filter_map(refusal).collect()
}

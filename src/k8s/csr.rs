//! Kubelets' requests for certificates.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestSpec,
};
use x509_parser::prelude::{FromDer, ParsedExtension, X509CertificationRequest};

use crate::config::Name;
use crate::config::token::GROUP;
use crate::pki;

pub const CLIENT: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const SERVING: &str = "kubernetes.io/kubelet-serving";
/// The annotation in which an agent says why it leaves a request pending.
pub const REFUSED: &str = "bootkube.io/refused";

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
        let users: Vec<_> = subject.iter_common_name().map(|it| it.as_str().ok()).collect();
        let groups: Vec<_> = subject.iter_organization().map(|it| it.as_str().ok()).collect();
        let node = users.first().and_then(|user| (*user)?.strip_prefix("system:node:"));
        let node =
            node.filter(|node| crate::config::dns_name("", node).is_ok_and(|it| it == *node));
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
    spec.signer_name == SERVING
        || (spec.signer_name == CLIENT && spec.groups.iter().flatten().any(|group| group == GROUP))
}

/// Kubernetes keeps a request for an hour after it is decided.
pub fn forget_if_decided(request: &mut CertificateSigningRequest) {
    if request.status.take().and_then(|status| status.conditions).is_some_and(|it| !it.is_empty()) {
        request.spec = CertificateSigningRequestSpec::default();
    }
}

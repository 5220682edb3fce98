//! Approves kubelets' requests for serving certificates, which nothing in Kubernetes does.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestSpec,
};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams, WatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use x509_parser::prelude::{FromDer, ParsedExtension, X509CertificationRequest};

use super::{Agent, Log, ROUND};
use crate::config::{CONTROL_PLANE, Name};
use crate::host;
use crate::k8s::node;
use crate::pki;
use crate::pki::table::API_SERVER;
use crate::util::error::describe;
use crate::util::say;
use crate::util::wait::within;

const SELECTOR: &str = "spec.signerName=kubernetes.io/kubelet-serving";
const USAGES: [&str; 3] = ["digital signature", "key encipherment", "server auth"];
/// A kubelet may ask before its Node shows its addresses, so a new request is looked at again soon.
const YOUNG: Duration = Duration::from_secs(30);

pub(super) async fn run(agent: &Agent) {
    let (mut log, mut refused, mut view) =
        (Log::patient("approve kubelet certificates"), HashSet::new(), agent.view.subscribe());
    loop {
        while !agent.api_is_up() {
            let _ = view.changed().await;
        }
        let round = async {
            let client = agent.client().await?;
            let (version, has_young) = within(ROUND, review_all(&client, &mut refused)).await?;
            let seconds = if has_young { 1 } else { 60 };
            let options =
                WatchParams::default().fields(SELECTOR).timeout(seconds).disable_bookmarks();
            let requests = Api::<CertificateSigningRequest>::all(client);
            let mut changes =
                within(ROUND, requests.watch(&options, &version)).await?.boxed_local();
            let _ = tokio::time::timeout(Duration::from_secs(seconds.into()), changes.next()).await;
            Ok(())
        };
        log.outcome(round.await);
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Returns the version to watch from, and whether a young request is still waiting.
async fn review_all(client: &Client, refused: &mut HashSet<String>) -> Result<(String, bool)> {
    let requests = Api::<CertificateSigningRequest>::all(client.clone());
    let mut listed = requests.list(&ListParams::default().fields(SELECTOR)).await?;
    listed.items.retain(|it| {
        it.status.as_ref().and_then(|status| status.conditions.as_ref()).is_none_or(Vec::is_empty)
    });
    refused.retain(|name| listed.iter().any(|request| request.name_any() == *name));
    let mut has_young = false;
    for request in &listed {
        let (name, user) =
            (request.name_any(), request.spec.username.as_deref().unwrap_or_default());
        let node = match user.strip_prefix("system:node:") {
            Some(node) => Api::<Node>::all(client.clone()).get_opt(node).await?,
            None => None,
        };
        let age = request
            .creation_timestamp()
            .and_then(|at| std::time::SystemTime::from(at.0).elapsed().ok());
        match review(&request.spec, node.as_ref(), &reserved(client).await?) {
            Ok(()) => {
                let condition = json!({"type": "Approved", "status": "True", "reason": "BootkubeAgent", "message": "Every name is the node's own"});
                let patch = json!({"metadata": {"resourceVersion": request.resource_version()}, "status": {"conditions": [condition]}});
                requests
                    .patch_subresource(
                        "approval",
                        &name,
                        &PatchParams::default(),
                        &Patch::Merge(patch),
                    )
                    .await?;
                say::note(format_args!("approved the serving certificate {name} of {user}"));
            }
            // It is left pending rather than denied, so that an operator can still approve it.
            Err(reason) => {
                has_young |= age.is_none_or(|age| age < YOUNG);
                if refused.insert(name.clone()) {
                    say::warning(format_args!("not approving {name}: {}", describe(&reason)));
                }
            }
        }
    }
    Ok((listed.metadata.resource_version.unwrap_or_default(), has_young))
}

/// The names under which clients trust an API server. A node writes its own addresses, so it could list these.
async fn reserved(client: &Client) -> Result<BTreeSet<Name>> {
    let mut names = pki::certificate(&host::read_tls()?, API_SERVER)?.names;
    names.extend(node::control_plane(client).await?.iter().flat_map(names_of));
    Ok(names)
}

fn names_of(node: &Node) -> BTreeSet<Name> {
    node::addresses(node).filter_map(|it| Name::parse("", &it.address).ok()).collect()
}

fn review(
    request: &CertificateSigningRequestSpec,
    node: Option<&Node>,
    reserved: &BTreeSet<Name>,
) -> Result<()> {
    let is_in_group = request.groups.iter().flatten().any(|group| group == "system:nodes");
    let node = node.filter(|_| is_in_group).context("the requester is not a node")?;
    ensure!(
        request.usages.iter().flatten().all(|usage| USAGES.contains(&usage.as_str())),
        "it is not just for serving"
    );

    let der = pem::parse(&request.request.0).context("it is not PEM")?;
    let (_, parsed) = X509CertificationRequest::from_der(der.contents())
        .context("it is not a certificate request")?;
    let subject = &parsed.certification_request_info.subject;
    let common_names: Vec<_> = subject.iter_common_name().map(|it| it.as_str().ok()).collect();
    let groups: Vec<_> = subject.iter_organization().map(|it| it.as_str().ok()).collect();
    ensure!(
        common_names == [request.username.as_deref()] && groups == [Some("system:nodes")],
        "its subject is not the requester"
    );

    let mut asked = Vec::new();
    for extension in parsed.requested_extensions().into_iter().flatten() {
        match extension {
            ParsedExtension::SubjectAlternativeName(names) => {
                asked.extend(names.general_names.iter().map(pki::name))
            }
            ParsedExtension::ParseError { .. } => bail!("it has an extension that cannot be read"),
            _ => {}
        }
    }
    ensure!(!asked.is_empty(), "it has no names");
    // A control-plane host has the CA's key, so there is nothing to keep from it.
    let (own, is_trusted) = (names_of(node), node.labels().contains_key(CONTROL_PLANE));
    for name in asked {
        let name = name.context("it has a name that is neither a host name nor an address")?;
        ensure!(own.contains(&name), "{name} is not an address of the node");
        let could_pass_for_api =
            reserved.contains(&name) || name.is_loopback() || name.to_string().starts_with('*');
        ensure!(is_trusted || !could_pass_for_api, "{name} could pass for the API server");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;

    fn verdict(user: &str, subject: &str, names: &[&str], usage: &str) -> String {
        let mut parameters =
            CertificateParams::new(names.iter().map(|&name| name.into()).collect::<Vec<_>>())
                .unwrap();
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        parameters.distinguished_name.push(DnType::CommonName, subject);
        let request = CertificateSigningRequestSpec {
            request: k8s_openapi::ByteString(
                parameters
                    .serialize_request(&KeyPair::generate().unwrap())
                    .unwrap()
                    .pem()
                    .unwrap()
                    .into(),
            ),
            username: Some(user.into()),
            groups: Some(vec![
                if user.starts_with("system:node:") { "system:nodes" } else { "others" }.into(),
            ]),
            usages: Some(vec![usage.into()]),
            ..Default::default()
        };
        let addresses = ["w1", "192.0.2.9", "kubernetes", "*.default.svc"]
            .map(|it| json!({"type": "Hostname", "address": it}));
        let node =
            serde_json::from_value(json!({"metadata": {}, "status": {"addresses": addresses}}))
                .unwrap();
        let reserved = [Name::Dns("kubernetes".into())].into();
        review(&request, Some(&node), &reserved)
            .map_or_else(|error| error.to_string(), |()| "approved".into())
    }

    #[test]
    fn only_a_node_that_asks_for_its_own_names_is_approved() {
        let (w1, serve) = ("system:node:w1", "server auth");
        assert_eq!(verdict(w1, w1, &["w1", "192.0.2.9"], serve), "approved");
        assert_eq!(verdict("alice", w1, &["w1"], serve), "the requester is not a node");
        assert_eq!(
            verdict(w1, "system:node:w2", &["w1"], serve),
            "its subject is not the requester"
        );
        assert_eq!(verdict(w1, w1, &["w1"], "client auth"), "it is not just for serving");
        assert_eq!(verdict(w1, w1, &[], serve), "it has no names");
        assert_eq!(
            verdict(w1, w1, &["w1", "192.0.2.8"], serve),
            "192.0.2.8 is not an address of the node"
        );
        assert_eq!(
            verdict(w1, w1, &["kubernetes"], serve),
            "kubernetes could pass for the API server"
        );
        assert_eq!(
            verdict(w1, w1, &["*.default.svc"], serve),
            "*.default.svc could pass for the API server"
        );
    }
}

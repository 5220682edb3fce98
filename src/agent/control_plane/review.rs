//! Whether a kubelet may have the certificate that it asks for.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec as Request;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::config::pools::POOL_LABEL;
use crate::config::{CONTROL_PLANE, Name, token};
use crate::k8s::csr::{Parsed, SERVING};
use crate::k8s::node;

/// What the control plane knows of itself. `hosts` relies on no Node's label or status, which others can set.
#[derive(Default)]
pub struct KnownHosts {
    /// The hosts that hold the CA's key.
    pub hosts: BTreeSet<String>,
    /// The names of those hosts, and of hosts that are joining them.
    pub taken: BTreeSet<String>,
    /// The names under which clients trust an API server.
    pub api_names: BTreeSet<Name>,
    /// This host's name, while it is being set up with the operator's own kubelet, which has only a token.
    pub awaited: Option<String>,
}

/// A refusal that the Node's next status may end.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not an address of the node")]
pub struct NotYet(Name);

/// `node` is the Node that the request names.
pub fn review(
    request: &Request,
    parsed: &Parsed,
    node: Option<&Node>,
    known: &KnownHosts,
) -> Result<()> {
    let is_serving = request.signer_name == SERVING;
    let allowed = [
        "digital signature",
        "key encipherment",
        if is_serving { "server auth" } else { "client auth" },
    ];
    ensure!(
        request.usages.iter().flatten().all(|usage| allowed.contains(&usage.as_str())),
        "it has a usage that a kubelet does not need"
    );
    if is_serving {
        serving(request, parsed, node, known)
    } else {
        first(request, parsed, node, known)
    }
}

/// The pool of the token that the request was made with.
pub fn pool_asked(request: &Request) -> &str {
    token::pool_of(request.groups.iter().flatten().map(String::as_str))
}

fn first(
    request: &Request,
    parsed: &Parsed,
    node: Option<&Node>,
    known: &KnownHosts,
) -> Result<()> {
    let name = &parsed.node;
    ensure!(parsed.names.is_empty(), "a client's certificate needs no further names");
    ensure!(!node.is_some_and(node::is_alive), "the node {name} is alive");
    let is_labelled = node.is_some_and(|node| node.labels().contains_key(CONTROL_PLANE));
    ensure!(
        known.awaited.as_ref() == Some(name) || !(is_labelled || known.taken.contains(name)),
        "{name} is a control-plane host"
    );
    // The Node's pods, and with them their Secrets, would go to whoever gets its name.
    if let Some(pool) = node.and_then(|node| node.labels().get(POOL_LABEL)) {
        ensure!(
            pool == pool_asked(request) || known.awaited.as_ref() == Some(name),
            "the node {name} is in the pool {pool}, and the token is for {}",
            pool_asked(request)
        );
    }
    Ok(())
}

fn serving(
    request: &Request,
    parsed: &Parsed,
    node: Option<&Node>,
    known: &KnownHosts,
) -> Result<()> {
    let is_itself = request.username == Some(format!("system:node:{}", parsed.node))
        && request.groups.iter().flatten().any(|group| group == "system:nodes");
    ensure!(is_itself, "its subject is not the requester");
    ensure!(!parsed.names.is_empty(), "it has no names");
    let is_host = known.hosts.contains(&parsed.node);
    for name in &parsed.names {
        let text = name.to_string();
        let is_reserved = name.is_loopback()
            || text.starts_with('*')
            || text == "kubernetes"
            || text.starts_with("kubernetes.default");
        let is_harmless = match is_host {
            // A control-plane host may be named localhost, and holds the API server's key in any case.
            true => !is_reserved || text == parsed.node,
            false => !is_reserved && !known.api_names.contains(name),
        };
        ensure!(is_harmless, "{name} could pass for the API server");
    }
    // A node writes its own addresses, so this check alone would stop no attacker.
    let own = node.map(names_of).unwrap_or_default();
    let stranger = parsed.names.iter().find(|name| !own.contains(name));
    stranger.map_or(Ok(()), |name| Err(NotYet(name.clone()))).context("it asks for too much")
}

pub fn names_of(node: &Node) -> BTreeSet<Name> {
    node::addresses(node).filter_map(|entry| Name::parse("", &entry.address).ok()).collect()
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
    use serde_json::json;

    use super::*;
    use crate::k8s::csr::CLIENT;
    use crate::util::error::describe;

    fn known() -> KnownHosts {
        KnownHosts {
            hosts: ["cp".into(), "localhost".into()].into(),
            taken: ["cp".into(), "joining".into()].into(),
            api_names: [Name::Dns("cp".into()), Name::Dns("api.test".into())].into(),
            awaited: None,
        }
    }

    /// Every node lists all these names, and `labelled` has given itself the label.
    fn node(name: &str, ready: &str) -> Node {
        let addresses =
            [name, "cp", "api.test", "192.0.2.9", "kubernetes", "127.0.0.1", "*.default.svc"];
        let labels = if name == "labelled" { json!({CONTROL_PLANE: ""}) } else { json!({}) };
        let status = json!({
            "addresses": addresses.map(|it| json!({"type": "Hostname", "address": it})),
            "conditions": [{"type": "Ready", "status": ready}],
        });
        serde_json::from_value(json!({"metadata": {"labels": labels}, "status": status})).unwrap()
    }

    fn request(signer: &str, user: &str, subject: &str, names: &[&str]) -> Request {
        let names: Vec<String> = names.iter().map(|&name| name.into()).collect();
        let mut parameters = CertificateParams::new(names).unwrap();
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        parameters.distinguished_name.push(DnType::CommonName, format!("system:node:{subject}"));
        let pem =
            parameters.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
        Request {
            request: k8s_openapi::ByteString(pem.into()),
            signer_name: signer.into(),
            username: Some(format!("system:node:{user}")),
            groups: Some(vec!["system:nodes".into()]),
            usages: Some(vec![
                if signer == SERVING { "server auth" } else { "client auth" }.into(),
            ]),
            ..Request::default()
        }
    }

    fn verdict(request: &Request, node: Option<Node>, known: &KnownHosts) -> String {
        let reviewed = review(request, &Parsed::of(request).unwrap(), node.as_ref(), known);
        reviewed.map_or_else(|error| describe(&error), |()| "approved".into())
    }

    #[test]
    fn a_node_serves_only_under_its_own_names_and_never_as_the_api() {
        let serving = |user, subject, names: &[&str]| {
            verdict(&request(SERVING, user, subject, names), Some(node(subject, "True")), &known())
        };
        assert_eq!(serving("w1", "w1", &["w1", "192.0.2.9"]), "approved");
        assert_eq!(serving("cp", "cp", &["cp", "api.test"]), "approved");
        assert_eq!(serving("localhost", "localhost", &["localhost"]), "approved");
        assert_eq!(serving("w1", "w2", &["w2"]), "its subject is not the requester");
        assert_eq!(serving("w1", "w1", &[]), "it has no names");
        assert!(
            serving("w1", "w1", &["192.0.2.8"])
                .ends_with("192.0.2.8 is not an address of the node")
        );
        for (node, name) in [
            ("w1", "cp"),
            ("labelled", "api.test"),
            ("w1", "*.default.svc"),
            ("kubernetes", "kubernetes"),
            ("cp", "kubernetes"),
            ("cp", "127.0.0.1"),
        ] {
            assert_eq!(
                serving(node, node, &[name]),
                format!("{name} could pass for the API server")
            );
        }
        let client = Request {
            usages: Some(vec!["client auth".into()]),
            ..request(SERVING, "w1", "w1", &["w1"])
        };
        assert!(verdict(&client, Some(node("w1", "True")), &known()).contains("usage"));
    }

    #[test]
    fn a_token_gets_only_the_name_of_a_new_or_a_dead_worker() {
        let first = |name, ready: Option<&str>, known: &KnownHosts| {
            verdict(&request(CLIENT, "", name, &[]), ready.map(|it| node(name, it)), known)
        };
        assert_eq!(first("w1", None, &known()), "approved");
        assert_eq!(first("w1", Some("Unknown"), &known()), "approved");
        assert_eq!(first("w1", Some("False"), &known()), "the node w1 is alive");
        for name in ["cp", "joining", "labelled"] {
            assert_eq!(
                first(name, Some("Unknown"), &known()),
                format!("{name} is a control-plane host")
            );
        }
        assert_eq!(
            first("cp", None, &KnownHosts { awaited: Some("cp".into()), ..known() }),
            "approved"
        );
    }
}

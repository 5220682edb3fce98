//! Kubeconfigs of one cluster and one user.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use crate::config::Endpoint;
use crate::config::token::Token;
use crate::pki::table::{ADMIN, CA};
use crate::pki::{self, Certificate, User};
use crate::util::error::Hint;
use crate::util::files::Tree;
use crate::util::layout::host;
use crate::util::yaml;

const SERVERS: &str = "bootkube.io/join";

/// The administrator's, with the key inside so that it can be copied anywhere.
pub fn admin(cluster: &str, server: &Endpoint, tls: &Tree) -> Result<String> {
    let file = |kind| format!("{ADMIN}.{kind}");
    let pem = |kind| tls.get(&file(kind)).with_context(|| file(kind));
    let user = holding(pem("crt")?, pem("key")?);
    let server = trusting(server, pki::trust(tls, CA)?.as_bytes());
    assemble(cluster, server, &format!("{cluster}-admin"), user)
}

/// Its names are the server's, so that those of two clusters can be merged.
pub fn of_user(
    server: &Endpoint,
    ca: &str,
    user: &User,
    certificate: &Certificate,
) -> Result<String> {
    let cluster = format!("{}@{}", user.name, server.host);
    let credentials = holding(certificate.pem().as_bytes(), user.key.pem.as_bytes());
    assemble(&cluster, trusting(server, ca.as_bytes()), &cluster, credentials)
}

/// What a host needs to join: the endpoint, the CA and a token.
pub fn join(cluster: &str, server: &Endpoint, ca: &[u8], token: &Token) -> Result<String> {
    assemble(cluster, trusting(server, ca), "kubelet-bootstrap", json!({"token": token.expose()}))
}

/// The same with several `servers`, of which other programs see only the first.
pub fn join_by_any(servers: &[Endpoint], ca: &[u8], token: &Token) -> Result<String> {
    let first = servers.first().context("the cluster names no host to join by")?;
    let urls: Vec<_> = servers.iter().map(Endpoint::to_string).collect();
    let more = json!({"extensions": [{"name": SERVERS, "extension": {"servers": urls}}]});
    Ok(join("bootkube", first, ca, token)? + &yaml::to_string(&more)?)
}

/// Those that [`join_by_any`] has written.
pub fn servers(config: &Kubeconfig) -> Vec<String> {
    let ours = config.extensions.iter().flatten().find(|it| it.name == SERVERS);
    ours.and_then(|it| serde_json::from_value(it.extension["servers"].clone()).ok())
        .unwrap_or_default()
}

/// For a pod, as its service account.
pub fn of_pod(server: &Endpoint) -> Result<String> {
    let account = "/var/run/secrets/kubernetes.io/serviceaccount";
    let server =
        json!({"server": server.to_string(), "certificate-authority": format!("{account}/ca.crt")});
    assemble("local", server, "pod", json!({"tokenFile": format!("{account}/token")}))
}

/// For a program on a control-plane host. It names files, as clients reload only those.
pub fn local(identity: &str, port: u16) -> Result<String> {
    let tls = host::TLS;
    let server = json!({"server": Endpoint::local(port).to_string(), "certificate-authority": format!("{tls}/{CA}.crt")});
    let user = json!({"client-certificate": format!("{tls}/{identity}.crt"), "client-key": format!("{tls}/{identity}.key")});
    assemble("local", server, identity, user)
}

fn holding(certificate: &[u8], key: &[u8]) -> Value {
    let [certificate, key] = [certificate, key].map(|pem| BASE64_STANDARD.encode(pem));
    json!({"client-certificate-data": certificate, "client-key-data": key})
}

fn trusting(server: &Endpoint, ca: &[u8]) -> Value {
    json!({"server": server.to_string(), "certificate-authority-data": BASE64_STANDARD.encode(ca)})
}

/// kube's `Kubeconfig` orders its keys otherwise, and would change every file that is rendered again.
fn assemble(cluster: &str, server: Value, user: &str, credentials: Value) -> Result<String> {
    yaml::to_string(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": cluster, "cluster": server}],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": cluster, "context": {"cluster": cluster, "user": user}}],
        "current-context": cluster,
    }))
}

/// What a kubeconfig that we wrote says of its cluster.
pub struct Summary {
    pub cluster: String,
    pub endpoint: Endpoint,
    pub token: Option<Token>,
}

pub fn summarise(bytes: &[u8]) -> Result<Summary> {
    let config: Value = yaml::parse(bytes)?;
    let cluster = &config["clusters"][0];
    let cure = "use a kubeconfig as `bootkube render` or `bootkube token create` wrote it";
    let name = cluster["name"].as_str().context("it names no cluster").hint(cure)?;
    let server = cluster["cluster"]["server"].as_str().context("it names no server").hint(cure)?;
    Ok(Summary {
        cluster: name.to_owned(),
        endpoint: Endpoint::parse("the server", server)?,
        token: config["users"][0]["user"]["token"].as_str().and_then(Token::parse),
    })
}

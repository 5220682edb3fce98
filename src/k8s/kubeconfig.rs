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

/// The administrator's kubeconfig. The key is embedded, so that the file can be copied anywhere.
pub fn admin(cluster: &str, server: &Endpoint, tls: &Tree) -> Result<String> {
    let file = |kind| format!("{ADMIN}.{kind}");
    let pem = |kind| tls.get(&file(kind)).with_context(|| file(kind));
    let user = user_entry(pem("crt")?, pem("key")?);
    let server = cluster_entry(server, pki::trust(tls, CA)?.as_bytes());
    assemble(cluster, server, &format!("{cluster}-admin"), user)
}

/// A user's kubeconfig. Its entries are named after the server, so that those of two clusters can be merged.
pub fn of_user(
    server: &Endpoint,
    ca: &str,
    user: &User,
    certificate: &Certificate,
) -> Result<String> {
    let cluster = format!("{}@{}", user.name, server.host);
    let credentials = user_entry(certificate.pem().as_bytes(), user.key.pem.as_bytes());
    assemble(&cluster, cluster_entry(server, ca.as_bytes()), &cluster, credentials)
}

/// What a host needs to join: the endpoint, the CA and a token.
pub fn join(cluster: &str, server: &Endpoint, ca: &[u8], token: &Token) -> Result<String> {
    let user = json!({"token": token.expose()});
    assemble(cluster, cluster_entry(server, ca), "kubelet-bootstrap", user)
}

/// Like [`join`], with several `servers`. Programs other than bootkube see only the first.
pub fn join_by_any(servers: &[Endpoint], ca: &[u8], token: &Token) -> Result<String> {
    let first = servers.first().context("the cluster names no host to join by")?;
    let urls: Vec<_> = servers.iter().map(Endpoint::to_string).collect();
    let more = json!({"extensions": [{"name": SERVERS, "extension": {"servers": urls}}]});
    Ok(join("bootkube", first, ca, token)? + &yaml::to_string(&more)?)
}

/// The server URLs that [`join_by_any`] wrote.
pub fn servers(config: &Kubeconfig) -> Vec<String> {
    let ours = config.extensions.iter().flatten().find(|named| named.name == SERVERS);
    ours.and_then(|ours| serde_json::from_value(ours.extension["servers"].clone()).ok())
        .unwrap_or_default()
}

/// A kubeconfig with which a pod acts as its service account.
pub fn of_pod(server: &Endpoint) -> Result<String> {
    let account = "/var/run/secrets/kubernetes.io/serviceaccount";
    let server =
        json!({"server": server.to_string(), "certificate-authority": format!("{account}/ca.crt")});
    assemble("local", server, "pod", json!({"tokenFile": format!("{account}/token")}))
}

/// A kubeconfig for a program on a control-plane host. It refers to files, as clients reload only those.
pub fn local(identity: &str, port: u16) -> Result<String> {
    let tls = host::TLS;
    let server = json!({"server": Endpoint::local(port).to_string(), "certificate-authority": format!("{tls}/{CA}.crt")});
    let user = json!({"client-certificate": format!("{tls}/{identity}.crt"), "client-key": format!("{tls}/{identity}.key")});
    assemble("local", server, identity, user)
}

fn user_entry(certificate: &[u8], key: &[u8]) -> Value {
    let [certificate, key] = [certificate, key].map(|pem| BASE64_STANDARD.encode(pem));
    json!({"client-certificate-data": certificate, "client-key-data": key})
}

fn cluster_entry(server: &Endpoint, ca: &[u8]) -> Value {
    json!({"server": server.to_string(), "certificate-authority-data": BASE64_STANDARD.encode(ca)})
}

/// Not kube's `Kubeconfig`, whose different key order would change every file that is rendered again.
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

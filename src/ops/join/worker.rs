//! Makes this host a worker, from a bootstrap kubeconfig alone.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};

use super::{Registration, check_name, earlier, greet_any, has_joined, servers};
use crate::agent::upstreams::Upstreams;
use crate::cluster::logins;
use crate::cluster::published::Revision;
use crate::config::Endpoint;
use crate::config::token::Token;
use crate::host::preflight::{self, NodeOptions};
use crate::host::{self, LocalHost, kubelet, prepare, systemd};
use crate::k8s::{self, csr, kubeconfig};
use crate::ops::boot::{self, waits};
use crate::pki::table::KUBELET;
use crate::revision::BOOTSTRAP;
use crate::util::error::{Hint, Problems, describe, problem, refuse};
use crate::util::files::{self, PRIVATE, Tree};
use crate::util::layout::host as paths;
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

pub async fn join(
    file: &Path,
    context: Option<String>,
    urls: &[String],
    options: &NodeOptions,
    registration: Registration,
    timeout: Span,
) -> Result<()> {
    let given = k8s::read(file)?;
    let urls = if urls.is_empty() { kubeconfig::servers(&given) } else { urls.into() };
    let config = k8s::direct(k8s::configure(given, context).await?);
    let endpoint = Endpoint::parse("the server", &config.cluster_url.to_string())?;
    let servers = servers(&urls, &endpoint)?;
    let tls = Tree::from([("ca.crt".to_owned(), k8s::trusted_ca(&config)?.into())]);
    let token = token_of(&config, file)?;

    let _only_change = host::lock("command")?;
    let earlier = earlier(&tls, false)?;
    if has_joined(earlier.as_ref()) {
        return Ok(());
    }
    let connect = async |server: &Endpoint| {
        let mut config = config.clone();
        config.cluster_url = server.to_string().parse()?;
        k8s::client(config)
    };
    let (endpoint, client, version) = greet_any(&servers, connect).await?;
    let published = Revision::require(&client).await?.spec;
    let revision = &published.revision;
    say::step(format_args!("{endpoint} runs Kubernetes {version}; checking this host"));
    let pool = &registration.join_pool(&client, revision).await?;
    let needs = revision.needs(&version, pool);
    let is_resumed = earlier.is_some();
    let mut host = preflight::check_host(options, &needs, earlier, Problems::default()).await?;
    if !host.own_kubelet {
        refuse!("a kubelet is running on this host"; "stop it, or have it join by itself with --bootstrap-kubeconfig");
    }
    check_name(&client, options, &host, is_resumed).await?;

    prepare::run(options, &needs, &mut host).await?;
    revision.install_worker(&mut host, pool, registration.into_extras())?;
    let server = match Upstreams::of(&published, endpoint.to_string()) {
        Some(upstreams) => open_door(&upstreams).await.unwrap_or(endpoint),
        None => endpoint,
    };
    let bootstrap = kubeconfig::join("bootkube", &server, revision.trust.as_bytes(), &token)?;
    files::write(paths::kubeconfig(BOOTSTRAP), bootstrap, PRIVATE)?;
    let earlier_requests = csr::refusals(&client, &host.node.name).await;
    say::step("starting the kubelet and the agent");
    systemd::enable(&[systemd::KUBELET])?;

    let deadline = Deadline::after(timeout);
    let name = &host.node.name.clone();
    let joined = async {
        let node = await_node(&host, deadline).await?;
        // The registries' logins can be read only with the node's certificate.
        let logins = deadline
            .until("the registries' logins", async || logins::of(revision, &node).await)
            .await?;
        boot::pull(revision, &logins, BTreeSet::new(), &mut host).await?;
        systemd::enable(&[systemd::AGENT])?;
        if revision.kubelet.parsed.server_tls_bootstrap {
            await_serving_certificate(deadline).await?;
        }
        waits::host_status(&node, &host, deadline).await
    };
    tokio::select! {
        joined = joined => joined?,
        refusal = refusal(&client, name, &earlier_requests) => return Err(refusal),
    }
    say::note(format_args!(
        "Node {} has joined. It is Ready once the pod network runs on it.",
        host.node.name
    ));
    host.finish()
}

/// Opens the door to the API servers. Failure is only a warning: a host whose port is taken can still join.
async fn open_door(upstreams: &Upstreams) -> Option<Endpoint> {
    let opened = async {
        systemd::start(systemd::DOOR)?;
        upstreams.open().await
    };
    let warn = |error: &_| {
        say::warning(format_args!(
            "this host has no door, so it depends on the server that it joins by: {}",
            describe(error)
        ));
    };
    opened.await.inspect_err(warn).ok()
}

/// Only a token is accepted, so that an administrator's key is never left on a worker.
fn token_of(config: &kube::Config, file: &Path) -> Result<Token> {
    let token = serde_json::to_value(&config.auth_info)?["token"].as_str().and_then(Token::parse);
    token
        .with_context(|| format!("{} holds no join token", file.display()))
        .hint("use assets/auth/kubeconfig-kubelet, or what `bootkube token create` prints")
}

/// Returns a client with the kubelet's identity.
async fn await_node(host: &LocalHost, deadline: Deadline) -> Result<Client> {
    let find = async || {
        let client = k8s::local(KUBELET).await?;
        let node = Api::<Node>::all(client.clone()).get_opt(&host.node.name).await?;
        anyhow::Ok((client, node))
    };
    let last_errors = || {
        let lines = systemd::last_lines(systemd::KUBELET).join("\n    ");
        problem!("the kubelet's last errors:\n    {lines}"; "see `journalctl -u kubelet`")
    };
    let signs_in = async || find().await.map_err(|_| last_errors());
    deadline.until("the kubelet's certificate", signs_in).await?;
    // It was refused so far, and has backed off. If it heard of its pods before Services, it would fail them for 10 s.
    systemd::restart(systemd::KUBELET)?;
    let is_registered = async || match find().await {
        Ok((client, Some(_))) => Ok(client),
        _ => Err(last_errors()),
    };
    deadline.until("the node to register", is_registered).await
}

async fn await_serving_certificate(deadline: Deadline) -> Result<()> {
    let is_issued = async || {
        let found = Path::new(kubelet::SERVING_CERTIFICATE).metadata().ok();
        found.context("it has not been approved").hint(
            "see `kubectl get csr`, and `journalctl -u bootkube-agent` on a control-plane host",
        )
    };
    deadline.until("the kubelet's serving certificate", is_issued).await.map(drop)
}

/// Returns only if an agent refuses a request of this host's that is not among the `earlier` ones.
async fn refusal(client: &Client, node: &str, earlier: &[(String, String)]) -> anyhow::Error {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        let refusals = csr::refusals(client, node).await;
        if let Some((name, reason)) = refusals.iter().find(|refusal| !earlier.contains(refusal)) {
            return problem!(
                "the kubelet's certificate is refused: {reason}";
                "run `bootkube reset`, and join with another --node-name or --node-ip; or, if it is right: kubectl certificate approve {name}"
            );
        }
    }
}

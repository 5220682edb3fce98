//! Makes this host a worker, from a bootstrap kubeconfig alone.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use super::{Registration, check_name, greet, has_joined};
use crate::config::Endpoint;
use crate::config::token::Token;
use crate::host::install::Install;
use crate::host::invitation::Invitation;
use crate::host::preflight::{self, Needs, NodeOptions};
use crate::host::{self, Host, kubelet, systemd};
use crate::k8s::{self, kubeconfig};
use crate::pki::table::KUBELET;
use crate::util::error::{Hint, Problems, refuse};
use crate::util::files::{PRIVATE, Tree};
use crate::util::layout::host::{self as paths, TLS};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

pub async fn join(
    file: &Path,
    context: Option<String>,
    options: &NodeOptions,
    registration: Registration,
    timeout: Span,
) -> Result<()> {
    let config = k8s::configure(k8s::read(file)?, context).await?;
    let endpoint = Endpoint::parse("the server", &config.cluster_url.to_string())?;
    endpoint.check_others_can_join()?;
    let (ca, token) = (k8s::trusted_ca(&config)?, token_of(&config, file)?);
    let tls = Tree::from([("ca.crt".to_owned(), ca.clone().into())]);

    let _only_change = host::lock("command")?;
    let earlier = preflight::earlier(&tls, false)?;
    if has_joined(earlier.as_ref()) {
        return Ok(());
    }
    let client = k8s::client(k8s::direct(config))?;
    let version = greet(&client, &endpoint).await?;
    let invitation = Invitation::fetch(&client).await?;
    say::step(format_args!("{endpoint} runs Kubernetes {version}; checking this host"));
    let needs = Needs {
        tls: &tls,
        version: &version,
        kubelet: &invitation.kubelet.parsed,
        network: &invitation.network,
        control_plane: None,
        registry: invitation.registry.as_deref(),
    };
    let mut host = preflight::survey(options, &needs, earlier, Problems::default()).await?;
    if !host.own_kubelet {
        refuse!("a kubelet is running on this host"; "stop it, or have it join by itself with --bootstrap-kubeconfig");
    }
    check_name(&client, options, &host).await?;
    host::prepare::run(options, &needs, &mut host).await?;

    let (mut install, mut extras) = (Install::default(), registration.into_extras());
    let bootstrap = paths::kubeconfig("bootstrap");
    extras.flags.push(format!("--bootstrap-kubeconfig={bootstrap}"));
    install.add(
        bootstrap,
        kubeconfig::join("bootkube", &endpoint, ca.as_bytes(), &token)?,
        PRIVATE,
    );
    install.add_tree(TLS, &tls);
    kubelet::add_files(&mut install, &host, &invitation.kubelet, extras)?;
    // The kubelet writes this one, once it has its certificate.
    host.installed.insert(paths::kubeconfig(KUBELET).into());
    install.commit(&mut host)?;
    say::step("starting the kubelet");
    systemd::enable(&[systemd::KUBELET])?;

    await_node(&host, invitation.kubelet.parsed.server_tls_bootstrap, Deadline::after(timeout))
        .await?;
    say::note(format_args!(
        "Node {} has joined. It is Ready once the pod network runs on it.",
        host.node.name
    ));
    host.finish()
}

/// Only a token is accepted, so that an administrator's key is never left on a worker.
fn token_of(config: &kube::Config, file: &Path) -> Result<Token> {
    let token = serde_json::to_value(&config.auth_info)?["token"].as_str().and_then(Token::parse);
    token
        .with_context(|| format!("{} holds no join token", file.display()))
        .hint("use assets/auth/kubeconfig-kubelet, or what `bootkube token create` prints")
}

async fn await_node(host: &Host, serves_with_certificate: bool, deadline: Deadline) -> Result<()> {
    let is_registered = async || {
        let config =
            k8s::configure(k8s::read(Path::new(&paths::kubeconfig(KUBELET)))?, None).await?;
        anyhow::Ok(Api::<Node>::all(k8s::client(k8s::direct(config))?).get(&host.node.name).await?)
    };
    let last_errors = |_| {
        anyhow!(
            "the kubelet's last errors:\n    {}",
            systemd::last_lines(systemd::KUBELET).join("\n    ")
        )
    };
    deadline
        .until("the node to register", async || {
            is_registered().await.map_err(last_errors).hint("see `journalctl -u kubelet`")
        })
        .await?;
    if serves_with_certificate {
        let is_issued = async || {
            let found = Path::new(kubelet::SERVING_CERTIFICATE)
                .metadata()
                .ok()
                .context("it has not been approved");
            found.hint(
                "see `kubectl get csr`, and `journalctl -u bootkube-agent` on a control-plane host",
            )
        };
        deadline.until("the kubelet's serving certificate", is_issued).await?;
    }
    Ok(())
}

//! Makes this host one more control-plane host.

use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client, ResourceExt};

use super::{check_name, greet, has_joined};
use crate::assets::Assets;
use crate::config::{Component, KUBE_SYSTEM};
use crate::etcd::{Etcd, members};
use crate::fallback::Spec;
use crate::host;
use crate::host::membership::Membership;
use crate::host::preflight::{self, NodeOptions};
use crate::k8s::{self, node};
use crate::ops::boot::{Blueprint, waits};
use crate::util::error::{Hint, Problems};
use crate::util::say;
use crate::util::span::Span;
use crate::util::wait::Deadline;

pub async fn join(
    asset_dir: &Path,
    options: &NodeOptions,
    taint: bool,
    timeout: Span,
) -> Result<()> {
    let assets = Assets::read(asset_dir)?;
    let (mut blueprint, endpoint) = (Blueprint::from_assets(&assets)?, &assets.facts.endpoint);
    endpoint.check_others_can_join()?;

    let _only_change = host::lock("command")?;
    let earlier = preflight::earlier(&blueprint.tls, true)?;
    if has_joined(earlier.as_ref()) {
        return Ok(());
    }
    let cluster = k8s::as_admin(endpoint, &blueprint.current_tls()?).await?;
    blueprint.version = greet(&cluster, endpoint).await?;
    // The cluster may have been edited or upgraded since the assets were rendered.
    for component in Component::ALL {
        let spec = live_spec(&cluster, component)
            .await
            .hint("try again once `bootkube status` is healthy")?;
        blueprint.specs.insert(component, spec);
    }
    say::step(format_args!("{endpoint} runs Kubernetes {}; checking this host", blueprint.version));
    let found = Problems(blueprint.check_data().err().into_iter().collect());
    let mut host = preflight::survey(options, &blueprint.needs(), earlier, found).await?;
    check_name(&cluster, options, &host).await?;
    host::prepare::run(options, &blueprint.needs(), &mut host).await?;

    let deadline = Deadline::after(timeout);
    let others = node::control_plane(&cluster)
        .await?
        .into_iter()
        .filter(|node| node.name_any() != host.node.name);
    let peers: Vec<_> = others
        .filter_map(|node| node::internal_address(&node, host.node.address.is_ipv4()))
        .collect();
    blueprint.use_own_keys();
    blueprint.install(&mut host)?;
    if let Some(pod) = &blueprint.etcd {
        members::enter(&Etcd::new(&host::read_tls()?, peers.clone())?, &mut host, pod, deadline)
            .await?;
    }
    Membership { peers, retired: false }.save()?;
    blueprint.launch(&host)?;

    let client = waits::api(&host, deadline).await?;
    waits::control_plane_node(&client, &host, taint, deadline).await?;
    waits::handover(&client, &host, &blueprint, deadline).await?;
    say::note(format_args!("Node {} has joined the control plane.", host.node.name));
    host.finish()
}

async fn live_spec(cluster: &Client, component: Component) -> Result<Spec> {
    let daemon_set =
        Api::<DaemonSet>::namespaced(cluster.clone(), KUBE_SYSTEM).get(component.name()).await?;
    let mut spec = Spec::new(
        daemon_set
            .spec
            .and_then(|it| it.template.spec)
            .context("a DaemonSet has a pod template")?,
    );
    spec.fetch_references(cluster).await?;
    Ok(spec)
}

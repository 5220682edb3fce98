//! `bootkube start`

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::assets::charts::Release;
use crate::assets::{self, Assets};
use crate::config::Component;
use crate::config::token::{self, TTL_ANNOTATION};
use crate::etcd;
use crate::fallback::copy;
use crate::host::invitation::Invitation;
use crate::host::preflight::{self, NodeOptions};
use crate::host::{self, Host, prepare};
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{Manifest, Phase};
use crate::ops::boot::charts::Installer;
use crate::ops::boot::waits::{self, RequiredPod};
use crate::ops::boot::{Blueprint, add_ons};
use crate::pki::table::ADMIN;
use crate::pki::{self, Renew};
use crate::util::error::{Problems, describe, refuse};
use crate::util::layout::host::kubeconfig;
use crate::util::span::Span;
use crate::util::wait::Deadline;
use crate::util::{say, yaml};

#[derive(clap::Args)]
pub struct Args {
    /// The rendered assets
    #[arg(long, value_name = "DIR", default_value = "assets")]
    asset_dir: PathBuf,

    /// Check the assets and print the temporary pods; needs no root and changes nothing
    #[arg(long)]
    dry_run: bool,

    /// Stop at the first object that the API rejects
    #[arg(long)]
    strict: bool,

    /// Also wait for these pods; NAME may be the start of a pod's name
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',')]
    required_pods: Vec<RequiredPod>,

    /// Let ordinary pods run on this node
    #[arg(long)]
    no_taint: bool,

    /// How long to wait in all
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    timeout: Span,

    #[command(flatten)]
    node: NodeOptions,
}

pub async fn run(args: Args) -> Result<()> {
    let mut assets = Assets::read(&args.asset_dir)?;
    assets.warnings.iter().for_each(say::warning);
    let blueprint = Blueprint::from_assets(&assets)?;
    if args.dry_run {
        return print_temporary_pods(&blueprint, &args.node);
    }

    let _only_change = host::lock("command")?;
    let earlier = preflight::earlier(&blueprint.tls, true)?;
    if earlier.as_ref().is_some_and(|host| host.finished) {
        say::note(
            "This host runs the cluster already, so nothing was changed. Use kubectl to change the cluster.",
        );
        return Ok(());
    }
    say::step("checking this host");
    let mut found = Problems::default();
    found.check(blueprint.check_data());
    if earlier.is_none() {
        found.check(blueprint.check_is_first(&assets.facts.endpoint).await);
    }
    let mut host = preflight::survey(&args.node, &blueprint.needs(), earlier, found).await?;
    if host.node.is_unnamed() {
        say::warning(format_args!(
            "this node is named {}, which no second host can be: give --node-name, or name the host",
            host.node.name
        ));
    }
    renew_expired(&args.asset_dir, &blueprint);
    start_tokens(&mut assets, host.first_boot)?;
    prepare::run(&args.node, &blueprint.needs(), &mut host).await?;

    let deadline = Deadline::after(args.timeout);
    blueprint.install(&mut host)?;
    if let Some(pod) = &blueprint.etcd {
        etcd::pod::install(&mut host, pod, &[]).await?;
    }
    blueprint.launch(&host)?;
    let client = waits::api(&host, deadline).await?;

    let applier = Applier::new(client.clone(), deadline, args.strict);
    let charts = Installer::new(&client, &assets.releases, deadline).await?;
    let plan = assets.install_plan();
    let invitation = Invitation::manifest(&assets, blueprint.registry());
    let (mut early, late) = part(&assets);
    early.push(&invitation);

    charts.define().await?;
    let (mut rejected, ()) = tokio::try_join!(
        apply(&applier, &assets, &early),
        waits::control_plane_node(&client, &host, !args.no_taint, deadline),
    )?;
    charts.take(&plan.early).await?;
    waits::handover(&client, &host, &blueprint, deadline).await?;
    charts.take(&plan.late).await?;
    applier.await_kinds(late.iter().copied().filter(|it| !it.is_built_in())).await?;
    rejected += apply(&applier, &assets, &late).await?;
    for pod in &args.required_pods {
        waits::required_pod(&client, pod, deadline).await?;
    }
    add_ons::trouble(&client, &assets, deadline).await.into_iter().for_each(say::warning);
    conclude(host, rejected)
}

fn print_temporary_pods(blueprint: &Blueprint, node: &NodeOptions) -> Result<()> {
    let address = node.node_ip.first().copied();
    for (&component, spec) in &blueprint.specs {
        let mut pod = copy::derive(component, spec, address)?.pod;
        copy::hide_secrets(&mut pod, spec);
        say::data(format!("---\n{}", yaml::to_string(&pod)?))?;
    }
    Ok(())
}

/// The host issues its own certificates in any case. This is for the kubeconfig in the assets.
fn renew_expired(dir: &Path, blueprint: &Blueprint) {
    let now = SystemTime::now();
    if pki::certificate(&blueprint.tls, ADMIN).is_ok_and(|admin| admin.check_valid(now).is_err()) {
        match assets::renew(dir, &blueprint.plan, Renew::Expired, now) {
            Ok(issued) => say::step(format_args!(
                "renewed {} expired certificates in {}",
                issued.len(),
                dir.display()
            )),
            Err(error) => say::warning(format_args!(
                "the assets' kubeconfig has expired: {}",
                describe(&error)
            )),
        }
    }
}

/// A rendered token's life counts from the first boot, however long ago it was rendered.
fn start_tokens(assets: &mut Assets, first_boot: SystemTime) -> Result<()> {
    for secret in
        assets.manifests.iter_mut().filter(|it| it.text("/type") == Some(token::SECRET_TYPE))
    {
        if let Some(ttl) = secret.object["metadata"]["annotations"][TTL_ANNOTATION].as_str() {
            let ttl: Span = ttl
                .parse()
                .map_err(anyhow::Error::msg)
                .with_context(|| format!("{TTL_ANNOTATION} of {secret}"))?;
            token::expire(&mut secret.object, first_boot, ttl.0);
        }
    }
    Ok(())
}

/// Parts the manifests that can go in at once from those that wait for the handover and the charts:
/// webhooks, which could refuse the pods of either, and kinds that a chart's operator may define.
fn part(assets: &Assets) -> (Vec<&Manifest>, Vec<&Manifest>) {
    let all =
        assets.manifests.iter().chain(assets.releases.iter().flat_map(Release::without_hooks));
    let defined: Vec<_> = all.filter_map(Manifest::defined_group).collect();
    assets.manifests.iter().partition(|it| match Phase::of(it) {
        Phase::Interceptors => false,
        Phase::Custom => assets.releases.is_empty() || defined.contains(&it.group()),
        _ => true,
    })
}

/// Returns how many objects the API rejected, each of which has been reported.
async fn apply(applier: &Applier, assets: &Assets, manifests: &[&Manifest]) -> Result<usize> {
    let rejected = applier.apply(manifests.iter().copied(), MANAGER).await?;
    let is_rejected = |it: &Manifest| {
        rejected.0.iter().any(|error| error.to_string().starts_with(&it.to_string()))
    };
    if Component::ALL.iter().any(|&component| assets.daemon_set(component).is_ok_and(is_rejected)) {
        // There is nothing to hand over to.
        return Err(rejected.into());
    }
    rejected.0.iter().for_each(say::error);
    if !manifests.is_empty() {
        say::step(format_args!("applied {} objects", manifests.len() - rejected.0.len()));
    }
    Ok(rejected.0.len())
}

fn conclude(host: Host, rejected: usize) -> Result<()> {
    if rejected > 0 {
        refuse!(
            "the cluster is up, but the API rejected {rejected} of its objects";
            "correct the files named above, and run `bootkube start` again"
        );
    }
    host.finish()?;
    say::note(format_args!(
        "The cluster is up. On this host: export KUBECONFIG={}",
        kubeconfig(ADMIN)
    ));
    Ok(())
}

//! `bootkube start`

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use kube::Client;

use super::boot;
use super::boot::add_ons::AddOns;
use super::boot::waits::{self, RequiredPod};
use crate::assets::charts::Release;
use crate::assets::{self, Assets};
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::config::token::{self, TTL_ANNOTATION};
use crate::config::{Component, Endpoint};
use crate::fallback::{Specs, copy};
use crate::host::preflight::{self, Needs, NodeOptions};
use crate::host::{self, addresses, prepare};
use crate::k8s::apply::{Applier, Rejected};
use crate::k8s::manifest::{ApplyPhase, Manifest};
use crate::k8s::{self, MANAGER};
use crate::pki::table::ADMIN;
use crate::pki::{self, Renew};
use crate::revision::{Private, RevisionData};
use crate::rollout::live::applied::Applied;
use crate::rollout::live::{Installer, Inventory, is_token};
use crate::util::error::{Problems, describe, refuse};
use crate::util::layout::host::kubeconfig;
use crate::util::span::Span;
use crate::util::wait::{Deadline, within};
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

pub async fn run(mut args: Args) -> Result<()> {
    let mut assets = Assets::read(&args.asset_dir)?;
    assets.warnings.iter().for_each(say::warning);
    let specs = Specs::from_assets(&assets)?;
    let revision = RevisionData::from_assets(&assets, &specs)?;
    let private = revision.private()?;
    if args.dry_run {
        return print_temporary_pods(&specs, &args.node);
    }

    let _only_change = host::lock("command")?;
    let earlier = preflight::earlier(|host| pki::is_cluster(&private.tls, &host.cluster), true)?;
    if earlier.as_ref().is_some_and(|host| host.finished) {
        say::note(
            "This host runs the cluster already, so nothing was changed. Use `bootkube apply` or kubectl to change the cluster.",
        );
        return Ok(());
    }
    let is_rerun = earlier.is_some();
    say::step("checking this host");
    let mut found = Problems::default();
    found.check(boot::check_data(private));
    if earlier.is_none() {
        found.check(check_is_first(private, &assets.facts.endpoint).await);
        found.check(boot::check_address_is_free(&revision).await);
    }
    let version = assets.facts.version.clone();
    let needs = Needs {
        offline_images: assets.offline_images(),
        ..revision.needs(&version, CONTROL_PLANE_POOL)
    };
    // The assets may be from another machine, whose path of the mirror means nothing here.
    let of_config =
        assets::downloads::local_mirror(&args.asset_dir).filter(|path| Path::new(path).exists());
    args.node.sources.mirror = args.node.sources.mirror.or(of_config);
    let mut host = preflight::check_host(&args.node, &needs, earlier, found).await?;
    if host.node.is_unnamed() {
        say::warning(format_args!(
            "this node is named {}, which is not unique: give --node-name, or name the host",
            host.node.name
        ));
    }
    renew_expired(&args.asset_dir, &assets);
    start_tokens(&mut assets, host.first_boot)?;
    prepare::run(&args.node, &needs, &mut host).await?;

    boot::become_founder()?;
    boot::pull(&revision, &revision.own_logins(), boot::images(&specs, private), &mut host).await?;
    let deadline = Deadline::after(args.timeout);
    revision.install_control_plane(&mut host)?;
    boot::found_etcd(private, &mut host).await?;
    boot::launch(&specs, &host)?;
    let client = waits::api(&host, deadline).await?;

    let applier = Applier::new(client.clone(), deadline, args.strict);
    let charts = Installer::new(&client, &assets.releases, deadline).await?;
    let order = assets.install_order();
    let (early, late) = split_early_and_late(&assets);

    let mut inventory = deadline
        .until("the record of what is applied", async || Inventory::load(&client).await)
        .await?;
    inventory.expect(assets.manifests.iter().filter(|manifest| !is_token(manifest)));
    inventory.save(&client).await?;

    charts.define().await?;
    let taint = revision.has_usual_taint(!args.no_taint)?;
    let (mut rejected, (), ()) = tokio::try_join!(
        apply(&client, &applier, &early, &mut inventory),
        waits::control_plane_node(&client, &host, taint, deadline),
        boot::publish(&client, &revision, deadline),
    )?;
    let add_ons = AddOns::of(&client, &assets.manifests);
    if is_rerun {
        add_ons.retry_failed(deadline).await?;
    }
    charts.take(&order.early).await?;
    waits::handover(&client, &host, &revision, deadline).await?;
    waits::host_status(&client, &host, deadline).await?;
    charts.take(&order.late).await?;
    applier.await_kinds(late.iter().copied().filter(|manifest| !manifest.is_built_in())).await?;
    rejected += apply(&client, &applier, &late, &mut inventory).await?;
    for pod in &args.required_pods {
        waits::required_pod(&client, pod, deadline).await?;
    }
    // Checked first, as an add-on may be waiting for a rejected object.
    check_none_rejected(rejected)?;
    let applied = Applied::of_start(&assets, &revision, &inventory)?;
    tokio::try_join!(add_ons.await_working(deadline), applied.save(&client, deadline))?;
    host.finish()?;
    say::note(format_args!(
        "The cluster is up. On this host: export KUBECONFIG={}",
        kubeconfig(ADMIN)
    ));
    Ok(())
}

/// On a blank host, `start` would found a second cluster with the identity of the first.
async fn check_is_first(private: &Private, endpoint: &Endpoint) -> Result<()> {
    let is_here = endpoint.host.is_loopback() || endpoint.host.ip().is_some_and(addresses::is_own);
    if private.etcd.is_none() || is_here {
        return Ok(());
    }
    let client = k8s::as_admin(endpoint, &private.current_tls()?).await?;
    if within(Duration::from_secs(2), client.apiserver_version()).await.is_ok() {
        refuse!("this cluster is running already, at {endpoint}"; "add this host with `bootkube join --control-plane`");
    }
    Ok(())
}

fn print_temporary_pods(specs: &Specs, node: &NodeOptions) -> Result<()> {
    let address = node.node_ip.first().copied();
    for (&component, spec) in &specs.0 {
        let mut pod = copy::derive(component, spec, address)?.pod;
        copy::hide_secrets(&mut pod, spec);
        say::data(format!("---\n{}", yaml::to_string(&pod)?))?;
    }
    Ok(())
}

/// The host issues its own certificates in any case. This is for the kubeconfig in the assets.
fn renew_expired(dir: &Path, assets: &Assets) {
    let now = SystemTime::now();
    if pki::certificate(&assets.tls, ADMIN).is_ok_and(|admin| admin.check_valid(now).is_err()) {
        match assets
            .pki_policy()
            .and_then(|policy| assets::renew(dir, &policy, Renew::Expired, now))
        {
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
    let has_token_type =
        |manifest: &&mut Manifest| manifest.text("/type") == Some(token::SECRET_TYPE);
    for secret in assets.manifests.iter_mut().filter(has_token_type) {
        if let Some(ttl) = secret.object["metadata"]["annotations"][TTL_ANNOTATION].as_str() {
            let ttl: Span = ttl
                .parse()
                .map_err(anyhow::Error::msg)
                .with_context(|| format!("{TTL_ANNOTATION} of {secret}"))?;
            token::start(&mut secret.object, first_boot, ttl.0);
        }
    }
    Ok(())
}

/// Splits the manifests that can go in at once from those that wait for the handover and the charts:
/// webhooks, which could refuse the pods of either, and kinds that a chart's operator may define.
fn split_early_and_late(assets: &Assets) -> (Vec<&Manifest>, Vec<&Manifest>) {
    let all =
        assets.manifests.iter().chain(assets.releases.iter().flat_map(Release::without_hooks));
    let defined: Vec<_> = all.filter_map(Manifest::defined_group).collect();
    assets.manifests.iter().partition(|manifest| match ApplyPhase::of(manifest) {
        ApplyPhase::Interceptors => false,
        ApplyPhase::Custom => assets.releases.is_empty() || defined.contains(&manifest.group()),
        _ => true,
    })
}

/// Returns how many objects the API rejected, each of which has been reported.
async fn apply(
    client: &Client,
    applier: &Applier,
    manifests: &[&Manifest],
    inventory: &mut Inventory,
) -> Result<usize> {
    if manifests.is_empty() {
        return Ok(0);
    }
    let record = |manifest: &Manifest, live: &_| {
        if !is_token(manifest) {
            inventory.record_applied(manifest, live);
            inventory.note([manifest].into_iter());
        }
    };
    let rejected = applier.apply_and_tell(manifests.iter().copied(), MANAGER, record).await;
    inventory.save(client).await?;
    let rejected = rejected?;
    let mut objects = rejected.0.iter().filter_map(|error| error.downcast_ref::<Rejected>());
    let is_component = |name: &str| Component::ALL.iter().any(|component| component.name() == name);
    if objects.any(|object| object.kind == "DaemonSet" && is_component(&object.name)) {
        // There is nothing to hand over to.
        return Err(rejected.into());
    }
    rejected.0.iter().for_each(say::error);
    say::step(format_args!("applied {} objects", manifests.len() - rejected.0.len()));
    Ok(rejected.0.len())
}

fn check_none_rejected(rejected: usize) -> Result<()> {
    if rejected > 0 {
        refuse!(
            "the cluster is up, but the API rejected {rejected} of its objects";
            "correct the files named above, and run `bootkube start` again"
        );
    }
    Ok(())
}

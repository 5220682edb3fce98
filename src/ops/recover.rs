//! `bootkube recover`

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures::{StreamExt, stream};
use http::Request;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt};
use rustls::CertificateError;

use crate::agent::follow::attempt;
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::config::{Component, KUBE_SYSTEM, KUBELET_PORT};
use crate::etcd::{self, Etcd, restore};
use crate::fallback::{CopyPod, History};
use crate::host::containers::Containers;
use crate::host::membership::Membership;
use crate::host::preflight::{self, Needs, NodeOptions};
use crate::host::process::Process;
use crate::host::store::Store;
use crate::host::{self, LocalHost, addresses, prepare, systemd};
use crate::k8s::{lease, node};
use crate::migrate;
use crate::ops::backup::{Backup, BackupAccess, StoredBackup};
use crate::ops::boot::{self, waits};
use crate::pki::https::{self, Https};
use crate::pki::{self, table::CA};
use crate::revision::parts;
use crate::rollout::live::members;
use crate::rollout::live::{Credentials, Live};
use crate::util::error::{Problems, refuse};
use crate::util::files::{self, PRIVATE, Tree};
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::some_of;
use crate::util::wait::{Deadline, within};

/// The record of an unfinished recovery: the date of the backup that this host's etcd data is from.
const RECOVERY: &str = "recovery";
const NODE_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// A backup's file or s3:// URL, or such a folder for the newest in it
    #[arg(long, value_name = "BACKUP")]
    from: PathBuf,

    #[command(flatten)]
    access: BackupAccess,

    /// Move this host's etcd data aside, where it is kept, instead of refusing
    #[arg(long)]
    move_data_aside: bool,

    /// Go on though an etcd with other keys answers at the address of one of the backup's hosts
    #[arg(long)]
    force: bool,

    /// How long to wait in all
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,

    #[command(flatten)]
    node: NodeOptions,
}

pub async fn run(args: Args) -> Result<()> {
    let source = StoredBackup::open(&args.from, &args.access).await?;
    let mut backup = source.read(&mut io::sink())?;
    raise_quota_if_full(&mut backup)?;
    let Backup { revision, specs, created, .. } = &backup;
    let private = revision.private()?;
    let version = specs.version()?;
    say::step(format_args!("the backup of {created} is whole; it is of Kubernetes {version}"));

    let _only_change = host::lock("command")?;
    let earlier = preflight::earlier(|host| pki::is_cluster(&private.tls, &host.cluster), true)?;
    let is_resumed = Store::host().load::<String>(RECOVERY)?.as_ref() == Some(created);
    let to_restore = private.etcd.as_ref().filter(|pod| !(is_resumed && etcd::pod::has_data(pod)));
    let mut found = Problems::default();
    if let Some(pod) = to_restore {
        found.check(check_data(pod, args.move_data_aside));
        found.check(check_others_are_gone(&backup, args.force).await);
    }
    if earlier.is_none() {
        found.check(boot::check_address_is_free(revision).await);
    }
    let needs = Needs {
        offline_images: boot::images(specs, private),
        ..revision.needs(&version, CONTROL_PLANE_POOL)
    };
    let mut host = preflight::check_host(&args.node, &needs, earlier, found).await?;
    prepare::run(&args.node, &needs, &mut host).await?;
    boot::pull(revision, &revision.own_logins(), boot::images(specs, private), &mut host).await?;

    let deadline = Deadline::after(args.timeout);
    forget_the_old_cluster()?;
    revision.install_control_plane(&mut host)?;
    if let Some(pod) = to_restore {
        stop_the_old_api_server(&host).await?;
        etcd::pod::stop(&host).await?;
        etcd::pod::set_data_aside(pod)?;
        Store::host().save(RECOVERY, created)?;
        let unpack =
            |path: &Path| files::write_with(path, PRIVATE, |file| source.read(file).map(drop));
        restore::run(&host, pod, humantime::parse_rfc3339(created)?, unpack, deadline).await?;
    }
    boot::found_etcd(private, &mut host).await?;
    let restored = SystemTime::now();
    boot::launch(specs, &host)?;

    let client = waits::api(&host, deadline).await?;
    if private.etcd.is_some() {
        deadline
            .until("the controllers' leases", async || free_lost_leases(&client, restored).await)
            .await?;
    }
    take_the_lost_hosts_place(&client, &host, deadline).await?;
    let whole = async || migrate::cluster::with_endpoint(&client, revision).await;
    boot::publish(&client, &deadline.until("the endpoint", whole).await?, deadline).await?;
    // End the backup's rollout now: the agent follows no turn until this command has ended.
    Live::new(client.clone(), Credentials::ThisHost, args.timeout).abandon().await?;
    waits::handover(&client, &host, revision, deadline).await?;
    waits::host_status(&client, &host, deadline).await?;
    let ipv4 = host.node.address.is_ipv4();
    host.finish()?;
    Store::host().remove(RECOVERY)?;
    if let Some(names) = some_of(nodes_with_unknown_ca(&client, &private.tls, ipv4).await) {
        say::warning(format_args!(
            "the CA was rotated after this backup, so these hosts must be reset and join again: {names}"
        ));
    }
    say::note(format_args!("The cluster is back, as it was at {created}."));
    Ok(())
}

/// A backup of an etcd at its quota would give a cluster that takes no write.
fn raise_quota_if_full(backup: &mut Backup) -> Result<()> {
    let mut private = backup.revision.private()?.clone();
    let pod = private.etcd.as_mut();
    if let Some(quota) = pod.and_then(|pod| etcd::quota::make_room(pod, backup.snapshot_bytes)) {
        say::warning(format_args!(
            "etcd's data is at its quota, so that is raised to {quota} bytes"
        ));
        backup.revision = backup.revision.public().with(private)?;
        backup.revision.adopted.insert(parts::ETCD.into());
    }
    Ok(())
}

/// The nodes whose kubelet answers with a certificate of a CA that `tls` does not know.
async fn nodes_with_unknown_ca(client: &Client, tls: &Tree, ipv4: bool) -> Vec<String> {
    let name_if_unknown = async |node: Node| {
        let https = Https::new(tls, CA, None).ok()?;
        let address = node::internal_address(&node, ipv4)?;
        let to = (address, KUBELET_PORT).into();
        let name = address.to_string();
        let error =
            within(NODE_CHECK_TIMEOUT, https.send(to, &name, Request::default())).await.err()?;
        (*https::refusal(&error)? == CertificateError::UnknownIssuer.into())
            .then(|| node.name_any())
    };
    let nodes = within(NODE_CHECK_TIMEOUT, node::all(client)).await.unwrap_or_default();
    let answers: Vec<_> = stream::iter(nodes).map(name_if_unknown).buffered(200).collect().await;
    answers.into_iter().flatten().collect()
}

fn check_data(pod: &Pod, may_move: bool) -> Result<()> {
    if etcd::pod::has_data(pod) && !may_move {
        refuse!("{} holds etcd data", etcd::pod::data_dir(pod).display(); "give --move-data-aside, which keeps it beside the restored data");
    }
    Ok(())
}

/// Two clusters with one identity would both give orders to the same nodes.
async fn check_others_are_gone(backup: &Backup, force: bool) -> Result<()> {
    let etcd = Etcd::new(&backup.revision.private()?.current_tls()?, Vec::new())?;
    let peers = Membership::load(&Store::host()).peers;
    let known = backup.addresses.iter().chain(&peers).copied();
    for other in known.filter(|&address| !addresses::is_own(address)) {
        match etcd.read_at(other).await {
            Ok(()) => refuse!(
                "the cluster's etcd still has a quorum, at {other}";
                "to replace a host, use `bootkube join --control-plane`; to go back to the backup, reset the other hosts first"
            ),
            Err(error) if !force && https::refusal(&error).is_some() => refuse!(
                "an etcd with other keys runs at {other}, as this cluster's does if they were rotated after the backup";
                "reset that host first; if it now belongs to another cluster, give --force"
            ),
            Err(_) => {}
        }
    }
    Ok(())
}

/// On a host that survived, the agent knows peers, specs and changes under way that the restored cluster does not have.
fn forget_the_old_cluster() -> Result<()> {
    systemd::disable(systemd::AGENT)?;
    systemd::stop(systemd::DOOR)?;
    Membership::default().save(&Store::host())?;
    let store = &Store::host();
    attempt::forget_all(store)?;
    Component::ALL.into_iter().try_for_each(|component| History { store, component }.forget())
}

/// Without etcd the old API server lets every call hang, and a kubelet starts no pod while its calls hang.
async fn stop_the_old_api_server(host: &LocalHost) -> Result<()> {
    if host.own_kubelet {
        systemd::disable(systemd::KUBELET)?;
    }
    CopyPod { host, component: Component::ApiServer }.remove()?;
    let running = Containers::default().named(Component::ApiServer.name()).await?;
    running.into_iter().for_each(Process::kill);
    Ok(())
}

/// Their holders are gone with the old etcd, and the new controllers would wait for each lease to run out.
async fn free_lost_leases(client: &Client, restored: SystemTime) -> Result<()> {
    let leases = Api::<Lease>::namespaced(client.clone(), KUBE_SYSTEM);
    for name in [Component::ControllerManager, Component::Scheduler].map(Component::name) {
        let Some(lease) = leases.get_opt(name).await? else { continue };
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        if renewed.is_some_and(|renewed| SystemTime::from(renewed.0) < restored) {
            lease::free(&leases, lease).await?;
        }
    }
    Ok(())
}

async fn take_the_lost_hosts_place(
    client: &Client,
    host: &LocalHost,
    deadline: Deadline,
) -> Result<()> {
    let lost =
        deadline.until("the list of nodes", async || node::control_plane(client).await).await?;
    waits::control_plane_node(client, host, lost.iter().any(node::is_tainted), deadline).await?;
    // With an external etcd, the other hosts may be alive and well.
    let are_gone = host.control_plane.is_some_and(|plane| plane.runs_etcd);
    for name in
        lost.iter().map(ResourceExt::name_any).filter(|name| are_gone && *name != host.node.name)
    {
        let forget = async || members::forget(client, &name).await;
        deadline.until(&format!("removing node {name}"), forget).await?;
        say::step(format_args!("removed node {name}, which is not part of the recovered etcd"));
    }
    Ok(())
}

//! Makes this host one more control-plane host. Of the assets it needs only the CA's key, and the endpoint.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client, ResourceExt};

use super::{check_name, earlier, greet_any, has_joined, servers};
use crate::assets::Assets;
use crate::cluster::published::Revision;
use crate::cluster::record::{self, Host};
use crate::cluster::{Claim, ClusterKey, lock};
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::config::{Endpoint, KUBE_SYSTEM};
use crate::etcd::{self, Etcd, members};
use crate::fallback::Specs;
use crate::host::membership::Membership;
use crate::host::preflight::{self, Needs, NodeOptions};
use crate::host::store::Store;
use crate::host::{self, LocalHost, prepare};
use crate::k8s::{self, gone, node};
use crate::ops::boot::{self, waits};
use crate::ops::reset::teardown;
use crate::revision::{Private, RevisionData};
use crate::rollout::live::fleet;
use crate::rollout::live::members::forget;
use crate::util::error::{Hint, Problems, describe};
use crate::util::span::Span;
use crate::util::wait::{Deadline, unless_interrupted};
use crate::util::{files::Tree, say};

/// An agent that is up answers within a second or two.
const REPLY_TIMEOUT: Span = Span(Duration::from_secs(60));

pub async fn join(
    asset_dir: &Path,
    urls: &[String],
    options: &NodeOptions,
    taint: bool,
    timeout: Span,
) -> Result<()> {
    let assets = Assets::read(asset_dir)?;
    let servers = servers(urls, &assets.facts.endpoint)?;
    let tls = Private::from_assets(&assets)?.current_tls()?;

    let _only_change = host::lock("command")?;
    let earlier = earlier(&tls, true)?;
    if has_joined(earlier.as_ref()) {
        return Ok(());
    }
    let connect = async |server: &Endpoint| k8s::as_admin(server, &tls).await;
    let (endpoint, cluster, version) = greet_any(&servers, connect).await?;
    let revision = Revision::require(&cluster).await?.spec.revision;
    say::step(format_args!("{endpoint} runs Kubernetes {version}; checking this host"));
    let is_resumed = earlier.is_some();
    let needs = revision.needs(&version, CONTROL_PLANE_POOL);
    let mut host = preflight::check_host(options, &needs, earlier, Problems::default()).await?;
    check_name(&cluster, options, &host, is_resumed).await?;

    let admission = Admission { cluster: &cluster, tls: &tls, options, taint };
    lock::queue(&endpoint, &tls, "join", timeout, admission.run(&mut host, timeout)).await?;
    say::note(format_args!("Node {} has joined the control plane.", host.node.name));
    host.finish()
}

/// The part of a join during which no rollout may change the cluster.
struct Admission<'a> {
    cluster: &'a Client,
    /// The keys that prove the right to join.
    tls: &'a Tree,
    options: &'a NodeOptions,
    taint: bool,
}

impl Admission<'_> {
    async fn run(self, host: &mut LocalHost, timeout: Span) -> Result<()> {
        let Self { cluster, tls, options, taint } = self;
        let mut others = fleet::list(cluster).await?;
        others.retain(|other| other.name != host.node.name);
        fleet::check_none_outdated(&others)?;
        let specs = Specs::from_cluster(cluster)
            .await
            .hint("try again once `bootkube status` is healthy")?;
        let revision = take_revision(cluster, host, tls).await?;
        let private = revision.private()?;
        boot::check_data(private)?;
        let peers = peers(cluster, host, tls).await?;
        let etcd = Etcd::new(&private.current_tls()?, peers.clone())?;
        if let Some(pod) = &private.etcd {
            members::check_may_enter(&etcd, host, pod).await?;
        }

        let (version, images) = (specs.version()?, boot::images(&specs, private));
        let needs = Needs {
            offline_images: images.clone(),
            ..revision.needs(&version, CONTROL_PLANE_POOL)
        };
        prepare::run(options, &needs, host).await?;
        boot::pull(&revision, &revision.own_logins(), images, host).await?;
        revision.install_control_plane(host)?;
        Membership { peers, ..Membership::default() }.save(&Store::host())?;
        let deadline = Deadline::after(timeout);
        let entered =
            unless_interrupted(enter(&revision, &specs, &etcd, host, taint, deadline)).await;
        if entered.is_err()
            && let Err(left) = withdraw(cluster, private, &etcd, host).await
        {
            say::warning(format_args!(
                "this host may still be in the cluster: {}",
                describe(&left)
            ));
        }
        entered
    }
}

/// The temporary API server first runs on the other hosts' etcd, which tests this host's keys, files and images.
async fn enter(
    revision: &RevisionData,
    specs: &Specs,
    etcd: &Etcd,
    host: &mut LocalHost,
    taint: bool,
    deadline: Deadline,
) -> Result<()> {
    boot::launch(specs, host)?;
    let client = waits::api(host, deadline).await?;
    let secrets = Api::<Secret>::namespaced(client.clone(), KUBE_SYSTEM);
    let decrypts = async || Ok(secrets.list_metadata(&ListParams::default().limit(20)).await?);
    deadline.until("this host's API to read Secrets", decrypts).await?;
    if let Some(pod) = &revision.private()?.etcd {
        members::enter(etcd, host, pod, deadline).await?;
    }
    let taint = revision.has_usual_taint(taint)?;
    waits::control_plane_node(&client, host, taint, deadline).await?;
    waits::handover(&client, host, revision, deadline).await?;
    waits::host_status(&client, host, deadline).await
}

/// Undoes a failed join: removes the etcd member, the Node and the pods. The files stay for the next try.
async fn withdraw(
    cluster: &Client,
    private: &Private,
    etcd: &Etcd,
    host: &LocalHost,
) -> Result<()> {
    say::step("taking this host out of the cluster again");
    if let Some(member) = members::find(etcd, host, private.etcd.as_ref()).await? {
        members::leave(etcd, &member).await?;
    }
    teardown::stop(host).await?;
    teardown::remove_copies(host)?;
    if let Some(pod) = &private.etcd {
        etcd::pod::stop(host).await?;
        etcd::pod::set_data_aside(pod)?;
    }
    // Retried, as the endpoint may have led to this host, whose API has just stopped.
    let forget = async || forget(cluster, &host.node.name).await;
    Deadline::after(REPLY_TIMEOUT).until("removing this host's Node", forget).await
}

/// Fetches and decrypts the revision, once the agents have added any hand edit that all their hosts share.
async fn take_revision(cluster: &Client, host: &LocalHost, tls: &Tree) -> Result<RevisionData> {
    let hosts = Api::<Host>::all(cluster.clone());
    let name = format!("joining.{}", host.node.name);
    let withdraw = async || gone(hosts.delete(&name, &DeleteParams::default()).await);
    withdraw().await?;
    let request = Host::claiming(&name, Claim::new(&host.node, tls)?);
    hosts.create(&PostParams::default(), &request).await?;
    let open = async || {
        ensure!(hosts.get_opt(&name).await?.is_none(), "no agent has answered");
        Revision::require(cluster).await?.spec.open(cluster, &ClusterKey::of(tls)?).await
    };
    let hint = "see `bootkube status`, and `journalctl -u bootkube-agent` on a control-plane host";
    let revision = Deadline::after(REPLY_TIMEOUT)
        .until("the cluster's keys", async || open().await.hint(hint))
        .await;
    withdraw().await?;
    revision
        .inspect(|taken| say::step(format_args!("took the cluster's revision {}", taken.number)))
}

/// Addresses to try etcd at. They need no trust: etcd's certificate is checked, and it lists the real peers.
async fn peers(cluster: &Client, host: &LocalHost, tls: &Tree) -> Result<Vec<IpAddr>> {
    let claims = record::claims(&record::members(cluster).await?, tls);
    let claimed =
        claims.iter().filter_map(|claim| Some((claim.name.clone(), *claim.addresses.first()?)));
    let labelled = node::control_plane(cluster).await?.into_iter().filter_map(|node| {
        Some((node.name_any(), node::internal_address(&node, host.node.address.is_ipv4())?))
    });
    let mut others: std::collections::BTreeMap<_, _> = labelled.chain(claimed).collect();
    others.remove(&host.node.name);
    Ok(others.into_values().collect())
}

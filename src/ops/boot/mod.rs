//! Makes this host a control-plane host: the steps that `start`, `join` and `recover` share.
//!
//! None of them runs a temporary copy itself. They seed the agent with specs and wait for it, so
//! there is one handover, and killing the command does not interrupt it.

pub mod add_ons;
pub mod waits;

use std::collections::BTreeSet;

use anyhow::Result;
use kube::Client;

use crate::cluster;
use crate::cluster::published::{self, Revision};
use crate::config::images::ImageName;
use crate::config::registries::Logins;
use crate::fallback::Specs;
use crate::host::images::HostImages;
use crate::host::runtime::Runtime;
use crate::host::store::Store;
use crate::host::virtual_address::Link;
use crate::host::{LocalHost, kubelet, registries, systemd};
use crate::k8s::pod;
use crate::revision::{Private, RevisionData};
use crate::util::say;
use crate::util::wait::Deadline;
use crate::{etcd, pki};

/// The record that `remote::Survey` looks for.
const FOUNDER: &str = "founder";

/// Refuses etcd data that an earlier cluster left: its Secrets would not decrypt with these keys.
pub fn check_data(private: &Private) -> Result<()> {
    let is_cluster = |id: &str| pki::is_cluster(&private.tls, id);
    private
        .etcd
        .iter()
        .try_for_each(|pod| etcd::pod::check_owner(&etcd::pod::data_dir(pod), is_cluster))
}

/// Marks this as the host that runs `start`, so that `apply` resumes that here and on no other.
pub fn become_founder() -> Result<()> {
    Store::host().save(FOUNDER, &true).map(drop)
}

pub fn is_founder() -> Result<bool> {
    Ok(Store::host().load(FOUNDER)?.unwrap_or(false))
}

/// The first host takes the virtual address even if another machine has it, so check before. An address
/// on none of this host's links is reported by the preflight checks.
pub async fn check_address_is_free(revision: &RevisionData) -> Result<()> {
    match revision.virtual_address.and_then(|address| Link::of(address).ok()) {
        Some(link) => link.check_is_free().await,
        None => Ok(()),
    }
}

/// The images without which a control-plane host cannot come up, by their whole names.
pub fn images(specs: &Specs, private: &Private) -> BTreeSet<String> {
    let pods =
        specs.0.values().map(|spec| &spec.pod).chain(private.etcd.iter().flat_map(|pod| &pod.spec));
    pods.flat_map(pod::images).map(|image| ImageName::parse(image).to_string()).collect()
}

/// Tells the runtime of the registries, and pulls `images`, so that a pull that cannot work fails here.
pub async fn pull(
    revision: &RevisionData,
    logins: &Logins,
    mut images: BTreeSet<String>,
    host: &mut LocalHost,
) -> Result<()> {
    let socket = &match host.own_kubelet {
        true => revision.kubelet.parsed.runtime_socket().to_owned(),
        false => kubelet::runtime_socket(),
    };
    registries::install(host, &revision.registries, logins, socket).await?;
    // A kubelet with logins of its own may pull what the runtime alone cannot.
    if !host.own_kubelet || kubelet::has_own_logins(&revision.kubelet.unit) {
        return Ok(());
    }
    images.extend(Runtime::ask(socket).await?.pause_image);
    HostImages::at(socket).await?.pull_missing(&images).await
}

/// Has the kubelet run an etcd of this one member, unless etcd is external.
pub async fn found_etcd(private: &Private, host: &mut LocalHost) -> Result<()> {
    match &private.etcd {
        Some(pod) => etcd::pod::install(host, pod, &[]).await,
        None => Ok(()),
    }
}

/// Starts the agent, which writes the temporary copies' static pods, and the kubelet, which runs them.
///
/// Both are restarted if an earlier run left them. A kubelet that has not reached the API yet never lets
/// go of a static pod, and so would not start a corrected pod of the same name.
pub fn launch(specs: &Specs, host: &LocalHost) -> Result<()> {
    specs.seed(&Store::host())?;
    if host.own_kubelet {
        say::step("starting the agent and the kubelet");
        systemd::enable(&[systemd::AGENT, systemd::KUBELET])
    } else {
        say::step("starting the agent; the kubelet that runs already is used as it is");
        systemd::enable(&[systemd::AGENT])
    }
}

/// Publishes `revision` as the cluster's. If etcd's data already holds one, this gets the next number.
pub async fn publish(admin: &Client, revision: &RevisionData, deadline: Deadline) -> Result<()> {
    cluster::install(admin, deadline).await?;
    let attempt = async || {
        let before = Revision::fetch(admin).await?;
        let number = published::publish(admin, revision, before.as_ref()).await?;
        Ok(RevisionData { number, ..revision.clone() })
    };
    deadline.until("publishing the revision", attempt).await?.save(&Store::host())
}

//! Keeps this host's records whole. One that has lost both copies is rebuilt, from what runs or from the cluster.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::Agent;
use super::control::Controller;
use crate::cluster::ClusterKey;
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::config::timing::PROBE_INTERVAL;
use crate::host::kubelet::{self, RunningKubelet};
use crate::host::store::Store;
use crate::host::{self, LocalHost, LocalNode, install, membership, systemd};
use crate::k8s::cache;
use crate::revision::parts::{self, Given, Part};
use crate::revision::{self, RevisionData};
use crate::util::error::describe;
use crate::util::layout::host::{AUTH, FILES, KUBELET_CONFIG, PROGRAM, STATIC_PODS, TLS, UNITS};

const CHECK_INTERVAL: Duration = Duration::from_secs(20);
/// The revision's `files/` may be large.
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn run(agent: &Agent) {
    let round = async || {
        // A command or the previous agent may be about to write.
        if host::is_locked("command") || agent.is_on_trial() || !agent.is_set_up()? {
            return Ok(Some(PROBE_INTERVAL));
        }
        let lost = agent.store.change(Store::mend).await?;
        let mut faults = Vec::new();
        for name in &lost {
            tracing::warn!("both copies of the record {name} are damaged");
            let failure = Box::pin(rebuild(agent, name)).await.err();
            faults.extend(
                failure.map(|error| format!("its record {name} is damaged: {}", describe(&error))),
            );
            agent.mended.send_replace(());
        }
        if lost.is_empty() && Given::load(&agent.store)?.is_none() {
            // Without this record, the host follows no revision.
            Box::pin(rebuild(agent, parts::GIVEN)).await?;
            agent.mended.send_replace(());
        }
        agent.fault("records", faults.pop());
        Ok(Some(if lost.is_empty() { CHECK_INTERVAL } else { 2 * PROBE_INTERVAL }))
    };
    Controller::new("mend this host's records").taking_at_most(ROUND_TIMEOUT).run(round).await;
}

async fn rebuild(agent: &Agent, name: &str) -> Result<()> {
    let (store, here) = (&agent.store, agent.host.clone());
    match name {
        host::RECORD => store.change(|_| here.finish()).await,
        parts::GIVEN => {
            let (revision, pool) = clusters_revision(agent).await?;
            // What differs from the cluster's revision stays, as hand edits.
            store
                .change(move |store| {
                    Given { fingerprint: None, ..Given::all_of(&revision, &here, &pool)? }
                        .save(store)
                })
                .await
        }
        revision::RECORD => {
            let (revision, pool) = clusters_revision(agent).await?;
            let runs = Given::load(store).ok().flatten().and_then(|given| given.fingerprint);
            let is_behind = runs.is_some_and(|runs| runs != revision.fingerprint(&pool));
            store
                .change(move |store| {
                    if is_behind { store.remove(revision::RECORD) } else { revision.save(store) }
                })
                .await
        }
        // With no such record, the host would take itself for the only one.
        membership::RECORD => anyhow::bail!("it is being read from etcd"),
        // The controller that owns it writes it again, or can do without.
        _ => {
            let name = name.to_owned();
            store.change(move |store| store.remove(&name)).await
        }
    }
}

/// With the pool that it has this host in.
async fn clusters_revision(agent: &Agent) -> Result<(RevisionData, String)> {
    let seen = cache::only(&agent.published).flatten().zip(cache::only(&agent.record));
    let (published, record) = seen.context("the cluster's revision has not been read yet")?;
    if agent.host.control_plane.is_some() {
        let revision =
            published.spec.open(&agent.client, &ClusterKey::of(&host::read_tls()?)?).await?;
        return Ok((revision, CONTROL_PLANE_POOL.into()));
    }
    let (revision, spec) =
        (published.spec.revision, record.map(|host| host.spec).unwrap_or_default());
    let pool = revision.pool_of(agent.name(), spec.pool()).into();
    Ok((revision, pool))
}

/// This host's record, which the agent cannot start without. If it is lost, the revision and the kubelet tell.
pub fn local_host() -> Result<Option<LocalHost>> {
    LocalHost::load().or_else(|error| match Store::host().mend() {
        Ok(lost) if lost.iter().any(|name| name == host::RECORD) => {
            host_as_installed().and_then(|host| host.save().map(|()| Some(host))).context(error)
        }
        _ => Err(error),
    })
}

fn host_as_installed() -> Result<LocalHost> {
    let revision = RevisionData::load(&Store::host())?.context("it has no revision")?;
    let own_kubelet = Path::new(kubelet::ENVIRONMENT).exists();
    let kubelet = match own_kubelet {
        true => RunningKubelet::installed()?,
        false => RunningKubelet::find().context("its kubelet does not run")?,
    };
    let name = kubelet.name.unwrap_or_else(host::hostname).to_lowercase();
    let mut host = LocalHost {
        node: LocalNode::choose(name, &kubelet.addresses, &revision.network)?,
        control_plane: revision.private.as_ref().map(|_| revision.control_plane),
        static_pod_dir: kubelet.config.static_pod_path.unwrap_or(STATIC_PODS.into()),
        cluster: revision.cluster.clone(),
        network: revision.network.clone(),
        first_boot: SystemTime::now(),
        finished: true,
        installed: BTreeSet::new(),
        own_kubelet,
    };
    let in_own_folders = [TLS, AUTH, FILES].into_iter().flat_map(WalkDir::new).flatten();
    let in_own_folders =
        in_own_folders.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path());
    let parts =
        revision.parts()?.into_keys().filter(|name| own_kubelet || !Part::of(name).is_of_kubelet());
    let parts: Vec<_> = parts.map(|name| Part::of(&name).path(&host)).collect();
    let units = [systemd::AGENT, systemd::DOOR].map(|unit| Path::new(UNITS).join(unit));
    let of_kubelet = [KUBELET_CONFIG, kubelet::ENVIRONMENT].into_iter().filter(|_| own_kubelet);
    let named = of_kubelet.chain([PROGRAM]).map(PathBuf::from);
    host.installed = in_own_folders
        .chain(parts)
        .chain(units)
        .chain(named)
        .chain(install::all_displaced())
        .collect();
    Ok(host)
}

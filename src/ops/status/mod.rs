//! The state of the whole cluster, put together from its Nodes and Host objects.

mod backups;
mod judge;
mod rollout;
mod wait;
mod write;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use kube::{Client, ResourceExt};

pub use self::backups::Backups;
use self::backups::HostFolder;
use self::judge::Seen;
pub use self::judge::{HostSummary, Overview};
use self::rollout::Unfinished;
use crate::cluster::NEEDS_READER;
use crate::cluster::backups::Log;
use crate::cluster::published::Revision;
use crate::cluster::record::{self, HostStatus, NotServed, Role};
use crate::config::CONTROL_PLANE;
use crate::fallback::report::Report;
use crate::host::{self, LocalHost, systemd};
use crate::k8s::{self, Access, node};
use crate::pki::{self, table::CA};
use crate::util::error::{describe, hint_of, problem};
use crate::util::wait::within;

const API_CALL_TIMEOUT: Duration = Duration::from_secs(5);

impl Overview {
    /// On a control-plane host, this works while the API is down.
    pub async fn gather(access: &Access) -> Result<Self> {
        let config = access.config().await?;
        let here = LocalHost::load_control_plane().ok().filter(|_| is_of_this_host(&config));
        let client = k8s::client(config)?;
        let seen_hosts = within(API_CALL_TIMEOUT, from_api(&client)).await;
        let failure = if seen_hosts.is_ok() { write::failure(&client).await } else { None };
        let revision = match seen_hosts {
            Ok(_) => within(API_CALL_TIMEOUT, Revision::fetch(&client)).await.ok().flatten(),
            Err(_) => None,
        };
        let every = seen_hosts
            .iter()
            .flat_map(BTreeMap::values)
            .filter(|seen| seen.role == Some(Role::ControlPlane))
            .filter_map(|seen| seen.status.as_ref()?.backs_up_every)
            .max_by_key(|every| every.0);
        let folders = seen_hosts.iter().flatten().filter_map(backup_folder_of).collect();
        let rollout = match seen_hosts {
            Ok(_) => within(API_CALL_TIMEOUT, Unfinished::in_cluster(&client)).await.ok().flatten(),
            Err(_) => None,
        };
        let mut overview = Self::with_this_host(here.map(|(host, _)| host), seen_hosts)?;
        overview.rotation = revision.and_then(|current| current.spec.revision.keys.underway);
        overview.problems.extend(rollout.as_ref().and_then(|rollout| rollout.problem.clone()));
        overview.rollout = rollout;
        overview.problems.splice(..0, failure);
        if let Some(every) = every
            && let Ok(log) = within(API_CALL_TIMEOUT, Log::fetch(&client)).await
        {
            let backups = Backups::judge(every, log, folders, SystemTime::now());
            overview.problems.extend(backups.problems.clone());
            overview.warnings.extend(backups.warning.clone());
            overview.backups = Some(backups);
        }
        overview.healthy = overview.problems.is_empty();
        Ok(overview)
    }

    fn with_this_host(
        here: Option<LocalHost>,
        seen_hosts: Result<BTreeMap<String, Seen>>,
    ) -> Result<Self> {
        let Some(here) = here else {
            return Ok(Self::judge(seen_hosts.map_err(explain)?, None));
        };
        let api_error = seen_hosts.as_ref().err().map(describe);
        let mut hosts = seen_hosts.unwrap_or_default();
        let own = hosts.entry(here.node.name).or_default();
        let status = HostStatus::read_local().ok();
        *own = Seen {
            role: Some(Role::ControlPlane),
            report: Report::read_local().ok(),
            is_alive: systemd::is_active(systemd::AGENT)
                && !status.as_ref().is_some_and(HostStatus::is_stale),
            status,
            ..std::mem::take(own)
        };
        Ok(Self::judge(hosts, api_error))
    }

    pub async fn of(client: &Client) -> Result<Self> {
        Ok(Self::judge(within(API_CALL_TIMEOUT, from_api(client)).await?, None))
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    let cause = describe(&error);
    match k8s::status_of(&error) {
        Some(403) => problem!("{cause}"; "{NEEDS_READER}"),
        _ => problem!(
            "the API does not answer: {cause}"; "{}",
            hint_of(&error).unwrap_or("on a control-plane host, `sudo bootkube status` works without the API")
        ),
    }
}

fn backup_folder_of((node, seen): (&String, &Seen)) -> Option<HostFolder> {
    let counts = seen.is_alive && seen.role == Some(Role::ControlPlane);
    let status = seen.status.as_ref().filter(|_| counts)?;
    Some((node.clone(), status.backup_folder.clone()))
}

fn is_of_this_host(config: &kube::Config) -> bool {
    let ours = host::read_tls().and_then(|tls| pki::chain(&tls, CA)).unwrap_or_default();
    config.root_cert.iter().flatten().any(|ca| ours.iter().any(|own| own.der == *ca))
}

async fn from_api(client: &Client) -> Result<BTreeMap<String, Seen>> {
    let objects = async {
        match record::all(client).await {
            Err(error) if error.is::<NotServed>() => Ok((Vec::new(), SystemTime::now())),
            listed => listed,
        }
    };
    let (nodes, (objects, now)) = tokio::try_join!(node::all(client), objects)?;
    let nodes: BTreeMap<_, _> = nodes.into_iter().map(|node| (node.name_any(), node)).collect();
    let mut hosts = BTreeMap::new();
    for (name, node) in &nodes {
        let is_labelled =
            node.metadata.labels.iter().any(|labels| labels.contains_key(CONTROL_PLANE));
        let seen = Seen {
            kubelet: node::kubelet_version(node).map(|version| version.to_string()),
            is_alive: node::is_alive(node),
            is_ready: node::is_ready(node),
            has_node: true,
            is_labelled,
            ..Seen::default()
        };
        hosts.insert(name.clone(), seen);
    }
    for host in objects {
        let Some(role) = host.role() else { continue };
        let seen = hosts.entry(host.name_any()).or_default();
        seen.role = Some(role);
        seen.pool = Some(host.spec.pool().into());
        seen.address = host.spec.claim.as_ref().and_then(|claim| claim.addresses.first().copied());
        let both = host.status.as_ref().zip(nodes.get(&host.name_any()));
        seen.is_alive &=
            host.is_alive(now) && !both.is_some_and(|(status, node)| status.is_of_other_boot(node));
        seen.report = host.status.as_ref().and_then(|status| status.report.clone());
        seen.status = host.status;
    }
    Ok(hosts)
}

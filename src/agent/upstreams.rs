//! A worker's upstreams: checks the control-plane hosts, and has the door lead to those that are ready.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Agent;
use super::control::{self, Controller};
use crate::cluster::published::RevisionSpec;
use crate::config::timing::PROBE;
use crate::config::{Endpoint, LOCAL, Name};
use crate::door::{Door, Pool, Rank};
use crate::fallback::{Health, Prober};
use crate::host::kubelet;
use crate::host::store::Store;
use crate::k8s::{cache, kubeconfig};
use crate::revision::RevisionData;
use crate::util::dns;
use crate::util::error::refuse;
use crate::util::files::{self, PUBLIC};
use crate::util::layout::host::PODS_KUBECONFIG;
use crate::util::text::join;
use crate::util::wait::within;

const RECORD: &str = "way";
/// The door itself notices a host that has died, so this can be rare enough for many workers.
pub(super) const BETWEEN_CHECKS: Duration = Duration::from_secs(10);
/// The order is repeated this often, as a restarted door has lost it.
const ORDER_INTERVAL: Duration = Duration::from_secs(2);

/// Kept on disk, as a worker needs it to reach the API at all.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Upstreams {
    port: u16,
    servers: BTreeSet<IpAddr>,
    /// This and `joined_by` are fallbacks, for when all `servers` have gone or cannot be reached from here.
    endpoint: String,
    joined_by: String,
}

/// How many checks in a row each server has failed; 0 if it is ready.
type Failing = BTreeMap<SocketAddr, u32>;

struct HealthChecker {
    prober: Prober,
    /// The fallbacks' addresses, which are resolved only once no host serves.
    others: Vec<SocketAddr>,
    failing: Failing,
    pool: Pool,
    checked: Option<Instant>,
}

impl Upstreams {
    /// `None` if this cluster's workers have no door.
    pub fn of(spec: &RevisionSpec, joined_by: String) -> Option<Self> {
        let port = spec.revision.door()?;
        let endpoint = spec.revision.endpoint.clone();
        Some(Self { port, servers: spec.servers.clone(), endpoint, joined_by })
    }

    /// Opens the door for `join`, whose kubelet needs it before there is an agent. Returns its address.
    pub async fn open(&self) -> Result<Endpoint> {
        self.save(&Store::host())?;
        let mut checker = HealthChecker::new();
        checker.check(self).await;
        self.steer(&checker.pool).await
    }

    /// This worker's upstreams with other servers, if one of those is ready.
    pub async fn at(servers: &[IpAddr]) -> Result<Self> {
        let mut upstreams = Self::load(&Store::host())
            .context("this worker has no door, and calls the cluster's endpoint")?;
        upstreams.servers = servers.iter().copied().collect();
        if !HealthChecker::new().probe(&upstreams.hosts()).await.values().any(|&count| count == 0) {
            refuse!("no API server of this cluster is ready at {}", join(upstreams.hosts(), ", "); "see `bootkube status` on a control-plane host");
        }
        Ok(upstreams)
    }

    /// If the record is lost, the revision still has the endpoint.
    fn load(store: &Store) -> Option<Self> {
        store.load(RECORD).ok().flatten().or_else(|| {
            let revision = RevisionData::load(store).ok()??;
            let (port, endpoint) = (revision.door()?, revision.endpoint);
            Some(Self { port, servers: BTreeSet::new(), joined_by: endpoint.clone(), endpoint })
        })
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.save(RECORD, self).map(drop)
    }

    async fn steer(&self, pool: &Pool) -> Result<Endpoint> {
        Door::new((LOCAL, self.port).into()).spread(pool.clone()).await?;
        lead_pods(self.port)
    }

    fn hosts(&self) -> Vec<SocketAddr> {
        self.servers.iter().map(|&address| SocketAddr::new(address, self.port)).collect()
    }

    async fn others(&self) -> Vec<SocketAddr> {
        let resolve = async |url: &String| {
            let Endpoint { host, port } = Endpoint::parse("", url)?;
            let found = match host {
                Name::Ip(address) => vec![address],
                Name::Dns(name) => dns::resolve(name).await?.map(|found| found.ip()).collect(),
            };
            anyhow::Ok(found.into_iter().map(move |address| SocketAddr::new(address, port)))
        };
        let urls = [&self.endpoint, &self.joined_by];
        let found = join_all(urls.map(|url| within(PROBE, resolve(url)))).await;
        found.into_iter().flatten().flatten().filter(|server| !server.ip().is_loopback()).collect()
    }
}

/// Has kube-proxy and the pod network use this host's door, rather than the endpoint.
pub fn lead_pods(port: u16) -> Result<Endpoint> {
    let door = Endpoint::local(port);
    files::write(PODS_KUBECONFIG, kubeconfig::of_pod(&door)?, PUBLIC).map(|_| door)
}

/// `is_steered` is called after each order, whether or not the door has taken it.
pub(super) async fn run(agent: &Agent, is_steered: impl Fn()) {
    let mut upstreams = Upstreams::load(&agent.store);
    let mut checker = HealthChecker::new();
    let round = async || {
        if let Some(published) = cache::only(&agent.published).flatten() {
            let joined_by = upstreams.as_ref().map(|old| old.joined_by.clone());
            let next = Upstreams::of(&published.spec, joined_by.map_or_else(kubelet::server, Ok)?);
            if let Some(next) = next.filter(|next| Some(next) != upstreams.as_ref()) {
                (upstreams, checker.checked) = (Some(next), None);
            }
        }
        let Some(upstreams) = &upstreams else {
            is_steered();
            return Ok(None);
        };
        if checker.pool.0.is_empty() {
            checker.pool = rank(&upstreams.hosts(), &[], &Failing::new());
        }
        let steered = upstreams.steer(&checker.pool).await;
        is_steered();
        let door = Some(steered?);
        control::update(&agent.door, |shared| *shared = door);
        if checker.checked.is_none_or(|at| at.elapsed() >= BETWEEN_CHECKS) {
            control::update(&agent.status, |status| {
                status.upstreams.clone_from(&upstreams.servers)
            });
            checker.check(upstreams).await;
            upstreams.steer(&checker.pool).await?;
            upstreams.save(&agent.store)?;
        }
        Ok(Some(ORDER_INTERVAL))
    };
    let controller = Controller::new("lead the door to the API").taking_at_most(5 * PROBE);
    controller.on(&agent.published).run(round).await;
}

impl HealthChecker {
    fn new() -> Self {
        let (others, failing, pool, checked) = Default::default();
        Self { prober: Prober::anonymous(), others, failing, pool, checked }
    }

    async fn check(&mut self, upstreams: &Upstreams) {
        let hosts = upstreams.hosts();
        let mut failing = self.probe(&hosts).await;
        let is_served = failing.values().any(|&count| count == 0);
        if !is_served {
            let found = upstreams.others().await;
            // A name server that is down must not end the connections that it led to.
            if !found.is_empty() {
                self.others = found.into_iter().filter(|server| !hosts.contains(server)).collect();
            }
            failing.extend(self.probe(&self.others).await);
        }
        self.pool = rank(&hosts, &self.others, &failing);
        (self.failing, self.checked) = (failing, Some(Instant::now()));
    }

    async fn probe(&self, servers: &[SocketAddr]) -> Failing {
        let probe = async |&server: &SocketAddr| match self.prober.api_server(server).await {
            Health::Ready => (server, 0),
            // A stopping server ends its connections by itself, and more gently than the door would.
            Health::Stopping => (server, 1),
            _ => (server, self.failing.get(&server).map_or(1, |count| count.saturating_add(1))),
        };
        join_all(servers.iter().map(probe)).await.into_iter().collect()
    }
}

/// No server is ranked bad unless another one is ready.
fn rank(hosts: &[SocketAddr], others: &[SocketAddr], failing: &Failing) -> Pool {
    let is_served = failing.values().any(|&count| count == 0);
    let rank = |server| match failing.get(server) {
        Some(0) => Rank::Good,
        Some(2..) if is_served => Rank::Bad,
        _ => Rank::Doubtful,
    };
    Pool(hosts.iter().chain(others).map(|server| (*server, rank(server))).collect())
}

#[cfg(test)]
mod tests {
    use super::Rank::*;
    use super::*;

    #[test]
    fn a_server_is_given_up_once_it_has_failed_twice_and_another_serves() {
        let servers = [1, 2, 3].map(|host| SocketAddr::from(([192, 0, 2, host], 6443)));
        let ranks = |failing: &[u32]| -> Vec<Rank> {
            let failing = servers.into_iter().zip(failing.iter().copied()).collect();
            rank(&servers[..2], &servers[2..], &failing).0.into_values().collect()
        };
        assert_eq!(ranks(&[]), [Doubtful; 3]);
        assert_eq!(ranks(&[0, 1]), [Good, Doubtful, Doubtful]);
        assert_eq!(ranks(&[0, 2]), [Good, Bad, Doubtful]);
        assert_eq!(ranks(&[5, 5, 5]), [Doubtful; 3]);
        assert_eq!(ranks(&[5, 5, 0]), [Bad, Bad, Good]);
    }
}

//! Defragments this host's etcd member: one member at a time, and the leader last.
//!
//! The members' statuses set the order, as a full etcd would take no lock. One that is defragmenting is silent.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Api;
use tokio::time::Instant;

use crate::agent::control;
use crate::agent::control_plane::Plane;
use crate::cluster::lock::{self, Lock};
use crate::config::{Component, KUBE_SYSTEM};
use crate::etcd::quota::{self, Space, Stake};
use crate::etcd::{self, Etcd, MemberStatus};
use crate::host::{self, backups};
use crate::k8s;
use crate::util::error::describe;

/// The wait after a defragmentation that has failed, or has freed too little.
const RETRY_DELAY: Duration = Duration::from_secs(600);
/// Time for the previous member to catch up, and its host's clients with it.
const BETWEEN_MEMBERS: Duration = Duration::from_secs(10);

/// How long clients are left waiting on this member, as cutting them off would fail their calls.
const MAX_CLIENT_WAIT: Duration = Duration::from_secs(30);

pub struct Defragmenter<'a> {
    plane: &'a Plane<'a>,
    /// Since when it has been this member's turn.
    turn: Option<Instant>,
    tried: Option<Instant>,
}

impl<'a> Defragmenter<'a> {
    pub fn new(plane: &'a Plane) -> Self {
        Self { plane, turn: None, tried: None }
    }

    /// Returns whether a defragmentation was attempted.
    pub async fn run_if_due(
        &mut self,
        etcd: &Etcd,
        own: &MemberStatus,
        space: Space,
    ) -> Result<bool> {
        let turn = self.turn.take();
        let stake = self.stake();
        if !space.is_worth_defragmenting(stake) {
            self.plane.agent.warn("defragmenting", None);
            self.tried = None;
            return Ok(false);
        }
        let is_resting = self.tried.is_some_and(|at| at.elapsed() < RETRY_DELAY);
        if is_resting || !self.is_next(own, space.quota, stake).await? {
            return Ok(false);
        }
        if stake != Stake::Nothing {
            let since = *self.turn.insert(turn.unwrap_or_else(Instant::now));
            if since.elapsed() < BETWEEN_MEMBERS || self.is_rolling().await? {
                return Ok(false);
            }
        }
        // A defragmentation would wait for a snapshot to end, and block every call meanwhile.
        let Ok(_no_backup) = host::lock(backups::LOCK) else { return Ok(false) };
        let after = self.defragment(etcd, space).await;
        let has_helped = after.as_ref().is_ok_and(|space| !space.is_worth_defragmenting(stake));
        self.tried = (!has_helped).then(Instant::now);
        let warning =
            after.err().map(|error| format!("cannot defragment etcd: {}", describe(&error)));
        self.plane.agent.warn("defragmenting", warning);
        Ok(true)
    }

    fn stake(&self) -> Stake {
        match self.plane.membership.borrow().peers.len() {
            _ if self.plane.view.borrow().etcd_is_full => Stake::Nothing,
            0 | 1 => Stake::AllHosts,
            _ => Stake::OneHost,
        }
    }

    /// Fails unless every other member answers.
    async fn is_next(&self, own: &MemberStatus, quota: u64, stake: Stake) -> Result<bool> {
        let tls = host::read_tls()?;
        let peers = self.plane.membership.borrow().peers.clone();
        let ask = async |peer| Etcd::new(&tls, vec![peer])?.status().await;
        let others = try_join_all(peers.into_iter().map(ask)).await?;
        let is_due = |peer: &&MemberStatus| peer.space(quota).is_worth_defragmenting(stake);
        let mut due = others.iter().filter(is_due);
        Ok(due.all(|peer| (own.leads, &own.member) < (peer.leads, &peer.member)))
    }

    async fn is_rolling(&self) -> Result<bool> {
        let admin = &self.plane.admin;
        let is_changing = self.plane.view.borrow().is_changing();
        if is_changing || lock::check_is_free(&Lock::on_changes(admin)).await.is_err() {
            return Ok(true);
        }
        let daemon_sets = Api::<DaemonSet>::namespaced(admin.clone(), KUBE_SYSTEM);
        let all =
            try_join_all(Component::ALL.map(|component| daemon_sets.get(component.name()))).await?;
        Ok(!all.iter().all(k8s::is_rolled_out))
    }

    async fn defragment(&self, etcd: &Etcd, space: Space) -> Result<Space> {
        let host = &self.plane.agent.host;
        let view = &self.plane.view;
        let data = etcd::pod::data_dir(&etcd::pod::installed(host)?);
        let needed = quota::spare_disk(space.used);
        let fits = host::free_space(&data)? >= needed;
        ensure!(fits, "free {} MiB on the disk of {}", needed >> 20, data.display());
        let began = Instant::now();
        control::update(view, |view| view.etcd_pauses_until = Some(began + MAX_CLIENT_WAIT));
        let outcome = etcd.defragment(host.node.address).await;
        control::update(view, |view| view.etcd_pauses_until = None);
        outcome?;
        let after = etcd.status().await?.space(space.quota);
        let from = space.size >> 20;
        let to = after.size >> 20;
        tracing::info!("defragmented etcd from {from} to {to} MiB in {:.1?}", began.elapsed());
        Ok(after)
    }
}

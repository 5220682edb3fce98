//! Founds a cluster on blank machines, and never a second one.

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::{join_all, select_ok};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};

use super::Site;
use crate::cluster::lock::{self, IfHeld, Lock};
use crate::cluster::published::Revision;
use crate::config::hosts::ListedHost;
use crate::config::{Component, KUBE_SYSTEM};
use crate::k8s;
use crate::pki::{self, table::CA};
use crate::plan::apply::COMMAND;
use crate::plan::apply::hosts::HostChanges;
use crate::remote::{Installed, Readying};
use crate::revision::Private;
use crate::rollout::live::HostInstaller;
use crate::rollout::membership::Newcomer;
use crate::util::error::{Problems, refuse};
use crate::util::progress;
use crate::util::span::Span;
use crate::util::text::some_of;
use crate::util::wait::Deadline;

pub struct Founding {
    hosts: HostChanges,
    founder: Newcomer,
    /// An earlier run has begun `start`, so this is no new cluster.
    pub is_resumed: bool,
}

impl Founding {
    /// Unless `start` has begun, every listed machine must answer and be blank, and the endpoint be silent.
    pub async fn plan(site: Site<'_>) -> Result<Self> {
        let surveys = site.survey(&[], false).await;
        let is =
            |host, test: fn(&Installed) -> bool| site.installed(&surveys, host).is_some_and(test);
        let chosen = site.control_plane().find(|&host| is(host, Installed::is_starting));
        let founder =
            chosen.or(site.control_plane().next()).context("no host is of the control plane")?;
        let is_resumed = is(founder, |it| it.is_starting() && it.has_begun);

        let members = site.assets.hosts.iter().filter(|&host| is(host, |it| it.has_begun));
        if let Some(members) = some_of(members.map(|host| &host.ssh)).filter(|_| !is_resumed) {
            refuse!(
                "no control-plane host serves this cluster, but it has been installed on {members}, so none is founded";
                "bring a control-plane host back, or rebuild one from a backup with `bootkube recover`; for a new cluster, run `bootkube reset --force --delete-data` on those hosts"
            );
        }
        let has_joined =
            |host: &ListedHost| site.installed(&surveys, host).is_some_and(|it| it.is_finished);
        let rest: Vec<_> =
            site.assets.hosts.iter().filter(|host| !has_joined(host)).cloned().collect();
        let mut problems = Problems::default();
        let hosts = problems.check(site.sort(&rest, &[], surveys));
        let endpoint = &site.assets.facts.endpoint;
        if !is_resumed && !endpoint.host.is_loopback() {
            problems
                .check(k8s::check_is_silent(endpoint, &pki::trust(&site.assets.tls, CA)?).await);
        }
        problems.finish()?;
        let hosts = hosts.unwrap_or_default();
        let founder = hosts.newcomers.iter().find(|new| new.listed == *founder).cloned();
        Ok(Self {
            founder: founder.context("the first host is not among the new ones")?,
            hosts,
            is_resumed,
        })
    }

    pub fn text(&self) -> String {
        let hosts: String = self.hosts.differences(&[]).iter().map(|it| it.text() + "\n").collect();
        let first = &self.founder.listed.ssh;
        match self.is_resumed {
            true => format!(
                "{hosts}# An earlier run has begun to found the cluster on {first}. This goes on with it.\n"
            ),
            false => format!(
                "{hosts}# This founds a new cluster on {first}, with no data.\n\
                # If that host had a cluster before it was reinstalled, stop: `bootkube recover` brings that back from a backup.\n"
            ),
        }
    }

    pub async fn check(&self, installer: &HostInstaller<'_>) -> Result<()> {
        installer.check(&self.hosts.newcomers, Some(&self.founder)).await
    }

    /// Boots the first host while the others are prepared. They join as soon as its control plane serves.
    ///
    /// A `start` that runs again may restart etcd, so it leaves the control-plane hosts to the rollout that follows.
    pub async fn run(&self, installer: &HostInstaller<'_>) -> Result<()> {
        let others = || self.hosts.newcomers.iter().filter(|&new| *new != self.founder);
        let planes = || others().filter(|new| new.listed.on_control_plane());
        if !self.is_resumed {
            // Each claim is made under that host's lock, so of two runs at once only one gets them all.
            installer.ready(&self.founder, true, Readying::Claim).await?;
            Problems::all(
                join_all(planes().map(|new| installer.ready(new, false, Readying::Claim))).await,
            )?;
        }
        let join = async {
            let (client, ()) =
                tokio::try_join!(self.await_api(installer), installer.prepare_all(others()))?;
            let now: Vec<_> =
                others().filter(|new| !self.is_resumed || !new.listed.on_control_plane()).collect();
            let join = async |holder: &str| installer.join(&client, &now, Some(holder)).await;
            lock::hold(&Lock::on_changes(&client), COMMAND, IfHeld::Wait, installer.timeout, join)
                .await
        };
        // Another host's failure lets `start` go on, but without the first host nothing can.
        let outcome = tokio::try_join!(installer.start(&self.founder), join.map(Ok));
        progress::end();
        outcome?.1
    }

    /// Returns a client, at the endpoint or through SSH, once the first host's agent lets others join.
    async fn await_api(&self, installer: &HostInstaller<'_>) -> Result<Client> {
        let HostInstaller { assets, machines, .. } = *installer;
        let tunnel = Site { assets, machines }.tunnel(&self.founder.listed).await?;
        let direct = Some(&assets.facts.endpoint).filter(|endpoint| !endpoint.host.is_loopback());
        let tls = &Private::from_assets(assets)?.current_tls()?;
        let ask = async |server| {
            let client = k8s::as_admin(server, tls).await?;
            ensure!(
                !Revision::require(&client).await?.spec.servers.is_empty(),
                "no agent has reported yet"
            );
            let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM);
            for name in Component::ALL.map(Component::name) {
                let status = daemon_sets.get(name).await?.status.unwrap_or_default();
                ensure!(status.current_number_scheduled > 0, "{name} has no pod yet");
            }
            Ok(client)
        };
        let any = async || {
            select_ok(direct.into_iter().chain([&tunnel]).map(|it| ask(it).boxed_local()))
                .await
                .map(|it| it.0)
        };
        // The first host's own `start` bounds the time for its boot, and this also covers its preparation.
        Deadline::after(Span(2 * installer.timeout.0)).gently("the first host's API", any).await
    }
}

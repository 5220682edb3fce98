//! What an operator's machine does with the assets' list of hosts, before and beside a rollout.

mod founding;
pub mod through_host;

use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;

pub use self::founding::Founding;
use crate::assets::Assets;
use crate::config::Endpoint;
use crate::config::hosts::ListedHost;
use crate::k8s::{self, Access};
use crate::pki;
use crate::plan::apply::hosts::{self, HostChanges, KnownMembers, Surveys};
use crate::remote::{Installed, Machines};
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::fleet;
use crate::util::error::Hint;
use crate::util::say;
use crate::util::wait::within;

/// After this long, the API is tried through SSH.
pub const DIRECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The assets, and the logins to their hosts.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub assets: &'a Assets,
    pub machines: &'a Machines,
}

impl Site<'_> {
    /// A client for the cluster. `None` if no listed host has finished `start`, as before the first run.
    ///
    /// If the API does not answer from here, `access` is led through SSH.
    pub async fn reach(&self, access: &mut Access, prune: bool) -> Result<Option<Client>> {
        let connect = async |access: &Access| k8s::greeted(access.config().await?).await;
        if self.assets.hosts.is_empty() {
            return connect(access).await.map(Some);
        }
        let client = match within(DIRECT_TIMEOUT, connect(access)).await {
            Ok(client) => client,
            Err(_) => {
                let surveys = self
                    .machines
                    .survey_all(self.control_plane().map(|it| &*it.ssh).collect())
                    .await;
                let is_running = |host: &&ListedHost| {
                    self.installed(&surveys, host).is_some_and(|it| it.is_finished)
                };
                let Some(host) = self.control_plane().find(is_running) else { return Ok(None) };
                say::step(format_args!("reaching the API through SSH, by {}", host.ssh));
                access.server = Some(self.tunnel(host).await?.to_string());
                let client =
                    connect(access).await.with_context(|| format!("through SSH, by {}", host.ssh));
                client.hint("run `bootkube status` on that host")?
            }
        };
        // A killed run may have left a command at work, which holds the lock until it ends.
        let fleet = fleet::list(&client).await.unwrap_or_default();
        let surveys = self.survey(&fleet, prune).await;
        let is_starting = |host| self.installed(&surveys, host).is_some_and(Installed::is_starting);
        Ok((!self.control_plane().any(is_starting)).then_some(client))
    }

    /// With `prune`, it also logs in to the hosts that have left the list.
    pub async fn compare(&self, client: &Client, prune: bool) -> Result<HostChanges> {
        if self.assets.hosts.is_empty() {
            return Ok(HostChanges::default());
        }
        let fleet = &fleet::list(client).await?;
        let changes = self.sort(&self.assets.hosts, fleet, self.survey(fleet, prune).await)?;
        changes.check(prune, fleet, &self.assets.facts.endpoint).map(|()| changes)
    }

    fn sort(
        &self,
        listed: &[ListedHost],
        fleet: &[FleetHost],
        surveys: Surveys,
    ) -> Result<HostChanges> {
        HostChanges::of(
            listed,
            &KnownMembers { fleet, is_cluster: &|id| self.is_cluster(id) },
            surveys,
        )
    }

    async fn survey(&self, fleet: &[FleetHost], prune: bool) -> Surveys {
        self.machines.survey_all(hosts::to_survey(&self.assets.hosts, fleet, prune)).await
    }

    async fn tunnel(&self, host: &ListedHost) -> Result<Endpoint> {
        self.machines.tunnel(&host.ssh, self.assets.facts.port).await.map(Endpoint::local)
    }

    fn control_plane(&self) -> impl Iterator<Item = &ListedHost> {
        self.assets.hosts.iter().filter(|host| host.on_control_plane())
    }

    /// What this cluster has put on a listed machine.
    fn installed<'s>(&self, surveys: &'s Surveys, host: &ListedHost) -> Option<&'s Installed> {
        let survey = surveys.get(&host.ssh)?.as_ref().ok()?;
        survey.installed.as_ref().filter(|installed| self.is_cluster(&installed.cluster))
    }

    fn is_cluster(&self, id: &str) -> bool {
        pki::is_cluster(&self.assets.tls, id).unwrap_or(false)
    }
}

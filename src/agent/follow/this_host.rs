//! The real host, as a [`Machine`].

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::edits::Watched;
use super::keys::{self, Rekey};
use super::kubelet::Kubelet;
use super::registries::RegistriesHandler;
use super::{Goal, Machine, attempt, rule};
use crate::agent::{Agent, control};
use crate::cluster::ClusterKey;
use crate::cluster::published::RevisionSpec;
use crate::cluster::record::{HostSpec, HostStatus};
use crate::cluster::turn::Turn;
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::fallback::{Health, Prober};
use crate::host::virtual_address::Link;
use crate::host::{self, LocalHost, certificates, install, preserve};
use crate::k8s::cache;
use crate::pki::{Policy, Renew};
use crate::revision::RevisionData;
use crate::revision::parts::Part;
use crate::util::files::{self, PRIVATE};
use crate::util::wait::{failed, off_thread};

/// The handlers that a host has beside the kubelet's. A worker has none, which is `()`.
pub trait Handlers {
    async fn attempt(&self, machine: &impl Machine, goal: Option<&Goal>) -> Result<()>;
}

impl Handlers for () {
    async fn attempt(&self, _: &impl Machine, _: Option<&Goal>) -> Result<()> {
        Ok(())
    }
}

pub struct ThisHost<'a, H> {
    pub(super) agent: &'a Agent,
    pub(super) kubelet: Kubelet<'a>,
    pub(super) handlers: H,
}

impl<H: Handlers> ThisHost<'_, H> {
    /// Reports this host's settings and hand edits in its Host object.
    pub(super) fn report(&self, watched: &Watched) -> Result<()> {
        let agent = self.agent;
        let recipient = self.orders().map(|(_, current)| current.reader);
        let edits = watched.edits(agent, &rule::given(self)?, recipient.as_ref())?;
        let mirror = host::prepare::remembered_mirror().unwrap_or_default();
        let programs = host::prepare::programs::installed()?;
        let address = self.revision()?.and_then(|own| own.virtual_address);
        control::update(&agent.virtual_address, |held| *held = address);
        self.tell(|status| {
            let settings = status.settings.get_or_insert_default();
            settings.own_kubelet = agent.host.own_kubelet;
            settings.has_http_mirror = mirror.is_some_and(|url| url.starts_with("http:"));
            settings.edits = edits;
            (settings.programs, settings.site) = (programs, host::site::last_imported());
        });
        Ok(())
    }

    /// A worker's kubelet goes through the door or, in a cluster with none, to the endpoint.
    fn new_server(&self, revision: &RevisionData) -> Result<Option<String>> {
        let wanted = match revision.door() {
            _ if self.agent.host.control_plane.is_some() => None,
            Some(_) => self.agent.door.borrow().as_ref().map(ToString::to_string),
            None => Some(revision.endpoint.clone()),
        };
        let Some(wanted) = wanted else { return Ok(None) };
        Ok((wanted != host::kubelet::server()?).then_some(wanted))
    }
}

impl<H: Handlers> Machine for ThisHost<'_, H> {
    fn name(&self) -> &str {
        self.agent.name()
    }

    fn pool(&self, revision: &RevisionData) -> String {
        if self.agent.host.control_plane.is_some() {
            return CONTROL_PLANE_POOL.into();
        }
        let recorded = cache::only(&self.agent.record).flatten().map(|host| host.spec);
        let recorded = HostSpec { claim: None, ..recorded.unwrap_or_default() };
        revision.pool_of(self.name(), recorded.pool()).into()
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn orders(&self) -> Option<(Option<Turn>, RevisionSpec)> {
        let turn = cache::only(&self.agent.record)?.and_then(|host| host.spec.turn);
        Some((turn, cache::only(&self.agent.published)??.spec))
    }

    fn tell(&self, change: impl FnOnce(&mut HostStatus)) {
        control::update(&self.agent.status, change);
    }

    fn load<T: DeserializeOwned>(&self, record: &str) -> Result<Option<T>> {
        self.agent.store.load(record)
    }

    async fn save(&self, record: &str, content: &impl Serialize) -> Result<()> {
        let (record, content) = (record.to_owned(), serde_json::to_value(content)?);
        self.agent.store.change(move |store| store.save(&record, &content).map(drop)).await
    }

    async fn remove(&self, record: &str) -> Result<()> {
        let record = record.to_owned();
        self.agent.store.change(move |store| store.remove(&record)).await
    }

    fn revision(&self) -> Result<Option<RevisionData>> {
        RevisionData::load(&self.agent.store)
    }

    async fn save_revision(&self, revision: &RevisionData) -> Result<()> {
        let revision = revision.without_files();
        self.agent.store.change(move |store| revision.save(store)).await
    }

    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        files::read_if_present(path)
    }

    async fn write(&self, path: &Path, content: Option<&[u8]>) -> Result<()> {
        let (path, content) = (path.to_owned(), content.map(Vec::from));
        off_thread(move || match content {
            Some(content) => preserve::rewrite(&path, content, PRIVATE),
            None => files::remove(path),
        })
        .await
    }

    fn modified(&self, path: &Path) -> Option<SystemTime> {
        path.metadata().ok()?.modified().ok()
    }

    async fn claim(&self, path: &Path) -> Result<()> {
        let path = path.to_owned();
        off_thread(move || {
            LocalHost::load()?
                .map_or(Ok(()), |mut host| install::claim_for_rewrite(&mut host, &path))
        })
        .await
    }

    fn part(&self, part: Part) -> Result<Option<Vec<u8>>> {
        part.read(&self.agent.host)
    }

    fn path_of(&self, part: Part) -> PathBuf {
        part.path(&self.agent.host)
    }

    fn file_for(&self, part: Part, content: &[u8]) -> Result<Vec<u8>> {
        part.file(&self.agent.host, content)
    }

    fn has_wrong_server(&self, revision: &RevisionData) -> Result<bool> {
        Ok(self.new_server(revision)?.is_some())
    }

    async fn goal(&self, spec: &RevisionSpec, own: Option<&RevisionData>) -> Result<Goal> {
        let Agent { host, client, .. } = self.agent;
        let public = &spec.revision;
        let is_new =
            |&address: &IpAddr| own.is_some_and(|own| own.virtual_address != Some(address));
        if let Some((address, plane)) =
            public.virtual_address.filter(is_new).zip(host.control_plane)
        {
            check_address(address, plane.port).await.map_err(failed)?;
        }
        if let Some(own) = own {
            host::preflight::check_new_needs(&own.network, &public.network).map_err(failed)?;
        }
        let revision = match host.control_plane {
            Some(_) => spec.open(client, &ClusterKey::of(&host::read_tls()?)?).await?,
            None => public.clone(),
        };
        let own_keys = own.map(|own| own.keys.clone()).unwrap_or_default();
        if rule::given(self)?.fingerprint.is_some() {
            keys::check_no_edit(&own_keys, &revision).map_err(failed)?;
        }
        let this = host.clone();
        let running = off_thread(move || host::kubelet::own_version(&this)).await?;
        let kubelet = running.as_ref().and_then(|version| revision.kubelet_after(version)).cloned();
        let version = kubelet.as_ref().map(|release| &release.version).or(running.as_ref());
        Ok(Goal {
            order: String::new(),
            force: false,
            parts: revision.parts_on(host, &self.pool(public), version)?,
            server: self.new_server(public)?,
            rekey: Rekey::of(&own_keys, &revision)?,
            kubelet,
            revision,
        })
    }

    async fn attempt(&self, goal: Option<&Goal>) -> Result<()> {
        // Whatever restarts next may need to pull.
        attempt::run(self, &RegistriesHandler(&self.kubelet.as_kubelet), goal).await?;
        self.handlers.attempt(self, goal).await?;
        attempt::run(self, &self.kubelet, goal).await
    }

    /// Gives the host's certificates the revision's names and lifetime.
    async fn finish(&self, goal: &Goal) -> Result<()> {
        let Some(private) = &goal.revision.private else { return Ok(()) };
        let Policy { subjects, lifetime, .. } = private.policy()?;
        let adjust = |policy: &mut Policy| {
            policy.subjects.api.extend(subjects.api);
            policy.lifetime = lifetime;
        };
        certificates::renew(&self.agent.host, Renew::Due, adjust).await.map(drop)
    }
}

/// The address must be on this host's link, and free unless another of the cluster's hosts holds it.
async fn check_address(address: IpAddr, port: u16) -> Result<()> {
    let in_use = Link::of(address)?.check_is_free().await;
    let is_ours = async { Prober::new().api_server((address, port).into()).await == Health::Ready };
    if in_use.is_err() && !is_ours.await { in_use } else { Ok(()) }
}

//! The kind `Host`. A host's agent writes the status, and only an administrator the spec.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::api::{GetParams, ListParams, ObjectList};
use kube::{Api, Client, CustomResource, Resource};
use serde::{Deserialize, Serialize};

use super::Claim;
use super::backups::Folder;
use super::blob::Blob;
use super::turn::{Fetch, HostSettings, Turn};
use crate::config::pools::{CONTROL_PLANE_POOL, WORKER_POOL};
use crate::fallback::report::Report;
use crate::host::agent::Build;
use crate::util::files::{self, PUBLIC, Tree};
use crate::util::layout::host::RUN;
use crate::util::span::Span;
use crate::util::text::printable;

/// The label of a Host with a claim, so that agents can watch only those.
pub const MEMBER: &str = "bootkube.io/member";
/// Increase this whenever commands need something new from the agents.
pub const PROTOCOL: u32 = 1;
const LOCAL: &str = "status.json";

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize)]
#[kube(group = "bootkube.io", version = "v1", kind = "Host", status = "HostStatus")]
#[kube(schema = "disabled", derive = "PartialEq")]
pub struct HostSpec {
    /// Set for a control-plane host, and for one that is about to join as one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// A worker's pool. Read it by [`Self::pool`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// Its entry in `hosts`, by which it is reset once it has left that list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssh: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<Update>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fetch: Option<Fetch>,
    /// The id of a boot that is to end. A later boot ignores it, so no order reboots a host twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reboot: Option<String>,
}

/// What a rollout asks of one host. Each variant has a field in [`HostSpec`].
#[derive(Clone)]
pub enum Order {
    Turn(Box<Turn>),
    Fetch(Fetch),
    Update(Update),
    Reboot(String),
}

impl HostSpec {
    /// Only a claim puts a host in the pool `control-plane`.
    pub fn pool(&self) -> &str {
        let named = self.pool.as_deref().filter(|&pool| pool != CONTROL_PLANE_POOL);
        if self.claim.is_some() { CONTROL_PLANE_POOL } else { named.unwrap_or(WORKER_POOL) }
    }

    pub fn has(&self, order: &Order) -> bool {
        match order {
            Order::Turn(turn) => self.turn.as_ref().is_some_and(|given| given.id == turn.id),
            Order::Fetch(fetch) => self.fetch.as_ref() == Some(fetch),
            Order::Update(update) => self.update.as_ref() == Some(update),
            Order::Reboot(boot) => self.reboot.as_ref() == Some(boot),
        }
    }

    pub fn has_any(&self) -> bool {
        self.turn.is_some()
            || self.fetch.is_some()
            || self.update.is_some()
            || self.reboot.is_some()
    }
}

/// Asks an agent to replace itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    /// An agent tries each id once.
    pub id: String,
    pub build: Build,
    /// The program, gzipped.
    pub program: Blob,
}

/// All that an agent reports. Each of its controllers keeps its own fields current.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostStatus {
    pub role: Role,
    pub revision: u64,
    /// `None` until the agent has inspected the host's settings.
    pub settings: Option<HostSettings>,
    pub agent: Build,
    /// The [`PROTOCOL`] of that agent.
    pub protocol: u32,
    /// The agent is new, and the previous one would come back if it failed.
    pub on_trial: bool,
    /// The id of an update whose agent did not come up.
    pub failed_update: Option<String>,
    pub heartbeat: String,
    pub stopped: bool,
    /// The kernel's id of the boot in which all this was said.
    pub boot: String,
    /// The host's distribution asks for a reboot.
    pub needs_reboot: bool,
    /// The control-plane hosts that a worker knows of.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub upstreams: BTreeSet<IpAddr>,
    pub report: Option<Report>,
    /// etcd's members, as this host last saw them.
    pub etcd_members: Vec<EtcdMember>,
    pub leads_etcd: bool,
    /// This host's etcd member is the leader, but has no quorum.
    pub leads_etcd_alone: bool,
    /// `None` if this host takes no backups.
    pub backs_up_every: Option<Span>,
    /// `None` unless backups go to a folder.
    pub backup_folder: Option<Folder>,
    /// Set while this host holds the virtual address.
    pub virtual_address: Option<IpAddr>,
    /// Keyed by subject.
    pub warnings: BTreeMap<String, String>,
    /// Like `warnings`, but the host is not well until they are gone.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub faults: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    ControlPlane,
    #[default]
    Worker,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EtcdMember {
    /// The member's address stands in until it has started.
    pub name: String,
    pub address: Option<IpAddr>,
    pub learner: bool,
}

impl Role {
    pub fn heartbeat(self) -> Duration {
        Duration::from_secs(if self == Self::ControlPlane { 5 } else { 30 })
    }

    /// An agent that is silent for longer counts as dead.
    fn heartbeat_timeout(self) -> Duration {
        4 * self.heartbeat()
    }
}

impl Host {
    /// A control-plane host's Host has the name in its claim. A host that is still joining uses another name.
    pub fn claiming(name: &str, claim: Claim) -> Self {
        let mut host = Self::new(name, HostSpec { claim: Some(claim), ..HostSpec::default() });
        host.metadata.labels = Some([(MEMBER.into(), String::new())].into());
        host
    }

    /// Taken from the spec, as a worker can put anything in its status. `None` for a host that is joining.
    pub fn role(&self) -> Option<Role> {
        match &self.spec.claim {
            Some(claim) if Some(&claim.name) != self.metadata.name.as_ref() => None,
            Some(_) => Some(Role::ControlPlane),
            None => Some(Role::Worker),
        }
    }

    pub fn backs_up_every(&self) -> Option<Span> {
        self.status.as_ref().filter(|_| self.role() == Some(Role::ControlPlane))?.backs_up_every
    }

    /// `now` is by an API server's clock, as is the time of the last write.
    pub fn is_alive(&self, now: SystemTime) -> bool {
        let timeout = self.role().unwrap_or_default().heartbeat_timeout();
        self.status.as_ref().is_some_and(|status| !status.stopped)
            && self.last_heartbeat().is_some_and(|last| now <= last + timeout)
    }

    pub fn last_heartbeat(&self) -> Option<SystemTime> {
        let writes = self.metadata.managed_fields.iter().flatten();
        let beats = writes.filter(|write| write.subresource.as_deref() == Some("status"));
        beats.filter_map(|beat| Some(SystemTime::from(beat.time.as_ref()?.0))).max()
    }
}

impl HostStatus {
    /// Sets a warning for `bootkube status` to show. `None` clears it.
    pub fn warn(&mut self, subject: &str, warning: Option<String>) {
        note(&mut self.warnings, subject, warning);
    }

    /// Like [`Self::warn`], for what makes the host unwell.
    pub fn fault(&mut self, subject: &str, fault: Option<String>) {
        note(&mut self.faults, subject, fault);
    }

    /// The first reason why a host that reports is not well.
    pub fn trouble(&self, is_node_ready: bool) -> Option<String> {
        let trouble = match (self.faults.values().next(), &self.report) {
            (Some(fault), _) => Some(fault.clone()),
            _ if !is_node_ready => Some("its Node is not ready".into()),
            (_, Some(report)) => report.trouble(),
            _ => (self.role == Role::ControlPlane).then(|| "its agent is starting".into()),
        };
        trouble.as_deref().map(printable)
    }

    /// Whether the agent and the kubelet speak of different boots, so that one of them is out of date.
    pub fn is_of_other_boot(&self, node: &Node) -> bool {
        let kubelets = node.status.as_ref().and_then(|status| status.node_info.as_ref());
        !self.boot.is_empty() && kubelets.is_some_and(|info| info.boot_id != self.boot)
    }

    /// Reads this host's status from its file, with no API.
    pub fn read_local() -> Result<Self> {
        Ok(serde_json::from_slice(&files::read(format!("{RUN}/{LOCAL}"))?)?)
    }

    /// Uses this host's clock, so it is valid only for the local status.
    pub fn is_stale(&self) -> bool {
        let beat = humantime::parse_rfc3339(&self.heartbeat);
        beat.is_ok_and(|beat| beat + self.role.heartbeat_timeout() < SystemTime::now())
    }

    pub fn write_local(&self) -> Result<()> {
        files::write(format!("{RUN}/{LOCAL}"), serde_json::to_vec(self)?, PUBLIC).map(drop)
    }
}

fn note(notes: &mut BTreeMap<String, String>, subject: &str, text: Option<String>) {
    match text {
        Some(text) if notes.get(subject) != Some(&text) => {
            tracing::warn!("{text}");
            notes.insert(subject.to_owned(), text);
        }
        Some(_) => {}
        None => drop(notes.remove(subject)),
    }
}

/// Every Host, and the API server's time.
pub async fn all(client: &Client) -> Result<(Vec<Host>, SystemTime)> {
    let request =
        kube::core::Request::new(Host::url_path(&(), None)).list(&ListParams::default())?;
    let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
    let date = head.headers.get(http::header::DATE).and_then(|date| date.to_str().ok());
    let now = httpdate::parse_http_date(date.context("the API server gives no date")?)?;
    match head.status.as_u16() {
        200 => {
            let listed: ObjectList<Loose> = serde_json::from_slice(&body.collect_bytes().await?)?;
            Ok((listed.items.into_iter().filter_map(Loose::read).collect(), now))
        }
        404 => Err(NotServed.into()),
        code => {
            let status = kube::core::Status::failure(&head.status.to_string(), "").with_code(code);
            Err(anyhow::Error::new(kube::Error::Api(status.boxed()))
                .context("cannot list the hosts"))
        }
    }
}

/// No agent has installed the kind yet, or it was deleted a moment ago.
#[derive(Debug, thiserror::Error)]
#[error("the cluster has no kind Host")]
pub struct NotServed;

/// A Host that is not parsed yet: a worker can put anything in its status, which must not hide the others.
#[derive(Clone, Deserialize)]
struct Loose(serde_json::Value);

impl Loose {
    fn read(mut self) -> Option<Host> {
        let status = self.0.as_object_mut()?.remove("status");
        let status = status.and_then(|status| serde_json::from_value(status).ok());
        self.0.as_object_mut()?.entry("spec").or_insert(serde_json::json!({}));
        Some(Host { status, ..serde_json::from_value(self.0).ok()? })
    }
}

pub async fn one(client: &Client, name: &str) -> Result<Option<Host>> {
    let request =
        kube::core::Request::new(Host::url_path(&(), None)).get(name, &GetParams::default())?;
    match client.request::<Loose>(request).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        found => Ok(found?.read()),
    }
}

pub async fn members(client: &Client) -> Result<Vec<Host>> {
    Ok(Api::all(client.clone()).list(&ListParams::default().labels(MEMBER)).await?.items)
}

/// The claims that were made with a CA's key in `tls`.
pub fn claims<'a>(hosts: impl IntoIterator<Item = &'a Host>, tls: &Tree) -> Vec<Claim> {
    let claims = hosts.into_iter().filter_map(|host| host.spec.claim.clone());
    claims.filter(|claim| claim.is_proved(tls)).collect()
}

/// The address of each control-plane host whose claim is valid.
pub fn servers(hosts: &[Host], tls: &Tree) -> BTreeSet<IpAddr> {
    let joined = hosts.iter().filter(|host| host.role().is_some());
    claims(joined, tls).iter().filter_map(|claim| claim.addresses.first().copied()).collect()
}

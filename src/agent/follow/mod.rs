//! The second rule: this host runs the revision of its turn, or else the cluster's current one.
//!
//! It keeps a change only once that has proved itself here. Each [`attempt`] sees to that.

pub mod attempt;
mod edits;
mod fetch;
mod keys;
mod kubelet;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use kube::Client;

use self::attempt::Refused;
use self::edits::Watched;
use self::keys::Rekey;
use self::kubelet::Kubelet;
use super::Agent;
use super::control::{self, Again, Controller};
use crate::cluster::HostKey;
use crate::cluster::published::PublishedSpec;
use crate::cluster::turn::{HostSettings, Progress, State};
use crate::fallback::{Health, Prober};
use crate::host::prepare::KubeletRelease;
use crate::host::virtual_address::Link;
use crate::host::{self, certificates};
use crate::k8s::feed;
use crate::pki::{Policy, Renew};
use crate::revision::Revision;
use crate::revision::parts::Given;
use crate::util::error::describe;
use crate::util::files::Tree;

/// How each order has ended, by its id: with the cause if it failed.
const OUTCOMES: &str = "outcomes";
type Outcomes = BTreeMap<String, Option<String>>;

/// A revision, in this host's terms.
pub struct Goal {
    order: String,
    force: bool,
    pub parts: Tree,
    /// If this host's is older.
    kubelet: Option<KubeletRelease>,
    /// If its kubelet calls another.
    server: Option<String>,
    pub rekey: Rekey,
}

struct Order {
    id: String,
    spec: PublishedSpec,
    force: bool,
}

struct Follower<'a, F> {
    agent: &'a Agent,
    kubelet: Kubelet<'a>,
    other_parts: F,
    watched: &'a Watched,
}

/// `other_parts` attempts all but the kubelet's. `as_kubelet` is a client with that one's identity.
pub async fn run(
    agent: &Agent,
    as_kubelet: Client,
    other_parts: impl AsyncFn(Option<&Goal>) -> Result<()>,
) {
    let watched = &Watched::default();
    let follower = Follower { agent, kubelet: Kubelet { agent, as_kubelet }, other_parts, watched };
    let controller = Controller::new("follow the cluster's revision").taking_at_most(Duration::MAX);
    let controller = controller.on(&agent.published).on(&agent.record).on(&watched.changes());
    let controller = controller.on(&agent.door.subscribe());
    tokio::join!(controller.run(async || follower.round().await), watched.run(), fetch::run(agent));
}

impl<F: AsyncFn(Option<&Goal>) -> Result<()>> Follower<'_, F> {
    async fn round(&self) -> Result<Again> {
        let agent = self.agent;
        let is_set_up = agent.is_set_up()?;
        // What a power cut has interrupted comes first, and needs no API.
        let mut outcome = if is_set_up { self.attempt(None).await } else { Ok(()) };
        if is_set_up && outcome.is_ok() {
            outcome = self.obey().await;
        }
        let is_refused = outcome.as_ref().is_err_and(|error| error.is::<Refused>());
        self.report()?;
        if is_refused {
            return Ok(Some(Duration::ZERO));
        }
        outcome.map(|()| (!is_set_up).then_some(Duration::from_millis(500)))
    }

    async fn attempt(&self, goal: Option<&Goal>) -> Result<()> {
        (self.other_parts)(goal).await?;
        attempt::run(self.agent, &self.kubelet, goal).await
    }

    /// The turn, and then the cluster's revision. None until both have been listed.
    fn orders(&self) -> [Option<Order>; 2] {
        let seen = feed::only(&self.agent.record).zip(feed::only(&self.agent.published));
        let (record, published) = seen.unwrap_or_default();
        let turn = record.and_then(|record| record.spec.turn);
        let current = published.map(|it| (self.fingerprint(&it.spec.revision), it.spec));
        [
            turn.map(|it| Order { id: it.id, spec: it.spec, force: it.force }),
            current.map(|(id, spec)| Order { id, spec, force: false }),
        ]
    }

    async fn obey(&self) -> Result<()> {
        let store = &self.agent.store;
        let [turn, current] = self.orders();
        if current.is_none() {
            return Ok(());
        }
        let mut outcomes: Outcomes = store.load(OUTCOMES)?.unwrap_or_default();
        outcomes.retain(|id, _| turn.iter().chain(&current).any(|order| order.id == *id));
        store.save(OUTCOMES, &outcomes)?;
        let own = Revision::load(store, &self.agent.host)?;
        let current = current.filter(|it| !is_ahead(own.as_ref(), &it.spec.revision));
        let has_failed = |order: &Order| matches!(outcomes.get(&order.id), Some(Some(_)));
        let Some(mut order) = turn.into_iter().chain(current).find(|it| !has_failed(it)) else {
            return Ok(());
        };
        // An edit that is made afterwards stays.
        order.force &= !outcomes.contains_key(&order.id);
        self.take(&order, own).await?;
        conclude(self.agent, &order.id, None)
    }

    async fn take(&self, order: &Order, own: Option<Revision>) -> Result<()> {
        let Agent { store, host, client, .. } = self.agent;
        let public = &order.spec.revision;
        let fingerprint = Some(self.fingerprint(public));
        let given = Given::load(store)?;
        let server = self.new_server(public)?;
        let new_address = public.virtual_address.filter(|&it| {
            host.control_plane.is_some()
                && own.as_ref().is_some_and(|own| own.virtual_address != Some(it))
        });
        let own_keys = own.as_ref().map(|it| it.keys.clone()).unwrap_or_default();
        if let Some(own) = &own
            && server.is_none()
            && given.as_ref().is_some_and(|it| it.fingerprint == fingerprint && !order.force)
        {
            return Revision { private: own.private.clone(), ..public.clone() }.save(store);
        }
        if let Some((address, plane)) = new_address.zip(host.control_plane)
            && let Err(error) = check_address(address, plane.port).await
        {
            return attempt::refuse(self.agent, &order.id, describe(&error));
        }
        if let Some(own) = &own
            && let Err(error) = host::preflight::check_new_needs(&own.network, &public.network)
        {
            return attempt::refuse(self.agent, &order.id, describe(&error));
        }
        let revision = match host.control_plane {
            Some(_) => order.spec.open(client, &HostKey::of_cluster(&host::read_tls()?)?).await?,
            None => public.clone(),
        };
        if given.as_ref().is_some_and(|it| it.fingerprint.is_some())
            && let Err(error) = keys::check_no_edit(&own_keys, &revision)
        {
            return attempt::refuse(self.agent, &order.id, describe(&error));
        }
        let rekey = Rekey::of(&own_keys, &revision)?;
        if let Some(given) = given.clone().filter(|_| rekey.is_due()) {
            Given { fingerprint: None, ..given }.save(store)?;
        }
        if given.is_none() {
            // A host of format 1 keeps what differs, as hand edits.
            Given::all_of(&revision, host)?.save(store)?;
        }
        let running = host::kubelet::own_version(host)?;
        let kubelet = running.as_ref().and_then(|it| revision.kubelet_after(it)).cloned();
        let version = kubelet.as_ref().map(|it| &it.version).or(running.as_ref());
        let parts = revision.parts_on(host, version)?;
        let goal =
            Goal { order: order.id.clone(), force: order.force, parts, kubelet, server, rekey };
        self.attempt(Some(&goal)).await?;

        if let Some(private) = revision.private.as_ref().filter(|_| given.is_some()) {
            let Policy { subjects, lifetime, .. } = private.policy()?;
            let adjust = |policy: &mut Policy| {
                policy.subjects.api.extend(subjects.api);
                policy.lifetime = lifetime;
            };
            certificates::renew(host, Renew::Due, adjust).await?;
        }
        revision.save(store)?;
        Given { fingerprint, ..Given::load(store)?.unwrap_or_default() }.save(store)
    }

    /// A worker's kubelet goes through the door or, in a cluster with none, to the endpoint.
    fn new_server(&self, revision: &Revision) -> Result<Option<String>> {
        let wanted = match revision.door() {
            _ if self.agent.host.control_plane.is_some() => None,
            Some(_) => self.agent.door.borrow().as_ref().map(ToString::to_string),
            None => revision.endpoint.clone(),
        };
        let Some(wanted) = wanted else { return Ok(None) };
        Ok((wanted != host::kubelet::server()?).then_some(wanted))
    }

    fn report(&self) -> Result<()> {
        let agent = self.agent;
        let own = Revision::load(&agent.store, &agent.host)?;
        let given = Given::load(&agent.store)?.unwrap_or_default();
        let outcomes: Outcomes = agent.store.load(OUTCOMES)?.unwrap_or_default();
        let [turn, current] = self.orders();
        let reader = current.as_ref().and_then(|it| it.spec.reader.as_ref());
        let edits = self.watched.edits(agent, &given, reader)?;

        let failure = turn.iter().chain(&current).find_map(|it| outcomes.get(&it.id)?.as_ref());
        let warning = match (failure, &turn, &current) {
            (Some(cause), ..) => Some(format!("it has gone back from a change: {cause}")),
            (_, Some(_), _) => Some("it tries a change that is not the cluster's yet".into()),
            (_, _, Some(it)) if is_ahead(own.as_ref(), &it.spec.revision) => Some(format!(
                "it is ahead of the cluster's revision {}, and holds still until `bootkube apply`",
                it.spec.revision.number
            )),
            _ => None,
        };
        agent.warn("revision", warning);
        let ended = turn.and_then(|turn| {
            let state = outcomes.get(&turn.id)?.clone().map_or(State::Done, State::Failed);
            Some(Progress { id: turn.id, state })
        });
        let mirror = host::prepare::remembered_mirror().unwrap_or_default();
        let address = own.as_ref().and_then(|it| it.virtual_address);
        control::update(&agent.virtual_address, |it| *it = address);
        control::update(&agent.status, |status| {
            status.revision = own.map_or(0, |own| own.number);
            let settings = status.settings.get_or_insert_default();
            *settings = HostSettings {
                fingerprint: given.fingerprint,
                own_kubelet: agent.host.own_kubelet,
                has_http_mirror: mirror.is_some_and(|url| url.starts_with("http:")),
                turn: ended.or(settings.turn.take()),
                fetch: settings.fetch.take(),
                edits,
            };
        });
        Ok(())
    }

    fn fingerprint(&self, revision: &Revision) -> String {
        revision.fingerprint(self.agent.host.control_plane.is_some())
    }
}

/// It must be on this host's link, and free unless another of the cluster's hosts has taken it.
async fn check_address(address: IpAddr, port: u16) -> Result<()> {
    let in_use = Link::of(address)?.check_is_free().await;
    let is_ours = async { Prober::new().api_server((address, port).into()).await == Health::Ready };
    if in_use.is_err() && !is_ours.await { in_use } else { Ok(()) }
}

/// As a worker is after the cluster was recovered from an older backup.
fn is_ahead(own: Option<&Revision>, current: &Revision) -> bool {
    own.is_some_and(|own| own.number > current.number)
}

fn conclude(agent: &Agent, order: &str, failure: Option<String>) -> Result<()> {
    let mut outcomes: Outcomes = agent.store.load(OUTCOMES)?.unwrap_or_default();
    outcomes.insert(order.into(), failure);
    agent.store.save(OUTCOMES, &outcomes).map(drop)
}

/// For the command that waits for this host.
fn say_working(agent: &Agent, order: &str, on: String) {
    let progress = Progress { id: order.into(), state: State::Working(on) };
    control::update(&agent.status, |it| it.settings.get_or_insert_default().turn = Some(progress));
}

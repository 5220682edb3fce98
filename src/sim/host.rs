//! A host as plain values, and its agent: the real rule and attempts, with fake handlers.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::operator::BAD;
use super::rules;
use super::world::{Shared, Stored, World};
use crate::agent::follow::attempt::{self, Handler, Writes};
use crate::agent::follow::rule::{self, Refused};
use crate::agent::follow::{Goal, Machine, Rekey};
use crate::cluster::published::RevisionSpec;
use crate::cluster::record::HostStatus;
use crate::cluster::turn::{HostSettings, OrderState, Progress, Turn};
use crate::config::Version;
use crate::config::pools;
use crate::fallback::proof::NotProved;
use crate::revision::RevisionData;
use crate::revision::parts::{self, Given, Part};
use crate::rollout::fleet;
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::text::sha256;

const RESTART_TIME: Duration = Duration::from_millis(500);
/// How long the cluster takes to notice that a host is off.
const NOT_READY_DELAY: Duration = Duration::from_secs(8);

pub struct SimHost {
    pub name: String,
    pub on_control_plane: bool,
    /// When the host was powered off, if it is off.
    pub off: Option<Instant>,
    /// It is off by an order.
    pub is_rebooting: bool,
    /// How many more effects the host has before its power fails.
    pub fuse: Option<usize>,
    /// Every change fails on this host, as on a worker whose disk is read-only or whose identity is stolen.
    pub is_hostile: bool,
    pub files: Tree,
    pub records: BTreeMap<String, Value>,
    pub revision: RevisionData,
    pub status: HostStatus,
    pub kubelet: Version,
    /// The newest minor version of etcd that has served here, and so may have moved the data on.
    pub etcd_data: u32,
    /// `None` while the host's etcd member cannot start.
    etcd_serves_from: Option<Instant>,
    agent: Option<AbortHandle>,
    news: Rc<Notify>,
}

impl SimHost {
    pub fn new(
        name: String,
        on_control_plane: bool,
        revision: &RevisionData,
        kubelet: Version,
    ) -> Self {
        let revision = if on_control_plane { revision.clone() } else { revision.public() };
        let files = parts_of(&revision, &kubelet);
        let fingerprint = Some(revision.fingerprint(pools::of_role(on_control_plane)));
        let parts = files.iter().map(|(name, content)| (name.clone(), sha256(content))).collect();
        let given =
            serde_json::to_value(Given { fingerprint: fingerprint.clone(), parts }).unwrap();
        let settings = HostSettings { fingerprint, own_kubelet: true, ..HostSettings::default() };
        Self {
            name,
            on_control_plane,
            off: None,
            is_rebooting: false,
            fuse: None,
            is_hostile: false,
            records: [(parts::GIVEN.into(), given)].into(),
            etcd_data: files.get(parts::ETCD).map_or(0, |pod| rules::etcd_minor(pod)),
            etcd_serves_from: Some(Instant::now()),
            status: HostStatus {
                settings: Some(settings),
                boot: "first".into(),
                ..HostStatus::default()
            },
            agent: None,
            news: Rc::default(),
            files,
            revision,
            kubelet,
        }
    }

    pub fn etcd_serves(&self) -> bool {
        self.off.is_none() && self.etcd_serves_from.is_some_and(|from| from <= Instant::now())
    }

    /// Restarts the host's etcd member from the pod on its disk.
    fn start_etcd(&mut self) {
        let is_bad = self.files.get(parts::ETCD).is_some_and(|pod| holds_bad(pod));
        self.etcd_serves_from = (!is_bad).then(|| Instant::now() + RESTART_TIME);
    }

    pub fn wake(&self) {
        self.news.notify_one();
    }

    pub fn cut_power(&mut self) {
        self.agent.take().inspect(AbortHandle::abort);
        self.off.get_or_insert_with(Instant::now);
        self.fuse = None;
    }

    pub fn as_listed(&self, etcd: &Stored) -> fleet::FleetHost {
        let (orders, version) = etcd.records[&self.name].clone();
        let reports = self.off.is_none_or(|since| since.elapsed() < NOT_READY_DELAY);
        let mut settings = self.status.settings.clone();
        if let Some((settings, fetch)) =
            settings.as_mut().zip(orders.fetch.as_ref().filter(|_| self.off.is_none()))
        {
            settings.fetch = Some(Progress { id: fetch.id.clone(), state: OrderState::Done });
        }
        fleet::FleetHost {
            name: self.name.clone(),
            version: Some(version),
            on_control_plane: self.on_control_plane,
            agent_reports: reports,
            kubelet_reports: reports,
            kubelet: Some(self.kubelet.clone()),
            is_cordoned_by_us: etcd.cordoned.contains(&self.name),
            agent: Some(Default::default()),
            boot: self.status.boot.clone(),
            trouble: (self.off.is_none() && !self.etcd_serves()).then(|| "it is starting".into()),
            settings,
            orders,
            ..fleet::FleetHost::default()
        }
    }
}

/// The kubelet's unit stands for its program and its credentials too.
fn parts_of(revision: &RevisionData, kubelet: &Version) -> Tree {
    let mut parts = revision.parts().unwrap();
    let unit = format!("{kubelet} {:?}", revision.keys.kubelets);
    parts.insert(asset::KUBELET_UNIT.into(), unit.into());
    parts
}

fn holds_bad(content: &[u8]) -> bool {
    String::from_utf8_lossy(content).contains(BAD)
}

/// Powers a host on, or starts the agent of one that has just joined.
pub fn boot(shared: &Shared, index: usize) {
    let host = &mut shared.borrow_mut().hosts[index];
    if host.agent.is_some() {
        return;
    }
    if host.off.take().is_some() {
        host.start_etcd();
        host.is_rebooting = false;
        host.status.boot += "+";
        host.status.settings.iter_mut().for_each(|settings| settings.turn = None);
    }
    let (name, on_control_plane, news) =
        (host.name.clone(), host.on_control_plane, host.news.clone());
    let agent = Agent { world: shared.clone(), index, name, on_control_plane };
    let task = spawn_local(async move {
        loop {
            let must_look_again = agent.reboot_if_ordered();
            match rule::round(&agent).await {
                Ok(()) if agent.orders().is_some() && !must_look_again => news.notified().await,
                Err(error) if error.is::<Refused>() => {}
                _ => drop(timeout(Duration::from_secs(1), news.notified()).await),
            }
        }
    });
    host.agent = Some(task.abort_handle());
}

struct Agent {
    world: Shared,
    index: usize,
    name: String,
    on_control_plane: bool,
}

impl Agent {
    fn look<T>(&self, look: impl FnOnce(&SimHost) -> T) -> T {
        look(&self.world.borrow().hosts[self.index])
    }

    /// Returns whether there is an order. Like the real agent, this asks etcd whether it can spare the host.
    fn reboot_if_ordered(&self) -> bool {
        let (world, at) = (&mut *self.world.borrow_mut(), self.index);
        let is_ordered =
            world.etcd.records[&self.name].0.reboot.as_ref() == Some(&world.hosts[at].status.boot);
        if is_ordered && (world.has_one_member() || world.has_quorum_without(Some(at))) {
            world.narrate(format_args!("{} reboots", self.name));
            rules::before_reboot(world, at);
            world.hosts[at].cut_power();
            world.hosts[at].is_rebooting = true;
            let (shared, takes, returns) =
                (self.world.clone(), world.some_time(10), !world.fault(0.1));
            spawn_local(async move {
                sleep(takes).await;
                if returns && shared.borrow().hosts[at].is_rebooting {
                    boot(&shared, at);
                }
            });
        }
        is_ordered
    }

    /// Once the power has failed, nothing that the agent still does takes effect.
    fn effect(&self, effect: impl FnOnce(&mut World, usize)) -> Result<()> {
        let world = &mut *self.world.borrow_mut();
        let host = &mut world.hosts[self.index];
        host.fuse = host.fuse.map(|left| left.saturating_sub(1));
        if host.fuse == Some(0) {
            host.cut_power();
            world.narrate(format_args!("{} loses its power", self.name));
        }
        ensure!(world.hosts[self.index].off.is_none(), io::Error::other("the power has failed"));
        effect(world, self.index);
        Ok(())
    }
}

impl Machine for Agent {
    fn name(&self) -> &str {
        &self.name
    }

    fn pool(&self, _: &RevisionData) -> String {
        pools::of_role(self.on_control_plane).into()
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1) + self.world.borrow().began.elapsed()
    }

    fn orders(&self) -> Option<(Option<Turn>, RevisionSpec)> {
        let world = self.world.borrow();
        let turn = || world.etcd.records[&self.name].0.turn.clone();
        world.has_quorum().then(|| (turn(), world.etcd.published.spec.clone()))
    }

    fn tell(&self, change: impl FnOnce(&mut HostStatus)) {
        let host = &mut self.world.borrow_mut().hosts[self.index];
        if host.off.is_none() {
            change(&mut host.status);
        }
    }

    fn load<T: DeserializeOwned>(&self, record: &str) -> Result<Option<T>> {
        Ok(self.look(|host| host.records.get(record).map(T::deserialize).transpose())?)
    }

    async fn save(&self, record: &str, content: &impl Serialize) -> Result<()> {
        let content = serde_json::to_value(content)?;
        self.effect(|world, at| drop(world.hosts[at].records.insert(record.into(), content)))
    }

    async fn remove(&self, record: &str) -> Result<()> {
        self.effect(|world, at| drop(world.hosts[at].records.remove(record)))
    }

    fn revision(&self) -> Result<Option<RevisionData>> {
        Ok(Some(self.look(|host| host.revision.public())))
    }

    async fn save_revision(&self, revision: &RevisionData) -> Result<()> {
        self.effect(|world, at| {
            world.hosts[at].revision = revision.public();
            rules::after_kept(world, at);
        })
    }

    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        Ok(self.look(|host| host.files.get(path.to_str().unwrap()).cloned()))
    }

    async fn write(&self, path: &Path, content: Option<&[u8]>) -> Result<()> {
        let name = path.to_str().unwrap();
        self.effect(|world, at| {
            let files = &mut world.hosts[at].files;
            let before = match content {
                Some(content) => files.insert(name.into(), content.into()),
                None => files.remove(name),
            };
            // A kubelet restarts a static pod as soon as its file changes.
            if name == parts::ETCD && before.as_deref() != content {
                rules::before_etcd_restarts(world, at);
                world.hosts[at].start_etcd();
            }
        })
    }

    fn modified(&self, _: &Path) -> Option<SystemTime> {
        None
    }

    async fn claim(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn part(&self, part: Part) -> Result<Option<Vec<u8>>> {
        self.read(&self.path_of(part))
    }

    fn path_of(&self, part: Part) -> PathBuf {
        match part {
            Part::File(file) | Part::StaticPod(file) => Path::new(asset::FILES).join(file),
            Part::Etcd => parts::ETCD.into(),
            Part::KubeletConfig => asset::KUBELET_CONFIG.into(),
            Part::KubeletUnit => asset::KUBELET_UNIT.into(),
        }
    }

    fn file_for(&self, _: Part, content: &[u8]) -> Result<Vec<u8>> {
        Ok(content.into())
    }

    fn has_wrong_server(&self, _: &RevisionData) -> Result<bool> {
        Ok(false)
    }

    async fn goal(&self, spec: &RevisionSpec, _: Option<&RevisionData>) -> Result<Goal> {
        let world = self.world.borrow();
        let mut revision = spec.revision.clone();
        if self.on_control_plane {
            ensure!(
                world.has_quorum() && world.etcd.blobs.contains(&spec.sealed),
                "its chunks cannot be read"
            );
            revision = world.open(spec).with_its_etcd_image();
        }
        let running = &world.hosts[self.index].kubelet;
        let kubelet = revision.kubelet_after(running).cloned();
        let parts =
            parts_of(&revision, kubelet.as_ref().map_or(running, |release| &release.version));
        Ok(Goal {
            order: String::new(),
            force: false,
            revision,
            parts,
            kubelet,
            server: None,
            rekey: Rekey::default(),
        })
    }

    async fn attempt(&self, goal: Option<&Goal>) -> Result<()> {
        attempt::run(self, &Components(self), goal).await?;
        attempt::run(self, &Member(self), goal).await?;
        attempt::run(self, &Kubelet(self), goal).await
    }

    async fn finish(&self, _: &Goal) -> Result<()> {
        Ok(())
    }
}

struct Components<'a>(&'a Agent);
struct Member<'a>(&'a Agent);
struct Kubelet<'a>(&'a Agent);

impl Agent {
    /// Fails if a file that the handler reads is bad, or by chance.
    fn verdict(&self, reads: fn(Part) -> bool) -> Result<(), NotProved> {
        let world = &mut *self.world.borrow_mut();
        let host = &world.hosts[self.index];
        let is_bad =
            host.files.iter().any(|(name, content)| reads(Part::of(name)) && holds_bad(content));
        if is_bad || world.fault(0.01) { Err(NotProved::Failed("it exits".into())) } else { Ok(()) }
    }
}

impl Handler for Components<'_> {
    type Before = ();
    const NAME: &'static str = "files";

    fn min_passing_time(_: &Self::Before) -> Duration {
        Duration::ZERO
    }

    fn reads(part: Part) -> bool {
        matches!(part, Part::File(_))
    }

    async fn stage(&self, _: &Goal, _: &Writes) -> Result<(), NotProved> {
        Ok(())
    }

    async fn restart(&self, (): &(), _: SystemTime) -> Result<()> {
        sleep(RESTART_TIME).await;
        Ok(())
    }

    async fn prove(&self, (): &(), _: SystemTime) -> Result<(), NotProved> {
        self.0.verdict(Self::reads)
    }
}

impl Handler for Member<'_> {
    /// The minor version of etcd's data.
    type Before = u32;
    const NAME: &'static str = "etcd";

    fn min_passing_time(_: &Self::Before) -> Duration {
        RESTART_TIME
    }

    fn reads(part: Part) -> bool {
        part == Part::Etcd
    }

    async fn stage(&self, goal: &Goal, _: &Writes) -> Result<u32, NotProved> {
        let (world, at) = (&mut *self.0.world.borrow_mut(), self.0.index);
        let host = &world.hosts[at];
        if host.etcd_serves() && !world.has_one_member() && !world.has_quorum_without(Some(at)) {
            return Err(NotProved::Pending("etcd cannot spare this member".into()));
        }
        let data = host.etcd_data;
        if rules::etcd_minor(&goal.parts[parts::ETCD])
            != rules::etcd_minor(&host.files[parts::ETCD])
        {
            rules::before_backup(world, at);
            world.backup = Some((world.etcd.clone(), world.open(&world.etcd.published.spec)));
        }
        Ok(data)
    }

    async fn restart(&self, _: &u32, _: SystemTime) -> Result<()> {
        Ok(())
    }

    async fn prove(&self, before: &u32, _: SystemTime) -> Result<(), NotProved> {
        if self.0.look(|host| host.etcd_serves_from.is_some() && !host.etcd_serves()) {
            return Err(NotProved::Pending("etcd is starting again".into()));
        }
        // A new minor version fails its proof more often, and sometimes by a crash.
        if self.is_final(before).await && self.0.world.borrow_mut().fault(0.1) {
            let world = &mut *self.0.world.borrow_mut();
            if world.has_one_member() {
                world.hosts[self.0.index].start_etcd();
            }
            return Err(NotProved::Failed("a write fails".into()));
        }
        self.0.verdict(Self::reads)
    }

    /// Like the real handler, this can tell only while the member answers.
    async fn is_final(&self, before: &u32) -> bool {
        let host = &mut self.0.world.borrow_mut().hosts[self.0.index];
        if host.etcd_serves() {
            host.etcd_data = host.etcd_data.max(rules::etcd_minor(&host.files[parts::ETCD]));
        }
        host.etcd_serves() && host.etcd_data != *before
    }
}

impl Handler for Kubelet<'_> {
    /// The kubelet's next version.
    type Before = Option<Version>;
    const NAME: &'static str = "the kubelet";

    fn min_passing_time(_: &Self::Before) -> Duration {
        Duration::ZERO
    }

    fn reads(part: Part) -> bool {
        part.is_of_kubelet()
    }

    async fn stage(&self, goal: &Goal, _: &Writes) -> Result<Self::Before, NotProved> {
        match self.0.look(|host| host.is_hostile) {
            true => Err(NotProved::Failed("its disk is read-only".into())),
            false => Ok(goal.kubelet.as_ref().map(|release| release.version.clone())),
        }
    }

    async fn restart(&self, _: &Self::Before, _: SystemTime) -> Result<()> {
        sleep(RESTART_TIME).await;
        Ok(())
    }

    async fn prove(&self, _: &Self::Before, _: SystemTime) -> Result<(), NotProved> {
        self.0.verdict(Self::reads)
    }

    async fn finish(&self, next: &Self::Before, is_kept: bool) -> Result<()> {
        let Some(next) = next.as_ref().filter(|_| is_kept) else { return Ok(()) };
        self.0.effect(|world, at| {
            world.hosts[at].kubelet = next.clone();
            rules::after_new_kubelet(world, at);
        })
    }
}

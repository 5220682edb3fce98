//! The operator's machine: assets that are only a few values, and a command's connection to the cluster.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::rules;
use super::world::{Shared, World};
use crate::assets::{KubeletFiles, NetworkNeeds};
use crate::cluster::blob::Blob;
use crate::cluster::lock::{LeaseState, LeaseStore};
use crate::cluster::published::{Revision, RevisionSpec};
use crate::cluster::record::{HostSpec, Order};
use crate::config::{KeyAlgorithm, Version};
use crate::host::ControlPlane;
use crate::k8s::manifest::Manifest;
use crate::pki::{Policy, Subjects};
use crate::revision::{Keys, Leaves, Private, RevisionData};
use crate::rollout::cluster::Sealed;
use crate::rollout::fleet::FleetHost;
use crate::rollout::journal::Journal;
use crate::rollout::workload::{Expectation, Workload, Write};
use crate::rollout::{ClusterApi, Task};
use crate::util::files::Tree;
use crate::util::wait::Failed;

/// A file or a flag with this value fails wherever it is used.
pub const BAD: &str = "bad";
pub const WORKLOADS: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];
/// The file in `files/` that stands for the keys, so that they differ in each phase.
const KEYS: &str = "keys";
const API_LATENCY: Duration = Duration::from_millis(20);

static KUBELET: LazyLock<KubeletFiles> =
    LazyLock::new(|| KubeletFiles::new("{}".into(), String::new()).unwrap());

#[derive(Clone, Debug)]
pub struct Assets {
    pub version: Version,
    pub etcd_minor: u32,
    pub etcd_flag: String,
    pub file: String,
    /// One flag for each workload.
    pub flags: BTreeMap<&'static str, String>,
    pub setting: String,
}

impl Assets {
    pub fn first() -> Self {
        Self {
            version: "1.33.0".parse().unwrap(),
            etcd_minor: 6,
            etcd_flag: "0".into(),
            file: "0".into(),
            flags: WORKLOADS.map(|name| (name, "0".into())).into(),
            setting: "0".into(),
        }
    }

    pub fn is_good(&self) -> bool {
        self.flags.values().chain([&self.file, &self.etcd_flag]).all(|value| value != BAD)
    }

    pub fn revision(&self, keys: &Keys) -> RevisionData {
        let image = format!("etcd:3.{}.20", self.etcd_minor);
        let etcd = json!({"spec": {"containers": [{"name": "etcd", "image": image, "args": [self.etcd_flag]}]}});
        let policy = Policy {
            subjects: Subjects::default(),
            algorithm: KeyAlgorithm::EcdsaP256,
            lifetime: Duration::ZERO,
        };
        let private = Private {
            logins: None,
            tls: Tree::new(),
            files: [("file".into(), self.file.clone().into())].into(),
            leaves: Leaves::of(&policy),
            etcd: serde_json::from_value(etcd).unwrap(),
            static_pods: BTreeMap::new(),
        };
        let public = RevisionData {
            pools: Default::default(),
            moved: Default::default(),
            supply: Default::default(),
            registries: Default::default(),
            number: 0,
            cluster: String::new(),
            endpoint: String::new(),
            virtual_address: None,
            trust: String::new(),
            keys: Keys::default(),
            kubelet: KUBELET.clone(),
            kubelet_release: None,
            etcd_image: None,
            adopted: Default::default(),
            network: NetworkNeeds::default(),
            registry: None,
            control_plane: ControlPlane { port: 6443, runs_etcd: true },
            private_digest: String::new(),
            private: Some(private),
        };
        with_keys(&public, keys.clone())
    }

    pub fn config_map(&self) -> Manifest {
        manifest("v1", "ConfigMap", "app", json!({"data": {"setting": self.setting}}))
    }

    pub fn manifests(&self) -> Vec<Manifest> {
        let daemon_set = |(&name, flag): (&&str, &String)| {
            let container = json!({"name": name, "image": format!("k8s/{name}:{}", self.version), "args": [flag]});
            manifest(
                "apps/v1",
                "DaemonSet",
                name,
                json!({"spec": {"template": {"spec": {"containers": [container]}}}}),
            )
        };
        self.flags.iter().map(daemon_set).chain([self.config_map()]).collect()
    }
}

pub fn with_keys(revision: &RevisionData, keys: Keys) -> RevisionData {
    let mut private = revision.private().unwrap().clone();
    private.files.insert(KEYS.into(), rules::level(&keys).to_string().into());
    RevisionData { keys, ..revision.public() }.with(private).unwrap()
}

fn manifest(version: &str, kind: &str, name: &str, mut object: Value) -> Manifest {
    let metadata = json!({"name": name, "namespace": "kube-system"});
    json_patch::merge(
        &mut object,
        &json!({"apiVersion": version, "kind": kind, "metadata": metadata}),
    );
    Manifest { file: String::new(), object }
}

/// One run of a command. Its calls take time, and may fail before or after they have had their effect.
pub struct Connection {
    pub world: Shared,
    /// The name under which the command has tried to take the lock.
    holder: RefCell<String>,
}

impl Connection {
    pub fn to(world: &Shared) -> Self {
        Self { world: world.clone(), holder: RefCell::default() }
    }

    pub async fn call<T>(&self, effect: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        sleep(API_LATENCY).await;
        let world = &mut *self.world.borrow_mut();
        ensure!(world.has_quorum() && !world.fault(0.003), "the API does not answer");
        let answer = effect(world);
        ensure!(!world.fault(0.003), "the answer was lost");
        answer
    }

    /// A call that the cluster never refuses.
    async fn tell(&self, effect: impl FnOnce(&mut World)) -> Result<()> {
        self.call(|world| {
            effect(world);
            Ok(())
        })
        .await
    }

    /// A call that changes what runs.
    async fn change(
        &self,
        what: &str,
        effect: impl FnOnce(&mut World) -> Result<()>,
    ) -> Result<()> {
        self.call(|world| {
            effect(world)?;
            rules::after_change(world, &self.holder.borrow(), what);
            Ok(())
        })
        .await
    }

    async fn edit_orders(&self, host: &FleetHost, edit: impl FnOnce(&mut HostSpec)) -> Result<()> {
        self.change("an order", |world| {
            let next = world.next_version();
            let (orders, version) = world.etcd.records.get_mut(&host.name).unwrap();
            ensure!(Some(&*version) == host.version.as_ref(), "the Host has changed");
            edit(orders);
            *version = next;
            world.hosts.iter().for_each(super::host::SimHost::wake);
            Ok(())
        })
        .await
    }
}

impl LeaseStore for Connection {
    async fn lease(&self) -> Result<Option<LeaseState>> {
        self.call(|world| Ok(world.etcd.lease.clone())).await
    }

    async fn set_lease(&self, holder: &str, before: Option<&LeaseState>) -> Result<()> {
        self.holder.replace(holder.into());
        self.call(|world| {
            ensure!(world.etcd.lease.as_ref() == before, "the Lease has changed");
            world.etcd.lease =
                Some(LeaseState { holder: holder.into(), version: world.next_version() });
            Ok(())
        })
        .await
    }

    async fn delete_lease(&self, before: &LeaseState) -> Result<()> {
        self.tell(|world| drop(world.etcd.lease.take_if(|lease| lease == before))).await
    }
}

impl ClusterApi for Connection {
    async fn journal(&self) -> Result<Journal> {
        self.call(|world| Ok(world.etcd.journal.clone())).await
    }

    async fn save_journal(&self, journal: &Journal) -> Result<()> {
        self.call(|world| {
            ensure!(world.etcd.journal.version == journal.version, "the journal has changed");
            world.etcd.journal = Journal { version: Some(world.next_version()), ..journal.clone() };
            if journal.unfinished.as_ref().is_none_or(|rollout| rollout.boots.is_empty()) {
                world.rebooted.clear();
            }
            Ok(())
        })
        .await
    }

    async fn hosts(&self) -> Result<Vec<FleetHost>> {
        self.call(|world| Ok(world.hosts.iter().map(|host| host.as_listed(&world.etcd)).collect()))
            .await
    }

    async fn order(&self, host: &FleetHost, order: &Order) -> Result<()> {
        if let Order::Reboot(_) = order {
            rules::before_reboot_order(&mut self.world.borrow_mut(), host);
        }
        self.edit_orders(host, |orders| match order.clone() {
            Order::Turn(turn) => orders.turn = Some(*turn),
            Order::Fetch(fetch) => orders.fetch = Some(fetch),
            Order::Update(update) => orders.update = Some(update),
            Order::Reboot(boot) => orders.reboot = Some(boot),
        })
        .await
    }

    async fn withdraw_orders(&self, host: &FleetHost) -> Result<()> {
        self.edit_orders(host, |orders| *orders = HostSpec::default()).await
    }

    async fn drain(&self, host: &FleetHost) -> Result<()> {
        self.change("a drain", |world| Ok(_ = world.etcd.cordoned.insert(host.name.clone()))).await
    }

    async fn uncordon(&self, host: &FleetHost) -> Result<()> {
        self.change("an uncordon", |world| Ok(_ = world.etcd.cordoned.remove(&host.name))).await
    }

    async fn published(&self) -> Result<Revision> {
        self.call(|world| Ok(world.etcd.published.clone())).await
    }

    async fn seal(&self, revision: &RevisionData, current: &RevisionSpec) -> Result<Sealed> {
        let public = RevisionData { number: current.revision.number, ..revision.public() };
        let mut sealed =
            Sealed { spec: RevisionSpec { revision: public, ..current.clone() }, content: None };
        if revision.private_digest != current.revision.private_digest {
            let world = &mut *self.world.borrow_mut();
            let content = world.next_version().into_bytes();
            sealed.spec.sealed = Blob::of(&content);
            world.sealed.push((sealed.spec.sealed.clone(), revision.private()?.clone()));
            sealed.content = Some(content);
        }
        Ok(sealed)
    }

    async fn publish(&self, next: &RevisionSpec, before: &Revision) -> Result<()> {
        self.change("a new revision", |world| {
            let present = &world.etcd.published;
            ensure!(present.metadata == before.metadata, "the revision has changed");
            let number = next.revision.number_after(&present.spec.revision);
            world.etcd.published.metadata.resource_version = Some(world.next_version());
            world.etcd.published.spec = next.clone();
            world.etcd.published.spec.revision.number = number;
            world.hosts.iter().for_each(super::host::SimHost::wake);
            Ok(())
        })
        .await
    }

    async fn upload(&self, content: &[u8]) -> Result<()> {
        self.tell(|world| world.etcd.blobs.push(Blob::of(content))).await
    }

    async fn discard(&self, blob: &Blob) -> Result<()> {
        self.tell(|world| world.etcd.blobs.retain(|kept| kept != blob)).await
    }

    async fn version_of(&self, workload: &Workload) -> Result<Option<String>> {
        self.call(|world| Ok(world.etcd.workloads.get(workload).map(Value::to_string))).await
    }

    async fn write(&self, workload: &Workload, write: &Write, version: Option<&str>) -> Result<()> {
        self.change("a write to a workload", |world| {
            let object = world.etcd.workloads.get_mut(workload).unwrap();
            ensure!(Some(&*object.to_string()) == version, "the workload has changed");
            match write {
                Write::Objects(manifests) => {
                    object["spec"] = manifests.last().unwrap().object["spec"].clone()
                }
                Write::Template(patch) => {
                    let template = &mut object["spec"]["template"];
                    if let Some(image) = patch.pointer("/spec/containers/0/image") {
                        template["spec"]["containers"][0]["image"] = image.clone();
                    }
                }
            }
            Ok(())
        })
        .await
    }

    async fn await_rollout(&self, workload: &Workload, _: Expectation<'_>) -> Result<()> {
        sleep(Duration::from_secs(2)).await;
        let world = &mut *self.world.borrow_mut();
        if rules::has_bad_flag(&world.etcd.workloads[workload]) || world.fault(0.03) {
            bail!(Failed(format!("{} did not become healthy", workload.name)));
        }
        ensure!(!world.fault(0.03), "gave up on {}", workload.name);
        Ok(())
    }

    async fn perform(&self, task: &Task<'_>) -> Result<()> {
        match task {
            Task::OpenInventory(inventory) => {
                self.tell(|world| world.etcd.inventory = inventory.clone()).await
            }
            Task::CloseInventory(objects) => {
                let applied = objects.iter().map(|object| &*object.given);
                self.tell(|world| world.etcd.inventory.note(applied)).await
            }
            Task::Apply(manifests) => {
                self.change("objects", |world| {
                    world.etcd.config_map = manifests[0].object.clone();
                    Ok(())
                })
                .await
            }
            Task::KeepKeys(revision) => {
                self.world.borrow_mut().kept_keys = revision.keys.clone();
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

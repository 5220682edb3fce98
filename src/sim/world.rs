//! The cluster and its hosts, as plain values.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;
use tokio::time::Instant;

use super::host::SimHost;
use super::operator::Assets;
use crate::cluster::blob::Blob;
use crate::cluster::lock::LeaseState;
use crate::cluster::published::{self, Revision, RevisionSpec};
use crate::cluster::record::HostSpec;
use crate::config::Version;
use crate::revision::{Keys, Private, RevisionData};
use crate::rollout::journal::Journal;
use crate::rollout::live::Inventory;
use crate::rollout::workload::Workload;
use crate::util::say;

pub type Shared = Rc<RefCell<World>>;

pub struct World {
    rng: TestRng,
    pub began: Instant,
    /// Whether calls and checks fail at random.
    pub has_faults: bool,
    /// The first rule that was broken.
    pub broken: Option<String>,
    versions: u64,

    pub hosts: Vec<SimHost>,
    pub etcd: Stored,
    /// The keys of the last phase that the operator's assets were given.
    pub kept_keys: Keys,
    /// The content of each blob, kept even after the blob is deleted.
    pub sealed: Vec<(Blob, Private)>,
    /// The hosts that have obeyed an order of the `reboot` that is unfinished.
    pub rebooted: BTreeSet<String>,
    /// The latest backup that a host took before an upgrade of etcd.
    pub backup: Option<(Stored, RevisionData)>,
}

/// All that is in etcd, and so in a backup.
#[derive(Clone)]
pub struct Stored {
    pub lease: Option<LeaseState>,
    pub journal: Journal,
    pub inventory: Inventory,
    pub published: Revision,
    pub blobs: Vec<Blob>,
    /// By host: its orders, and the resource version of its Host object.
    pub records: BTreeMap<String, (HostSpec, String)>,
    pub cordoned: BTreeSet<String>,
    pub workloads: BTreeMap<Workload, Value>,
    pub config_map: Value,
}

impl World {
    /// A cluster that runs `assets`, with as many hosts as the seed says.
    pub fn new(seed: u64, assets: &Assets) -> Self {
        let revision = RevisionData { number: 1, ..assets.revision(&Keys::default()) };
        let sealed = Blob::of(b"first");
        let spec = RevisionSpec {
            revision: revision.public(),
            sealed: sealed.clone(),
            recipients: BTreeSet::new(),
            reader: String::new(),
            servers: BTreeSet::new(),
        };
        let mut inventory = Inventory::default();
        inventory.note(assets.manifests().iter());
        let manifests = assets.manifests().into_iter();
        let workloads = manifests.filter_map(|given| Some((Workload::of(&given)?, given.object)));
        let etcd = Stored {
            lease: None,
            journal: Journal::default(),
            inventory,
            published: Revision::new(published::NAME, spec),
            blobs: vec![sealed.clone()],
            records: BTreeMap::new(),
            cordoned: BTreeSet::new(),
            workloads: workloads.collect(),
            config_map: assets.config_map().object,
        };
        let mut world = Self {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat()),
            began: Instant::now(),
            has_faults: true,
            broken: None,
            versions: 0,
            hosts: Vec::new(),
            etcd,
            kept_keys: Keys::default(),
            sealed: vec![(sealed, revision.private().unwrap().clone())],
            rebooted: BTreeSet::new(),
            backup: None,
        };
        let (control_plane, workers) = (if world.chance(0.5) { 1 } else { 3 }, world.below(3));
        (0..control_plane + workers)
            .for_each(|number| world.add_host(number < control_plane, assets.version.clone()));
        world
    }

    /// Adds a host as `join` leaves it: on the cluster's revision.
    pub fn add_host(&mut self, on_control_plane: bool, kubelet: Version) {
        let name = format!("{}{}", if on_control_plane { "cp" } else { "w" }, self.hosts.len());
        let revision = self.open(&self.etcd.published.spec).with_its_etcd_image();
        let version = self.next_version();
        self.etcd.records.insert(name.clone(), (HostSpec::default(), version));
        self.hosts.push(SimHost::new(name, on_control_plane, &revision, kubelet));
    }

    pub fn open(&self, spec: &RevisionSpec) -> RevisionData {
        let private = self.sealed.iter().find(|(blob, _)| *blob == spec.sealed);
        RevisionData {
            private: private.map(|(_, private)| private.clone()),
            ..spec.revision.clone()
        }
    }

    pub fn workload(&self, name: &str) -> &Value {
        self.etcd.workloads.iter().find(|(workload, _)| workload.name == name).unwrap().1
    }

    pub fn version_of(&self, name: &str) -> Version {
        let image = self.workload(name).pointer("/spec/template/spec/containers/0/image");
        Version::of_image(image.unwrap().as_str().unwrap()).unwrap()
    }

    /// The API answers for as long as etcd has a quorum.
    pub fn has_quorum(&self) -> bool {
        self.has_quorum_without(None)
    }

    pub fn has_quorum_without(&self, resting: Option<usize>) -> bool {
        let members = || self.hosts.iter().enumerate().filter(|(_, host)| host.on_control_plane);
        let serving = members().filter(|&(at, host)| Some(at) != resting && host.etcd_serves());
        2 * serving.count() > members().count()
    }

    pub fn has_one_member(&self) -> bool {
        self.hosts.iter().filter(|host| host.on_control_plane).count() == 1
    }

    pub fn next_version(&mut self) -> String {
        self.versions += 1;
        self.versions.to_string()
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn fault(&mut self, probability: f64) -> bool {
        self.has_faults && self.chance(probability)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(0..limit)
    }

    pub fn some_time(&mut self, most_seconds: usize) -> Duration {
        Duration::from_millis(self.below(most_seconds * 1000) as u64)
    }

    pub fn narrate(&self, event: impl std::fmt::Display) {
        say::note(format_args!("--- {:.1} s: {event}", self.began.elapsed().as_secs_f32()));
    }

    pub fn require(&mut self, holds: bool, rule: impl FnOnce() -> String) {
        if !holds && self.broken.is_none() {
            let rule = rule();
            self.narrate(format_args!("BROKEN: {rule}"));
            self.broken = Some(rule);
        }
    }
}

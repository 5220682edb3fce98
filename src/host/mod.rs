//! The machine that bootkube runs on.

pub mod addresses;
pub mod agent;
pub mod backups;
pub mod certificates;
pub mod cgroups;
mod containerd_config;
pub mod containers;
pub mod cri;
pub mod former;
pub mod images;
pub mod install;
mod kernel;
pub mod keys_apart;
pub mod kubelet;
pub mod kubelet_certificates;
pub mod logs;
pub mod membership;
pub mod metadata_guard;
pub mod nft_queue;
pub mod nftables;
pub mod policy_queue;
pub mod power;
pub mod preflight;
pub mod prepare;
pub mod preserve;
pub mod process;
pub mod program;
pub mod registries;
mod resolver;
pub mod routes;
pub mod runtime;
mod selinux;
pub mod service_routes;
pub mod site;
pub mod static_pod;
pub mod store;
pub mod systemd;
pub mod trouble;
pub mod virtual_address;
pub mod watchdog;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::store::Store;
use crate::assets::NetworkNeeds;
use crate::util::error::{problem, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::host::{RUN, TLS};
use crate::util::wait::off_thread;

pub const RECORD: &str = "host";
/// `reset` holds this lock to make the agent give the virtual address up.
pub const DEPARTURE: &str = "departure";

/// What `start`, `join` or `recover` made of this host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LocalHost {
    /// See [`crate::pki::cluster_id`].
    pub cluster: String,
    pub node: LocalNode,
    /// `None` on a worker.
    pub control_plane: Option<ControlPlane>,
    pub network: NetworkNeeds,
    pub static_pod_dir: PathBuf,
    /// False if the operator runs the kubelet.
    pub own_kubelet: bool,
    pub first_boot: SystemTime,
    /// Until this is set, running the command again resumes its work.
    pub finished: bool,
    /// Every file that bootkube put outside its own folders, for `reset`.
    pub installed: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalNode {
    pub name: String,
    /// The primary address. A dual-stack node has the other family's in `second_address`.
    pub address: IpAddr,
    pub second_address: Option<IpAddr>,
    /// The link of each address that the operator has not chosen. The node follows that link to a new one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub links: BTreeMap<IpAddr, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControlPlane {
    pub port: u16,
    pub runs_etcd: bool,
}

impl LocalNode {
    pub fn new(name: String, address: IpAddr) -> Self {
        Self { name, address, second_address: None, links: BTreeMap::new() }
    }

    /// The node at the `given` addresses, and for a family that those lack at this host's likeliest.
    pub fn choose(name: String, given: &[IpAddr], network: &NetworkNeeds) -> Result<Self> {
        let (address, second_address) = addresses::choose(given, network)?;
        let mut node = Self { second_address, ..Self::new(name, address) };
        node.follow_links(|address| !given.contains(address))?;
        Ok(node)
    }

    pub fn follow_links(&mut self, is_free: impl Fn(&IpAddr) -> bool) -> Result<()> {
        let links = addresses::all()?.into_iter().map(|link| (link.ip(), link.name));
        self.links = links.filter(|(ip, _)| self.addresses().contains(ip) && is_free(ip)).collect();
        Ok(())
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        [self.address].into_iter().chain(self.second_address).collect()
    }

    /// Whether the node still has the default host name, `localhost`.
    pub fn is_unnamed(&self) -> bool {
        self.name.split('.').next() == Some("localhost")
    }
}

impl LocalHost {
    pub fn load() -> Result<Option<Self>> {
        require_root()?;
        Store::host().load(RECORD)
    }

    pub fn require(found: Option<Self>) -> Result<Self> {
        found.ok_or_else(|| problem!("this host is not part of a cluster"; "run `bootkube start` or `bootkube join` first"))
    }

    pub fn load_control_plane() -> Result<(Self, ControlPlane)> {
        let found = Self::load()?.and_then(|host| host.control_plane.map(|plane| (host, plane)));
        found.ok_or_else(|| problem!("this is not a control-plane host"; "run the command on one"))
    }

    pub fn save(&self) -> Result<()> {
        Store::host().save(RECORD, self).map(drop)
    }

    pub fn finish(mut self) -> Result<()> {
        self.finished = true;
        self.save()
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn require_root() -> Result<()> {
    if !is_root() {
        refuse!("this command needs root"; "run it with sudo");
    }
    Ok(())
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Whether etcd, which allocates 64 MB at a time, would find no room there.
pub fn is_disk_full(folder: &Path) -> bool {
    free_space(folder).is_ok_and(|free| free < 64 << 20)
}

pub fn free_space(folder: &Path) -> Result<u64> {
    let disk = rustix::fs::statvfs(folder).with_context(|| folder.display().to_string())?;
    Ok(disk.f_bfree * disk.f_frsize)
}

pub fn netlink() -> Result<rtnetlink::Handle> {
    let (connection, handle, _) =
        rtnetlink::new_connection().context("cannot open a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}

pub fn certificate_path(identity: &str) -> PathBuf {
    format!("{TLS}/{identity}.crt").into()
}

pub fn read_tls() -> Result<Tree> {
    files::read_tree(TLS, |_| true)
}

/// Keeps a second `holder` from running until the file is dropped or the process ends.
pub fn lock(holder: &str) -> Result<File> {
    let file = lock_file(holder)?;
    if file.try_lock().is_err() {
        refuse!("another bootkube {holder} is running on this host"; "wait for it to end");
    }
    Ok(file)
}

/// Like [`lock`], but waits, on another thread: the holder may be another future of this one.
pub async fn await_lock(holder: &str) -> Result<File> {
    let file = lock_file(holder)?;
    off_thread(move || Ok(file.lock().map(|()| file)?)).await
}

pub fn is_locked(holder: &str) -> bool {
    File::open(lock_path(holder)).is_ok_and(|file| file.try_lock_shared().is_err())
}

fn lock_path(holder: &str) -> String {
    format!("{RUN}/{holder}.lock")
}

fn lock_file(holder: &str) -> Result<File> {
    require_root()?;
    fs::create_dir_all(RUN)?;
    // The file is private, as anyone who can open it can hold the lock.
    Ok(File::options().append(true).create(true).mode(files::PRIVATE).open(lock_path(holder))?)
}

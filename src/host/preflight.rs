//! Looks a host over before anything on it is changed, and reports all that is wrong at once.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use procfs::Current;

use super::kubelet::{self, Running};
use super::{ControlPlane, Host, Node, addresses};
use crate::assets::{KubeletConfig, NetworkNeeds};
use crate::cluster::{
    Component, ETCD_CLIENT_PORT, ETCD_METRICS_PORT, ETCD_PEER_PORT, KUBELET_PORT, Version, dns_name,
};
use crate::error::{Hint, Problems, refuse};
use crate::files::Tree;
use crate::layout::host::STATIC_PODS;
use crate::pki::{self, table::CA};

/// What the user says of this host.
#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct NodeOptions {
    /// The node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,

    /// The node's address; one of each family for dual-stack [default: that of the default route]
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',')]
    pub node_ip: Vec<IpAddr>,

    /// The folder that the kubelet takes static pods from [default: the kubelet's staticPodPath]
    #[arg(long, value_name = "DIR")]
    pub pod_manifest_path: Option<PathBuf>,
}

/// What the cluster asks of a host.
pub struct Needs<'a> {
    /// Holds the CA's certificate at least.
    pub tls: &'a Tree,
    pub version: &'a Version,
    pub kubelet: &'a KubeletConfig,
    pub network: &'a NetworkNeeds,
    pub control_plane: Option<ControlPlane>,
}

/// The record of an earlier run for this cluster and role. One of any other is refused.
pub fn earlier(tls: &Tree, control_plane: bool) -> Result<Option<Host>> {
    let Some(host) = Host::load()? else { return Ok(None) };
    if host.cluster != pki::cluster_id(tls)? {
        refuse!("this host belongs to a cluster with another CA"; "use that cluster's assets, or run `bootkube reset` first");
    }
    if host.control_plane.is_some() != control_plane {
        refuse!("this host has another role in this cluster already"; "run `bootkube reset` first");
    }
    Ok(Some(host))
}

/// Returns the record that this host is to have. `problems` are those that the caller has found.
pub fn survey(
    options: &NodeOptions,
    needs: &Needs,
    earlier: Option<Host>,
    mut problems: Problems,
) -> Result<Host> {
    let operators =
        Running::find().filter(|_| earlier.as_ref().is_none_or(|host| !host.own_kubelet));
    let own_kubelet = earlier.as_ref().map_or(operators.is_none(), |host| host.own_kubelet);

    let node = problems.check(node(options, operators.as_ref(), earlier.as_ref(), needs.network));
    let static_pod_dir = problems.check(static_pod_dir(
        options,
        operators.as_ref(),
        earlier.as_ref(),
        needs.kubelet,
    ));
    problems.check(systemd());
    problems.check(kubelet_version(operators.as_ref(), needs.version));
    problems.check(clock(needs.tls));
    problems.check(cni_plugins(needs.network));
    if own_kubelet {
        problems.check(runtime(needs.kubelet));
        problems.check(swap(needs.kubelet));
    }
    // After an earlier run, the ports and the pod addresses on this host are our own.
    if earlier.is_none() {
        problems
            .0
            .extend(ports(needs.control_plane, own_kubelet).filter_map(|port| is_free(port).err()));
        problems.check(ranges(needs.network));
        problems.check(if own_kubelet { no_old_identity() } else { Ok(()) });
    }
    problems.finish()?;

    let (node, static_pod_dir) = node.zip(static_pod_dir).context("the checks passed")?;
    let (first_boot, installed) = earlier.map_or_else(
        || (SystemTime::now(), BTreeSet::new()),
        |host| (host.first_boot, host.installed),
    );
    Ok(Host {
        cluster: pki::cluster_id(needs.tls)?,
        control_plane: needs.control_plane,
        network: needs.network.clone(),
        finished: false,
        node,
        static_pod_dir,
        own_kubelet,
        first_boot,
        installed,
    })
}

fn node(
    options: &NodeOptions,
    running: Option<&Running>,
    earlier: Option<&Host>,
    network: &NetworkNeeds,
) -> Result<Node> {
    let settled = match (earlier, running) {
        (Some(host), _) => Some(host.node.name.clone()),
        (_, Some(kubelet)) => {
            Some(kubelet.name.clone().unwrap_or_else(super::hostname).to_lowercase())
        }
        _ => None,
    };
    let name = match options.node_name.as_ref().or(settled.as_ref()) {
        Some(name) => dns_name("--node-name", name)?,
        None => dns_name("the host name", &super::hostname())
            .context("without --node-name, the node is named after the host")?,
    };
    if let Some(settled) = settled.filter(|settled| *settled != name) {
        refuse!("--node-name is {name}, but this host's kubelet is {settled}"; "leave the flag out, or run `bootkube reset` first");
    }
    let given = match (&options.node_ip[..], earlier, running) {
        ([], Some(host), _) => host.node.addresses(),
        ([], _, Some(kubelet)) => {
            kubelet.addresses.iter().copied().filter(|ip| !ip.is_unspecified()).collect()
        }
        (given, ..) => given.to_vec(),
    };
    let (address, second_address) = addresses::choose(&given, network)?;
    Ok(Node { name, address, second_address })
}

fn static_pod_dir(
    options: &NodeOptions,
    running: Option<&Running>,
    earlier: Option<&Host>,
    config: &KubeletConfig,
) -> Result<PathBuf> {
    let given = options.pod_manifest_path.as_ref().map(std::path::absolute).transpose()?;
    let settled = earlier
        .map(|host| &host.static_pod_dir)
        .or(running.and_then(|kubelet| kubelet.static_pod_dir.as_ref()));
    match (given, settled) {
        (Some(given), Some(settled)) if given != *settled => refuse!(
            "--pod-manifest-path is {}, but this host's kubelet reads {}", given.display(), settled.display();
            "leave the flag out"
        ),
        (Some(given), _) => Ok(given),
        (None, Some(settled)) => Ok(settled.clone()),
        (None, None) if running.is_some() => refuse!(
            "a kubelet is running, and it seems to take no static pods";
            "set its staticPodPath, name that folder with --pod-manifest-path, or stop it so that bootkube runs its own"
        ),
        (None, None) => Ok(config.static_pod_path.clone().unwrap_or_else(|| STATIC_PODS.into())),
    }
}

fn systemd() -> Result<()> {
    if !Path::new("/run/systemd/system").is_dir() {
        refuse!("this host does not run systemd"; "use a host that does: it keeps the kubelet and the agent running");
    }
    Ok(())
}

fn kubelet_version(running: Option<&Running>, api: &Version) -> Result<()> {
    let program =
        running.map_or_else(kubelet::find_program, |kubelet| Ok(kubelet.program.clone()))?;
    let version = kubelet::version(&program)?;
    if !version.may_serve_under(api) {
        refuse!("the kubelet is {version}, which may not run under a control plane of {api}"; "install the kubelet {api}");
    }
    Ok(())
}

fn clock(tls: &Tree) -> Result<()> {
    pki::certificate(tls, CA)?.check_valid(SystemTime::now()).context("the cluster's CA")
}

fn cni_plugins(network: &NetworkNeeds) -> Result<()> {
    let is_in = |folder| {
        ["bridge", "host-local", "portmap"].iter().all(|name| Path::new(folder).join(name).exists())
    };
    if network.cni_plugins
        && !["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"].into_iter().any(is_in)
    {
        refuse!("the CNI plugins bridge, host-local and portmap are not in /opt/cni/bin"; "install the standard CNI plugins there");
    }
    Ok(())
}

fn runtime(config: &KubeletConfig) -> Result<()> {
    let socket = config.runtime_socket();
    UnixStream::connect(socket)
        .with_context(|| format!("no container runtime answers at {socket}"))
        .hint("start containerd, or set containerRuntimeEndpoint in kubelet/config.yaml")?;
    Ok(())
}

fn no_old_identity() -> Result<()> {
    if [kubelet::CLIENT_CERTIFICATE, kubelet::SERVING_CERTIFICATE]
        .iter()
        .any(|path| Path::new(path).exists())
    {
        refuse!(
            "{}/pki holds a kubelet's certificates from an earlier cluster", kubelet::ROOT;
            "undo that cluster on this host with the tool that made it, or delete that folder"
        );
    }
    Ok(())
}

fn swap(config: &KubeletConfig) -> Result<()> {
    if config.fail_swap_on != Some(false) && procfs::Meminfo::current()?.swap_total > 0 {
        refuse!("swap is on, and the kubelet would refuse to start"; "run `swapoff -a` and remove it from /etc/fstab, or set failSwapOn: false in kubelet/config.yaml");
    }
    Ok(())
}

fn ports(control_plane: Option<ControlPlane>, own_kubelet: bool) -> impl Iterator<Item = u16> {
    let components = control_plane.map(|plane| {
        [
            plane.port,
            Component::ControllerManager.default_port(),
            Component::Scheduler.default_port(),
        ]
    });
    let etcd = control_plane
        .filter(|plane| plane.runs_etcd)
        .map(|_| [ETCD_CLIENT_PORT, ETCD_PEER_PORT, ETCD_METRICS_PORT]);
    components.into_iter().chain(etcd).flatten().chain(own_kubelet.then_some(KUBELET_PORT))
}

fn is_free(port: u16) -> Result<()> {
    if TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_err() {
        refuse!("port {port} is in use"; "stop what holds it: `ss -ltnp sport = :{port}` names it");
    }
    Ok(())
}

fn ranges(network: &NetworkNeeds) -> Result<()> {
    for interface in addresses::all()? {
        if let Some(range) = network.ranges.iter().find(|range| range.contains(interface.ip())) {
            refuse!(
                "the cluster's range {range} contains {}, this host's address on {}", interface.ip(), interface.name;
                "render again with a --pod-cidr and a --service-cidr apart from the hosts' networks"
            );
        }
    }
    Ok(())
}

//! Determines a node's name, addresses and static pod folder, from the flags and what the host has.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Needs;
use crate::assets::{KubeletConfig, NetworkNeeds};
use crate::config::mirror::Mirror;
use crate::config::programs::Supply;
use crate::config::{Version, dns_name, releases};
use crate::host::kubelet::RunningKubelet;
use crate::host::prepare::Sources;
use crate::host::{LocalHost, LocalNode, addresses, hostname};
use crate::util::error::refuse;
use crate::util::layout::host::STATIC_PODS;

/// What the user says of this host.
#[derive(clap::Args, Default)]
#[command(about = None, long_about = None, mut_group("Sources", |group| group.requires("prepare_host")))]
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

    /// Go on although these checks of the host fail
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    pub skip_checks: Vec<Check>,

    /// Install and set up what this host lacks: containerd, the CNI plugins, the kubelet
    #[arg(long, help_heading = "For a host that lacks a program")]
    pub prepare_host: bool,

    /// The kubelet's version [default: that of the API server]
    #[arg(
        long,
        value_name = "VERSION",
        requires = "prepare_host",
        help_heading = "For a host that lacks a program"
    )]
    pub kubelet_version: Option<Version>,
    /// The image that containerd starts pods with [default: pause, from the control plane's registry]
    #[arg(
        long,
        value_name = "IMAGE",
        requires = "prepare_host",
        help_heading = "For a host that lacks a program"
    )]
    pub pause_image: Option<String>,
    #[command(flatten, next_help_heading = "For a host that lacks a program")]
    pub sources: Sources,
}

impl NodeOptions {
    /// The flags win over what the cluster says.
    pub fn supply(&self, needs: &Needs) -> Result<Supply> {
        Ok(needs.supply.clone().overlaid(&self.sources.supply()?))
    }

    /// Whether the host is prepared from an air-gap file or a folder, and so may have no network.
    pub fn is_offline(&self, needs: &Needs) -> bool {
        let mirror = self.supply(needs).and_then(|supply| Mirror::parse(supply.mirror.as_deref()));
        self.prepare_host && mirror.is_ok_and(|mirror| mirror.is_offline())
    }

    pub fn pause_image(&self, needs: &Needs) -> String {
        self.pause_image.clone().unwrap_or_else(|| releases::pause_image(needs.registry))
    }
}

/// The checks that guard an add-on, which a node can run without.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Check {
    NftablesQueue,
    ResolvConf,
}

pub fn node(
    options: &NodeOptions,
    running: Option<&RunningKubelet>,
    earlier: Option<&LocalHost>,
    network: &NetworkNeeds,
) -> Result<LocalNode> {
    let existing = match (earlier, running) {
        (Some(host), _) => Some(host.node.name.clone()),
        (_, Some(kubelet)) => Some(kubelet.name.clone().unwrap_or_else(hostname).to_lowercase()),
        _ => None,
    };
    let name = match options.node_name.as_ref().or(existing.as_ref()) {
        Some(name) => dns_name("--node-name", name)?,
        None => dns_name("the host name", &hostname())
            .context("without --node-name, the node is named after the host")?,
    };
    if let Some(existing) = existing.filter(|existing| *existing != name) {
        refuse!("--node-name is {name}, but this host's kubelet is {existing}"; "leave the flag out, or run `bootkube reset` first");
    }
    match (&options.node_ip[..], earlier, running) {
        ([], Some(host), _) => {
            addresses::choose(&host.node.addresses(), network)?;
            Ok(host.node.clone())
        }
        ([], _, Some(kubelet)) => LocalNode::choose(name, &kubelet.addresses, network),
        (given, ..) => LocalNode::choose(name, given, network),
    }
}

pub fn static_pod_dir(
    options: &NodeOptions,
    running: Option<&RunningKubelet>,
    earlier: Option<&LocalHost>,
    config: &KubeletConfig,
) -> Result<PathBuf> {
    let given = options.pod_manifest_path.as_ref().map(std::path::absolute).transpose()?;
    let existing = earlier
        .map(|host| &host.static_pod_dir)
        .or(running.and_then(|kubelet| kubelet.config.static_pod_path.as_ref()));
    match (given, existing) {
        (Some(given), Some(existing)) if given != *existing => refuse!(
            "--pod-manifest-path is {}, but this host's kubelet reads {}", given.display(), existing.display();
            "leave the flag out"
        ),
        (Some(given), _) => Ok(given),
        (None, Some(existing)) => Ok(existing.clone()),
        (None, None) if running.is_some() => refuse!(
            "a kubelet is running, and it seems to take no static pods";
            "set its staticPodPath, name that folder with --pod-manifest-path, or stop it so that bootkube runs its own"
        ),
        (None, None) => Ok(config.static_pod_path.clone().unwrap_or_else(|| STATIC_PODS.into())),
    }
}

//! The self-hosted components, and the names and addresses that every part of bootkube agrees on.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub const KUBE_SYSTEM: &str = "kube-system";
/// The namespace of what bootkube itself publishes.
pub const BOOTKUBE: &str = "bootkube";
/// The key of both the label and the taint of a control-plane node.
pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// The DaemonSet that enforces NetworkPolicies, its container, and its table of packet rules.
pub const POLICY_ADD_ON: &str = "kube-network-policies";
/// The number of the kernel's queue whose packets that add-on judges.
pub const POLICY_QUEUE: u16 = 100;

/// Where a control-plane host's own kubelet, controllers and agent reach the API.
pub const LOCAL: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// Where the temporary API server listens.
pub const TEMPORARY: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));
/// Where only the self-hosted API server can answer, as the door never takes this address.
pub const SELF_HOSTED: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 3));

pub const ETCD_CLIENT_PORT: u16 = 2379;
pub const ETCD_PEER_PORT: u16 = 2380;
pub const ETCD_METRICS_PORT: u16 = 2381;
pub const KUBELET_PORT: u16 = 10250;
/// Where the agent answers `preStop` hooks: the control plane's at [`SELF_HOSTED`], and the policy add-on's at [`LOCAL`].
pub const PRE_STOP_PORT: u16 = 10261;
/// Tells etcd's hook from the API server's.
pub const ETCD_PRE_STOP_PATH: &str = "/etcd";
/// Where a control-plane host's agent serves its own metrics, and proxies those of loopback ports.
pub const METRICS_PORT: u16 = 10262;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum Component {
    #[serde(rename = "kube-apiserver")]
    #[value(name = "kube-apiserver")]
    ApiServer,
    #[serde(rename = "kube-controller-manager")]
    #[value(name = "kube-controller-manager")]
    ControllerManager,
    #[serde(rename = "kube-scheduler")]
    #[value(name = "kube-scheduler")]
    Scheduler,
}

impl Component {
    /// In the order of an upgrade.
    pub const ALL: [Self; 3] = [Self::ApiServer, Self::ControllerManager, Self::Scheduler];

    /// The name of its DaemonSet, container, program and lease.
    pub const fn name(self) -> &'static str {
        match self {
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        }
    }

    pub fn temporary_name(self) -> String {
        format!("bootstrap-{self}")
    }

    pub fn default_port(self) -> u16 {
        match self {
            Self::ApiServer => 6443,
            Self::ControllerManager => 10257,
            Self::Scheduler => 10259,
        }
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

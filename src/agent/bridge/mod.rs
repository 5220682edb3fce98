//! The bridge network of one node: its CNI configuration, and a route to each other node's pods.

pub mod routes;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use kube::ResourceExt;
use serde_json::json;
use tokio::time::sleep;

use self::routes::PodRoute;
use crate::config::timing::RULES_POLL;
use crate::host::nftables::{Family, Nftables, Rules};
use crate::host::{addresses, program};
use crate::k8s::node;
use crate::util::files::{self, PUBLIC};
use crate::util::say;
use crate::util::text::join;
use crate::util::wait::off_thread;

pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-bootkube.conflist";
pub const LINK: &str = "bootkube0";
/// Under /run, so that a reboot frees every address.
const LEASES: &str = "/run/bootkube/ipam";
const MASQUERADE_RULES: &str = "/etc/bridge/masquerade.nft";
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub struct BridgeNetwork {
    own_ranges: Vec<IpNetwork>,
    own_address: Option<IpAddr>,
    routes: BTreeSet<PodRoute>,
}

/// Drops the bulk of a Node, which we never read.
pub fn trim(node: &mut Node) {
    (node.metadata.managed_fields, node.metadata.annotations, node.metadata.labels) =
        (None, None, None);
    if let Some(status) = node.status.take() {
        node.status = Some(NodeStatus { addresses: status.addresses, ..NodeStatus::default() });
    }
}

/// A pod that has no rules mounted leaves them to another container.
pub async fn masquerade() -> Result<()> {
    if !Path::new(MASQUERADE_RULES).exists() {
        return Ok(());
    }
    off_thread(|| program::run("nft", &["--file", MASQUERADE_RULES])).await.map(drop)
}

/// Loads the table again whenever a firewall's reload has flushed it.
pub async fn keep_masquerading() -> Result<()> {
    let kernel = Nftables::open()?;
    let is_loaded = || kernel.has(&Rules(Family::Inet, "bootkube", None));
    loop {
        if !is_loaded()? {
            match masquerade().await {
                Ok(()) if is_loaded()? => {
                    say::note("the masquerading rules were flushed, and are back")
                }
                // The user has patched the table away.
                Ok(()) => return std::future::pending().await,
                Err(error) => {
                    say::error(&error);
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
        sleep(RULES_POLL).await;
    }
}

impl BridgeNetwork {
    /// `None` until this node has been given its pod range.
    pub fn of(name: &str, nodes: &[Arc<Node>]) -> Option<Self> {
        let ranges = |node: &Node| -> Vec<IpNetwork> {
            node.spec
                .iter()
                .flat_map(|spec| spec.pod_cidrs.iter().flatten())
                .filter_map(|cidr| cidr.parse().ok())
                .collect()
        };
        let routes_to = |node: &Arc<Node>| -> Vec<PodRoute> {
            ranges(node)
                .into_iter()
                .filter_map(|range| Some((range, node::internal_address(node, range.is_ipv4())?)))
                .collect()
        };
        let own = nodes.iter().find(|node| node.name_any() == name)?;
        let own_ranges = ranges(own);
        Some(Self {
            own_address: node::internal_address(own, own_ranges.first()?.is_ipv4()),
            routes: nodes
                .iter()
                .filter(|node| node.name_any() != name)
                .flat_map(routes_to)
                .collect(),
            own_ranges,
        })
    }

    pub async fn apply(&self) -> Result<()> {
        if files::write(CNI_CONFIG, serde_json::to_vec_pretty(&self.cni_config())?, PUBLIC)? {
            let ranges = join(&self.own_ranges, ", ");
            say::note(format_args!("pods on this node get addresses in {ranges}"));
        }
        routes::set(&self.routes).await
    }

    fn cni_config(&self) -> serde_json::Value {
        let ranges: Vec<_> =
            self.own_ranges.iter().map(|range| json!([{"subnet": range}])).collect();
        let bridge = json!({
            "type": "bridge",
            "bridge": LINK,
            "mtu": self.mtu().unwrap_or(1500),
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {"type": "host-local", "dataDir": LEASES, "ranges": ranges},
        });
        let ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        json!({"cniVersion": "0.4.0", "name": "bootkube", "plugins": [bridge, ports]})
    }

    fn mtu(&self) -> Option<u32> {
        let link =
            addresses::all().ok()?.into_iter().find(|link| Some(link.ip()) == self.own_address)?;
        let text = std::fs::read_to_string(format!("/sys/class/net/{}/mtu", link.name)).ok()?;
        text.trim().parse().ok()
    }
}

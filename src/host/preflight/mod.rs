//! Checks a host before anything on it is changed, and reports all problems at once.

mod checks;
mod network;
mod options;
mod runtime;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};

pub use self::network::check_new_needs;
use self::options::Check;
pub use self::options::NodeOptions;
use self::runtime::MachineFacts;
use super::kubelet::RunningKubelet;
use super::prepare::lacking;
use super::virtual_address::Link;
use super::{ControlPlane, LocalHost, containerd_config, resolver};
use crate::assets::{KubeletConfig, NetworkNeeds};
use crate::config::Version;
use crate::config::programs::Supply;
use crate::util::error::{Hint, Problems, problem, refuse};
use crate::util::say;
use crate::util::text::some_of;

/// What the cluster asks of a host.
pub struct Needs<'a> {
    pub cluster: &'a str,
    pub trust: &'a str,
    pub version: &'a Version,
    pub kubelet: &'a KubeletConfig,
    pub network: &'a NetworkNeeds,
    pub control_plane: Option<ControlPlane>,
    pub virtual_address: Option<IpAddr>,
    /// The registry of the control plane's images.
    pub registry: Option<&'a str>,
    pub supply: &'a Supply,
    /// The images that an air-gap file must have, as far as the command knows them.
    pub offline_images: BTreeSet<String>,
}

impl Needs<'_> {
    pub fn lacks_nft(&self) -> bool {
        self.network.runs_hosts_nft && !network::has_nft()
    }
}

/// The record of an earlier run on this host. Fails if that was for another cluster or role.
pub fn earlier(
    is_ours: impl Fn(&LocalHost) -> Result<bool>,
    control_plane: bool,
) -> Result<Option<LocalHost>> {
    let Some(host) = LocalHost::load()? else { return Ok(None) };
    if !is_ours(&host)? {
        refuse!("this host belongs to a cluster with another CA or identity"; "use that cluster's assets, or run `bootkube reset` first");
    }
    if host.control_plane.is_some() != control_plane {
        refuse!("this host has another role in this cluster already"; "run `bootkube reset` first");
    }
    Ok(Some(host))
}

/// Returns the record that this host is to have. `problems` are those that the caller has found.
pub async fn check_host(
    options: &NodeOptions,
    needs: &Needs<'_>,
    earlier: Option<LocalHost>,
    mut problems: Problems,
) -> Result<LocalHost> {
    let running =
        RunningKubelet::find().filter(|_| earlier.as_ref().is_none_or(|host| !host.own_kubelet));
    let own_kubelet = earlier.as_ref().map_or(running.is_none(), |host| host.own_kubelet);

    let node =
        problems.check(options::node(options, running.as_ref(), earlier.as_ref(), needs.network));
    let static_pod_dir = problems.check(options::static_pod_dir(
        options,
        running.as_ref(),
        earlier.as_ref(),
        needs.kubelet,
    ));
    problems.check(checks::systemd());
    problems.check(checks::clock(needs.trust));
    problems.check(options.supply(needs));
    if let Some(names) = some_of(lacking::packages(needs)).filter(|_| options.is_offline(needs)) {
        problems.0.push(problem!("this host lacks the packages {names}, which an air-gap file does not have"; "install them from your distribution"));
    }
    problems.check(needs.virtual_address.map(Link::of).transpose());
    if !options.prepare_host {
        problems.0.extend(check_programs(needs, own_kubelet, false).await.0);
    }
    if own_kubelet {
        let to_install = options.kubelet_version.as_ref().unwrap_or(needs.version);
        let kubelet = checks::kubelet(None, needs.version).unwrap_or_else(|_| to_install.clone());
        problems.check(checks::cgroups(has_cgroup_v2(), &kubelet, needs.kubelet));
        problems.check(checks::swap(needs.kubelet));
    }
    let is_wanted = |check| !options.skip_checks.contains(&check);
    if needs.network.nftables_queue && is_wanted(Check::NftablesQueue) {
        problems.check(network::nftables_queue());
    }
    let gets_stand_in = options.is_offline(needs) && own_kubelet && resolver::has_none();
    if !needs.network.ignores_resolv_conf && !gets_stand_in && is_wanted(Check::ResolvConf) {
        let config = running.as_ref().map_or(needs.kubelet, |kubelet| &kubelet.config);
        problems.check(resolver::check(config, own_kubelet));
    }
    // After an earlier run, the ports and the pod addresses on this host are our own.
    if earlier.is_none() {
        problems.0.extend(
            checks::ports(needs.control_plane, own_kubelet)
                .chain(needs.network.ports.iter().copied())
                .filter_map(|port| checks::is_free(port).err()),
        );
        problems.check(network::ranges(needs.network));
        if own_kubelet {
            problems.check(checks::no_old_identity());
        }
    }
    problems.finish()?;

    let (node, static_pod_dir) = node.zip(static_pod_dir).context("the checks passed")?;
    network::warnings(&node, needs).for_each(say::warning);
    let (first_boot, installed) = earlier.map_or_else(
        || (SystemTime::now(), BTreeSet::new()),
        |host| (host.first_boot, host.installed),
    );
    Ok(LocalHost {
        cluster: needs.cluster.to_owned(),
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

/// Checks all that `--prepare-host` can install or correct. With that flag, this runs after preparing.
pub async fn check_programs(needs: &Needs<'_>, own_kubelet: bool, is_prepared: bool) -> Problems {
    let machine = MachineFacts {
        has_cgroup_v2: has_cgroup_v2(),
        own_kubelet,
        is_prepared,
        has_file: Path::exists,
        containerd_files: containerd_config::describe,
    };
    let running = if own_kubelet { None } else { RunningKubelet::find() };
    let socket = running.as_ref().map_or(needs.kubelet, |kubelet| &kubelet.config).runtime_socket();
    let mut problems = runtime::check(socket, needs, &machine).await;
    if needs.lacks_nft() {
        problems.0.push(problem!(
            "this host has no nft, which the bridge network runs";
            "{}", machine.cure("install the package nftables")
        ));
    }
    let install = format!("install the kubelet {}", needs.version);
    let cure = if own_kubelet { machine.cure(&install) } else { install };
    problems.check(checks::kubelet(running.as_ref(), needs.version).hint(cure));
    problems
}

fn has_cgroup_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

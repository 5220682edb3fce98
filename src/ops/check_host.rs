//! The hidden command `check-host`, which `apply` runs on each machine before it installs any.

use std::path::PathBuf;

use anyhow::Result;

use super::boot;
use crate::config::Endpoint;
use crate::host::preflight::{self, NodeOptions};
use crate::host::{self, LocalHost, install, prepare};
use crate::remote::{HostCheck, Readying};
use crate::util::error::{Problems, problem, refuse};
use crate::util::{files, say};
use crate::{etcd, k8s};

#[derive(clap::Args)]
pub struct Args {
    check: PathBuf,
    #[command(flatten)]
    node: NodeOptions,
}

/// Prints the node's name and addresses.
pub async fn run(args: Args) -> Result<()> {
    let check: HostCheck = serde_json::from_slice(&files::read(&args.check)?)?;
    let HostCheck { revision, version, pool, is_founder, then, .. } = &check;
    let _only_change = host::lock("command")?;
    let needs = revision.needs(version, pool);
    let is_ours = |host: &LocalHost| Ok(host.cluster == revision.cluster);
    let earlier = preflight::earlier(is_ours, needs.control_plane.is_some())?;
    if let Some(host) = earlier.as_ref().filter(|host| host.finished) {
        return say::json(&host.node);
    }
    let mut found = Problems::default();
    match &earlier {
        // Of two commands that would each found a cluster, each on its own first host, one stops here.
        Some(_) if *is_founder != boot::is_founder()? => {
            refuse!("another run has chosen another first host"; "run the command again")
        }
        Some(_) => {}
        None if *is_founder => {
            found.check(boot::check_address_is_free(revision).await);
            let endpoint = Endpoint::parse("the endpoint", &revision.endpoint)?;
            found.check(k8s::check_is_silent(&endpoint, &revision.trust).await);
            if let Some(dir) = check.etcd_data.as_ref().filter(|dir| etcd::pod::holds_data(dir)) {
                found.0.push(problem!("{} holds the data of an earlier cluster", dir.display(); "move it away, or bring that cluster back with `bootkube start` on this host"));
            }
        }
        None => {}
    }
    if let Some(dir) = check.etcd_data.as_ref().filter(|_| !is_founder) {
        found.check(etcd::pod::check_owner(dir, |owner| Ok(owner == revision.cluster)));
    }
    let mut host = preflight::check_host(&args.node, &needs, earlier, found).await?;
    if needs.control_plane.is_none() && !host.own_kubelet {
        refuse!("a kubelet is running on this host"; "stop it");
    }
    if *then != Readying::Nothing {
        if *is_founder {
            boot::become_founder()?;
        }
        host.save()?;
    }
    if *then == Readying::Prepare {
        prepare::run(&args.node, &needs, &mut host).await?;
        install::link_onto_path(&mut host)?;
    }
    say::json(&host.node)
}

//! `bootkube reset`

pub mod leave;
mod network;
pub mod teardown;

use anyhow::Result;

use crate::etcd;
use crate::host::kubelet::RunningKubelet;
use crate::host::store::Store;
use crate::host::{self, LocalHost, metadata_guard, systemd};
use crate::ops::desk::through_host::ThroughHost;
use crate::remote::Errand;
use crate::revision::RevisionData;
use crate::util::error::refuse;
use crate::util::layout::host::{ETCD_DATA, USER_DATA_SECRETS};
use crate::util::{files, say};

#[derive(clap::Args)]
#[command(mut_arg("asset_dir", |arg| arg.requires("node")), mut_arg("ssh_config", |arg| arg.requires("node")))]
pub struct Args {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,

    /// Also delete etcd's data and the audit log
    #[arg(long)]
    delete_data: bool,

    /// Reset this host without taking it out of etcd, as when the whole cluster is being removed
    #[arg(long)]
    force: bool,

    /// Leave this host alone, and remove a dead host from the cluster
    #[arg(long, value_name = "NAME", conflicts_with_all = ["delete_data", "force"])]
    node: Option<String>,
    #[command(flatten)]
    through: ThroughHost,
}

pub async fn run(args: Args) -> Result<()> {
    if let Some(name) = args.node {
        say::confirm(args.yes, &format!("This removes {name} from etcd and from the cluster."))
            .await?;
        if !args.through.is_wanted() {
            return leave::remove_dead(&name).await;
        }
        let errand = Errand::of(["reset", "--yes", &format!("--node={name}")]);
        args.through.run(errand, Some(&name), &mut std::io::sink()).await?;
        say::note(format_args!(
            "{name} is removed. Take it out of `hosts`, or reinstall it and run `bootkube apply`."
        ));
        return Ok(());
    }
    host::require_root()?;
    let data = if args.delete_data {
        "etcd's data too"
    } else {
        "etcd's data is kept, but only your assets or a backup can decrypt it"
    };
    let name = host::hostname();
    let warning =
        format!("This removes every pod, key and setting that bootkube put on {name}; {data}.");
    say::confirm(args.yes, &warning).await?;
    if LocalHost::load()?.is_some_and(|host| !host.own_kubelet) && RunningKubelet::find().is_some()
    {
        refuse!("a kubelet that bootkube did not install is running, and would start the pods again"; "stop it first");
    }
    // The boot config's unit would set the host up again, and holds the lock while it tries.
    systemd::disable(systemd::BOOT)?;
    // If that unit never finished, its keys or its token are still on disk.
    USER_DATA_SECRETS.into_iter().try_for_each(files::remove)?;
    let _only_change = host::lock("command")?;
    let Some(host) = LocalHost::load()? else {
        if args.delete_data {
            etcd::pod::delete_data(ETCD_DATA.as_ref())?;
        }
        say::note("This host is not part of a cluster.");
        return Ok(());
    };

    // An interrupted recovery may not have installed etcd's pod yet.
    let given = || RevisionData::load(&Store::host()).ok()??.private?.etcd;
    let pod = etcd::pod::installed(&host).ok().or_else(given);
    let depart = async {
        let _departing = leave::hand_address_on().await?;
        let departure = if args.force { None } else { leave::depart(&host).await? };
        teardown::stop(&host).await?;
        match departure {
            Some(departure) => {
                departure.finish(&host, pod.as_ref().filter(|_| !args.delete_data)).await
            }
            None => Ok(()),
        }
    };
    if args.force { depart.await } else { leave::between_rollouts(&host, depart).await }?;
    if args.delete_data {
        etcd::pod::delete_data(
            &pod.as_ref().map_or_else(|| ETCD_DATA.into(), etcd::pod::data_dir),
        )?;
    }
    teardown::remove(&host, args.delete_data).await?;
    let node = if host.control_plane.is_none() {
        format!(" To remove its Node: kubectl delete node {}", host.node.name)
    } else {
        String::new()
    };
    say::note(format_args!("This host is reset.{node}"));
    // The cloud still serves the user data, and its keys may still open the cluster.
    if metadata_guard::is_installed() {
        say::note(
            "The guard of its user data stays. Once that is cleared: bootkube metadata-guard --remove",
        );
    }
    Ok(())
}

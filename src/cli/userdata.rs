//! `bootkube userdata`

use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args as _, Command};

use crate::assets::{self, Assets};
use crate::config::dns_name;
use crate::config::mirror::web_url;
use crate::config::pools::{self, WORKER_POOL};
use crate::host::metadata_guard;
use crate::ops::userdata::{self, Boot, BootRole, Bundle, Downloads, Format, limits};
use crate::ops::{join, start};
use crate::util::error::{Hint, problem, refuse};
use crate::util::files::{self, PRIVATE};
use crate::util::say;

#[derive(clap::Args)]
pub struct Args {
    /// The rendered assets
    #[arg(long, value_name = "DIR", default_value = "assets")]
    asset_dir: PathBuf,

    /// What the host's image reads
    #[arg(long)]
    format: Format,

    /// What the host is to become
    #[arg(long)]
    role: BootRole,

    /// For a worker: what `bootkube token create` printed [default: the rendered token]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// For a worker: the pool that it joins [default: the token's]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Compress a cloud-init config
    #[arg(long)]
    gzip: bool,

    /// Leave the assets out: write them to --bundle, for the host to download from here
    #[arg(long, value_name = "URL")]
    assets_url: Option<String>,

    /// The file to serve at --assets-url
    #[arg(long, value_name = "FILE", default_value = "assets.tgz", requires = "assets_url")]
    bundle: PathBuf,

    /// Where else the cloud serves user data, beside the well-known clouds' addresses
    #[arg(long, value_name = "IPS", value_delimiter = ',')]
    metadata_address: Vec<IpAddr>,

    /// Let pods, and users other than root, reach the metadata service and read this config there
    #[arg(long, conflicts_with = "metadata_address")]
    no_metadata_guard: bool,

    /// Flags for the host's `bootkube start` or `bootkube join`
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,

    #[command(flatten)]
    downloads: Downloads,
}

pub fn run(args: &Args) -> Result<()> {
    check_flags(args)?;
    let mut call = args.role.arguments(&args.flags);
    call.extend(args.pool.iter().map(|pool| format!("--pool={pool}")));
    let urls = check_call(args.role, &call)?;
    call.extend(args.downloads.flags()?);
    let mut boot = Boot::new(&call);
    let tree = assets::read_files(&args.asset_dir)?;
    let assets = Assets::parse(&tree)?;
    assets.warnings.iter().for_each(say::warning);
    if args.role == BootRole::ControlPlaneJoin {
        join::servers(&urls, &assets.facts.endpoint)?;
    }

    args.downloads.add_to(&mut boot, &tree, &assets)?;
    if !args.no_metadata_guard {
        let ranges = assets.facts.network().ranges;
        boot.guard_metadata(&metadata_guard::addresses(&args.metadata_address, &ranges));
    }
    let bundle = match args.role {
        BootRole::ControlPlane | BootRole::ControlPlaneJoin => {
            Bundle::for_control_plane(tree, &assets)?
        }
        BootRole::Worker => {
            let pool = args.pool.as_deref().unwrap_or(WORKER_POOL);
            pools::check_takes_workers(pool, &assets.pools)?;
            Bundle::for_worker(&tree, &assets, args.kubeconfig.as_deref(), pool, &urls)?
        }
    };
    match &args.assets_url {
        Some(url) => boot.fetch(&bundle, &web_url("--assets-url", url)?),
        None => boot.carry(&bundle),
    }
    let config = args.format.write(&boot)?.into_bytes();
    let config = if args.gzip { userdata::gzip(&config)? } else { config };

    if args.assets_url.is_some() {
        files::write(&args.bundle, bundle.bytes(), PRIVATE)
            .hint("choose a --bundle that you may write to")?;
        say::note(format_args!("Wrote {}: serve it at --assets-url.", args.bundle.display()));
    }
    say::data(&config)?;
    report_size(args, config.len());
    args.downloads.warnings(&assets.facts.version).iter().for_each(say::warning);
    warn_of_keys(args);
    Ok(())
}

fn check_flags(args: &Args) -> Result<()> {
    let is_worker = args.role == BootRole::Worker;
    if args.kubeconfig.is_some() && !is_worker {
        refuse!("--kubeconfig is for a worker: a control-plane host signs its own credentials"; "leave the flag out");
    }
    if args.pool.is_some() && !is_worker {
        refuse!("--pool is for a worker: a control-plane host is in the pool control-plane"; "leave the flag out");
    }
    if args.assets_url.is_some() && is_worker {
        refuse!("--assets-url is for a control-plane host: a worker gets no assets"; "leave the flag out");
    }
    if args.gzip && args.format == Format::Ignition {
        refuse!("most clouds cannot boot from a gzipped Ignition config"; "leave --gzip out: the files inside are compressed already");
    }
    if args.gzip && io::stdout().is_terminal() {
        refuse!("--gzip would print binary data to the terminal"; "redirect it to a file");
    }
    Ok(())
}

/// Checks the host's command line, which it would retry for ever unwatched. Returns the `--server` URLs.
fn check_call(role: BootRole, arguments: &[String]) -> Result<Vec<String>> {
    let command = match role {
        BootRole::ControlPlane => start::Args::augment_args(Command::new("start")),
        BootRole::ControlPlaneJoin | BootRole::Worker => {
            super::join::Args::augment_args(Command::new("join"))
        }
    };
    let name = command.get_name().to_owned();
    let call = command.disable_help_flag(true).try_get_matches_from(arguments).map_err(|error| {
        let error = error.to_string();
        let cause = error.trim_start_matches("error: ").lines().next().unwrap_or_default();
        problem!("`bootkube {name}` would refuse the flags after --: {cause}"; "see `bootkube {name} --help`")
    })?;
    if matches!(call.try_get_one("dry_run"), Ok(Some(true))) {
        refuse!("with --dry-run, the host would boot no cluster"; "leave the flag out");
    }
    if ["Sources", "kubelet_version", "pause_image"].iter().any(|id| call.contains_id(id)) {
        refuse!("a flag that says where to download is after --"; "put it before --, where it is `bootkube userdata`'s own");
    }
    let values = |flag| -> Vec<String> {
        call.try_get_many(flag).into_iter().flatten().flatten().cloned().collect()
    };
    for name in values("node_name") {
        dns_name("--node-name", &name)?;
    }
    join::Registration::parse("NAME", &values("node_labels"), &values("node_taints"))?;
    Ok(values("server"))
}

fn report_size(args: &Args, size: usize) {
    let exceeded = limits::exceeded_by(size);
    if exceeded.is_empty() {
        let clouds = limits::clouds().join(", ");
        return say::note(format_args!(
            "The config is {size} bytes, within the limits of {clouds}."
        ));
    }
    let can_gzip = args.format == Format::CloudInit && !args.gzip;
    say::warning(format_args!(
        "the config is {size} bytes, too large for {}; {}--assets-url makes it small",
        exceeded.join(", "),
        if can_gzip { "--gzip saves a quarter, and " } else { "" },
    ));
}

fn warn_of_keys(args: &Args) {
    if args.no_metadata_guard {
        say::warning("with --no-metadata-guard, any pod on the host can read this config");
    }
    let holds = match (args.role, &args.assets_url) {
        (BootRole::Worker, _) => return,
        (_, None) => "this config holds",
        (_, Some(_)) => "the bundle, to which this config leads, holds",
    };
    say::warning(format_args!(
        "{holds} the CA key, and whoever reads it owns the cluster: keep it private (see docs/boot-configs.md)"
    ));
}

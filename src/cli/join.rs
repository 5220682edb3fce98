//! `bootkube join`

use std::path::PathBuf;

use anyhow::Result;

use crate::host::hostname;
use crate::host::preflight::NodeOptions;
use crate::ops::join::{self, Registration};
use crate::util::span::Span;

#[derive(clap::Args)]
pub struct Args {
    /// Join as a worker, with assets/auth/kubeconfig-kubelet or what `bootkube token create` printed
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "control_plane",
        conflicts_with = "control_plane"
    )]
    kubeconfig: Option<PathBuf>,

    /// The context in that kubeconfig [default: its current one]
    #[arg(long, value_name = "NAME", conflicts_with = "control_plane")]
    context: Option<String>,

    /// Join by any of these, such as https://192.0.2.1:6443 [default: those of the kubeconfig, or the endpoint]
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    server: Vec<String>,

    /// Refuse a token that is not for this pool [default: join the token's]
    #[arg(long, value_name = "NAME", conflicts_with = "control_plane")]
    pool: Option<String>,
    /// Labels for a worker
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', conflicts_with = "control_plane")]
    node_labels: Vec<String>,

    /// Taints for a worker
    #[arg(
        long,
        value_name = "KEY[=VALUE]:EFFECT",
        value_delimiter = ',',
        conflicts_with = "control_plane"
    )]
    node_taints: Vec<String>,

    /// Join as a control-plane host, with the cluster's assets
    #[arg(long)]
    control_plane: bool,

    /// The assets, for --control-plane
    #[arg(long, value_name = "DIR", default_value = "assets", conflicts_with = "kubeconfig")]
    asset_dir: PathBuf,

    /// Let ordinary pods run on this control-plane node
    #[arg(long, conflicts_with = "kubeconfig")]
    no_taint: bool,

    /// How long to wait in all
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    timeout: Span,

    #[command(flatten)]
    node: NodeOptions,
}

pub async fn run(args: Args) -> Result<()> {
    let Some(kubeconfig) = args.kubeconfig else {
        return join::control_plane(
            &args.asset_dir,
            &args.server,
            &args.node,
            !args.no_taint,
            args.timeout,
        )
        .await;
    };
    let name = args.node.node_name.clone().unwrap_or_else(|| hostname().to_lowercase());
    let mut registration = Registration::parse(&name, &args.node_labels, &args.node_taints)?;
    registration.pool = args.pool;
    join::worker(&kubeconfig, args.context, &args.server, &args.node, registration, args.timeout)
        .await
}

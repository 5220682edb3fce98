//! `bootkube bridge`, which the bridge network's DaemonSet runs on every node.

use std::path::Path;
use std::pin::pin;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Config};
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::bridge;
use crate::util::error::describe;
use crate::util::layout::host::PODS_KUBECONFIG;
use crate::util::say;
use crate::{host, k8s};

#[derive(clap::Args)]
pub struct Args {
    /// This node's name
    #[arg(long, value_name = "NAME")]
    node_name: String,
}

pub async fn run(args: Args) -> Result<()> {
    let config = match Path::new(PODS_KUBECONFIG) {
        door if door.metadata().is_ok_and(|file| file.len() > 0) => {
            k8s::direct(k8s::configure(k8s::read(door)?, None).await?)
        }
        _ => Config::incluster().context("this command runs only in the bridge DaemonSet")?,
    };
    let client = k8s::client(config)?;
    bridge::masquerade().await?;
    let (nodes, writer) = reflector::store();
    let events =
        watcher(Api::<Node>::all(client), watcher::Config::default().timeout(60)).default_backoff();
    let mut events = pin!(events.modify(bridge::trim).reflect(writer));
    // Process 1 of a container ignores SIGTERM unless it has a handler.
    let mut stop = signal(SignalKind::terminate())?;
    let mut routes = host::routes::changes()?;
    let mut masquerade = pin!(bridge::keep_masquerading());
    let mut is_listed = false;
    let mut applied = None;
    loop {
        tokio::select! {
            _ = stop.recv() => return Ok(()),
            failure = &mut masquerade => return failure,
            _ = routes.changed() => applied = None,
            Some(event) = events.next() => match event {
                Ok(event) => is_listed |= matches!(event, watcher::Event::InitDone),
                Err(error) => say::warning(describe(&error.into())),
            },
        }
        let wanted =
            bridge::BridgeNetwork::of(&args.node_name, &nodes.state()).filter(|_| is_listed);
        if let Some(network) = wanted.filter(|network| Some(network) != applied.as_ref()) {
            if let Err(error) = network.apply().await {
                say::error(&error);
            }
            applied = Some(network);
        }
    }
}

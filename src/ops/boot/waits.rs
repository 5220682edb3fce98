//! What a booting host waits for, and what it says when a wait runs out.

use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};

use crate::cluster::record::Host;
use crate::config::{Component, KUBE_SYSTEM};
use crate::etcd;
use crate::fallback::report::{ComponentReport, Mode, Report};
use crate::fallback::{CopyPod, copy};
use crate::host::{LocalHost, systemd, trouble};
use crate::k8s::{self, node, pod, pods};
use crate::pki::table::ADMIN;
use crate::revision::RevisionData;
use crate::util::error::{Hint, problem};
use crate::util::say;
use crate::util::wait::{Deadline, within};

/// A kubelet that has been refused for this long has backed off, and for each kind of object apart. If
/// it hears of its pods before it hears of Services, it fails them, and tries again 10 s later.
const KUBELET_BACKOFF_AFTER: Duration = Duration::from_secs(5);

/// Waits until this host's API is ready, and returns the administrator's client.
pub async fn api(host: &LocalHost, deadline: Deadline) -> Result<Client> {
    let client = k8s::local(ADMIN).await?;
    let began = Instant::now();
    let ask = async || {
        let request = http::Request::get("/readyz").body(Vec::new())?;
        // The door holds this request until a server is ready.
        within(Duration::from_secs(2), client.request_text(request)).await
    };
    deadline.until("the API", async || ask().await.map_err(|_| why_no_api(host))).await?;
    say::step("the API is ready");
    if host.own_kubelet && began.elapsed() > KUBELET_BACKOFF_AFTER {
        systemd::restart_soon(systemd::KUBELET)?;
    }
    Ok(client)
}

fn why_no_api(host: &LocalHost) -> anyhow::Error {
    // A joining host has no etcd yet, and uses another host's.
    let has_etcd = etcd::pod::installed(host).is_ok();
    let etcd_is_up =
        Report::read_local().is_ok_and(|report| report.etcd.is_some_and(|etcd| etcd.healthy));
    if has_etcd && !etcd_is_up {
        return trouble::of_static_pod("etcd-", "etcd", "static-manifests/etcd.yaml");
    }
    copy_trouble(Component::ApiServer)
}

fn copy_trouble(component: Component) -> anyhow::Error {
    let file = format!("manifests/{component}.yaml");
    trouble::of_static_pod(&component.temporary_name(), component.name(), &file)
}

fn check_no_copy_is_down(report: &Report, host: &LocalHost) -> Result<()> {
    let is_down = |it: &&ComponentReport| {
        it.mode == Mode::Down && CopyPod { host, component: it.name }.is_started()
    };
    match report.components.iter().find(is_down) {
        Some(down) => Err(copy_trouble(down.name)),
        None => Ok(()),
    }
}

/// Waits until the Host object holds the agent's latest report, so that `status` is right from anywhere.
pub async fn host_status(client: &Client, host: &LocalHost, deadline: Deadline) -> Result<()> {
    let check = async || {
        let status = Api::<Host>::all(client.clone()).get(&host.node.name).await?.status;
        let status = status.filter(|status| !status.stopped).context("it has not reported")?;
        let mut learners = status.etcd_members.iter().filter(|member| member.learner);
        let is_current = status.report == Report::read_local().ok()
            && learners.all(|learner| learner.name != host.node.name);
        ensure!(is_current, "its report is not the latest");
        Ok(())
    };
    let hint = "see `journalctl -u bootkube-agent`";
    deadline.until("the agent's report", async || check().await.hint(hint)).await
}

pub async fn control_plane_node(
    client: &Client,
    host: &LocalHost,
    taint: bool,
    deadline: Deadline,
) -> Result<()> {
    let name = &host.node.name;
    let hint = "see `journalctl -u kubelet`";
    let label = async || node::make_control_plane(client, name, taint).await.hint(hint);
    deadline.until(&format!("node {name}"), label).await?;
    say::step(format_args!("node {name} is a control-plane node"));
    Ok(())
}

/// Waits until the self-hosted components serve, their copies are gone, and `logs` and `exec` work.
pub async fn handover(
    client: &Client,
    host: &LocalHost,
    revision: &RevisionData,
    deadline: Deadline,
) -> Result<()> {
    let mut pending = Component::ALL.to_vec();
    let check = async || {
        let report = Report::read_local().hint("see `journalctl -u bootkube-agent`")?;
        for component in &report.components {
            if component.mode == Mode::SelfHosted && pending.contains(&component.name) {
                say::step(format_args!("{} is self-hosted", component.name));
                pending.retain(|&other| other != component.name);
            }
        }
        check_no_copy_is_down(&report, host)?;
        if let Some(late) = report.components.iter().find(|part| part.mode != Mode::SelfHosted) {
            let name = late.name;
            let cause = late.cause.as_deref().unwrap_or_default();
            return Err(
                problem!("the self-hosted {name} has not taken over: {cause}"; "correct manifests/{name}.yaml, and run the command again"),
            );
        }
        api_agrees(client, host).await
    };
    deadline.until("the handover", check).await?;
    say::step("the temporary control plane is gone");
    if host.own_kubelet && revision.kubelet.parsed.server_tls_bootstrap {
        let hint = "see `kubectl get csr` and `journalctl -u bootkube-agent`";
        let is_trusted = async || node::reach_kubelet(client, &host.node.name).await.hint(hint);
        deadline.until("the kubelet's serving certificate", is_trusted).await?;
    }
    Ok(())
}

async fn api_agrees(client: &Client, host: &LocalHost) -> Result<()> {
    let pods = pods::on_node(client, &host.node.name).await?;
    let in_api = Api::<Pod>::namespaced(client.clone(), KUBE_SYSTEM);
    for mirror in pods.iter().filter(|pod| pod.labels().contains_key(copy::LABEL)) {
        // The copy has exited. The kubelet would take a few seconds more to delete its mirror pod.
        k8s::gone(
            in_api.delete(&mirror.name_any(), &DeleteParams::default().grace_period(0)).await,
        )?;
    }
    for name in Component::ALL.map(Component::name) {
        ensure!(
            pods::of(&pods, name).is_some_and(pod::is_ready),
            "the pod of {name} is not marked ready"
        );
        let status =
            Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM).get(name).await?.status;
        ensure!(
            status.is_some_and(|status| status.number_ready > 0),
            "the DaemonSet {name} is not marked ready"
        );
    }
    Ok(())
}

/// `NAMESPACE/NAME`, which stands for any pod whose name starts like that.
#[derive(Clone)]
pub struct RequiredPod {
    namespace: String,
    prefix: String,
}

impl FromStr for RequiredPod {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |part: &str| {
            !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        match text.trim().split_once('/') {
            Some((namespace, prefix)) if is_name(namespace) && is_name(prefix) => {
                Ok(Self { namespace: namespace.into(), prefix: prefix.into() })
            }
            _ => Err("write NAMESPACE/NAME, as in kube-system/coredns".into()),
        }
    }
}

pub async fn required_pod(
    client: &Client,
    RequiredPod { namespace, prefix }: &RequiredPod,
    deadline: Deadline,
) -> Result<()> {
    let check = async || {
        let api = Api::<Pod>::namespaced(client.clone(), namespace);
        let mut pods = api.list(&ListParams::default()).await?.items;
        pods.retain(|pod| pod.name_any().starts_with(prefix));
        if pods.iter().any(|pod| pod::is_ready(pod) || pod::phase(pod) == Some("Succeeded")) {
            return Ok(());
        }
        let pod = pods.first().context("there is no such pod")?;
        let cause = pods::failure(pod).unwrap_or_else(|| "it is not ready".into());
        bail!("{}: {cause}", pod.name_any())
    };
    deadline.until(&format!("the pod {namespace}/{prefix}"), check).await?;
    say::step(format_args!("{namespace}/{prefix} is ready"));
    Ok(())
}

//! The state of the whole control plane, put together from each agent's report.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;

use crate::config::{BOOTKUBE, CONTROL_PLANE};
use crate::fallback::report::{Mode, REPORT, Report};
use crate::host::{Host, systemd};
use crate::k8s::{self, Access, node};
use crate::util::error::{Hint, describe};
use crate::util::text::sha256;
use crate::util::wait::within;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Overview {
    pub healthy: bool,
    pub hosts: Vec<HostStatus>,
    /// Why it is not healthy, for people.
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct HostStatus {
    #[serde(flatten)]
    pub report: Report,
    /// If false, the report is the last one before the host or its agent fell silent.
    pub reachable: bool,
}

impl Overview {
    /// On a control-plane host, this works while the API is down.
    pub async fn gather(access: &Access) -> Result<Self> {
        let config = access.config().await?;
        let is_ours =
            |host: &Host| config.root_cert.iter().flatten().any(|ca| sha256(ca) == host.cluster);
        let here = Host::load_control_plane().ok().map(|(host, _)| host).filter(is_ours);
        let published = within(PATIENCE, from_api(&k8s::client(config)?)).await;
        let Some(here) = here else {
            let hint = "on a control-plane host, `sudo bootkube status` works without the API";
            return Ok(Self::judge(
                published.context("the API does not answer").hint(hint)?,
                Vec::new(),
            ));
        };
        let (mut hosts, problems) = match published {
            Ok(hosts) => (hosts, Vec::new()),
            Err(error) => {
                (Vec::new(), vec![format!("The API does not answer: {}", describe(&error))])
            }
        };
        let name = here.node.name;
        hosts.retain(|host| host.report.node != name);
        hosts.push(HostStatus::new(
            name,
            Report::read_local().ok(),
            systemd::is_active(systemd::AGENT),
        ));
        Ok(Self::judge(hosts, problems))
    }

    pub async fn of(client: &Client) -> Result<Self> {
        Ok(Self::judge(within(PATIENCE, from_api(client)).await?, Vec::new()))
    }

    fn judge(mut hosts: Vec<HostStatus>, mut problems: Vec<String>) -> Self {
        hosts.sort_by(|a, b| a.report.node.cmp(&b.report.node));
        problems.extend(hosts.iter().flat_map(HostStatus::problems));
        if hosts.is_empty() {
            problems.push(format!("No node has the label {CONTROL_PLANE}."));
        }
        Self { healthy: problems.is_empty(), hosts, problems }
    }
}

impl HostStatus {
    fn new(node: String, report: Option<Report>, alive: bool) -> Self {
        let reachable = alive && report.is_some();
        Self {
            report: report.unwrap_or(Report {
                node,
                components: Vec::new(),
                etcd: None,
                certificate: None,
            }),
            reachable,
        }
    }

    fn problems(&self) -> Vec<String> {
        let Report { node, components, etcd, certificate } = &self.report;
        if !self.reachable {
            return vec![format!(
                "{node} does not report: the host, its kubelet or its bootkube-agent is down."
            )];
        }
        let mut problems = Vec::new();
        for it in components.iter().filter(|it| matches!(it.mode, Mode::Temporary | Mode::Down)) {
            let undo = it
                .undo
                .as_ref()
                .map(|command| format!("\n  to undo: {command}"))
                .unwrap_or_default();
            problems.push(format!(
                "{} on {node} is {}: {}{undo}",
                it.name,
                it.mode,
                it.cause.as_deref().unwrap_or_default()
            ));
        }
        problems.extend(etcd.iter().filter_map(|etcd| {
            Some(format!("etcd on {node} is unhealthy: {}", etcd.cause.as_ref()?))
        }));
        let has_passed =
            |date: &str| humantime::parse_rfc3339(date).is_ok_and(|date| date < SystemTime::now());
        let expired = certificate.iter().filter(|it| has_passed(&it.expires));
        problems.extend(
            expired.map(|it| format!("The certificate {} on {node} has expired.", it.name)),
        );
        problems
    }
}

async fn from_api(client: &Client) -> Result<Vec<HostStatus>> {
    let maps =
        Api::<ConfigMap>::namespaced(client.clone(), BOOTKUBE).list(&ListParams::default()).await?;
    let status = |node: Node| {
        let map = maps.iter().find(|map| map.name_any() == Report::object_name(&node.name_any()));
        let report = map.and_then(|map| serde_json::from_str(map.data.as_ref()?.get(REPORT)?).ok());
        HostStatus::new(node.name_any(), report, node::is_alive(&node))
    };
    Ok(node::control_plane(client).await?.into_iter().map(status).collect())
}

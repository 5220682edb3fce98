//! What the agent knows, as gauges. Nothing is counted between scrapes.

use std::time::SystemTime;

use anyhow::Result;
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use crate::agent::control_plane::Plane;
use crate::cluster::backups::Log;
use crate::cluster::record::HostStatus;
use crate::fallback::report::{ComponentReport, Mode};
use crate::fallback::rule::Route;
use crate::k8s::cache;
use crate::{host, pki};

const MODES: [Mode; 4] = [Mode::SelfHosted, Mode::Temporary, Mode::Down, Mode::Retired];

#[derive(Default)]
struct MetricsPage(Registry);

pub fn text(plane: &Plane) -> Result<String> {
    let page = MetricsPage::default();
    let status = plane.agent.status.borrow().clone();
    page.add_host(&status)?;
    page.add_components(status.report.as_ref().map_or(&[], |report| &report.components))?;
    page.add_certificates()?;
    let current = cache::only(&plane.agent.published).flatten();
    let number = current.map(|current| current.spec.revision.number as f64);
    page.one("cluster_revision", "The cluster's revision", number)?;

    let route = plane.view.borrow().api_route().map(|route| match route {
        Route::SelfHosted | Route::Nowhere => "closed",
        Route::Hold | Route::HoldAllButKubelet => "holding",
        Route::Copy => "copy",
        Route::Peer => "peer",
    });
    let routes =
        ["closed", "holding", "copy", "peer"].map(|name| ([name.into()], route == Some(name)));
    page.many("door_route", "Where the door leads the API's clients", ["route"], routes)?;

    let etcd = status.report.and_then(|report| report.etcd);
    page.one("etcd_healthy", "Whether this host's member serves", etcd.map(|etcd| etcd.healthy))?;
    if let Some(space) = *plane.etcd_space.borrow() {
        page.one("etcd_size_bytes", "The size of its database", Some(space.size as f64))?;
        page.one("etcd_used_bytes", "What is in use of that", Some(space.used as f64))?;
        page.one("etcd_quota_bytes", "The size at which writes stop", Some(space.quota as f64))?;
    }
    if let Some((every, map)) = status.backs_up_every.zip(cache::only(&plane.backups)) {
        let (last, failure) = match (status.backup_folder, Log::of(map.as_ref())) {
            (Some(folder), _) => (folder.newest, folder.failure),
            (None, log) => (log.last, log.failure),
        };
        let last = last.map(|backup| seconds(backup.at));
        let failures = failure.map_or(0, |failure| failure.count);
        page.one("backup_interval_seconds", "How often one is due", Some(every.0.as_secs_f64()))?;
        page.one(
            "backup_last_success_timestamp_seconds",
            "In the bucket, or this host's folder",
            last,
        )?;
        page.one("backup_failures", "How many have failed since then", Some(failures))?;
    }
    page.text()
}

impl MetricsPage {
    fn add_host(&self, status: &HostStatus) -> Result<()> {
        let version = [([status.agent.version.clone()], 1)];
        self.many("agent_info", "The agent's build", ["version"], version)?;
        self.one("revision", "The revision that this host runs", Some(status.revision as f64))?;
        let is_held = status.virtual_address.is_some();
        self.one("virtual_address_held", "Whether this host holds it", Some(is_held))?;
        let warnings = status.warnings.keys().map(|subject| ([subject.clone()], 1));
        self.many("warning", "One that `bootkube status` shows", ["subject"], warnings)
    }

    fn add_components(&self, all: &[ComponentReport]) -> Result<()> {
        let states = all.iter().flat_map(|report| {
            MODES.map(|mode| ([report.name.to_string(), mode.to_string()], report.mode == mode))
        });
        self.many("component_state", "Who serves it", ["component", "state"], states)?;
        let causes = all.iter().filter_map(|report| {
            Some(([report.name.to_string(), format!("{:.200}", report.cause.as_ref()?)], 1))
        });
        self.many("component_cause", "Why it is not self-hosted", ["component", "cause"], causes)?;
        let failed = all.iter().map(|report| ([report.name.to_string()], report.undo.is_some()));
        self.many("component_edit_failed", "Whether `status` offers an undo", ["component"], failed)
    }

    fn add_certificates(&self) -> Result<()> {
        let all = pki::certificates(&host::read_tls()?)?;
        let ends = all.iter().map(|(name, cert)| ([name.clone()], seconds(cert.not_after)));
        self.many("certificate_expiry_timestamp_seconds", "When it ends", ["name"], ends)?;
        let lives = all.iter().map(|(name, cert)| ([name.clone()], cert.lifetime().as_secs_f64()));
        self.many("certificate_lifetime_seconds", "How long it was issued for", ["name"], lives)
    }

    fn one(&self, name: &str, help: &str, value: Option<impl Into<f64>>) -> Result<()> {
        self.many(name, help, [], value.map(|value| ([], value)))
    }

    fn many<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([String; N], impl Into<f64>)>,
    ) -> Result<()> {
        let gauges = GaugeVec::new(Opts::new(name, help).namespace("bootkube"), &labels)?;
        for (values, value) in rows {
            gauges.get_metric_with_label_values(&values)?.set(value.into());
        }
        Ok(self.0.register(Box::new(gauges))?)
    }

    fn text(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.0.gather())?)
    }
}

fn seconds(at: SystemTime) -> f64 {
    at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cause_stays_one_label_whatever_a_program_has_said() {
        let report = json!({"name": "kube-scheduler", "mode": "down", "cause": "a \"b\"} 1\n\\c"});
        let page = MetricsPage::default();
        page.add_components(&[serde_json::from_value(report).unwrap()]).unwrap();
        let text = page.text().unwrap();
        for line in [
            r#"bootkube_component_cause{cause="a \"b\"} 1\n\\c",component="kube-scheduler"} 1"#,
            r#"bootkube_component_state{component="kube-scheduler",state="down"} 1"#,
            r#"bootkube_component_state{component="kube-scheduler",state="self-hosted"} 0"#,
        ] {
            assert!(text.lines().any(|it| it == line), "{text}");
        }
    }
}

//! Every host, as a change needs to know it.

use std::collections::BTreeMap;

use anyhow::Result;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde_json::json;

use crate::cluster::record::{self, Record, RecordSpec, Role};
use crate::cluster::turn::HostSettings;
use crate::config::timing::MISSED;
use crate::config::{CONTROL_PLANE, Version};
use crate::etcd::members;
use crate::k8s::node;
use crate::revision::Revision;
use crate::util::error::refuse;
use crate::util::span::Span;
use crate::util::wait::Deadline;

#[derive(Clone, Default)]
pub struct Host {
    pub name: String,
    pub on_control_plane: bool,
    pub agent_reports: bool,
    pub kubelet_reports: bool,
    pub kubelet: Option<Version>,
    pub leads_etcd: bool,
    /// `None` if it has no agent that could change them.
    pub settings: Option<HostSettings>,
    pub orders: RecordSpec,
}

impl Host {
    /// A worker that is off is missed sooner by its kubelet, unless a hand edit has stopped that.
    pub fn can_change(&self) -> bool {
        let is_missed = |it: &HostSettings| !self.kubelet_reports && it.edits.is_none();
        self.agent_reports
            && self.settings.as_ref().is_some_and(|it| self.on_control_plane || !is_missed(it))
    }

    pub fn runs(&self, revision: &Revision) -> bool {
        let fingerprint = self.settings.as_ref().and_then(|it| it.fingerprint.as_ref());
        fingerprint == Some(&revision.fingerprint(self.on_control_plane))
    }

    pub fn is_edited(&self) -> bool {
        self.settings.as_ref().is_some_and(|it| it.edits.is_some())
    }

    pub fn owns_kubelet(&self) -> bool {
        self.settings.as_ref().is_some_and(|it| it.own_kubelet)
    }

    pub fn is_behind(&self, version: &Version) -> bool {
        self.kubelet.as_ref().is_some_and(|it| it.is_behind(version))
    }

    /// Why a change passes it over.
    pub fn warning(&self) -> Option<String> {
        let why = match self.settings {
            None => "its agent cannot change it; run `bootkube agent --install` on it",
            Some(_) => "it does not report, and catches up when it returns",
        };
        (!self.can_change()).then(|| format!("{} is left alone: {why}", self.name))
    }
}

pub async fn list(client: &Client) -> Result<Vec<Host>> {
    let (nodes, (records, now)) = tokio::try_join!(node::all(client), record::all(client))?;
    let mut records: BTreeMap<_, _> = records.into_iter().map(|it| (it.name_any(), it)).collect();
    let host = |node: &k8s_openapi::api::core::v1::Node| {
        let name = node.name_any();
        let record = records.remove(&name);
        let status = record.as_ref().and_then(|it| it.status.clone()).unwrap_or_default();
        Host {
            on_control_plane: match &record {
                Some(record) => record.role() == Some(Role::ControlPlane),
                None => node.labels().contains_key(CONTROL_PLANE),
            },
            agent_reports: record.as_ref().is_some_and(|it| it.is_alive(now)),
            kubelet_reports: node::is_alive(node),
            kubelet: node::kubelet_version(node),
            leads_etcd: status.leads_etcd,
            settings: status.settings,
            orders: record.map(|it| it.spec).unwrap_or_default(),
            name,
        }
    };
    Ok(nodes.iter().map(host).collect())
}

/// A control-plane host must be either off, or there with an agent that covers it and can change it.
pub async fn check(client: &Client, fleet: &[Host]) -> Result<()> {
    if let Some(old) = fleet.iter().find(|it| it.on_control_plane && it.settings.is_none()) {
        refuse!("the agent of {} is too old to change its host", old.name; "run `bootkube agent --install` on it");
    }
    let is_clear = async || {
        let is_uncovered =
            |it: &Host| it.on_control_plane && it.kubelet_reports && !it.agent_reports;
        if let Some(silent) = list(client).await?.into_iter().find(is_uncovered) {
            refuse!("{} does not report, but its kubelet does", silent.name; "start its bootkube-agent, and run the command again");
        }
        Ok(())
    };
    Deadline::after(Span(MISSED)).gently("the control plane's agents", is_clear).await
}

/// Whether etcd can spare each member in turn.
pub fn etcd_may_roll(fleet: &[Host]) -> bool {
    let members: Vec<_> = fleet.iter().filter(|it| it.on_control_plane).collect();
    let up = members.iter().filter(|it| it.agent_reports).count();
    members::may_rest(up.saturating_sub(1), members.len())
}

/// Sets one field of a host's record, or with `None` takes it back.
pub async fn order(
    client: &Client,
    host: &str,
    field: &str,
    value: Option<impl Serialize>,
    deadline: Deadline,
) -> Result<()> {
    let patch = match value {
        Some(value) => {
            let whole = json!([{"op": "add", "path": format!("/spec/{field}"), "value": value}]);
            Patch::Json(serde_json::from_value(whole)?)
        }
        None => Patch::Merge(json!({"spec": {field: null}})),
    };
    let records = Api::<Record>::all(client.clone());
    let write =
        async || crate::k8s::gone(records.patch(host, &PatchParams::default(), &patch).await);
    deadline.until(&format!("the record of {host}"), write).await
}

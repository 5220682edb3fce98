//! What a changed component must show before it is trusted. Being ready says only that it runs.

pub mod api_server;
pub mod controller;
pub mod probes;

use anyhow::Result;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::json;

use super::revisions::{self, Revisions};
use crate::config::{Component, KUBE_SYSTEM};
use crate::util::error::describe;

/// Marks a ControllerRevision that needs no proof, as another host or an operator has approved it.
const APPROVED: &str = "bootkube.io/proved";
/// The label of what a proof makes, and deletes again.
const LABEL: &str = "bootkube.io/proof";

/// Why a proof did not pass.
#[derive(Debug, PartialEq)]
pub enum NotProved {
    /// No verdict on the spec yet: the one before does no better, or no answer came.
    Pending(String),
    /// There is no working server of the spec before, to compare with.
    Inconclusive(String),
    Failed(String),
}

impl From<anyhow::Error> for NotProved {
    fn from(error: anyhow::Error) -> Self {
        Self::Pending(describe(&error))
    }
}

pub async fn is_approved(admin: &Client, component: Component, revision: &str) -> Result<bool> {
    let revisions = Revisions::of(admin, component).await?;
    let mut marks = revisions.like(revision).filter_map(|twin| twin.annotations().get(APPROVED));
    Ok(marks.any(|value| value == "true"))
}

pub async fn approve(admin: &Client, component: Component, revision: &str) -> Result<()> {
    let mark = Patch::Merge(json!({"metadata": {"annotations": {APPROVED: "true"}}}));
    let name = revisions::name(component, revision);
    Ok(revisions::api(admin).patch(&name, &PatchParams::default(), &mark).await.map(drop)?)
}

/// The command with which an operator approves a revision.
pub fn command_to_approve(component: Component, revision: &str) -> String {
    let name = revisions::name(component, revision);
    format!("kubectl -n {KUBE_SYSTEM} annotate controllerrevision {name} {APPROVED}=true")
}

fn metadata(component: Component, node: &str) -> ObjectMeta {
    ObjectMeta {
        name: Some(format!("bootkube-proof.{node}")),
        labels: Some([(LABEL.into(), component.to_string())].into()),
        ..ObjectMeta::default()
    }
}

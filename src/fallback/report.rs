//! What an agent says of its host. `bootkube status --output json` prints these as they are.

use std::fmt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::config::Component;
use crate::util::files::{self, PUBLIC};
use crate::util::layout::host::RUN;

const REPORT: &str = "report.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub node: String,
    pub components: Vec<ComponentReport>,
    /// `None` if etcd is external.
    pub etcd: Option<EtcdReport>,
    pub certificate: Option<Expiry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ComponentReport {
    pub name: Component,
    pub mode: Mode,
    /// The version of whichever is serving: the self-hosted component or its copy.
    pub version: Option<String>,
    /// Why the self-hosted component is not serving.
    pub cause: Option<String>,
    /// The command that undoes the edit behind `cause`.
    pub undo: Option<String>,
    /// The command that lets an edit serve although it fails its proof.
    pub accept: Option<String>,
    /// The DaemonSet's hash of the spec that a copy is made from, and of one that may not serve.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub barred: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    SelfHosted,
    Temporary,
    /// Neither is serving.
    Down,
    Retired,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EtcdReport {
    pub healthy: bool,
    pub cause: Option<String>,
}

/// The certificate that expires first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expiry {
    pub name: String,
    pub expires: String,
}

impl ComponentReport {
    /// Whether a copy serves in its place, or should.
    pub fn is_covered(&self) -> bool {
        matches!(self.mode, Mode::Temporary | Mode::Down)
    }
}

impl Report {
    /// The first reason why the host is not at rest.
    pub fn trouble(&self) -> Option<String> {
        let etcd = self.etcd.as_ref().and_then(|etcd| etcd.cause.as_ref());
        etcd.map(|cause| format!("its etcd is unhealthy: {cause}")).or_else(|| {
            let covered = self.components.iter().find(|component| component.is_covered())?;
            let cause = covered.cause.as_deref().unwrap_or_default();
            Some(format!("{} is {}: {cause}", covered.name, covered.mode))
        })
    }

    pub fn read_local() -> Result<Self> {
        let bytes = files::read_if_present(format!("{RUN}/{REPORT}"))?
            .context("the agent has not reported yet")?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    pub fn write_local(&self) -> Result<()> {
        files::write(format!("{RUN}/{REPORT}"), serde_json::to_vec(self)?, PUBLIC).map(drop)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SelfHosted => "self-hosted",
            Self::Temporary => "temporary",
            Self::Down => "down",
            Self::Retired => "retired",
        })
    }
}

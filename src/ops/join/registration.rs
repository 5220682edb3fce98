//! The labels and taints with which a worker registers.

use anyhow::Result;
use k8s_openapi::api::core::v1::Taint;

use crate::config::node::{label, taint};
use crate::host::kubelet::Extras;

pub struct Registration {
    labels: Vec<String>,
    taints: Vec<Taint>,
}

impl Registration {
    pub fn parse(node: &str, labels: &[String], taints: &[String]) -> Result<Self> {
        Ok(Self {
            labels: labels
                .iter()
                .map(|text| label("--node-labels", node, text.trim()))
                .collect::<Result<_>>()?,
            taints: taints
                .iter()
                .map(|text| taint("--node-taints", text.trim()))
                .collect::<Result<_>>()?,
        })
    }

    pub fn into_extras(self) -> Extras {
        let labels =
            (!self.labels.is_empty()).then(|| format!("--node-labels={}", self.labels.join(",")));
        Extras { flags: labels.into_iter().collect(), taints: self.taints }
    }
}

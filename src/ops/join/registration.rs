//! The pool, labels and taints with which a worker registers.

use anyhow::Result;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::Taint;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::assets::pools::NodePool;
use crate::config::node::{label, taint};
use crate::config::pools::POOL_LABEL;
use crate::config::token;
use crate::host::kubelet::Extras;
use crate::revision::RevisionData;
use crate::util::error::refuse;

pub struct Registration {
    labels: Vec<String>,
    taints: Vec<Taint>,
    /// The pool that the token must be for, if the user has named one.
    pub pool: Option<String>,
}

impl Registration {
    pub fn parse(node: &str, labels: &[String], taints: &[String]) -> Result<Self> {
        Ok(Self {
            pool: None,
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

    /// Returns the pool of the token that `client` has. The token alone chooses it.
    pub async fn join_pool(&self, client: &Client, revision: &RevisionData) -> Result<String> {
        let reviews = Api::<SelfSubjectReview>::all(client.clone());
        let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await?;
        let groups = review.status.and_then(|status| status.user_info?.groups).unwrap_or_default();
        let pool = token::pool_of(groups.iter().map(String::as_str));
        if let Some(wanted) = self.pool.as_ref().filter(|&wanted| wanted != pool) {
            refuse!("the token is for the pool {pool}, not {wanted}"; "make one with `bootkube token create --pool {wanted}`");
        }
        for key in self.labels.iter().filter_map(|label| label.split('=').next()) {
            let has_it = |pool: &NodePool| pool.setting.labels.contains_key(key);
            if key == POOL_LABEL || revision.pools.values().any(has_it) {
                refuse!("only a pool may give a node the label {key}"; "leave it out, and join with a token from `bootkube token create --pool`");
            }
        }
        Ok(pool.into())
    }

    pub fn into_extras(self) -> Extras {
        let labels =
            (!self.labels.is_empty()).then(|| format!("--node-labels={}", self.labels.join(",")));
        Extras { flags: labels.into_iter().collect(), taints: self.taints }
    }
}

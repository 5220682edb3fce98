//! The one credential that a worker is given.

use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::assets::{Assets, pools};
use crate::config::pools::WORKER_POOL;
use crate::k8s::kubeconfig::{self, Summary};
use crate::ops::join;
use crate::pki::table::CA;
use crate::pki::{self, Certificate};
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::asset::JOIN_KUBECONFIG;
use crate::util::yaml;

const CURE: &str = "give --kubeconfig a file that `bootkube token create` printed";

pub fn kubeconfig(
    tree: &Tree,
    assets: &Assets,
    given: Option<&Path>,
    pool: &str,
    urls: &[String],
) -> Result<Vec<u8>> {
    let bytes = match given {
        Some(path) => files::read(path).hint(CURE)?,
        None => rendered(tree, assets, pool)?,
    };
    let name = given.unwrap_or(Path::new(JOIN_KUBECONFIG)).display();
    check(&bytes, assets, urls).with_context(|| name.to_string()).hint(CURE)?;
    Ok(bytes)
}

fn rendered(tree: &Tree, assets: &Assets, pool: &str) -> Result<Vec<u8>> {
    let of_workers = tree.get(JOIN_KUBECONFIG).context(JOIN_KUBECONFIG)?;
    if pool == WORKER_POOL {
        return Ok(of_workers.clone());
    }
    let token = pools::rendered_token(tree, pool);
    let token =
        token.with_context(|| format!("the assets have no token for pool {pool}")).hint(CURE)?;
    let Summary { cluster, endpoint, .. } = kubeconfig::summarise(of_workers)?;
    Ok(kubeconfig::join(&cluster, &endpoint, pki::trust(&assets.tls, CA)?.as_bytes(), &token)?
        .into())
}

fn check(bytes: &[u8], assets: &Assets, urls: &[String]) -> Result<()> {
    let summary = kubeconfig::summarise(bytes)?;
    let config = yaml::parse::<Value>(bytes)?;
    let has_one_credential = config["users"].as_array().is_some_and(|users| users.len() == 1)
        && config["users"][0]["user"].as_object().is_some_and(|user| user.len() == 1);
    if summary.token.is_none() || !has_one_credential {
        refuse!("a worker must hold a bootstrap token and no other credential"; "{CURE}");
    }
    let ca = config["clusters"][0]["cluster"]["certificate-authority-data"].as_str();
    let ca = ca.and_then(|text| BASE64_STANDARD.decode(text).ok());
    let given = Certificate::parse_all(&ca.context("the CA's certificate is not inside it")?)?;
    let trusted = pki::chain(&assets.tls, CA)?;
    if !given.iter().any(|ca| trusted.contains(ca)) {
        refuse!("it is for a cluster with another CA than the assets'"; "give that cluster's --asset-dir");
    }
    join::servers(urls, &summary.endpoint).map(drop)
}

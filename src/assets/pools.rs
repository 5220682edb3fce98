//! The assets' pools and their list of hosts, read back.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::KubeletFiles;
use super::render::merge;
use crate::config::hosts::{self, ListedHost};
use crate::config::pools::PoolSetting;
use crate::config::token::Token;
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::yaml;

/// By name.
pub type Pools = BTreeMap<String, NodePool>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodePool {
    pub setting: PoolSetting,
    /// The kubelet's files with the pool's patch. `None` if it has no patch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet: Option<KubeletFiles>,
}

impl NodePool {
    fn new(name: &str, setting: PoolSetting, shared: &KubeletFiles) -> Result<Self> {
        setting.check(name)?;
        let patched = || {
            let mut config: Value = yaml::parse(shared.config.as_bytes())?;
            merge::strategic(&mut config, &setting.kubelet.clone().into())?;
            KubeletFiles::new(yaml::to_string(&config)?, shared.unit.clone())
        };
        let kubelet = (!setting.kubelet.is_empty()).then(patched).transpose();
        Ok(Self {
            kubelet: kubelet.with_context(|| format!("the kubelet of pool {name}"))?,
            setting,
        })
    }
}

pub fn read(tree: &Tree, kubelet: &KubeletFiles) -> Result<Pools> {
    let Some(bytes) = tree.get(asset::POOLS) else { return Ok(Pools::new()) };
    let settings: BTreeMap<String, PoolSetting> = yaml::parse(bytes).context(asset::POOLS)?;
    let pool =
        |(name, setting): (String, _)| NodePool::new(&name, setting, kubelet).map(|it| (name, it));
    settings.into_iter().map(pool).collect::<Result<_>>().context(asset::POOLS)
}

/// Empty if the config has no `hosts`.
pub fn read_hosts(tree: &Tree, pools: &Pools) -> Result<Vec<ListedHost>> {
    let Some(bytes) = tree.get(asset::HOSTS) else { return Ok(Vec::new()) };
    let listed: Vec<_> = yaml::parse(bytes).context(asset::HOSTS)?;
    hosts::check_all(&listed, pools, |_| asset::HOSTS.into()).map(|()| listed)
}

pub fn rendered_token(tree: &Tree, pool: &str) -> Option<Token> {
    let tokens: BTreeMap<String, String> = yaml::parse(tree.get(asset::POOL_TOKENS)?).ok()?;
    Token::parse(tokens.get(pool)?)
}

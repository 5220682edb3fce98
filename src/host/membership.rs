//! Who the other control-plane hosts are, and whether this still is one.

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::store::Store;

/// It is on disk because it is needed most when there is no API to ask.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub peers: Vec<IpAddr>,
    pub retired: bool,
}

impl Membership {
    /// Without a record the agent covers, which is the safe side.
    pub fn load(store: &Store) -> Self {
        store.load("membership").ok().flatten().unwrap_or_default()
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.save("membership", self).map(drop)
    }
}

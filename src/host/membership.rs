//! The other control-plane hosts, and whether this host still is one.

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::store::Store;

pub const RECORD: &str = "membership";

/// Kept on disk, because it is needed most when there is no API to ask.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub peers: Vec<IpAddr>,
    pub retired: bool,
    /// The record cannot be read, so there may be peers.
    #[serde(skip)]
    pub is_lost: bool,
}

impl Membership {
    /// Without a record the host counts as not retired, so it still runs copies. That is the safe side.
    pub fn load(store: &Store) -> Self {
        match store.load(RECORD) {
            Ok(saved) => saved.unwrap_or_default(),
            Err(_) => Self { is_lost: true, ..Self::default() },
        }
    }

    pub fn is_alone(&self) -> bool {
        self.peers.is_empty() && !self.is_lost
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.save(RECORD, self).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_whose_record_is_damaged_does_not_take_itself_for_the_only_one() {
        let folder = tempfile::tempdir().unwrap();
        let store = &Store(folder.path().into());
        assert!(Membership::load(store).is_alone());
        std::fs::write(folder.path().join("membership.json"), "").unwrap();
        assert!(!Membership::load(store).is_alone());
    }
}

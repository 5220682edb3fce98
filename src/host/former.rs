//! The addresses that this host has had, and has left.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::store::Store;
use super::{LocalHost, LocalNode};

const RECORD: &str = "former";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FormerAddresses {
    pub all: BTreeSet<IpAddr>,
    /// Where the cluster knows the host, until it has been told of the move.
    pub origin: Vec<IpAddr>,
}

impl FormerAddresses {
    /// A move that was cut short may have listed the present addresses, which are left out.
    pub fn load(store: &Store, node: &LocalNode) -> Result<Self> {
        let mut former: Self = store.load(RECORD)?.unwrap_or_default();
        former.all.retain(|address| !node.addresses().contains(address));
        Ok(former)
    }

    pub fn is_moving(&self) -> bool {
        !self.origin.is_empty()
    }

    /// Notes a move, which the agent carries out when it next starts. Until that is done, the host goes
    /// back to its origin if it `may_return` and gets that address again.
    pub fn begin_move(to: LocalNode, may_return: bool) -> Result<()> {
        let (store, Some(host)) = (&Store::host(), LocalHost::load()?) else { return Ok(()) };
        let mut former = Self::load(store, &host.node)?;
        former.all.extend(host.node.addresses());
        if !may_return {
            former.origin = to.addresses();
        } else if !former.is_moving() {
            former.origin = host.node.addresses();
        }
        store.save(RECORD, &former)?;
        LocalHost { node: to, ..host }.save()
    }

    pub fn end_move(self, store: &Store) -> Result<()> {
        store.save(RECORD, &Self { origin: Vec::new(), ..self }).map(drop)
    }
}

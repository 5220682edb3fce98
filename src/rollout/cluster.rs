//! The runner's interface to a cluster.

use anyhow::Result;

use super::fleet::FleetHost;
use super::journal::Journal;
use super::step::Task;
use super::workload::{Expectation, Workload, Write};
use crate::cluster::blob::Blob;
use crate::cluster::lock::LeaseStore;
use crate::cluster::published::{Revision, RevisionSpec};
use crate::cluster::record::Order;
use crate::revision::RevisionData;

/// Any call may fail or hang, and a write that failed may still have happened. A write that is given
/// an object read earlier is a compare-and-swap.
pub trait ClusterApi: LeaseStore {
    async fn journal(&self) -> Result<Journal>;
    async fn save_journal(&self, journal: &Journal) -> Result<()>;

    async fn hosts(&self) -> Result<Vec<FleetHost>>;
    async fn order(&self, host: &FleetHost, order: &Order) -> Result<()>;
    async fn withdraw_orders(&self, host: &FleetHost) -> Result<()>;
    /// Cordons a worker and evicts its pods. Fails until they are gone.
    async fn drain(&self, host: &FleetHost) -> Result<()>;
    /// Lifts the cordon, if bootkube set it.
    async fn uncordon(&self, host: &FleetHost) -> Result<()>;

    async fn published(&self) -> Result<Revision>;
    /// Returns `revision` in the form that hosts read, and the content of its blob if that is new.
    async fn seal(&self, revision: &RevisionData, current: &RevisionSpec) -> Result<Sealed>;
    async fn publish(&self, next: &RevisionSpec, before: &Revision) -> Result<()>;
    async fn upload(&self, content: &[u8]) -> Result<()>;
    async fn discard(&self, blob: &Blob) -> Result<()>;

    /// `None` if there is no such workload.
    async fn version_of(&self, workload: &Workload) -> Result<Option<String>>;
    async fn write(&self, workload: &Workload, write: &Write, version: Option<&str>) -> Result<()>;
    async fn await_rollout(&self, workload: &Workload, expected: Expectation<'_>) -> Result<()>;

    async fn perform(&self, task: &Task<'_>) -> Result<()>;
}

pub struct Sealed {
    pub spec: RevisionSpec,
    pub content: Option<Vec<u8>>,
}

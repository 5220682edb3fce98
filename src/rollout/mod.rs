//! The one way in which a cluster is changed. A command makes a [`Plan`], and the [`Runner`] carries
//! it out under one lock, with one journal.
//!
//! The runner reaches the cluster only through [`ClusterApi`], so the simulator can stand in for it.

pub mod cluster;
pub mod fleet;
mod hosts;
pub mod journal;
pub mod live;
pub mod membership;
pub mod reboot;
pub mod rotation;
mod rule;
mod runner;
mod step;
pub mod workload;

pub use self::cluster::ClusterApi;
pub use self::runner::{Runner, Undone, abandon, hold};
pub use self::step::{BackupPurpose, Fetching, HostsChange, Plan, Step, Task, WorkloadChange};

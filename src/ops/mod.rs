//! The operations on a host or a cluster, each as its list of steps.

pub mod agent;
pub mod airgap;
pub mod backup;
pub mod boot;
pub mod check_host;
pub mod desk;
#[cfg(test)]
mod fuzz;
pub mod grant;
pub mod join;
pub mod recover;
pub mod renumber;
pub mod reset;
pub mod revert;
pub mod start;
pub mod status;
pub mod support;
pub mod userdata;

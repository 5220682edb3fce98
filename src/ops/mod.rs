//! The operations on a host or a cluster, each as its list of steps.

pub mod apply;
pub mod backup;
pub mod boot;
pub mod change;
#[cfg(test)]
mod fuzz;
pub mod grant;
pub mod join;
mod mask;
pub mod recover;
pub mod reset;
pub mod revert;
pub mod rotate;
pub mod start;
pub mod status;
pub mod support;
pub mod upgrade;
pub mod userdata;

//! Clusters on real kubelets, in the lab. `hack/test` prepares the lab and runs these.

mod agents;
mod apply;
mod backups;
mod boot;
mod charts;
mod dns;
mod endpoint;
mod faults;
mod handshake;
mod harm;
mod insight;
mod life;
mod migration;
mod real_programs;
mod rollouts;
mod rotate;
mod soak;
mod space;
mod stays_up;
mod stock;
mod support;
mod three_hosts;
mod trust;
mod upgrades;
mod userdata;
mod workers;

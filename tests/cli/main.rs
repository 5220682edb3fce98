//! The commands that need neither root nor a cluster.

mod access;
mod apply;
mod backups;
mod bucket;
mod cases;
mod certificates;
mod certs;
mod charts;
mod config;
mod defaults;
mod dry_run;
mod generated;
mod images;
mod in_git;
mod kubeconfig;
mod lists;
mod manual;
mod patches;
mod properties;
mod render;
mod rerender;
mod rotate;
mod servers;
mod support;
mod trust;
mod userdata;

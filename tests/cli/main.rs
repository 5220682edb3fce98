//! The commands that need neither root nor a cluster.

mod certificates;
mod dry_run;
mod generated;
mod properties;
mod render;
mod rerender;
mod charts;
mod config;
mod images;
mod patches;
mod support;
mod userdata;

//! The commands that need neither root nor a cluster.

mod charts;
mod config;
mod images;
mod patches;
mod support;

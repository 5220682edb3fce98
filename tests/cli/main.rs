//! The commands that need neither root nor a cluster.

mod support;
mod userdata;

//! One file for each command: its flags, and its list of steps.

pub mod agent;
pub mod backup;
pub mod bridge;
pub mod certs;
pub mod images;
pub mod join;
pub mod recover;
pub mod render;
pub mod reset;
pub mod start;
pub mod status;
pub mod token;
pub mod upgrade;
pub mod userdata;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Output {
    Table,
    Json,
}

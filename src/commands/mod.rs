//! One file for each command: its flags, and its list of steps.

pub mod agent;
pub mod bridge;
pub mod render;
pub mod start;
pub mod status;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Table,
    Json,
}

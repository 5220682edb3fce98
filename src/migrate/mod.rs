//! Converts what earlier releases have stored. No other module knows their formats.
//!
//! Assets and backups are converted when they are opened. A host and its cluster are converted once,
//! beside the agent.

pub mod assets;
pub mod backup;
pub mod cluster;
mod format_1;
pub mod host;

use crate::config::timing::PROBE_INTERVAL;
use crate::host::{LocalHost, agent};

/// Never returns. Conversion waits until the agent has proved itself: until then the previous agent may
/// come back, and must find everything as it left it.
pub async fn beside_the_agent(here: &LocalHost) {
    while agent::is_on_trial() {
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
    match here.control_plane {
        Some(_) => drop(tokio::join!(host::run(), cluster::run(here))),
        None => host::run().await,
    }
}

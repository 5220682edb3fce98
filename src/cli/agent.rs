//! `bootkube agent`

use anyhow::Result;

use crate::host::{self, Host};

pub async fn run() -> Result<()> {
    let (host, plane) = Host::load_control_plane()?;
    let _only_agent = host::lock("agent")?;
    crate::agent::run(host, plane).await
}

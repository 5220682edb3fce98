//! Renews this host's certificates at two thirds of their life.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::host::{self, certificates};
use crate::pki::{self, Renew};

/// The clock may jump, so the agent never sleeps all the way to the due date.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub async fn run(plane: &Plane<'_>) {
    Controller::new("renew certificates").run(async || round(plane).await).await;
}

pub async fn round(plane: &Plane<'_>) -> Result<Again> {
    let issued = certificates::renew(&plane.agent.host, Renew::Due, |_| {}).await?;
    if !issued.is_empty() {
        tracing::info!("renewed {}", issued.join(", "));
    }
    let all = pki::certificates(&host::read_tls()?)?;
    let left =
        all.iter().filter_map(|(_, cert)| cert.due().duration_since(SystemTime::now()).ok()).min();
    Ok(Some(left.unwrap_or(MAX_SLEEP).clamp(Duration::from_secs(1), MAX_SLEEP)))
}

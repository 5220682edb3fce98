//! Notices when etcd is at its quota, and lets it take writes again once there is room.

use std::time::Duration;

use anyhow::Result;

use crate::agent::control::{self, Again, Controller};
use crate::agent::control_plane::Plane;
use crate::etcd::{self, Etcd, quota};
use crate::fallback::Health;
use crate::host;

const CALM: Duration = Duration::from_secs(20);
const FULL: Duration = Duration::from_secs(2);

pub async fn run(plane: &Plane<'_>) {
    let controller = Controller::new("watch etcd's space").on(&plane.view.subscribe());
    controller.run(async || round(plane).await).await;
}

async fn round(plane: &Plane<'_>) -> Result<Again> {
    if plane.view.borrow().etcd != Some(Health::Ready) {
        return Ok(None);
    }
    let host = &plane.agent.host;
    let etcd = Etcd::new(&host::read_tls()?, vec![host.node.address])?;
    let own = etcd.standing().await?;
    control::update(&plane.agent.status, |status| status.leads_etcd = own.leads);
    // Listing the alarms is a write of its own.
    let full = if own.has_errors { etcd.full_members().await? } else { Vec::new() };
    control::update(&plane.view, |view| view.etcd_is_full = !full.is_empty());
    if full.is_empty() {
        return Ok(Some(CALM));
    }
    if quota::has_room(&etcd::pod::installed(host)?, own.bytes) {
        // A backup carries the alarms of members that are no more.
        let members = etcd.members().await?;
        let is_ours = |id: &&String| **id == own.member || members.iter().all(|it| it.id != **id);
        for id in full.iter().filter(is_ours) {
            etcd.clear_alarm(id).await?;
            tracing::info!("cleared etcd's space alarm, as there is room again");
        }
    }
    Ok(Some(FULL))
}

//! Watches the size of etcd's database: warns, defragments, and clears a NOSPACE alarm.

use std::time::Duration;

use anyhow::Result;

use super::defragment::Defragmenter;
use crate::agent::control::{self, Again, Controller};
use crate::agent::control_plane::Plane;
use crate::etcd::{self, Etcd, MemberStatus, quota};
use crate::fallback::Health;
use crate::host;

const SPACE_POLL: Duration = Duration::from_secs(20);
const SPACE_POLL_WHILE_FULL: Duration = Duration::from_secs(2);
/// A defragmentation copies the whole database.
const ROUND_TIMEOUT: Duration = Duration::from_secs(600);
const CURE: &str =
    "delete objects, or render with a higher --extra-arg etcd=--quota-backend-bytes=N and apply";

struct SpaceKeeper<'a> {
    plane: &'a Plane<'a>,
    defragmenter: Defragmenter<'a>,
    compacted: u64,
}

pub async fn run(plane: &Plane<'_>) {
    let mut keeper = SpaceKeeper { plane, defragmenter: Defragmenter::new(plane), compacted: 0 };
    let controller = Controller::new("look after etcd's space").taking_at_most(ROUND_TIMEOUT);
    controller.on(&plane.view.subscribe()).run(async || keeper.round().await).await;
}

impl SpaceKeeper<'_> {
    async fn round(&mut self) -> Result<Again> {
        let Plane { agent, view, etcd_space, .. } = self.plane;
        if view.borrow().etcd != Some(Health::Ready) {
            return Ok(None);
        }
        let etcd = Etcd::new(&host::read_tls()?, vec![agent.host.node.address])?;
        let own = etcd.status().await?;
        let space = own.space(quota::of(&etcd::pod::installed(&agent.host)?));
        control::update(&agent.status, |status| status.leads_etcd = own.leads);
        etcd_space.send_replace(Some(space));
        // Listing the alarms is a write of its own.
        let full = if own.has_errors { etcd.full_members().await? } else { Vec::new() };
        control::update(view, |view| view.etcd_is_full = !full.is_empty());
        let warning = || {
            let quota = space.quota >> 20;
            format!(
                "etcd has used over 70% of its quota of {quota} MiB, at which all writes stop; {CURE}"
            )
        };
        agent.warn("etcd's quota", space.is_near_quota().then(warning));

        if !full.is_empty() && space.has_room() {
            clear_alarms(&etcd, &own, &full).await?;
        } else if !full.is_empty() && self.compacted < own.revision {
            // The API server's own compaction begins with a write. Another member may have been first.
            let _ = etcd.compact(own.revision).await;
            self.compacted = own.revision;
        } else if self.defragmenter.run_if_due(&etcd, &own, space).await? {
            return Ok(Some(Duration::ZERO));
        }
        Ok(Some(if full.is_empty() { SPACE_POLL } else { SPACE_POLL_WHILE_FULL }))
    }
}

async fn clear_alarms(etcd: &Etcd, own: &MemberStatus, full: &[String]) -> Result<()> {
    // A restored backup carries the alarms of members that no longer exist.
    let members = etcd.members().await?;
    let is_ours =
        |id: &&String| **id == own.member || members.iter().all(|member| member.id != **id);
    for id in full.iter().filter(is_ours) {
        etcd.clear_alarm(id).await?;
        tracing::info!("cleared etcd's space alarm, as there is room again");
    }
    Ok(())
}

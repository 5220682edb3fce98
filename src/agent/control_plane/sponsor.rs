//! Keeps the revision in the cluster, and sealed to every host that has proved its claim.

use std::time::Duration;

use anyhow::Result;

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::cluster::published;
use crate::cluster::record;
use crate::host;
use crate::k8s::feed;
use crate::revision::Revision;

/// `files/` may be large.
const LIMIT: Duration = Duration::from_secs(120);

pub async fn run(plane: &Plane<'_>) {
    let controller = Controller::new("publish the revision").taking_at_most(LIMIT);
    let controller =
        controller.on(&plane.agent.published).on(&plane.members).on(&plane.claim.subscribe());
    controller.run(async || round(plane).await).await;
}

async fn round(plane: &Plane<'_>) -> Result<Again> {
    let agent = plane.agent;
    let seen = feed::only(&agent.published).zip(feed::all(&plane.members));
    let Some((before, members)) = seen.filter(|_| plane.is_member()) else { return Ok(None) };
    let claims = record::claims(&members, &host::read_tls()?);
    let is_sealed_to =
        |recipient| before.as_ref().is_some_and(|it| it.spec.recipients.contains(recipient));
    if before.is_some() && claims.iter().all(|claim| is_sealed_to(&claim.recipient)) {
        return Ok(None);
    }

    let mut own = Revision::installed(&agent.store, &agent.host)?;
    if own.number == 0 && !agent.is_set_up()? {
        return Ok(Some(Duration::from_secs(1)));
    }
    if own.endpoint.is_none() {
        let endpoint = published::endpoint_of(&published::invitation(&plane.admin).await?)?;
        own = Revision::installed_for(&agent.store, &agent.host, Some(endpoint))?;
    }
    let is_alone = plane.membership.borrow().peers.is_empty();
    // What a current host really runs with is the truth, since a hand edit is how it is changed.
    let revision = match &before {
        Some(before) if before.spec.revision.number != own.number && !is_alone => {
            if !is_sealed_to(&plane.key.recipient()) {
                return Ok(None);
            }
            before.open(&plane.admin, &plane.key).await?
        }
        _ => own,
    };
    let number = published::publish(&plane.admin, &revision, before.as_ref(), &plane.key).await?;
    tracing::info!("published revision {number}, sealed to each control-plane host");
    Ok(None)
}

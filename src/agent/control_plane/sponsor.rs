//! Keeps the revision in the cluster, sealed to every host that has proved its claim, and
//! with their addresses.

use std::time::Duration;

use anyhow::Result;
use kube::ResourceExt;

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::cluster::HostKey;
use crate::cluster::published::{self, PublishedSpec};
use crate::cluster::record::{self, Status};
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
    let tls = host::read_tls()?;
    let is_sealed_to_all = |spec: &PublishedSpec| {
        let claims = record::claims(&members, &tls);
        spec.reader.is_some() && claims.iter().all(|it| spec.recipients.contains(&it.recipient))
    };
    if let Some(before) = before.as_ref().filter(|it| is_sealed_to_all(&it.spec)) {
        let servers = record::servers(&members, &tls);
        if !servers.is_empty() && servers != before.spec.servers {
            let spec = PublishedSpec { servers, ..before.spec.clone() };
            spec.commit(&plane.admin, Some(before)).await?;
        }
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
    let revision = match before.as_ref().map(|it| &it.spec).filter(|it| it.reader.is_some()) {
        Some(spec) if !is_as_all(plane, &spec.revision).await? => {
            spec.open(&plane.admin, &HostKey::of_cluster(&tls)?).await?
        }
        _ => own,
    };
    let number = published::publish(&plane.admin, &revision, before.as_ref()).await?;
    tracing::info!("published revision {number}, sealed to each control-plane host");
    Ok(None)
}

/// Whether every control-plane host runs `current` with this one's hand edits. Those then reach a
/// host that joins, and change no other.
async fn is_as_all(plane: &Plane<'_>, current: &Revision) -> Result<bool> {
    let state = |status: &Status| {
        let settings = status.settings.clone().unwrap_or_default();
        (settings.fingerprint, settings.edits.map(|it| it.digest))
    };
    let own = state(&plane.agent.status.borrow());
    let mut others = record::members(&plane.admin).await?;
    others.retain(|it| it.role().is_some() && it.name_any() != plane.agent.name());
    Ok(plane.agent.is_set_up()?
        && own.0 == Some(current.fingerprint(true))
        && others.iter().all(|it| it.status.as_ref().map(state).as_ref() == Some(&own)))
}

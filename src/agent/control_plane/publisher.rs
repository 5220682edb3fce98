//! Keeps the revision in the cluster, with the addresses of the control-plane hosts.

use std::time::Duration;

use anyhow::Result;
use kube::api::DeleteParams;
use kube::{Api, ResourceExt};

use super::Plane;
use crate::agent::control::{Again, Controller};
use crate::cluster::logins;
use crate::cluster::published::{self, Revision, RevisionSpec};
use crate::cluster::record::{self, Host, HostStatus};
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::host;
use crate::k8s::{cache, gone};
use crate::revision::RevisionData;

/// `files/` may be large.
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn run(plane: &Plane<'_>) {
    let controller = Controller::new("publish the revision").taking_at_most(ROUND_TIMEOUT);
    let controller =
        controller.on(&plane.agent.published).on(&plane.members).on(&plane.claim.subscribe());
    controller.run(async || round(plane).await).await;
}

async fn round(plane: &Plane<'_>) -> Result<Again> {
    let seen = cache::only(&plane.agent.published).zip(cache::all(&plane.members));
    let Some((current, members)) = seen.filter(|_| plane.is_member()) else { return Ok(None) };
    let Some(current) = current else { return publish_own(plane, None).await.map(|()| None) };
    let tls = host::read_tls()?;

    let is_joining = |host: &&Host| {
        host.role().is_none() && host.spec.claim.iter().any(|claim| claim.is_proved(&tls))
    };
    if let Some(joining) = members.iter().find(is_joining) {
        if all_hosts_are_alike(plane, &current.spec.revision).await? {
            publish_own(plane, Some(&current)).await?;
        }
        // This tells the joining host that the revision is ready for it.
        let hosts = Api::<Host>::all(plane.admin.clone());
        return gone(hosts.delete(&joining.name_any(), &DeleteParams::default()).await)
            .map(|()| None);
    }
    let own = RevisionData::load(&plane.agent.store)?;
    if let Some(own) = own.filter(|own| own.registries == current.spec.revision.registries)
        && !logins::are_shared(&plane.admin, &own).await
    {
        logins::share(&plane.admin, &own, None).await?;
    }
    let servers = record::servers(&members, &tls);
    if !servers.is_empty() && servers != current.spec.servers {
        RevisionSpec { servers, ..current.spec.clone() }
            .commit(&plane.admin, Some(&current))
            .await?;
    }
    Ok(None)
}

/// Publishes the revision as it is on this host, hand edits included.
async fn publish_own(plane: &Plane<'_>, current: Option<&Revision>) -> Result<()> {
    let own = RevisionData::installed(&plane.agent.store, &plane.agent.host)?;
    // The first revision is for `start` to publish.
    if own.number > 0 && current.is_none_or(|current| !current.spec.revision.is_alike(&own)) {
        let number = published::publish(&plane.admin, &own, current).await?;
        tracing::info!("published revision {number}");
    }
    Ok(())
}

/// Whether every control-plane host runs `current` with this one's hand edits. Those edits then reach
/// a host that joins, and change no other.
async fn all_hosts_are_alike(plane: &Plane<'_>, current: &RevisionData) -> Result<bool> {
    let state = |status: &HostStatus| {
        let settings = status.settings.clone().unwrap_or_default();
        (settings.fingerprint, settings.edits.map(|edits| edits.digest))
    };
    let own = state(&plane.agent.status.borrow());
    let mut others = record::members(&plane.admin).await?;
    others.retain(|other| other.role().is_some() && other.name_any() != plane.agent.name());
    Ok(plane.agent.is_set_up()?
        && own.0 == Some(current.fingerprint(CONTROL_PLANE_POOL))
        && others.iter().all(|other| other.status.as_ref().map(state).as_ref() == Some(&own)))
}

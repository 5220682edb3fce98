//! A host's records in /var/lib/bootkube.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::format_1::StoredSettings;
use crate::agent::control::Controller;
use crate::etcd;
use crate::fallback::Specs;
use crate::host::store::Store;
use crate::host::{self, LocalHost};
use crate::pki::Policy;
use crate::revision::parts::Given;
use crate::revision::{self, Leaves, RevisionData};
use crate::util::files::Tree;

/// The record of format 1 whose content is now in the revision.
const SHARED: &str = "shared";
/// The record of format 2 that held a control-plane host's own key to the revision.
const KEY: &str = "key";
/// A worker may be converted before its control plane is.
const REVISION_POLL: Duration = Duration::from_secs(2);

/// Gives a control-plane host of format 1 its revision. This needs no API, and changes no other record.
pub fn add_revision(here: &LocalHost) -> Result<()> {
    let store = &Store::host();
    let Some(plane) = here.control_plane else { return Ok(()) };
    if store.load::<Value>(revision::RECORD)?.is_some() {
        return Ok(());
    }
    let Some(shared) = store.load(SHARED)? else { return Ok(()) };
    let etcd = plane.runs_etcd.then(|| etcd::pod::installed(here)).transpose()?;
    let settings = StoredSettings { port: plane.port, network: here.network.clone(), shared, etcd };
    revision_of(here, settings, &Specs::load(store)?, host::read_tls()?)?.save(store)
}

/// Leaves out `files/` and the certificates' API names, which [`RevisionData::installed`] reads itself.
fn revision_of(
    here: &LocalHost,
    settings: StoredSettings,
    specs: &Specs,
    tls: Tree,
) -> Result<RevisionData> {
    let mut policy = Policy::of(&tls)?;
    policy.subjects.api.clear();
    let mut revision = settings.into_revision(specs, tls, Tree::new())?;
    revision.private.iter_mut().for_each(|private| private.leaves = Leaves::of(&policy));
    Ok(RevisionData { cluster: here.cluster.clone(), ..revision })
}

/// Never returns.
pub(super) async fn run() {
    let store = &Store::host();
    let round = async || {
        if Given::load(store)?.is_none() {
            // The agent makes that record from the cluster's revision, once there is one.
            return Ok(Some(REVISION_POLL));
        }
        // A worker of format 2 that joined a cluster of format 1 has only half of a revision.
        if store
            .load::<Value>(revision::RECORD)?
            .is_some_and(|kept| kept["control_plane"].is_null())
        {
            store.remove(revision::RECORD)?;
        }
        [SHARED, KEY].into_iter().try_for_each(|record| store.remove(record)).map(|()| None)
    };
    Controller::new("convert this host's records").run(round).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::assets::Assets;
    use crate::config::Component;
    use crate::fallback::{History, copy};
    use crate::host::membership::Membership;
    use crate::revision::parts;
    use crate::util::testing::fixture;

    fn released(format: u32) -> (Assets, RevisionData, Store, LocalHost) {
        let assets = Assets::read(&fixture(format, "assets")).unwrap();
        let specs = Specs::from_assets(&assets).unwrap();
        let rendered = RevisionData::from_assets(&assets, &specs).unwrap();
        let store = Store(fixture(format, "state"));
        let host = store.load("host").unwrap().unwrap();
        (assets, rendered, store, host)
    }

    #[test]
    fn assets_and_host_state_of_format_1_open_whole() {
        let (assets, rendered, store, host) = released(1);
        assert_eq!((host.node.name.as_str(), host.finished), ("node2", true));
        let settings = StoredSettings {
            port: host.control_plane.unwrap().port,
            network: host.network.clone(),
            shared: store.load(SHARED).unwrap().unwrap(),
            etcd: assets.etcd().unwrap(),
        };
        let specs = Specs::load(&store).unwrap();
        let kept = revision_of(&host, settings, &specs, assets.tls.clone()).unwrap();
        let only_the_cluster_knows = RevisionData {
            endpoint: rendered.endpoint.clone(),
            private_digest: rendered.private_digest.clone(),
            ..kept.public()
        };
        assert_eq!(only_the_cluster_knows, rendered.public());
        assert_eq!(Membership::load(&store).peers, [std::net::IpAddr::from([198, 18, 0, 3])]);

        let seeds = Specs::from_assets(&assets).unwrap();
        for component in Component::ALL {
            let command = |specs: &Specs| {
                let copy = copy::derive(component, &specs.0[&component], None).unwrap();
                copy.pod.spec.unwrap().containers.remove(0).command
            };
            assert!(specs.0[&component].revision.is_some());
            assert_eq!(command(&specs), command(&seeds));
        }
    }

    #[test]
    fn assets_and_host_state_of_format_2_open_whole() {
        let (_, rendered, store, _) = released(2);
        let kept = RevisionData::load(&store).unwrap().unwrap();
        assert_eq!(kept, RevisionData { number: 1, etcd_image: None, ..rendered.without_files() });
        let parts =
            |revision: &RevisionData| revision.parts().unwrap().remove(parts::ETCD).unwrap();
        assert_eq!(parts(&kept), parts(&rendered));

        let fallback_specs =
            |component| History { store: &store, component }.fallback_specs().unwrap();
        assert!(fallback_specs(Component::ApiServer)[0].files["audit-policy.yaml"].is_some());
        assert_eq!(fallback_specs(Component::Scheduler).len(), 2, "it was edited once");
    }
}

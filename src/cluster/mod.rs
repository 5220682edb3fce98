//! What bootkube keeps in the cluster: the revision, a record of each host, and the rules for both.

pub mod backups;
pub mod blob;
mod key;
pub mod lock;
pub mod published;
pub mod record;
pub mod turn;

use anyhow::Result;
use kube::Client;

pub use self::key::{Claim, HostKey};
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::{Manifest, Phase};
use crate::util::wait::Deadline;

/// With this binding of format 1, Kubernetes itself gives a join token any node's certificate.
pub const BLANKET_APPROVAL: &str = "bootkube:approve-node-client";

pub fn own_objects() -> Result<Vec<Manifest>> {
    Manifest::parse("bootkube's own objects", include_bytes!("../../templates/host/cluster.yaml"))
}

/// Applies them, which changes nothing if they are there.
pub async fn install(admin: &Client, deadline: Deadline) -> Result<()> {
    let applier = Applier::new(admin.clone(), deadline, true);
    let objects = own_objects()?;
    // The policies narrow what the roles allow, so they go first.
    let (policies, others): (Vec<_>, Vec<_>) =
        objects.iter().partition(|object| Phase::of(object) == Phase::Interceptors);
    applier.apply(policies, MANAGER).await?;
    applier.apply(others, MANAGER).await.map(drop)
}

/// For one of our kinds: `None` also if the cluster lacks the kind, or its roles, as in format 1.
fn if_served<T>(result: kube::Result<T>) -> Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => Ok(None),
        result => Ok(Some(result?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::assets::Assets;
    use crate::config::Component;
    use crate::fallback::{History, Specs};
    use crate::host::Host;
    use crate::host::store::Store;
    use crate::revision::{Revision, parts};
    use crate::util::testing::fixture;

    #[test]
    fn assets_and_host_state_of_format_2_open_whole() {
        let assets = Assets::read(&fixture(2, "assets")).unwrap();
        let rendered =
            Revision::from_assets(&assets, &Specs::from_assets(&assets).unwrap()).unwrap();
        let store = &Store(fixture(2, "state"));
        let host: Host = store.load("host").unwrap().unwrap();
        let kept = Revision::load(store, &host).unwrap().unwrap();
        assert_eq!(kept, Revision { number: 1, etcd_image: None, ..rendered.without_files() });
        let parts = |revision: &Revision| revision.parts().unwrap().remove(parts::ETCD).unwrap();
        assert_eq!(parts(&kept), parts(&rendered));
        assert!(HostKey::load_or_make(store).unwrap().recipient().starts_with("age1"));

        let ladder = |component| History { store, component }.ladder().unwrap();
        assert!(ladder(Component::ApiServer)[0].files["audit-policy.yaml"].is_some());
        assert_eq!(ladder(Component::Scheduler).len(), 2, "it was edited once");
    }
}

//! Makes a revision of what format 1 kept: on a host, in a backup, and in the cluster.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::parts::Part;
use super::private::Leaves;
use super::{Private, Revision};
use crate::assets::{KubeletFiles, NetworkNeeds};
use crate::config::BOOTKUBE;
use crate::etcd;
use crate::fallback::Specs;
use crate::host::store::Store;
use crate::host::{ControlPlane, Host};
use crate::pki::table::CA;
use crate::pki::{self, Policy};
use crate::util::files::Tree;

/// The ConfigMap from which a worker of format 1 joins, and `token create` reads the endpoint.
pub const INVITATION: &str = "kubelet";
pub const ENDPOINT: &str = "endpoint";

#[derive(Deserialize)]
struct Shared {
    kubelet_config: String,
    kubelet_unit: String,
    static_pods: BTreeMap<String, String>,
}

/// The part of a backup's `bootkube.json` that a revision has replaced.
#[derive(Deserialize)]
pub struct InBackup {
    port: u16,
    network: NetworkNeeds,
    shared: Shared,
    etcd: Option<Pod>,
}

/// [`Revision::installed`] reads the rest from the host's files.
pub fn of_host(store: &Store, host: &Host) -> Result<Option<Revision>> {
    let Some(shared) = store.load::<Shared>("shared")? else { return Ok(None) };
    let kubelet = KubeletFiles::new(shared.kubelet_config, shared.kubelet_unit)?;
    let private = Private {
        tls: Tree::new(),
        files: Tree::new(),
        leaves: Leaves::unknown(),
        etcd: None,
        static_pods: shared.static_pods,
    };
    Ok(Some(Revision {
        registry: Specs::load(store)?.registry(),
        control_plane: host.control_plane,
        private: Some(private),
        ..sparse(host.cluster.clone(), kubelet, host.network.clone())
    }))
}

pub fn of_backup(record: InBackup, specs: &Specs, tls: Tree, files: Tree) -> Result<Revision> {
    let InBackup { port, network, shared, etcd } = record;
    let kubelet = KubeletFiles::new(shared.kubelet_config, shared.kubelet_unit)?;
    let sparse = sparse(pki::cluster_id(&tls)?, kubelet, network);
    let private = Private {
        leaves: Leaves::of(&Policy::of(&tls)?),
        etcd: etcd.map(etcd::pod::portable),
        static_pods: shared.static_pods,
        tls,
        files,
    };
    let public = Revision {
        trust: pki::trust(&private.tls, CA)?,
        registry: specs.registry(),
        control_plane: Some(ControlPlane { port, runs_etcd: private.etcd.is_some() }),
        ..sparse
    };
    let mut revision = public.with(private)?;
    let parts = revision.parts()?.into_keys();
    revision.adopted = parts.filter(|name| !Part::of(name).is_of_kubelet()).collect();
    Ok(revision)
}

/// `tls` holds the CA's certificate.
pub fn of_invitation(invitation: ConfigMap, tls: &Tree) -> Result<Revision> {
    let mut data = invitation.data.unwrap_or_default();
    let mut value = |key: &str| data.remove(key).with_context(|| format!("it has no {key}"));
    let kubelet = KubeletFiles::new(value("config.yaml")?, value("kubelet.service")?)?;
    let network = serde_json::from_str(&value("network.json")?)?;
    Ok(Revision {
        endpoint: Some(value(ENDPOINT)?),
        trust: pki::trust(tls, CA)?,
        ..sparse(pki::cluster_id(tls)?, kubelet, network)
    })
}

pub fn invitation(revision: &Revision) -> Result<ConfigMap> {
    let data = [
        (ENDPOINT, revision.endpoint.clone().context("the endpoint is not known")?),
        ("config.yaml", revision.kubelet.config.clone()),
        ("kubelet.service", revision.kubelet.unit.clone()),
        ("network.json", serde_json::to_string(&revision.network)?),
    ];
    Ok(ConfigMap {
        metadata: ObjectMeta {
            name: Some(INVITATION.into()),
            namespace: Some(BOOTKUBE.into()),
            ..ObjectMeta::default()
        },
        data: Some(data.into_iter().map(|(key, value)| (key.into(), value)).collect()),
        ..ConfigMap::default()
    })
}

/// All that each of the three knows.
fn sparse(cluster: String, kubelet: KubeletFiles, network: NetworkNeeds) -> Revision {
    Revision {
        number: 0,
        cluster,
        endpoint: None,
        virtual_address: None,
        trust: String::new(),
        keys: Default::default(),
        kubelet,
        kubelet_release: None,
        etcd_image: None,
        adopted: Default::default(),
        network,
        registry: None,
        control_plane: None,
        private_digest: None,
        private: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::assets::Assets;
    use crate::config::Component;
    use crate::fallback::copy;
    use crate::host::membership::Membership;
    use crate::revision::tests::sample;
    use crate::util::testing::format_1;

    #[test]
    fn assets_and_host_state_of_format_1_open_whole() {
        let rendered = sample();
        let store = Store(format_1("state"));
        let host: Host = store.load("host").unwrap().unwrap();
        assert_eq!((host.node.name.as_str(), host.finished), ("node2", true));
        let kept = Revision::load(&store, &host).unwrap().unwrap();
        assert_eq!((kept.number, &kept.cluster), (0, &rendered.cluster));
        assert_eq!((&kept.kubelet, &kept.network), (&rendered.kubelet, &rendered.network));
        assert_eq!(
            (kept.control_plane, kept.registry),
            (rendered.control_plane, rendered.registry)
        );
        assert_eq!(Membership::load(&store).peers, [std::net::IpAddr::from([198, 18, 0, 3])]);

        let seeds = Specs::from_assets(&Assets::read(&format_1("assets")).unwrap()).unwrap();
        let specs = Specs::load(&store).unwrap();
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
    fn an_invitation_carries_what_a_worker_needs() {
        let revision = sample();
        let tls = &revision.private().unwrap().tls;
        let read = of_invitation(invitation(&revision).unwrap(), tls).unwrap();
        let known = Revision { registry: None, control_plane: None, ..revision.public() };
        assert!(read.is_alike(&Revision { private_digest: None, etcd_image: None, ..known }));
    }
}

//! Makes this host a control-plane host: the steps that `start`, `join` and `recover` share.
//!
//! None of them runs a temporary copy itself. They seed the agent with specs and wait for it, so
//! there is one handover, and killing the command does not interrupt it.

pub mod add_ons;
pub mod charts;
pub mod waits;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use crate::assets::{Assets, KubeletFiles, NetworkNeeds, is_etcd};
use crate::config::{Component, Endpoint, Version, split_image};
use crate::etcd;
use crate::fallback::{Spec, copy};
use crate::host::install::Install;
use crate::host::preflight::Needs;
use crate::host::store::Store;
use crate::host::{self, ControlPlane, Host, addresses, kubelet, systemd};
use crate::k8s::{self, kubeconfig};
use crate::pki::table::{ADMIN, AGENT, CONTROLLER_MANAGER, KUBELET, SCHEDULER};
use crate::pki::{Plan, Renew};
use crate::util::error::refuse;
use crate::util::files::{PRIVATE, PUBLIC, Tree};
use crate::util::layout::host::{self as paths, FILES, TLS, UNITS};
use crate::util::wait::within;
use crate::util::{say, yaml};

const SHARED: &str = "shared";
const AGENT_UNIT: &str = include_str!("../../../templates/bootkube-agent.service");

/// Everything that a control-plane host is made from, be it assets or a backup.
pub struct Blueprint {
    pub version: Version,
    pub port: u16,
    pub network: NetworkNeeds,
    pub plan: Plan,
    pub tls: Tree,
    pub files: Tree,
    pub kubelet: KubeletFiles,
    pub etcd: Option<Pod>,
    /// The user's own, as files for the kubelet's folder.
    pub static_pods: BTreeMap<String, String>,
    pub specs: BTreeMap<Component, Spec>,
}

/// The part of a blueprint that cannot be read back from a host's files. It is kept for backups.
#[derive(Serialize, Deserialize)]
pub struct Shared {
    pub kubelet_config: String,
    pub kubelet_unit: String,
    pub static_pods: BTreeMap<String, String>,
}

impl Shared {
    pub fn load(store: &Store) -> Result<Self> {
        store.load(SHARED)?.context("this host was never set up whole")
    }
}

impl Blueprint {
    pub fn from_assets(assets: &Assets) -> Result<Self> {
        let mut specs = BTreeMap::new();
        for component in Component::ALL {
            let (spec, file) =
                (Spec::from_assets(assets, component)?, &assets.daemon_set(component)?.file);
            copy::derive(component, &spec, None)
                .with_context(|| format!("no temporary copy can be made of {file}"))?;
            specs.insert(component, spec);
        }
        let mut static_pods = BTreeMap::new();
        for pod in assets.static_pods.iter().filter(|pod| !is_etcd(pod)) {
            let file = format!("{}.{}.yaml", pod.name(), pod.namespace()).replace('/', "-");
            static_pods.insert(file, yaml::to_string(&pod.object)?);
        }
        Ok(Self {
            version: assets.facts.version.clone(),
            port: assets.facts.port,
            network: assets.facts.network(),
            plan: assets.pki_plan()?,
            tls: assets.tls.clone(),
            files: assets.files.clone(),
            kubelet: assets.kubelet.clone(),
            etcd: assets.etcd()?,
            static_pods,
            specs,
        })
    }

    pub fn needs(&self) -> Needs<'_> {
        Needs {
            tls: &self.tls,
            version: &self.version,
            kubelet: &self.kubelet.parsed,
            network: &self.network,
            control_plane: Some(ControlPlane { port: self.port, runs_etcd: self.etcd.is_some() }),
            registry: self.registry(),
        }
    }

    /// The one that all three components' images are from, if there is one.
    pub fn registry(&self) -> Option<&str> {
        let mut registries = self.specs.iter().map(|(&component, spec)| {
            Some(split_image(spec.image(component)?).0.rsplit_once('/')?.0)
        });
        let first = registries.next()?;
        first.filter(|_| registries.all(|other| other == first))
    }

    /// Certificates that are valid now, however long ago the blueprint was made.
    pub fn current_tls(&self) -> Result<Tree> {
        let mut tls = self.tls.clone();
        self.plan.issue(&mut tls, Renew::Expired, SystemTime::now())?;
        Ok(tls)
    }

    /// Drops the rendered leaves, which the first host uses, so that this one makes its own keys.
    pub fn use_own_keys(&mut self) {
        self.tls.retain(|path, _| !self.plan.is_leaf(path));
    }

    /// Refuses etcd data that an earlier cluster left: its Secrets would not decrypt with these keys.
    pub fn check_data(&self) -> Result<()> {
        self.etcd.iter().try_for_each(|pod| etcd::pod::check_owner(pod, &self.tls))
    }

    /// On a blank host, `start` would found a second cluster with the identity of the first.
    pub async fn check_is_first(&self, endpoint: &Endpoint) -> Result<()> {
        if self.etcd.is_none()
            || endpoint.host.is_loopback()
            || endpoint.host.ip().is_some_and(addresses::is_own)
        {
            return Ok(());
        }
        let client = k8s::as_admin(endpoint, &self.current_tls()?).await?;
        if within(Duration::from_secs(2), client.apiserver_version()).await.is_ok() {
            refuse!("this cluster is running already, at {endpoint}"; "add this host with `bootkube join --control-plane`");
        }
        Ok(())
    }

    /// Writes all but etcd's pod. Nothing is started yet.
    pub fn install(&self, host: &mut Host) -> Result<()> {
        let mut install = Install::default();
        install.add_tree(TLS, &self.certificates(host)?);
        install.add_tree(FILES, &self.files);
        for identity in [ADMIN, AGENT, CONTROLLER_MANAGER, KUBELET, SCHEDULER] {
            install.add(
                paths::kubeconfig(identity),
                kubeconfig::local(identity, self.port)?,
                PRIVATE,
            );
        }
        for (file, pod) in &self.static_pods {
            install.add(host.static_pod_dir.join(file), pod.clone(), PRIVATE);
        }
        install.add(format!("{UNITS}/{}", systemd::AGENT), AGENT_UNIT, PUBLIC);
        if host.own_kubelet {
            kubelet::add_files(&mut install, host, &self.kubelet, kubelet::Extras::default())?;
        }
        install.commit(host)?;
        let (kubelet_config, kubelet_unit) =
            (self.kubelet.config.clone(), self.kubelet.unit.clone());
        Store::host().save(
            SHARED,
            &Shared { kubelet_config, kubelet_unit, static_pods: self.static_pods.clone() },
        )?;
        Ok(())
    }

    /// Starts the agent, which raises the temporary copies, and the kubelet, which runs them.
    ///
    /// Those of an earlier run are restarted. A kubelet that has not reached the API yet never lets
    /// go of a static pod, and so would not start a corrected pod of the same name.
    pub fn launch(&self, host: &Host) -> Result<()> {
        self.specs
            .iter()
            .try_for_each(|(&component, spec)| spec.seed(&Store::host(), component))?;
        if host.own_kubelet {
            say::step("starting the agent and the kubelet");
            systemd::enable(&[systemd::AGENT, systemd::KUBELET])
        } else {
            say::step("starting the agent; the kubelet that runs already is used as it is");
            systemd::enable(&[systemd::AGENT])
        }
    }

    /// The host's own, with its name and addresses. Those of an earlier run are kept if they fit.
    fn certificates(&self, host: &Host) -> Result<Tree> {
        let (mut plan, mut tls) = (self.plan.clone(), self.tls.clone());
        plan.subjects.add_host(&host.node.name, &host.node.addresses());
        if host.installed.iter().any(|path| path.starts_with(TLS)) {
            tls.extend(host::read_tls()?.into_iter().filter(|(path, _)| plan.is_leaf(path)));
        }
        plan.issue(&mut tls, Renew::Due, SystemTime::now())?;
        Ok(tls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::membership::Membership;
    use crate::util::testing::format_1;

    #[test]
    fn assets_and_host_state_of_format_1_open_whole() {
        let blueprint =
            Blueprint::from_assets(&Assets::read(&format_1("assets")).unwrap()).unwrap();
        let store = Store(format_1("state"));
        let host: Host = store.load("host").unwrap().unwrap();
        assert_eq!(host.cluster, crate::pki::cluster_id(&blueprint.tls).unwrap());
        assert_eq!(
            (host.node.name.as_str(), host.finished, &host.network),
            ("node2", true, &blueprint.network)
        );
        assert_eq!(Shared::load(&store).unwrap().kubelet_config, blueprint.kubelet.config);
        assert_eq!(
            store.load::<Membership>("membership").unwrap().unwrap().peers,
            [std::net::IpAddr::from([198, 18, 0, 3])]
        );
        for component in Component::ALL {
            let kept = Spec::load(&store, component).unwrap().unwrap();
            let command = |spec| {
                copy::derive(component, spec, None)
                    .unwrap()
                    .pod
                    .spec
                    .unwrap()
                    .containers
                    .remove(0)
                    .command
            };
            assert!(kept.revision.is_some());
            assert_eq!(command(&kept), command(&blueprint.specs[&component]));
        }
    }
}

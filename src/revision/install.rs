//! The files that a revision makes on one host. Nothing is started here.

use std::time::SystemTime;

use anyhow::{Context, Result};

use super::parts::Given;
use super::{Private, RevisionData};
use crate::config::node::taint_id;
use crate::config::pools::CONTROL_PLANE_POOL;
use crate::host::install::Install;
use crate::host::store::Store;
use crate::host::{self, LocalHost, agent, keys_apart, kubelet};
use crate::k8s::kubeconfig;
use crate::pki::Renew;
use crate::pki::table::{ADMIN, AGENT, CA, CONTROLLER_MANAGER, KUBELET, SCHEDULER};
use crate::util::files::{PRIVATE, PUBLIC, Tree};
use crate::util::layout::host::{self as paths, FILES, TLS};

/// The kubeconfig with which a worker's kubelet asks for a certificate.
pub const BOOTSTRAP: &str = "bootstrap";

impl RevisionData {
    /// Installs everything but etcd's pod, which depends on the other members.
    pub fn install_control_plane(&self, host: &mut LocalHost) -> Result<()> {
        let private = self.private()?;
        let port = host.control_plane.context("this is not a control-plane host")?.port;
        let mut install = Install::default();
        install.add_tree(TLS, &certificates(private, host)?);
        install.add_tree(FILES, &private.files);
        for identity in [ADMIN, AGENT, CONTROLLER_MANAGER, KUBELET, SCHEDULER] {
            install.add(paths::kubeconfig(identity), kubeconfig::local(identity, port)?, PRIVATE);
        }
        for (file, pod) in &private.static_pods {
            install.add(host.static_pod_dir.join(file), pod.clone(), PRIVATE);
        }
        self.commit(install, host, CONTROL_PLANE_POOL, kubelet::Extras::default())?;
        keys_apart::refresh()
    }

    /// Installs everything but the content of the [`BOOTSTRAP`] kubeconfig, which depends on the door.
    pub fn install_worker(
        &self,
        host: &mut LocalHost,
        pool: &str,
        mut extras: kubelet::Extras,
    ) -> Result<()> {
        let path = paths::kubeconfig(BOOTSTRAP);
        extras.flags.push(format!("--bootstrap-kubeconfig={path}"));
        let mut install = Install::default();
        install.add(path, "", PRIVATE);
        install.add(format!("{TLS}/{CA}.crt"), self.trust.clone(), PUBLIC);
        // The kubelet writes this one, once it has its certificate.
        host.installed.insert(paths::kubeconfig(KUBELET).into());
        self.commit(install, host, pool, extras)
    }

    fn commit(
        &self,
        mut install: Install,
        host: &mut LocalHost,
        pool: &str,
        mut extras: kubelet::Extras,
    ) -> Result<()> {
        agent::add_units(&mut install);
        if host.own_kubelet {
            // The Node is made with its pool's taints, so no pod can land before them.
            let of_pool = self.taints_of(pool)?;
            extras.taints.retain(|own| of_pool.iter().all(|it| taint_id(it) != taint_id(own)));
            extras.taints.extend(of_pool);
            kubelet::add_files(&mut install, host, self.kubelet_of(pool), extras)?;
        }
        install.commit(host)?;
        Given::all_of(self, host, pool)?.save(&Store::host())?;
        self.save(&Store::host())
    }
}

/// Issues the host's certificates, for its name and addresses. Still valid ones of an earlier run are kept.
fn certificates(private: &Private, host: &LocalHost) -> Result<Tree> {
    let mut policy = private.policy()?;
    policy.subjects.add_host(&host.node.name, &host.node.addresses());
    let mut tls = private.tls.clone();
    if host.installed.iter().any(|path| path.starts_with(TLS)) {
        tls.extend(host::read_tls()?.into_iter().filter(|(path, _)| policy.is_leaf(path)));
    }
    policy.issue(&mut tls, Renew::Due, SystemTime::now())?;
    Ok(tls)
}

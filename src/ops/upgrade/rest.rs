//! What `--kubelets` adds to an upgrade: etcd and CoreDNS by the version table, and the kubelets.

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, Client};
use serde_json::json;

use crate::cluster::published::Published;
use crate::config::{KUBE_SYSTEM, Version, image_numbers, split_image};
use crate::etcd;
use crate::host::prepare::KubeletRelease;
use crate::k8s::pod::main_container;
use crate::ops::change::fleet::{self, Host};
use crate::ops::change::kubelets::{self, KubeletSource};
use crate::ops::change::turns::Turns;
use crate::ops::change::workload::Workload;
use crate::ops::change::{Failed, images};
use crate::revision::Revision;
use crate::util::error::{Hint, describe};
use crate::util::say;

const COREDNS: &str = "coredns";

/// Each image that changes, from and to.
pub struct Rest {
    fleet: Vec<Host>,
    etcd: Option<[String; 2]>,
    coredns: Option<[String; 2]>,
    kubelet: Option<KubeletRelease>,
}

impl Rest {
    pub async fn plan(client: &Client, target: &Version, source: &KubeletSource) -> Result<Self> {
        let fleet = fleet::list(client).await?;
        fleet::check(client, &fleet).await?;
        let current = Published::fetch(client).await?.context("the cluster has no revision");
        let current = current.hint("see `bootkube status`")?.spec.revision;
        let table = target.release();
        let may_go = |[from, to]: &[String; 2]| {
            let refusal = etcd::version::check_step(from, to).err();
            refusal
                .inspect(|it| say::warning(format_args!("etcd is left alone: {}", describe(it))))
                .is_none()
        };
        let deployments = Api::<Deployment>::namespaced(client.clone(), KUBE_SYSTEM);
        let dns = deployments.get_opt(COREDNS).await?.and_then(|it| it.spec?.template.spec);
        let dns = dns.and_then(|pod| {
            main_container(&pod, COREDNS).filter(|it| it.name == COREDNS)?.image.clone()
        });
        let behind = fleet.iter().filter(|it| it.is_behind(target)).filter_map(Host::warning);
        behind.chain(kubelets::left_alone(&fleet, target)).for_each(say::warning);
        Ok(Self {
            etcd: current.etcd_image.as_ref().and_then(|it| newer(it, table.etcd)).filter(may_go),
            coredns: dns.and_then(|it| newer(&it, table.coredns)),
            kubelet: source.release(target, &current, &fleet),
            fleet,
        })
    }

    pub fn has_etcd(&self) -> bool {
        self.etcd.is_some()
    }

    pub fn table(&self) -> String {
        let images = [("etcd", &self.etcd), (COREDNS, &self.coredns)].into_iter();
        let mut rows: Vec<_> = images
            .filter_map(|(name, it)| it.clone().map(|[from, to]| [name.into(), from, to]))
            .collect();
        for to in self.kubelet.iter().map(|it| &it.version) {
            let behind = self.fleet.iter().filter(|it| it.owns_kubelet() && it.is_behind(to));
            rows.extend(behind.filter_map(|it| {
                Some([
                    format!("kubelet of {}", it.name),
                    it.kubelet.as_ref()?.to_string(),
                    to.to_string(),
                ])
            }));
        }
        if rows.is_empty() {
            String::new()
        } else {
            format!("\n{}", say::table(["PROGRAM", "FROM", "TO"], rows))
        }
    }

    /// Changes nothing.
    pub async fn prepare(&self, turns: &Turns<'_>, wanted: &mut images::Wanted) -> Result<()> {
        if let Some([_, image]) = &self.etcd {
            wanted.add_for_control_plane(&self.fleet, image);
        }
        match &self.kubelet {
            Some(release) => kubelets::prepare(turns, release, &self.fleet).await,
            None => Ok(()),
        }
    }

    pub async fn before_the_control_plane(&self, turns: &Turns<'_>) -> Result<()> {
        let Some([_, image]) = &self.etcd else { return Ok(()) };
        let current = turns.current().await?.spec.revision;
        turns.roll("etcd", &Revision { etcd_image: Some(image.clone()), ..current }).await
    }

    pub async fn after_the_add_ons(&self, turns: &Turns<'_>) -> Result<()> {
        if let Some([from, to]) = &self.coredns {
            say::step("upgrading coredns");
            let outcome = set_dns_image(turns, to).await;
            if outcome.as_ref().is_err_and(|error| error.is::<Failed>()) {
                set_dns_image(turns, from).await?;
            }
            outcome.hint("remove that cause, and run the command again")?;
        }
        if self.kubelet.is_none() {
            return Ok(());
        }
        let current = turns.current().await?.spec.revision;
        turns
            .roll("the kubelet", &Revision { kubelet_release: self.kubelet.clone(), ..current })
            .await
    }
}

async fn set_dns_image(turns: &Turns<'_>, image: &str) -> Result<()> {
    let pod = json!({"containers": [{"name": COREDNS, "image": image}]});
    let patch = json!({"spec": {"template": {"spec": pod}}});
    Workload::deployment(COREDNS).roll(turns.client, patch, turns.timeout).await
}

/// `image`, and the same with the table's tag, if that is newer.
fn newer(image: &str, in_table: &str) -> Option<[String; 2]> {
    let to = format!("{}:{}", split_image(image).0, split_image(in_table).1?);
    (image_numbers(image)? < image_numbers(in_table)?).then(|| [image.into(), to])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_keeps_its_registry_and_never_goes_back() {
        let to = |image| newer(image, "etcd:3.6.14-0").map(|[_, to]| to);
        assert_eq!(to("mirror.test:5000/etcd:3.6.5-0").unwrap(), "mirror.test:5000/etcd:3.6.14-0");
        assert_eq!(["etcd:3.6.14-1", "etcd:v3.7.0", "etcd:ours"].map(to), [None, None, None]);
    }
}

//! A release that has left the assets, and what `--prune` does with it.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::HelmRecord;
use crate::assets::Assets;
use crate::assets::charts::helm::HelmClient;
use crate::assets::charts::record::{APPLIED, INSTALLED};
use crate::assets::charts::{self, ReleaseName, alter};
use crate::k8s::manifest::Manifest;
use crate::rollout::live::applied::item;
use crate::rollout::live::{Difference, Origin};
use crate::util::span::Span;
use crate::util::{say, yaml};

pub struct LeftoverRelease {
    pub name: ReleaseName,
    /// bootkube has installed it, and not only upgraded it.
    pub is_ours: bool,
    pub is_network: bool,
    /// The objects that go with it.
    doomed: Vec<Manifest>,
    records: Vec<HelmRecord>,
}

impl LeftoverRelease {
    pub async fn all(client: &Client, assets: &Assets) -> Result<Vec<Self>> {
        let of_helm = ListParams::default().labels("owner=helm");
        let records = Api::<Secret>::all(client.clone()).list_metadata(&of_helm).await?;
        let marked = records.iter().filter(|record| {
            record.annotations().contains_key(APPLIED) || record.labels().contains_key(INSTALLED)
        });
        let mut names: BTreeSet<_> = marked
            .filter_map(|record| {
                Some(ReleaseName {
                    namespace: record.namespace()?,
                    name: record.labels().get("name")?.clone(),
                })
            })
            .collect();
        names.retain(|name| assets.releases.iter().all(|release| release.full_name() != *name));

        let mut all = Vec::new();
        for name in names {
            let records = HelmRecord::all(client, &name).await?;
            // Helm keeps the records of a release that was uninstalled with `--keep-history`.
            let Some(newest) = records.last().filter(|it| it.status() != "uninstalled") else {
                continue;
            };
            let mut doomed = alter::read(newest.manifest(), &name.namespace)?;
            let is_network = charts::is_network(&doomed, assets);
            doomed.retain(|manifest| !manifest.holds_data() && !assets.has(manifest));
            let is_ours = records.iter().any(HelmRecord::shows_our_install);
            all.push(Self { name, is_ours, is_network, doomed, records });
        }
        Ok(all)
    }

    pub fn difference(&self) -> Difference {
        let ReleaseName { namespace, name } = &self.name;
        let doomed = self.doomed.iter().filter(|_| self.is_ours);
        Difference {
            subject: item::release_subject(namespace, name),
            source: "the assets".into(),
            old: doomed.map(|manifest| manifest.subject() + "\n").collect::<String>().into(),
            new: Vec::new(),
            origin: if self.is_ours { Origin::Leftover } else { Origin::Spared },
        }
    }

    pub async fn prune(&self, client: &Client, helm: &HelmClient<'_>, timeout: Span) -> Result<()> {
        if !self.is_ours {
            for record in &self.records {
                record.patch(client, json!({"metadata": {"annotations": {APPLIED: null}}})).await?;
            }
            return Ok(());
        }
        // Helm deletes whatever its newest record lists.
        let doomed = yaml::to_documents(self.doomed.iter().map(|manifest| &manifest.object))?;
        HelmRecord::newest(client, &self.name).await?.set_manifest(client, doomed).await?;
        helm.uninstall(&self.name, &self.doomed, timeout).await?;
        say::step(format_args!("uninstalled release {}", self.name.name));
        Ok(())
    }
}

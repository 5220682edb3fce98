//! What the assets change on hosts, as a list of revisions.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Map, Value};

use crate::assets::{self, Assets, Launch};
use crate::cluster::ClusterKey;
use crate::config::backups::{CREDENTIALS, SCHEDULE};
use crate::config::programs::{HostProgram, Supply};
use crate::config::registries::logins_id;
use crate::fallback::files::{named_in, read_by_pod};
use crate::host::kubelet::HOST_KEYS;
use crate::plan::programs::NextPrograms;
use crate::revision::parts::{self, Part};
use crate::revision::{Private, RevisionData};
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::applied::item;
use crate::rollout::live::{Difference, Origin};
use crate::util::files::Tree;
use crate::util::layout::asset;
use crate::util::text::some_of;
use crate::util::yaml;

pub struct SettingsChange {
    pub current: RevisionData,
    /// The revision that the assets alone make.
    pub given: RevisionData,
    /// If kubelets are upgraded, their new settings go with that, as an old one may reject them.
    pub programs: NextPrograms,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Files,
    /// A stage of its own, as etcd may have to wait, and no undo may cross an etcd upgrade.
    Etcd,
    Kubelets,
    /// The Hosts name the pools that workers have moved to, so the revision need not.
    Moved,
    Prune,
}

impl SettingsChange {
    pub fn subject(&self, stage: Stage) -> &'static str {
        match stage {
            Stage::Files | Stage::Moved | Stage::Prune => "the settings",
            Stage::Etcd => "etcd",
            Stage::Kubelets => self.programs.subject(),
        }
    }

    /// Returns `from` with the changes of `stage`.
    pub fn after(&self, stage: Stage, from: &RevisionData) -> Result<RevisionData> {
        let given = self.given.private()?;
        let wanted = self.given.parts()?;
        let mut to = from.clone();
        let mut private = from.private()?.clone();
        match stage {
            Stage::Files => {
                private.files.extend(given.files.clone());
                private.static_pods.extend(given.static_pods.clone());
                private.leaves = private.leaves.followed_by(&given.leaves);
                to.adopted.retain(|name| name == parts::ETCD || !wanted.contains_key(name));
                to.endpoint.clone_from(&self.given.endpoint);
                to.virtual_address = self.given.virtual_address;
                to.network.clone_from(&self.given.network);
                to.registry.clone_from(&self.given.registry);
                to.registries.clone_from(&self.given.registries);
                private.logins.clone_from(&given.logins);
                // New hosts need the mirror and the checksums before any program is upgraded.
                to.supply =
                    Supply { upgraded_to: to.supply.upgraded_to, ..self.programs.supply.clone() };
                to.moved.clone_from(&self.given.moved);
                to.pools.clone_from(&self.given.pools);
                // A pool's kubelet settings wait with those for all hosts, until `kubelet_stage`.
                for (name, pool) in &mut to.pools {
                    pool.kubelet = from.pools.get(name).and_then(|old| old.kubelet.clone());
                }
            }
            Stage::Etcd => {
                private.etcd.clone_from(&given.etcd);
                to.adopted.remove(parts::ETCD);
            }
            Stage::Kubelets => self.programs.apply_to(&mut to),
            Stage::Moved => to.moved.clear(),
            Stage::Prune => {
                let leftovers = self.leftovers(from)?;
                let stays =
                    |folder: &str, file: &String| !leftovers.contains(&format!("{folder}/{file}"));
                private.files.retain(|file, _| stays(asset::FILES, file));
                private.static_pods.retain(|file, _| stays(asset::STATIC_MANIFESTS, file));
            }
        }
        let kubelet_stage =
            if self.programs.kubelet.is_some() { Stage::Kubelets } else { Stage::Files };
        if stage == kubelet_stage && from.public().parts()? != self.given.public().parts()? {
            to.kubelet = self.given.kubelet.clone();
        }
        for (name, pool) in to.pools.iter_mut().filter(|_| stage == kubelet_stage) {
            pool.kubelet = self.given.pools.get(name).and_then(|given| given.kubelet.clone());
        }
        if &private == from.private()? { Ok(to) } else { to.with(private) }
    }

    /// A first schedule does not count, as it may be the default, which nobody has asked for.
    pub fn changes_backups(&self) -> Result<bool> {
        let old = &self.current.private()?.files;
        let new = &self.given.private()?.files;
        let differs =
            |file: &str| new.get(file).is_some_and(|content| old.get(file) != Some(content));
        Ok(old.contains_key(SCHEDULE) && differs(SCHEDULE) || differs(CREDENTIALS))
    }

    pub fn new_etcd_image(&self) -> Option<&String> {
        self.given.etcd_image.as_ref().filter(|_| self.given.etcd_image != self.current.etcd_image)
    }

    pub fn differences(&self, fleet: &[FleetHost], key: &ClusterKey) -> Result<Vec<Difference>> {
        let old = self.current.parts()?;
        let new = self.given.parts()?;
        let difference = |subject: String, source: &str, old: Vec<u8>, new: Vec<u8>, origin| {
            (old != new).then(|| Difference { subject, source: source.into(), old, new, origin })
        };
        let of_part = |name: &String, origin| {
            let [old, new] = [&old, &new].map(|parts| parts.get(name).cloned().unwrap_or_default());
            Difference { subject: item::part_subject(name), source: name.clone(), old, new, origin }
        };
        let mut all: Vec<_> = self
            .changed()?
            .iter()
            .map(|name| match self.current.adopted.contains(name) {
                true => of_part(name, Origin::Edit("on a host, as far as is known".into())),
                false => of_part(name, Origin::Assets),
            })
            .collect();
        all.extend(
            self.leftovers(&self.current)?.iter().map(|name| of_part(name, Origin::Leftover)),
        );

        let next = self.after(Stage::Files, &self.current)?;
        let [before, after] = [&self.current, &next].map(RevisionData::summary);
        all.extend(difference(
            item::CERTIFICATES.into(),
            asset::SETTINGS,
            before?.into(),
            after?.into(),
            Origin::Assets,
        ));
        let (before, after) = (item::of_lists(&self.current)?, item::of_lists(&self.given)?);
        let listed = before.iter().chain(&after).map(|(subject, (source, _))| (subject, *source));
        for (subject, source) in listed.collect::<BTreeSet<_>>() {
            let [old, new] = [&before, &after].map(|all| {
                all.get(subject).map(|(_, text)| text.clone().into()).unwrap_or_default()
            });
            all.extend(difference(subject.clone(), source, old, new, Origin::Assets));
        }
        for (subject, of_kubelet) in [("the kubelets", true), ("the runtimes", false)] {
            let rows = self
                .programs
                .rows(fleet)
                .filter(|(.., to)| (to.program == HostProgram::Kubelet) == of_kubelet);
            let (old, new): (String, String) = rows
                .map(|(host, from, to)| match of_kubelet {
                    true => (
                        format!("{}: {from}\n", host.name),
                        format!("{}: v{}\n", host.name, to.version),
                    ),
                    false => [from, to.version]
                        .map(|version| format!("{}: {} {version}\n", host.name, to.program))
                        .into(),
                })
                .unzip();
            all.extend(difference(
                subject.into(),
                asset::SETTINGS,
                old.into(),
                new.into(),
                Origin::Assets,
            ));
        }

        for host in fleet.iter().filter(|host| host.can_change()) {
            let Some(edits) = host.edits() else { continue };
            let mut contents = edits.contents(key);
            let old = self.current.parts_of(host.pool_in(&self.current))?;
            let new = self.given.parts_of(host.pool_in(&self.given))?;
            for name in &edits.names {
                let found = contents
                    .remove(name)
                    .map_or_else(|| "(too large to show)\n".into(), |bytes| bytes.0);
                let wanted = new.get(name).or(old.get(name)).cloned().unwrap_or_default();
                let [found, wanted] = [found, wanted].map(|bytes| without_host_keys(name, bytes));
                // An edit that the assets now contain too is no longer a difference.
                if found != wanted || old.get(name) == new.get(name) {
                    let subject = format!("{name} on {}", host.name);
                    let origin = match host.on_control_plane {
                        true => Origin::Edit("on that host".into()),
                        false => Origin::WorkerEdit(host.name.clone()),
                    };
                    all.push(Difference {
                        subject,
                        source: name.clone(),
                        old: found,
                        new: wanted,
                        origin,
                    });
                }
            }
        }
        Ok(all)
    }

    pub fn restarts(&self, assets: &Assets, fleet: &[FleetHost]) -> Result<Vec<String>> {
        let mut names = self.changed()?;
        names.extend(
            fleet.iter().filter_map(FleetHost::edits).flat_map(|edits| edits.names.clone()),
        );
        let components: Vec<_> = assets.manifests.iter().filter_map(Launch::of).collect();
        let mut restarts = Vec::new();
        for (.., release) in self.programs.rows(fleet) {
            restarts.push("the kubelet".to_owned());
            restarts
                .extend((release.program == HostProgram::Containerd).then(|| "containerd".into()));
        }
        let logins = |revision: &RevisionData| logins_id(&revision.registries);
        let is_first = self.current.registries.is_empty() && !self.given.registries.is_empty();
        restarts.extend(
            (is_first || logins(&self.current) != logins(&self.given)).then(|| "containerd".into()),
        );
        if !names.iter().any(|name| Part::of(name).is_of_kubelet()) {
            let differs = |host: &&FleetHost| {
                let [old, new] =
                    [&self.current, &self.given].map(|it| it.pool(host.pool_in(it)).kubelet);
                old != new
            };
            let hosts = some_of(fleet.iter().filter(differs).map(|host| &host.name));
            restarts.extend(hosts.map(|hosts| format!("the kubelet of {hosts}")));
        }
        for name in &names {
            match Part::of(name) {
                Part::Etcd => restarts.push("etcd".into()),
                Part::KubeletConfig | Part::KubeletUnit => restarts.push("the kubelet".into()),
                Part::StaticPod(file) => restarts.push(format!("the static pod of {file}")),
                Part::File(file) => {
                    for component in &components {
                        let containers = serde_json::to_string(&component.pod.containers)?;
                        if named_in(&assets.files, containers).contains(file) {
                            restarts.push(component.program.into());
                        }
                    }
                    for manifest in &assets.static_pods {
                        if read_by_pod(&assets.files, &manifest.typed("/spec")?).contains(file) {
                            restarts.push(match assets::is_etcd(manifest) {
                                true => "etcd".into(),
                                false => format!("the static pod {}", manifest.name()),
                            });
                        }
                    }
                }
            }
        }
        Ok(restarts)
    }

    /// This size is limited, as a host keeps both sides of a change in one record.
    pub fn bytes_of_changed_files(&self) -> Result<usize> {
        let size = |private: &Private, name: &str| {
            let file = name.strip_prefix(asset::FILES).and_then(|rest| rest.strip_prefix('/'));
            file.and_then(|file| private.files.get(file)).map_or(0, Vec::len)
        };
        let old = self.current.private()?;
        let new = self.given.private()?;
        let names = self.changed()?.into_iter().chain(self.leftovers(&self.current)?);
        Ok(names.map(|name| size(old, &name).max(size(new, &name))).sum())
    }

    fn changed(&self) -> Result<BTreeSet<String>> {
        let old = self.current.parts()?;
        let mut parts = self.given.parts()?;
        parts.retain(|name, content| old.get(name) != Some(&*content));
        Ok(parts.into_keys().collect())
    }

    /// The parts that the assets no longer have. An adopted part is the operator's, and so never a leftover.
    fn leftovers(&self, of: &RevisionData) -> Result<BTreeSet<String>> {
        let given: Tree = self.given.parts()?;
        let names = of.parts()?.into_keys();
        Ok(names.filter(|name| !given.contains_key(name) && !of.adopted.contains(name)).collect())
    }
}

fn without_host_keys(name: &str, content: Vec<u8>) -> Vec<u8> {
    let strip = || {
        let mut config: Map<String, Value> = yaml::parse(&content).ok()?;
        config.retain(|key, _| !HOST_KEYS.contains(&key.as_str()));
        yaml::to_string(&config).ok().map(Vec::from)
    };
    if name == asset::KUBELET_CONFIG { strip().unwrap_or(content) } else { content }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::key::tests::any_key;
    use crate::etcd;
    use crate::host::prepare::KubeletRelease;
    use crate::revision::tests::sample;
    use crate::util::text::join;

    fn changed(kubelet: Option<KubeletRelease>) -> SettingsChange {
        let mut given = sample();
        let mut private = sample().private.unwrap();
        private.files.remove("authentication.yaml");
        private.files.insert("new".into(), "new".into());
        etcd::pod::set_image(private.etcd.as_mut().unwrap(), "etcd:3.6.99");
        given.kubelet.config += "maxPods: 7\n";
        SettingsChange {
            current: sample(),
            given: given.with(private).unwrap(),
            programs: NextPrograms { kubelet, ..Default::default() },
        }
    }

    /// The parts that each stage changes.
    fn stages(settings: &SettingsChange) -> [String; 4] {
        let mut from = settings.current.clone();
        [Stage::Files, Stage::Etcd, Stage::Kubelets, Stage::Prune].map(|stage| {
            let to = settings.after(stage, &from).unwrap();
            assert_eq!(settings.after(stage, &to).unwrap(), to, "a second time it does nothing");
            let old = std::mem::replace(&mut from, to).parts().unwrap();
            let new = from.parts().unwrap();
            join(
                old.keys()
                    .chain(new.keys())
                    .filter(|it| old.get(*it) != new.get(*it))
                    .collect::<BTreeSet<_>>(),
                " ",
            )
        })
    }

    #[test]
    fn files_come_first_and_go_last_and_a_kubelets_settings_go_with_its_upgrade() {
        let etcd = parts::ETCD;
        let gone = "files/authentication.yaml";
        assert_eq!(stages(&changed(None)), ["files/new kubelet/config.yaml", etcd, "", gone]);
        let release =
            KubeletRelease { version: "1.34.3".parse().unwrap(), mirror: None, sha256: None };
        assert_eq!(
            stages(&changed(Some(release))),
            ["files/new", etcd, "kubelet/config.yaml", gone]
        );
    }

    #[test]
    fn what_a_revision_took_from_a_host_is_an_edit_and_never_a_leftover() {
        let mut settings = changed(None);
        settings.current.adopted =
            [parts::ETCD, "files/authentication.yaml"].map(String::from).into();
        let all = settings.differences(&[], &any_key()).unwrap();
        let seen: Vec<_> = all.iter().map(|it| (&*it.source, it.is_edit())).collect();
        assert_eq!(
            seen,
            [("files/new", false), ("kubelet/config.yaml", false), (parts::ETCD, true)]
        );
    }
}

//! Refuses the changes that are not safe in a running cluster.

use std::collections::BTreeSet;

use anyhow::Result;

use super::settings::SettingsChange;
use crate::assets::{Assets, Launch};
use crate::config::flags::{self, ETCD, Rule};
use crate::config::{Component, KUBE_SYSTEM, Version};
use crate::etcd;
use crate::pki::rotation;
use crate::plan::upgrade;
use crate::revision::RevisionData;
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::{Leftover, Object};
use crate::util::error::{Problems, problem, refuse};
use crate::util::text::join;

const CURE: &str = "put it back in the assets; only a new cluster can have another value";
const CHANGED_MEGABYTES: usize = 8;
const NETWORKS: [&str; 2] = ["bridge", "flannel"];

pub fn of_settings(settings: &SettingsChange) -> Result<()> {
    let SettingsChange { current, given, .. } = settings;
    let mut problems = Problems::default();
    type Value = fn(&RevisionData) -> String;
    let ranges = |revision: &RevisionData| join(&revision.network.ranges, ",");
    let domain = |revision: &RevisionData| revision.kubelet.parsed.cluster_domain.clone();
    let port = |revision: &RevisionData| revision.control_plane.port.to_string();
    let data = |revision: &RevisionData| {
        let pod = revision.private.as_ref().and_then(|private| private.etcd.as_ref());
        pod.map_or("an external etcd".into(), |pod| etcd::pod::data_dir(pod).display().to_string())
    };
    let fixed: [(_, Value, _); 4] = [
        ("the service and pod ranges", ranges, "Services and pods keep their addresses"),
        ("the cluster domain", domain, "pods and their tokens name it"),
        ("the API's port", port, "every kubeconfig and each host's door name it"),
        ("etcd's data folder", data, "the cluster's data is there"),
    ];
    for (what, value, why) in fixed {
        problems.check(check_same(what, &value(current), &value(given), why));
    }
    problems.check(keys(current, given));
    for (from, to) in current.etcd_image.iter().zip(&given.etcd_image) {
        problems.check(etcd::version::check_step(from, to));
    }
    let launches = |revision: &RevisionData| {
        let pod = revision.private.as_ref().and_then(|private| private.etcd.clone()?.spec);
        let etcd = pod.and_then(|pod| Launch::new(ETCD, "", pod));
        [Some(Launch::of_kubelet(&revision.kubelet.unit)), etcd]
    };
    for pair in launches(current).into_iter().zip(launches(given)) {
        if let (Some(old), Some(new)) = pair {
            fixed_flags(&old, &new, &mut problems);
        }
    }
    if settings.bytes_of_changed_files()? > CHANGED_MEGABYTES << 20 {
        problems.0.push(problem!("the files that change in files/ are over {CHANGED_MEGABYTES} MiB in all"; "apply them a few at a time"));
    }
    problems.finish()
}

pub fn of_objects(
    assets: &Assets,
    objects: &[Object],
    leftovers: &[Leftover],
    fleet: &[FleetHost],
) -> Result<()> {
    let mut problems = Problems::default();
    for object in objects {
        let old = object.as_live().and_then(|live| Launch::of(&live));
        let Some((old, new)) = old.zip(Launch::of(&object.given)) else { continue };
        // Reverting a hand edit may change a fixed flag.
        if !object.is_as_applied {
            fixed_flags(&old, &new, &mut problems);
        }
        if object.given.is("DaemonSet", KUBE_SYSTEM, Component::ApiServer.name())
            && let Some(running) = old.container.image.as_deref().and_then(Version::of_image)
        {
            problems.check(check_version(&running, &assets.facts.version, fleet));
        }
    }
    let is_network = |object: &&Object| {
        object.given.kind() == "DaemonSet" && NETWORKS.contains(&object.given.name())
    };
    if let Some(network) = leftovers.iter().map(|leftover| &leftover.object).find(is_network) {
        problems.0.push(problem!(
            "the pod network cannot change from {}: the pods that run would be cut off", network.given.name();
            "put it back in the assets, or delete its DaemonSet yourself"
        ));
    }
    problems.finish()
}

pub fn check_version(running: &Version, wanted: &Version, fleet: &[FleetHost]) -> Result<()> {
    if wanted.is_behind(running) {
        refuse!("the cluster runs {running}, and {wanted} in the assets would be a downgrade"; "render again with --kubernetes-version {running}");
    }
    if wanted == running { Ok(()) } else { upgrade::check_skew(running, wanted, fleet) }
}

fn fixed_flags(old: &Launch, new: &Launch, problems: &mut Problems) {
    for (pattern, rule) in flags::rules(old.program) {
        let Rule::Fixed(why) = rule else { continue };
        for flag in
            old.given(pattern).into_iter().chain(new.given(pattern)).collect::<BTreeSet<_>>()
        {
            let [from, to] = [old, new].map(|launch| launch.value(&flag).unwrap_or("its default"));
            problems.check(check_same(&format!("{flag} of {}", old.program), from, to, why));
        }
    }
}

fn check_same(what: &str, from: &str, to: &str, why: &str) -> Result<()> {
    if from != to {
        refuse!("{what} cannot change from {from} to {to}: {why}"; "{CURE}");
    }
    Ok(())
}

fn keys(current: &RevisionData, given: &RevisionData) -> Result<()> {
    let others = rotation::differences(&current.private()?.tls, &given.private()?.tls);
    let others: Vec<_> = others.iter().map(|file| format!("tls/{file}")).collect();
    if !others.is_empty() {
        refuse!(
            "the assets have other keys than the cluster, which would lock its clients or its Secrets out: {}", join(others, ", ");
            "finish a `bootkube rotate` that was cut short, or put the cluster's back: a control-plane host has them in /etc/kubernetes/tls"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::pod::Flags;
    use crate::revision::Private;
    use crate::revision::tests::sample;
    use crate::util::layout::ENCRYPTION;

    fn refusal(change: impl FnOnce(&mut RevisionData, &mut Private)) -> String {
        let mut given = sample();
        let mut private = sample().private.unwrap();
        change(&mut given, &mut private);
        let settings = SettingsChange {
            current: sample(),
            given: given.with(private).unwrap(),
            programs: Default::default(),
        };
        of_settings(&settings).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn what_cannot_change_is_refused_with_its_reason() {
        let etcd_flag = |flag: &'static str| {
            refusal(move |_, it| {
                it.etcd.as_mut().unwrap().spec.as_mut().unwrap().containers[0]
                    .set_flag(flag, "/var/lib/etcd/2")
            })
        };
        for (said, words) in [
            (
                refusal(|it, _| it.network.ranges.truncate(1)),
                "ranges cannot change from 10.3.0.0/24,10.2.0.0/16",
            ),
            (
                refusal(|it, _| it.kubelet.parsed.cluster_domain = "b".into()),
                "domain cannot change",
            ),
            (refusal(|it, _| it.control_plane.port = 443), "port cannot change from 6443 to 443"),
            (refusal(|it, _| it.kubelet.unit += " --root-dir=/k"), "--root-dir of kubelet"),
            (refusal(|_, it| it.etcd = None), "to an external etcd"),
            (
                refusal(|_, it| drop(it.tls.insert(ENCRYPTION.into(), "x".into()))),
                "tls/encryption.yaml",
            ),
            (
                refusal(|_, it| etcd::pod::set_image(it.etcd.as_mut().unwrap(), "etcd:3.5.0")),
                "cannot go back",
            ),
            (refusal(|_, it| drop(it.files.insert("f".into(), vec![0; 9 << 20]))), "over 8 MiB"),
            (etcd_flag("--data-dir"), "data folder cannot change"),
            (etcd_flag("--wal-dir"), "would lose its log"),
        ] {
            assert!(said.contains(words), "{said}");
        }
    }

    #[test]
    fn keys_that_were_saved_with_other_line_ends_are_the_same_keys() {
        let crlf = |bytes: &mut Vec<u8>| {
            *bytes = String::from_utf8_lossy(bytes).replace('\n', "\r\n").into()
        };
        assert_eq!(refusal(|_, it| it.tls.values_mut().for_each(crlf)), "");
    }

    #[test]
    fn even_an_earlier_patch_is_a_downgrade() {
        let to = |wanted: &str| {
            check_version(&"1.33.4".parse().unwrap(), &wanted.parse().unwrap(), &[]).is_ok()
        };
        assert_eq!(["1.33.3", "1.33.4", "1.34.0", "1.35.0"].map(to), [false, true, true, false]);
    }
}

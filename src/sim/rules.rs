//! What must hold after every effect, and at the end.

use serde_json::Value;

use super::host::SimHost;
use super::operator::{BAD, WORKLOADS};
use super::world::World;
use crate::pki::rotation::{PHASES, Phase, Subject};
use crate::revision::{Keys, parts};
use crate::rollout::fleet::FleetHost;

/// Counts the phases of all rotations so far.
pub fn level(keys: &Keys) -> usize {
    keys.rotations as usize * PHASES.len() + keys.phase().unwrap_or(Phase::End) as usize
}

pub fn etcd_minor(pod: &[u8]) -> u32 {
    let text = String::from_utf8_lossy(pod);
    text.split_once("etcd:3.").and_then(|(_, rest)| rest.split('.').next()?.parse().ok()).unwrap()
}

pub fn has_bad_flag(workload: &Value) -> bool {
    workload["spec"]["template"]["spec"]["containers"][0]["args"][0] == BAD
}

/// Checked after each change that a command makes to the cluster.
pub fn after_change(world: &mut World, holder: &str, what: &str) {
    // `recover` takes no lock.
    let holds_lock =
        holder.is_empty() || world.etcd.lease.as_ref().is_some_and(|lease| lease.holder == holder);
    world.require(holds_lock, || {
        format!("only the lock's holder begins a step, but another made {what}")
    });
    let [api, others @ ..] = WORKLOADS.map(|name| world.version_of(name));
    let is_in_skew = others
        .iter()
        .chain(world.hosts.iter().map(|host| &host.kubelet))
        .all(|client| client.minor <= api.minor);
    world.require(is_in_skew, || "no step without an undo is crossed backwards, but the API server is older than a client".into());
}

pub fn after_new_kubelet(world: &mut World, at: usize) {
    let is_in_skew = world.hosts[at].kubelet.minor <= world.version_of(WORKLOADS[0]).minor;
    world.require(is_in_skew, || "a kubelet is newer than the API server".into());
}

/// A member's pod has just been written.
pub fn before_etcd_restarts(world: &mut World, at: usize) {
    let host = &world.hosts[at];
    let name = host.name.clone();
    let can_read_its_data = etcd_minor(&host.files[parts::ETCD]) >= host.etcd_data;
    // A member that is going back has failed, which is a fault.
    let attempt = host.records.get("attempts/etcd");
    let is_going_back = attempt.is_some_and(|attempt| !attempt["failure"].is_null());
    let keeps_quorum =
        world.has_one_member() || !world.has_quorum() || world.has_quorum_without(Some(at));
    world.require(can_read_its_data, || format!("no step without an undo is crossed backwards, but {name} runs an older etcd than its data"));
    world.require(keeps_quorum || is_going_back, || {
        format!("etcd keeps its quorum, but {name} stopped its member")
    });
}

pub fn before_reboot_order(world: &mut World, host: &FleetHost) {
    let is_on_its_way = |other: &SimHost| {
        let is_ordered =
            world.etcd.records[&other.name].0.reboot.as_ref() == Some(&other.status.boot);
        other.on_control_plane && other.name != host.name && (is_ordered || other.is_rebooting)
    };
    let goes_alone = !host.on_control_plane || !world.hosts.iter().any(is_on_its_way);
    world.require(goes_alone, || {
        "etcd keeps its quorum, but two of its hosts are to reboot at once".into()
    });
}

pub fn before_reboot(world: &mut World, at: usize) {
    let name = world.hosts[at].name.clone();
    let is_drained = world.hosts.len() == 1 || world.etcd.cordoned.contains(&name);
    world.require(is_drained, || format!("a host is drained before it reboots, but not {name}"));
    let is_first = world.rebooted.insert(name.clone());
    world.require(is_first, || format!("no host reboots twice, but {name} does"));
}

/// A host is about to replace its backup from before an upgrade of etcd.
pub fn before_backup(world: &mut World, at: usize) {
    let host = &world.hosts[at];
    let is_whole = host.etcd_data == etcd_minor(&host.files[parts::ETCD]);
    world.require(is_whole, || "the backup from before an upgrade of etcd holds newer data".into());
}

/// A host has kept a revision, and so its keys.
pub fn after_kept(world: &mut World, at: usize) {
    let keys = world.hosts[at].revision.keys.clone();
    let Some(rotation) = keys.underway.as_ref().filter(|_| world.hosts[at].on_control_plane) else {
        return;
    };
    let is_safe = rotation.phase < Phase::Use || level(&world.kept_keys) + 1 >= level(&keys);
    world.require(is_safe, || {
        "no key is dropped while something needs it, but the assets lack one that is in use".into()
    });
    let locks_out = rotation.phase == Phase::Revoke && rotation.subjects.contains(&Subject::Ca);
    let lost = world.hosts.iter().find(|host| match host.on_control_plane {
        true => rotation.phase > Phase::Trust && level(&host.revision.keys) + 1 < level(&keys),
        false => {
            locks_out
                && !rotation.left_out.contains(&host.name)
                && level(&host.revision.keys) + 1 < level(&keys)
        }
    });
    let lost = lost.map(|host| host.name.clone());
    world.require(lost.is_none(), || {
        format!("no key is dropped while something needs it, but {lost:?} is locked out")
    });
}

/// Checked once the faults have ended, and the last command has been run again.
pub fn at_the_end(world: &mut World) {
    let (etcd, revision) = (&world.etcd, &world.etcd.published.spec.revision);
    let astray =
        world.hosts.iter().find(|host| !host.is_hostile && !host.as_listed(etcd).runs(revision));
    let astray = astray.map(|host| host.name.clone());
    let left_over = [
        ("an unfinished rollout", etcd.journal.unfinished.is_some()),
        ("the lock", etcd.lease.is_some()),
        ("an order", etcd.records.values().any(|(orders, _)| orders.has_any())),
        ("a cordon", !etcd.cordoned.is_empty()),
        ("a chunk", etcd.blobs.iter().any(|blob| *blob != etcd.published.spec.sealed)),
    ];
    let is_readable = etcd.blobs.contains(&etcd.published.spec.sealed);
    world.require(astray.is_none(), || {
        format!("every host that is up runs one revision, but not {astray:?}")
    });
    world.require(is_readable, || "the cluster's revision has lost its chunks".into());
    for (what, is_there) in left_over {
        world.require(!is_there, || {
            format!("nothing is left over in the cluster, but there is {what}")
        });
    }
}

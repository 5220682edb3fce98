//! etcd's space quota, and when a defragmentation is worth the pause.

use k8s_openapi::api::core::v1::Pod;

use crate::config::flags::ETCD;
use crate::k8s::pod::{Flags, main_container, main_container_mut};

pub const CURE: &str = "delete objects, and etcd frees their room by itself; or raise --quota-backend-bytes in its static pod on each control-plane host, one at a time";
const FLAG: &str = "--quota-backend-bytes";
const DEFAULT_QUOTA: u64 = 2 << 30;
const MUCH_WASTE: u64 = 100 << 20;

/// The sizes of one member's database, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub size: u64,
    /// What would remain after a defragmentation.
    pub used: u64,
    pub quota: u64,
}

/// What a defragmentation would hold up.
#[derive(Clone, Copy, PartialEq)]
pub enum Stake {
    /// etcd is full, and refuses writes anyway.
    Nothing,
    /// The other members keep a quorum.
    OneHost,
    AllHosts,
}

impl Space {
    /// Whether the database has room for more than a few writes.
    pub fn has_room(self) -> bool {
        self.size < self.quota / 10 * 9
    }

    pub fn is_near_quota(self) -> bool {
        self.size >= self.quota / 10 * 7
    }

    pub fn is_worth_defragmenting(self, stake: Stake) -> bool {
        let waste = self.size.saturating_sub(self.used);
        let is_pressing = self.is_near_quota() && waste >= self.quota / 10;
        match stake {
            Stake::Nothing => !self.has_room() && Self { size: self.used, ..self }.has_room(),
            Stake::OneHost => is_pressing || waste >= MUCH_WASTE.max(self.size / 100 * 45),
            Stake::AllHosts => is_pressing,
        }
    }
}

pub fn of(pod: &Pod) -> u64 {
    let main = pod.spec.as_ref().and_then(|spec| main_container(spec, ETCD));
    let given = main.and_then(|main| main.flag(FLAG)?.parse().ok());
    given.filter(|&quota| quota > 0).unwrap_or(DEFAULT_QUOTA)
}

/// The disk space that must be free: room for a second database, and for etcd's log to grow.
pub fn spare_disk(database: u64) -> u64 {
    database + (256 << 20)
}

/// Raises the quota if there is no room, and returns the new one.
pub fn make_room(pod: &mut Pod, size: u64) -> Option<u64> {
    if (Space { size, used: size, quota: of(pod) }).has_room() {
        return None;
    }
    let raised = 2 * size;
    main_container_mut(pod.spec.as_mut()?, ETCD)?.set_flag(FLAG, raised);
    Some(raised)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_quota_is_raised_only_for_a_database_that_is_near_it() {
        let etcd = json!({"name": "etcd", "command": ["etcd", "--quota-backend-bytes=1000"]});
        let mut pod = from_value(json!({"spec": {"containers": [etcd]}})).unwrap();
        assert_eq!([899, 900, 900].map(|size| make_room(&mut pod, size)), [None, Some(1800), None]);
        assert_eq!(of(&Pod::default()), DEFAULT_QUOTA);
    }

    #[test]
    fn the_more_a_defragmentation_holds_up_the_more_it_must_be_needed() {
        #[rustfmt::skip]
        let table = [
            // MiB of a quota of 2,000, and whether it is done with one host, all hosts or nothing at stake.
            (90,   10,   [false, false, false]),
            (400,  230,  [false, false, false]),
            (400,  210,  [true,  false, false]),
            (1500, 1400, [false, false, false]),
            (1500, 1200, [true,  true,  false]),
            (1950, 1790, [false, false, true]),
            (2010, 1900, [false, false, false]),
            (2010, 10,   [true,  true,  true]),
        ];
        for (size, used, expected) in table {
            let space = Space { size: size << 20, used: used << 20, quota: 2000 << 20 };
            let stakes = [Stake::OneHost, Stake::AllHosts, Stake::Nothing];
            assert_eq!(
                stakes.map(|it| space.is_worth_defragmenting(it)),
                expected,
                "{size} {used}"
            );
        }
    }
}

//! How large etcd lets its database grow.

use k8s_openapi::api::core::v1::Pod;

use crate::config::flags::ETCD;
use crate::k8s::pod::{Flags, main_container, main_container_mut};

pub const CURE: &str =
    "raise --quota-backend-bytes in etcd's static pod on each control-plane host, one at a time";
const FLAG: &str = "--quota-backend-bytes";
const DEFAULT: u64 = 2 << 30;

/// Whether a database of that size would take more than a few writes.
pub fn has_room(pod: &Pod, bytes: u64) -> bool {
    let main = pod.spec.as_ref().and_then(|spec| main_container(spec, ETCD));
    let given = main.and_then(|main| main.flag(FLAG)?.parse().ok()).filter(|&quota| quota > 0);
    bytes < given.unwrap_or(DEFAULT) / 10 * 9
}

/// Raises the quota if there is no room, and returns the new one.
pub fn make_room(pod: &mut Pod, bytes: u64) -> Option<u64> {
    let raised = (!has_room(pod, bytes)).then_some(2 * bytes)?;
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
        assert!(has_room(&Pod::default(), 1 << 30) && !has_room(&Pod::default(), DEFAULT));
    }
}

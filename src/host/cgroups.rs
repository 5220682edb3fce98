//! Keeps pods alive through a restart of containerd, on cgroup v1.
//!
//! There systemd moves the first container of a slice out of its `devices` cgroup. runc then finds no
//! process of it, and containerd, as it starts, kills it as a leak.

use std::fs;
use std::path::Path;

/// systemd leaves this hierarchy alone. With cgroup v2 it is not there.
const FREEZER: &str = "/sys/fs/cgroup/freezer";
const DEVICES: &str = "/sys/fs/cgroup/devices";

/// Puts each container's processes back in its `devices` cgroup. One that ends meanwhile is no error.
pub fn gather_strays() {
    let scopes = glob::glob(&format!("{FREEZER}/kubepods.slice/**/cri-containerd-*.scope"));
    for scope in scopes.into_iter().flatten().flatten() {
        let home = Path::new(DEVICES).join(scope.strip_prefix(FREEZER).unwrap_or(&scope));
        for process in fs::read_to_string(scope.join("cgroup.procs")).unwrap_or_default().lines() {
            let _ = fs::create_dir_all(&home)
                .and_then(|()| fs::write(home.join("cgroup.procs"), process));
        }
    }
}

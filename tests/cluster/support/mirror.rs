//! The programs on the lab's mirror. They are not the official builds, so their checksums must be given.

use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{lab_dir, run};

pub const MIRROR: &str = "http://198.18.0.1:8000";

/// The config's `programs`, with the runtime of Debian's stable suite.
pub static PROGRAMS: LazyLock<Value> = LazyLock::new(|| {
    let release = |repository: &str| {
        let version = in_mirror(&format!("ls {repository}/releases/download | head -n1"));
        let sha256 = checksum_of(&format!("{repository}/releases/download/{version}/*"));
        json!({"version": version, "sha256": sha256})
    };
    json!({
        "kubelet": {"sha256": in_mirror("awk 1 release/*/bin/linux/*/kubelet.sha256 | paste -sd,")},
        "containerd": release("containerd/containerd"),
        "runc": release("opencontainers/runc"),
        "cni-plugins": release("containernetworking/plugins"),
    })
});

/// The flags that give a new host these programs.
pub static FROM_MIRROR: LazyLock<String> =
    LazyLock::new(|| format!("--mirror {MIRROR} {} {}", *KUBELETS, *RUNTIME));

/// The flag that accepts each of the lab's kubelets.
pub static KUBELETS: LazyLock<String> = LazyLock::new(|| flags("kubelet", "kubelet"));

pub static RUNTIME: LazyLock<String> = LazyLock::new(|| {
    [flags("containerd", "containerd"), flags("runc", "runc"), flags("cni-plugins", "cni")]
        .join(" ")
});

/// [`FROM_MIRROR`], with another containerd.
pub fn with_containerd(version: &str) -> String {
    let sha256 = checksum_of(&format!("containerd/*/*/*/v{version}/*"));
    let other = format!("--containerd-version {version} --containerd-sha256 {sha256}");
    FROM_MIRROR.replace(&flags("containerd", "containerd"), &other)
}

/// The checksum of the first file of the mirror that matches.
pub fn checksum_of(pattern: &str) -> String {
    in_mirror(&format!("sha256sum $(ls {pattern} | head -n1) | cut -c-64"))
}

fn flags(program: &str, name: &str) -> String {
    let settings = PROGRAMS[program].as_object().unwrap().iter();
    Vec::from_iter(
        settings.map(|(key, value)| format!("--{name}-{key} {}", value.as_str().unwrap())),
    )
    .join(" ")
}

fn in_mirror(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]).current_dir(format!("{}/cache/mirror", lab_dir())))
        .ok()
}

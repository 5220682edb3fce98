//! What `apply` and `upgrade` share. Each step looks at what is there, so either can be killed and run again.

pub mod backup;
mod drain;
pub mod fleet;
pub mod images;
pub mod kubelets;
pub mod turns;
pub mod workload;

use anyhow::Result;

use crate::config::Version;
use crate::util::error::refuse;

/// A step has failed, and waiting will not help. Any other error only pauses a change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failed(pub String);

pub fn check_skew(current: &Version, target: &Version, fleet: &[fleet::Host]) -> Result<()> {
    if target.minor > current.minor.saturating_add(1) {
        refuse!("going from {current} to {target} would skip a minor version"; "upgrade to a v1.{} release first", current.minor + 1);
    }
    if target.minor < current.minor {
        refuse!(
            "Kubernetes cannot go back from {current} to {target}";
            "to return to 1.{}, run `bootkube recover` with a backup from before the upgrade", target.minor
        );
    }
    for host in fleet {
        if let Some(version) = host.kubelet.as_ref().filter(|it| !it.may_serve_under(target)) {
            refuse!("the kubelet of {} is {version}, which may not run under {target}", host.name; "upgrade that kubelet first");
        }
    }
    Ok(())
}

/// Asked by a worker, which can say anything.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_minor_forward_or_any_patch_is_allowed_if_every_kubelet_may_serve() {
        let allows = |target: &str, kubelet: &str| {
            let host = fleet::Host { kubelet: kubelet.parse().ok(), ..fleet::Host::default() };
            check_skew(&"1.33.4".parse().unwrap(), &target.parse().unwrap(), &[host]).is_ok()
        };
        assert!(["1.33.1", "1.33.9", "1.34.0"].iter().all(|it| allows(it, "1.31.0")));
        assert!(!allows("1.35.0", "1.33.4") && !allows("1.32.9", "1.32.0"));
        assert!(!allows("1.34.0", "1.30.9"));
    }
}

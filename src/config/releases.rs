//! What differs between the minor versions of Kubernetes. To support one more, add a row.

use std::time::SystemTime;

use super::Version;
use crate::util::text;

pub struct KubernetesRelease {
    pub minor: u16,
    pub end_of_life: &'static str,
    pub etcd: &'static str,
    pub coredns: &'static str,
    /// The oldest containerd branch that lists this release as supported. The kubelet accepts any from 1.6.
    pub containerd: [u16; 2],
    /// Whether the kubelet refuses cgroup v1, unless its configuration has `failCgroupV1: false`.
    pub refuses_cgroup_v1: bool,
    /// Whether the kubelet keeps a private image from pods that lack the credentials that pulled it.
    pub guards_pulled_images: bool,
    /// The patch release that the cluster tests boot.
    pub booted: Option<&'static str>,
}

/// kubeadm's own pins lack fixes for stale reads and security, so every row has the newest patches.
const ETCD: &str = "etcd:3.6.14-0";
const COREDNS: &str = "coredns/coredns:v1.14.7";
const PAUSE: &str = "pause:3.10.1";
pub const REGISTRY: &str = "registry.k8s.io";

#[rustfmt::skip]
pub const RELEASES: [KubernetesRelease; 6] = {
    const fn row(minor: u16, end_of_life: &'static str, containerd: [u16; 2], booted: Option<&'static str>) -> KubernetesRelease {
        let is_strict = minor >= 35;
        KubernetesRelease { minor, end_of_life, etcd: ETCD, coredns: COREDNS, containerd, refuses_cgroup_v1: is_strict, guards_pulled_images: is_strict, booted }
    }
    [
        row(32, "2026-02-28", [1, 6], Some("v1.32.3")),
        row(33, "2026-06-28", [1, 6], Some("v1.33.4")),
        row(34, "2026-10-27", [1, 6], Some("v1.34.3")),
        row(35, "2027-02-28", [1, 7], Some("v1.35.6")),
        row(36, "2027-06-28", [2, 2], Some("v1.36.3")),
        row(37, "2027-10-28", [2, 2], None),
    ]
};
pub const OLDEST: &KubernetesRelease = &RELEASES[0];
pub const NEWEST: &KubernetesRelease = &RELEASES[RELEASES.len() - 1];

/// For a new cluster: the newest patch of the newest minor version that has been booted.
pub const DEFAULT_VERSION: &str = "v1.36.6";

/// Warns of a kube-proxy that may crash in nftables mode, where it runs the `nft` of its image.
pub fn nft_warning(version: &Version) -> Option<String> {
    ((version.minor, version.patch) < (36, 3)).then(|| {
        format!(
            "with --proxy-mode nftables, kube-proxy {version} may crash on a host whose nft is 1.1.3 or newer; \
             use Kubernetes 1.36.3 or newer, or --proxy-mode iptables"
        )
    })
}

/// The sandbox image, with which containerd starts each pod.
pub fn pause_image(registry: Option<&str>) -> String {
    format!("{}/{PAUSE}", registry.unwrap_or(REGISTRY).trim_end_matches('/'))
}

impl KubernetesRelease {
    /// The row of `minor`, or the nearest one if the table lacks it.
    pub fn of(minor: u16) -> &'static Self {
        RELEASES.iter().find(|release| release.minor >= minor).unwrap_or(NEWEST)
    }

    pub fn warning(&self, now: SystemTime) -> Option<String> {
        let Self { minor, end_of_life, .. } = self;
        if self.is_maintained(now) {
            let warning = || format!("bootkube's tests have not booted Kubernetes 1.{minor} yet");
            return self.booted.is_none().then(warning);
        }
        let cure = match NEWEST.is_maintained(now) {
            true => format!("1.{} is maintained until {}", NEWEST.minor, NEWEST.end_of_life),
            false => "a newer bootkube knows a maintained one".into(),
        };
        Some(format!("Kubernetes 1.{minor} has had no security fixes since {end_of_life}; {cure}"))
    }

    fn is_maintained(&self, now: SystemTime) -> bool {
        text::date(now).get(..self.end_of_life.len()) <= Some(self.end_of_life)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warning(minor: u16, day: &str) -> Option<String> {
        KubernetesRelease::of(minor)
            .warning(humantime::parse_rfc3339(&format!("{day}T12:00:00Z")).unwrap())
    }

    #[test]
    fn a_version_past_its_end_of_life_draws_a_warning_that_names_a_maintained_one() {
        assert_eq!(warning(34, "2026-10-27"), None);
        assert_eq!(
            warning(34, "2026-10-28").unwrap(),
            "Kubernetes 1.34 has had no security fixes since 2026-10-27; 1.37 is maintained until 2027-10-28"
        );
        assert!(warning(37, "2026-12-01").unwrap().contains("have not booted"));
        assert!(
            warning(37, "2028-01-01").unwrap().ends_with("a newer bootkube knows a maintained one")
        );
    }

    #[test]
    fn the_default_is_of_the_newest_minor_version_that_has_been_booted() {
        let booted = RELEASES.iter().rfind(|release| release.booted.is_some()).unwrap();
        assert_eq!(DEFAULT_VERSION.parse::<Version>().unwrap().minor, booted.minor);
    }

    #[test]
    fn the_manual_has_every_row() {
        let manual = include_str!("../../docs/hosts.md");
        for release in RELEASES {
            let tag = |image: &'static str| image.rsplit(':').next().unwrap();
            let row = format!(
                "| 1.{} | {} | {} | {} | {} | {} | {} |",
                release.minor,
                release.end_of_life,
                tag(release.etcd),
                tag(release.coredns),
                text::join(release.containerd, "."),
                if release.refuses_cgroup_v1 { "v2" } else { "v1 or v2" },
                release.booted.unwrap_or("no"),
            );
            assert!(manual.contains(&row), "docs/hosts.md lacks {row}");
        }
    }
}

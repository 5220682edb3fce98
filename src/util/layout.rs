//! Where things are: in an asset directory, and on a host.

/// Paths in an asset directory.
pub mod asset {
    pub const USUAL_DIR: &str = "assets";
    pub const SETTINGS: &str = "cluster.yaml";
    pub const DEFAULTS: &str = "defaults.yaml";
    pub const ADMIN_KUBECONFIG: &str = "auth/kubeconfig";
    pub const JOIN_KUBECONFIG: &str = "auth/kubeconfig-kubelet";
    /// The rendered join token of each pool, but for the two that are built in.
    pub const POOL_TOKENS: &str = "auth/pool-tokens.yaml";
    pub const LOGINS: &str = "auth/registry-logins.json";
    pub const REGISTRIES: &str = "registries.yaml";
    pub const PROGRAMS: &str = "programs.yaml";
    /// The config's `mirror`, if that is a path of the machine that rendered.
    pub const LOCAL_MIRROR: &str = ".mirror";
    pub const HOSTS: &str = "hosts.yaml";
    pub const POOLS: &str = "pools.yaml";
    /// The files that assets have only if their config has that key.
    pub const LISTS: [&str; 4] = [HOSTS, POOLS, REGISTRIES, PROGRAMS];
    pub const TLS: &str = "tls";
    pub const FILES: &str = "files";
    pub const MANIFESTS: &str = "manifests";
    pub const TOKEN: &str = "manifests/bootstrap-token.yaml";
    pub const STATIC_MANIFESTS: &str = "static-manifests";
    pub const KUBELET_CONFIG: &str = "kubelet/config.yaml";
    pub const KUBELET_UNIT: &str = "kubelet/kubelet.service";
    /// The checksum of every file as it was rendered, which is how a hand edit is noticed.
    pub const CHECKSUMS: &str = ".rendered";
    /// The git commit that the assets were rendered from.
    pub const CHECKOUT: &str = ".checkout";
    /// The changes of the cluster that these assets have made or seen.
    pub const SEEN: &str = ".seen";
}

/// Paths on a host.
pub mod host {
    pub const PROGRAM: &str = "/opt/bin/bootkube";
    pub const TLS: &str = "/etc/kubernetes/tls";
    pub const KEYS: &str = "/etc/kubernetes/keys";
    pub const AUTH: &str = "/etc/kubernetes/auth";
    pub const FILES: &str = "/etc/kubernetes/files";
    pub const KUBELET_CONFIG: &str = "/etc/kubernetes/kubelet/config.yaml";
    pub const STATIC_PODS: &str = "/etc/kubernetes/manifests";
    pub const UNITS: &str = "/etc/systemd/system";
    pub const STATE: &str = "/var/lib/bootkube";
    pub const BEFORE_ETCD_UPGRADE: &str = "/var/lib/bootkube/before-etcd-upgrade.tar.gz";
    /// Where `apply` puts what a host lacks of an air-gap file.
    pub const SENT_SITE: &str = "/var/lib/bootkube-site";
    pub const BACKUPS: &str = "/var/backups/bootkube";
    pub const RUN: &str = "/run/bootkube";
    /// For pods on the host's network. On a host with no agent, the kubelet creates it empty.
    /// It is not in `RUN`, as a kubelet would not create that folder.
    pub const PODS_KUBECONFIG: &str = "/run/bootkube.kubeconfig";
    pub const ETCD_DATA: &str = "/var/lib/etcd";
    pub const AUDIT_LOGS: &str = "/var/log/kubernetes";
    pub const USER_DATA_SECRETS: [&str; 4] = [
        "/etc/bootkube/boot.env",
        "/etc/bootkube/assets",
        "/etc/bootkube/assets.part",
        "/etc/bootkube/assets.tgz",
    ];
    pub const POD_LOGS: &str = "/var/log/pods";

    pub fn kubeconfig(identity: &str) -> String {
        format!("{AUTH}/{identity}.kubeconfig")
    }
}

/// In a `tls` folder: the key that encrypts Secrets, as the API server reads it.
pub const ENCRYPTION: &str = "encryption.yaml";

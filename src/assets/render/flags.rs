//! The command line of each component.

use crate::assets::etcd_flags::{CORRUPTION_CHECK, WATCH_PROGRESS};
use crate::config::{
    Cluster, ETCD_CLIENT_PORT, ETCD_METRICS_PORT, LOCAL, ProxyMode, flags, timing,
};
use crate::pki::CA_SIGNER;
use crate::pki::table::{CONTROLLER_MANAGER, SCHEDULER};
use crate::util::layout::ENCRYPTION;
use crate::util::layout::host::{self, AUDIT_LOGS, ETCD_DATA, FILES, PODS_KUBECONFIG, TLS};
use crate::util::text::join;

macro_rules! flags {
    ($($flag:literal),* $(,)?) => { vec![$(format!($flag)),*] };
}

/// Our flags for `program`, less those that `extra-arg` replaces, and then the user's.
pub fn all(cluster: &Cluster, program: &str) -> Vec<String> {
    cluster.extra_args.merge(program, ours(cluster, program))
}

pub fn ours(cluster: &Cluster, program: &str) -> Vec<String> {
    match program {
        flags::API_SERVER => api_server(cluster),
        flags::MANAGER => [controller(CONTROLLER_MANAGER), controller_manager(cluster)].concat(),
        flags::SCHEDULER => controller(SCHEDULER),
        flags::PROXY => proxy(cluster),
        flags::ETCD => etcd(),
        _ => kubelet(cluster),
    }
}

fn api_server(cluster: &Cluster) -> Vec<String> {
    let port = cluster.api_port;
    let services = &cluster.services.ranges;
    let domain = &cluster.domain;
    let delay = timing::SHUTDOWN_DELAY.as_secs();
    let etcd = match &cluster.external_etcd[..] {
        [] => format!("https://{LOCAL}:{ETCD_CLIENT_PORT}"),
        servers => join(servers, ","),
    };
    flags![
        "--advertise-address=$(HOST_IP)",
        "--secure-port={port}",
        "--service-cluster-ip-range={services}",
        // The door and the temporary copy listen on the same port.
        "--permit-port-sharing=true",
        "--shutdown-delay-duration={delay}s",
        "--shutdown-watch-termination-grace-period=1s",
        "--allow-privileged=true",
        "--profiling=false",
        "--authentication-config={FILES}/authentication.yaml",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        "--enable-bootstrap-token-auth=true",
        "--audit-policy-file={FILES}/audit-policy.yaml",
        "--audit-log-path={AUDIT_LOGS}/audit.log",
        "--audit-log-maxsize=100",
        "--audit-log-maxbackup=10",
        "--audit-log-maxage=30",
        "--encryption-provider-config={TLS}/{ENCRYPTION}",
        "--client-ca-file={TLS}/ca.crt",
        "--tls-cert-file={TLS}/apiserver.crt",
        "--tls-private-key-file={TLS}/apiserver.key",
        "--etcd-servers={etcd}",
        "--etcd-cafile={TLS}/etcd-client-ca.crt",
        "--etcd-certfile={TLS}/etcd-client.crt",
        "--etcd-keyfile={TLS}/etcd-client.key",
        "--kubelet-certificate-authority={TLS}/ca.crt",
        "--kubelet-client-certificate={TLS}/apiserver-kubelet.crt",
        "--kubelet-client-key={TLS}/apiserver-kubelet.key",
        "--kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname",
        "--proxy-client-cert-file={TLS}/front-proxy-client.crt",
        "--proxy-client-key-file={TLS}/front-proxy-client.key",
        "--requestheader-client-ca-file={TLS}/front-proxy-ca.crt",
        "--requestheader-allowed-names=front-proxy-client",
        "--requestheader-username-headers=X-Remote-User",
        "--requestheader-group-headers=X-Remote-Group",
        "--requestheader-extra-headers-prefix=X-Remote-Extra-",
        "--service-account-issuer=https://kubernetes.default.svc.{domain}",
        "--service-account-key-file={TLS}/service-account.pub",
        "--service-account-signing-key-file={TLS}/service-account.key",
    ]
}

fn controller(identity: &str) -> Vec<String> {
    let kubeconfig = host::kubeconfig(identity);
    let lease = timing::LEASE.as_secs();
    let renewal = timing::RENEWAL.as_secs();
    flags![
        "--bind-address={LOCAL}",
        "--profiling=false",
        "--tls-cert-file={TLS}/{identity}.crt",
        "--tls-private-key-file={TLS}/{identity}.key",
        "--kubeconfig={kubeconfig}",
        "--authentication-kubeconfig={kubeconfig}",
        "--authorization-kubeconfig={kubeconfig}",
        // A standby checks the lease this often, which bounds the pause in a handover.
        "--leader-elect-retry-period=1s",
        "--leader-elect-lease-duration={lease}s",
        "--leader-elect-renew-deadline={renewal}s",
    ]
}

fn controller_manager(cluster: &Cluster) -> Vec<String> {
    let name = &cluster.settings.cluster_name;
    let pods = &cluster.pods;
    let services = &cluster.services.ranges;
    // The kubelet would expand `$(NAME)`.
    let name = name.replace('$', "$$");
    let pod_ranges = &pods.ranges;
    let lifetime = cluster.settings.cert_lifetime.0.as_secs();
    let mut flags = flags![
        "--cluster-name={name}",
        "--controllers=*,tokencleaner",
        "--use-service-account-credentials=true",
        // At the default of 20, creating an account and a token for each controller takes seconds.
        "--kube-api-qps=100",
        "--kube-api-burst=200",
        "--root-ca-file={TLS}/ca.crt",
        "--cluster-signing-cert-file={TLS}/{CA_SIGNER}",
        "--cluster-signing-key-file={TLS}/ca.key",
        "--cluster-signing-duration={lifetime}s",
        "--service-account-private-key-file={TLS}/service-account.key",
        "--service-cluster-ip-range={services}",
        "--allocate-node-cidrs=true",
        "--cluster-cidr={pod_ranges}",
    ];
    for range in pods.ranges.iter() {
        let family = if range.is_ipv4() { "ipv4" } else { "ipv6" };
        flags.push(format!("--node-cidr-mask-size-{family}={}", pods.node_mask(range)));
    }
    flags.extend(cloud(cluster));
    flags
}

/// Flags, as with `--config` it silently ignores `--cluster-cidr`.
fn proxy(cluster: &Cluster) -> Vec<String> {
    let mode =
        if cluster.settings.proxy_mode == ProxyMode::Nftables { "nftables" } else { "iptables" };
    let mut flags = flags![
        "--kubeconfig={PODS_KUBECONFIG}",
        "--hostname-override=$(NODE_NAME)",
        "--proxy-mode={mode}"
    ];
    if !cluster.settings.no_proxy_cluster_cidr {
        flags.push(format!("--cluster-cidr={}", cluster.pods.ranges));
    }
    flags
}

/// Only flags that etcd 3.5 and 3.6 both take. `etcd_flags` renames some for a later version.
fn etcd() -> Vec<String> {
    flags![
        "--data-dir={ETCD_DATA}",
        "--snapshot-count=10000",
        // A member whose data has diverged would otherwise serve it.
        "{CORRUPTION_CHECK}",
        // A quiet watch would otherwise resume at a revision that has been compacted.
        "{WATCH_PROGRESS}",
        "--listen-metrics-urls=http://{LOCAL}:{ETCD_METRICS_PORT}",
        // While this member is down, the door takes its loopback port and forwards to another member.
        "--socket-reuse-port=true",
        "--socket-reuse-address=true",
        "--client-cert-auth=true",
        "--trusted-ca-file={TLS}/etcd/ca.crt",
        "--cert-file={TLS}/etcd/server.crt",
        "--key-file={TLS}/etcd/server.key",
        "--peer-client-cert-auth=true",
        "--peer-trusted-ca-file={TLS}/etcd/ca.crt",
        "--peer-cert-file={TLS}/etcd/peer.crt",
        "--peer-key-file={TLS}/etcd/peer.key",
    ]
}

fn kubelet(cluster: &Cluster) -> Vec<String> {
    [format!("--config={}", host::KUBELET_CONFIG)].into_iter().chain(cloud(cluster)).collect()
}

fn cloud(cluster: &Cluster) -> Option<String> {
    cluster.external_cloud.then(|| "--cloud-provider=external".to_owned())
}

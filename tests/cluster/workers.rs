//! Workers, their tokens, and undoing hosts.

use crate::support::{Host, Lab, assert_has};

/// All that `reset` must leave as it found it.
const FOOTPRINT: &str = "find /etc /opt /var/lib/kubelet /var/lib/bootkube /var/log/pods /run/bootkube ! -type d ! -name '*.lock' 2>/dev/null | sort
    stat -c %N /etc/systemd/system/kubelet.service; cat /etc/systemd/system/kubelet.service; ip route; ip -6 route | grep -v fe80; ip -br link | cut -d' ' -f1
    iptables-save | grep -E '^-A|^:[A-Z]*-' || true; ip6tables-save | grep ^-A || true; nft list tables | grep -E 'bootkube|kube-proxy' || true
    grep -c kubelet /proc/mounts || true; ctr -n k8s.io containers list -q; pgrep -l 'kube|etcd|coredns' || true";

const SKIP: &str = "--skip-checks nftables-queue";
/// It asks of hosts what the add-on of that name does, and a port, but runs on none.
pub const POLICY_ADD_ON: &str = "{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: kube-network-policies, namespace: kube-system},
    spec: {selector: {matchLabels: {app: stub}}, template: {metadata: {labels: {app: stub}}, spec: {hostNetwork: true, nodeSelector: {runs: nowhere},
    containers: [{name: stub, image: docker.io/lab/busybox:1, readinessProbe: {tcpSocket: {port: 10999}}}]}}}}";

pub fn has_queue(host: &Host) -> bool {
    host.run("nft --check 'add table inet a; add chain inet a b; add rule inet a b queue'")
        .succeeded()
}

/// Asserts that `command` refuses the add-on's port when that is taken, and the kernel if `nft` does.
#[track_caller]
fn assert_add_on_is_checked(host: &Host, command: &str) {
    host.sh("systemd-run --unit squatter busybox httpd -f -p 10999");
    host.until("ss -ltn | grep :10999");
    let refused = host.run(command);
    host.sh("systemctl stop squatter");
    assert_eq!(
        refused.stderr.contains("--no-network-policies"),
        !has_queue(host),
        "{}",
        refused.stderr
    );
    refused.fails_with(&["port 10999 is in use"]);
}

/// Gives a host things of the operator's own, and returns its footprint.
fn furnish(host: &Host) -> String {
    host.sh("mkdir -p /var/lib/kubelet /etc/kubernetes; echo theirs | tee /var/lib/kubelet/config.json /etc/kubernetes/notes
        echo '# theirs' >/etc/theirs.service; ln -sf /etc/theirs.service /etc/systemd/system/kubelet.service
        iptables -t nat -A OUTPUT -d 192.0.2.1 -j RETURN");
    host.sh(FOOTPRINT)
}

#[test]
fn a_worker_joins_a_dual_stack_cluster_with_no_more_rights_than_it_needs() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    let blank = furnish(&worker);
    first.render("--pod-cidr 10.2.0.0/16,fd00:2::/56 --service-cidr 10.3.0.0/24,fd00:3::/108");
    first.write("/assets/manifests/stub.yaml", POLICY_ADD_ON);
    assert_add_on_is_checked(&first, "bootkube start");
    first.sh(&format!("bootkube start --no-taint --timeout 2m {SKIP}"));
    first.copy_to(&worker, "/assets/auth/kubeconfig-kubelet");
    let join = "bootkube join --kubeconfig /assets/auth/kubeconfig-kubelet";
    assert_add_on_is_checked(&worker, join);
    let join = format!("{join} {SKIP}");

    worker.write("/expired", &first.sh("bootkube token create --ttl 1s; sleep 2"));
    worker
        .run("bootkube join --kubeconfig /expired")
        .fails_with(&["token has expired", "bootkube token create"]);
    worker.sh(&format!("bootkube render --asset-dir other --api-servers {}", first.url()));
    worker
        .run("bootkube join --kubeconfig other/auth/kubeconfig-kubelet")
        .fails_with(&["another CA"]);
    worker.run("bootkube join --kubeconfig other/auth/kubeconfig").fails_with(&["no join token"]);
    worker
        .run("sed s/6443/6444/ /expired >/closed; bootkube join --kubeconfig /closed")
        .fails_with(&["cannot reach"]);
    worker.run(&format!("{join} --node-name node2")).fails_with(&["has a node node2 already"]);
    worker
        .run(&format!("{join} --node-labels node-role.kubernetes.io/gpu"))
        .fails_with(&["kubectl label node node3 node-role.kubernetes.io/gpu="]);
    assert_eq!(worker.sh(FOOTPRINT), blank);

    worker.sh(&format!("{join} --node-name w1 --node-ip 198.18.0.3 --node-labels zone=a --node-taints slow=yes:PreferNoSchedule"));
    assert_has(&worker.sh(&format!("{join} 2>&1")), &["nothing was changed"]);
    assert_has(
        &first.kubectl("get node w1 -o jsonpath='{.metadata.labels} {.spec.taints}'"),
        &[r#""zone":"a""#, "PreferNoSchedule"],
    );
    first.until("ip route | grep '10.2.1.0/24 via 198.18.0.3'; ip -6 route | grep 'fd00:2:0:1::/64 via fd00:18::3'");
    worker.run("bootkube reset").fails_with(&["--yes"]);
    worker.sh("bootkube reset --yes");
    assert_eq!(worker.sh(FOOTPRINT), blank);
    first.kubectl("delete node w1");
    first.until("test -z \"$(ip route show proto 98; ip -6 route show proto 98)\"");

    worker.write("/fresh", &first.sh("bootkube token create --description spare"));
    worker.sh(&format!("bootkube join --kubeconfig /fresh {SKIP}"));
    first.kubectl("wait --for=condition=Ready node/node3 --timeout=60s");
    first.serve("near", &first);
    first.serve("far", &worker);
    let near = first.pod_addresses("near");
    let far = first.pod_addresses("far");
    assert_eq!(
        [first.call("near", &far[0]), first.call("near", &format!("[{}]", far[1]))],
        near[..]
    );
    assert_eq!(
        [first.call("far", &near[0]), first.call("far", &format!("[{}]", near[1]))],
        far[..]
    );
    assert!(far.contains(&first.call("far", "near")));
    assert_eq!(first.kubectl("logs far"), "serving");
    first.until_dns_is_on(2);

    first.kubectl("create secret generic unrelated --from-literal=a=b");
    let as_node = "command kubectl --kubeconfig /etc/kubernetes/auth/kubelet.kubeconfig";
    worker.run(&format!("{as_node} get secret unrelated")).fails_with(&["Forbidden"]);
    worker
        .run(&format!("{as_node} label node node3 node-role.kubernetes.io/control-plane="))
        .fails_with(&["Forbidden"]);
    worker
        .run("command kubectl --kubeconfig /fresh -n kube-system get secrets")
        .fails_with(&["Forbidden"]);
    let to_etcd = worker.run("curl -sSk --cert /var/lib/kubelet/pki/kubelet-client-current.pem https://198.18.0.2:2379/version");
    assert_has(&to_etcd.stderr, &["alert"]);
    assert_eq!(
        worker.sh("curl -s --cacert /etc/kubernetes/tls/ca.crt https://198.18.0.3:10250/pods"),
        "Unauthorized"
    );
    assert_has(&worker.sh("bootkube certs check"), &["kubelet-serving", "system:node:node3"]);

    let id = first.sh("bootkube token list | awk '/spare/ { print $1 }'");
    first.sh(&format!("bootkube token delete {id}; ! bootkube token list | grep spare"));
    first.run(&format!("bootkube token delete {id}")).fails_with(&["no token"]);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_reset_host_starts_anew_with_its_data_or_without() {
    let lab = Lab::new();
    let host = lab.host(2);
    let blank = furnish(&host);
    host.start_cluster("--api-servers https://127.0.0.1:6443");
    host.kubectl("create configmap kept");

    host.sh("bootkube reset --yes");
    assert_eq!(host.sh(FOOTPRINT), blank);
    host.run("bootkube render --asset-dir other; bootkube start --asset-dir other")
        .fails_with(&["data of another cluster"]);
    host.sh("bootkube start; kubectl get configmap kept");
    host.sh("bootkube reset --yes --delete-data; test -z \"$(ls -A /var/lib/etcd)\"");
}

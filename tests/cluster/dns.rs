//! Where CoreDNS's pods run.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::support::{Host, Lab};

const DEPLOYMENT: &str = "-n kube-system deployment/coredns";

fn pods(host: &Host) -> String {
    host.kubectl("-n kube-system get pods -l k8s-app=kube-dns -o name")
}

fn evictions(host: &Host) -> usize {
    host.sh("journalctl -u bootkube-agent -o cat").matches("all of CoreDNS's pods were on").count()
}

/// An agent that sees a reason to evict does so within a second or two.
#[track_caller]
fn assert_none_moves(host: &Host) {
    let before = pods(host);
    sleep(Duration::from_secs(6));
    assert_eq!(pods(host), before);
}

fn restart(host: &Host) {
    host.sh(&format!("kubectl rollout restart {DEPLOYMENT}; kubectl rollout status {DEPLOYMENT}"));
}

/// Runs a pod that asks for a name five times a second, and logs each outcome.
fn look_up_names(host: &Host) {
    let script = "while sleep 0.2; do timeout 4 nslookup -type=a kubernetes.default.svc.cluster.local >/dev/null && echo ok || echo failed; done";
    let container = json!({"name": "asker", "image": "docker.io/lab/busybox:1", "command": ["sh", "-c", script]});
    let spec = json!({"nodeName": host.name(), "containers": [container]});
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "asker"}, "spec": spec});
    host.apply(&pod.to_string());
    host.until("kubectl logs asker | grep ok");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn coredns_spreads_once_a_second_node_can_take_it_and_fails_no_lookup() {
    let lab = Lab::new();
    let [first, worker] = [2, 3].map(|number| lab.host(number));
    first.render("");
    first.sh("bootkube start");
    first.until_dns_is_on(1);
    first.until("kubectl get serviceaccount default");
    look_up_names(&first);

    first.copy_to(&worker, "/assets/auth");
    worker.sh("bootkube join --kubeconfig /assets/auth/kubeconfig-kubelet");
    first.until_dns_is_on(2);
    for _ in 0..2 {
        restart(&first);
        first.until_dns_is_on(2);
    }
    assert_eq!(evictions(&first), 1, "the scheduler keeps a rollout's pods apart by itself");

    first.kubectl("cordon node3");
    restart(&first);
    first.until_dns_is_on(1);
    first.sh("kubectl taint node node3 db:NoSchedule; kubectl uncordon node3");
    assert_none_moves(&first);

    let cores = first.kubectl("get node node3 -o jsonpath='{.status.allocatable.cpu}'");
    let taken = first.sh(r"kubectl describe node node3 | sed -nE 's/^  cpu +([0-9]+)m? .*/\1/p'");
    let left = cores.parse::<u32>().unwrap() * 1000 - taken.parse::<u32>().unwrap();
    let container = json!({"name": "big", "image": "docker.io/lab/busybox:1", "command": ["sleep", "999"],
        "resources": {"requests": {"cpu": format!("{}m", left - 10)}}});
    let spec =
        json!({"nodeName": "node3", "terminationGracePeriodSeconds": 0, "containers": [container]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "big"}, "spec": spec});
    first.apply(&pod.to_string());
    first.sh("kubectl wait --for=condition=Ready pod/big; kubectl taint node node3 db-");
    assert_none_moves(&first);
    first.kubectl("delete pod big");
    first.until_dns_is_on(2);
    assert_eq!(evictions(&first), 2);

    // The agent does not read an affinity, and learns of this one by a single attempt.
    let term =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node2"]}]});
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let patch = json!({"spec": {"template": {"spec": {"affinity": {"nodeAffinity": required}}}}});
    first.kubectl(&format!("patch {DEPLOYMENT} -p '{patch}'"));
    first.until("test $(journalctl -u bootkube-agent -o cat | grep -c 'evicted coredns') = 3");
    first.until_dns_is_on(1);
    first.sh("systemctl restart bootkube-agent");
    assert_none_moves(&first);
    assert_eq!(evictions(&first), 3);

    let lookups = first.kubectl("logs asker");
    let [served, failed] = ["ok", "failed"].map(|outcome| lookups.matches(outcome).count());
    println!("{failed} of {} lookups failed", served + failed);
    assert!(served > 100 && failed == 0);
}

//! Good edits that come in a row, or on a host that is slow or full.

use serde_json::json;

use crate::support::events::API_SERVER;
use crate::support::{Clients, Host, Lab};

const ROLLED_OUT: &str = "kubectl -n kube-system rollout status ds kube-apiserver";

/// Adds a flag with no check of what it does.
fn edit(host: &Host, number: u8) {
    host.add_flag(API_SERVER, &format!("--event-ttl={number}h"));
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn five_edits_in_a_row_and_five_at_once_fail_no_request() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let clients = Clients::of(&host);
    for number in 1..=5 {
        edit(&host, number);
        host.sh(ROLLED_OUT);
    }
    (6..=10).for_each(|number| edit(&host, number));
    host.settle();
    host.sh("pgrep -f '^kube-apiserver .*--event-ttl=10h'");
    clients.assert_none_failed();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_daemon_set_that_is_replaced_while_its_copy_starts_fails_no_request() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let clients = Clients::of(&host);
    for pause in [0, 1, 2, 0, 1] {
        host.kubectl("-n kube-system delete ds kube-apiserver");
        host.sh(&format!("sleep {pause}; kubectl apply -f assets/manifests/kube-apiserver.yaml"));
        host.sh(ROLLED_OUT);
        host.settle();
    }
    clients.assert_none_failed();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_edit_fails_no_request_with_a_slow_copy_a_full_disk_or_no_hook() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.sh("mkdir -p /etc/kubernetes/manifests; mount -t tmpfs -o size=1m small /etc/kubernetes/manifests");
    host.steady_cluster("");
    let clients = Clients::of(&host);

    host.sh("! cat /dev/zero >/etc/kubernetes/manifests/.ballast");
    host.edit_well(API_SERVER, "--event-ttl=1h");
    host.until("bootkube status 2>&1 | grep 'no copy lies ready.*No space left'");
    host.edit_well(API_SERVER, "--event-ttl=2h");
    host.sh("rm /etc/kubernetes/manifests/.ballast");

    let slow =
        json!({"name": "slow", "image": "docker.io/lab/busybox:1", "command": ["sleep", "40"]});
    let spec = "/spec/template/spec";
    host.patch(
        API_SERVER,
        &json!([{"op": "add", "path": format!("{spec}/initContainers"), "value": [slow]}]),
    );
    host.until_kept(API_SERVER, "busybox");
    let remove = |path| json!({"op": "remove", "path": format!("{spec}/{path}")});
    // That leaves it as format 1 rendered it.
    let delay = json!({"op": "add", "path": format!("{spec}/containers/0/command/-"), "value": "--shutdown-delay-duration=12s"});
    host.patch(
        API_SERVER,
        &json!([remove("initContainers"), remove("containers/0/lifecycle"), delay]),
    );
    host.until_kept(API_SERVER, "duration=12s");
    host.edit_well(API_SERVER, "--event-ttl=3h");
    clients.assert_none_failed();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_edit_fails_no_request_with_15_000_secrets_and_200_definitions() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let secret = |number| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": format!("s{number}")}, "stringData": {"a": "x".repeat(4096)}});
    let definition = |number| {
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("k{number}s.lab.test")},
            "spec": {"group": "lab.test", "scope": "Cluster", "names": {"kind": format!("K{number}"), "plural": format!("k{number}s")}, "versions": [version]}})
    };
    let objects: Vec<_> = (0..15_000).map(secret).chain((0..200).map(definition)).collect();
    for (number, items) in objects.chunks(1900).enumerate() {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        host.write(&format!("/part-{number}"), &list.to_string());
    }
    host.sh(
        "for part in /part-*; do kubectl create --validate=false -f $part >/dev/null & done; wait",
    );
    assert_eq!(host.kubectl("get secrets -o name | wc -l"), "15000");

    let clients = Clients::of(&host);
    host.edit_well(API_SERVER, "--event-ttl=2h");
    clients.assert_none_failed();
}

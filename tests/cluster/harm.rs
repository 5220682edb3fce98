//! Edits that pass every health check, and would end the cluster.

use serde_json::{Value, json};

use crate::support::events::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER};
use crate::support::harms::{HARMS, NO_NODE_AUTHORIZER};
use crate::support::{Clients, Lab, assert_has, eventually};

const POLICY: &str = "/etc/kubernetes/files/audit-policy.yaml";

#[test]
fn a_harmful_edit_fails_its_proof_and_no_request_and_one_that_is_let_through_is_reverted() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    host.run("bootkube revert kube-apiserver").fails_with(&["no earlier spec"]);
    let clients = Clients::of(&host);
    host.harm(&NO_NODE_AUTHORIZER);
    host.runs_a_new_deployment();
    clients.assert_none_failed();

    // No proof foresees an administrator who vouches for it.
    let said = host.run("bootkube status").stdout;
    host.sh(said.split("if you mean it: ").nth(1).unwrap().lines().next().unwrap());
    host.until_kept(API_SERVER, "--authorization-mode=RBAC");
    let as_kubelet = "kubectl --kubeconfig /etc/kubernetes/auth/kubelet.kubeconfig get node node2";
    host.run(as_kubelet).fails_with(&["Forbidden"]);

    let without_keys =
        "mount -t tmpfs none /etc/kubernetes/auth; bootkube revert kube-apiserver 2>&1";
    println!("{}", host.sh(&format!("unshare --mount sh -ec '{without_keys}'")));
    host.sh(as_kubelet);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_revert_outlasts_a_power_cut_and_a_broken_file() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    host.edit_well(API_SERVER, "--event-ttl=2h");
    host.until_kept(API_SERVER, "--event-ttl=2h");
    host.sh("bootkube revert kube-apiserver");
    host.sh(&format!("echo broken >{POLICY}"));
    host.cut_power();
    host.resolves_names();
    host.until("bootkube status | grep 'is temporary: `bootkube revert` was run'");
    host.sh(&host.undo_command(API_SERVER));
    eventually("status offers the file", || host.undo_command(API_SERVER).contains(POLICY));
    host.undo(API_SERVER);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn every_harmful_edit_is_named_and_undone_also_after_a_power_cut() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let of = |component| HARMS.iter().filter(move |harm| harm.0 == component);
    let mut managers = of(CONTROLLER_MANAGER);
    let mut schedulers = of(SCHEDULER);
    // One of each component at a time, to save power cuts.
    for first in of(API_SERVER) {
        let harms: Vec<_> =
            [managers.next(), schedulers.next(), Some(first)].into_iter().flatten().collect();
        let clients = Clients::of(&host);
        harms.iter().for_each(|harm| host.harm(harm));
        host.runs_a_new_deployment();
        clients.assert_none_failed();

        host.cut_power();
        harms.iter().for_each(|harm| host.until_blamed(harm.0, harm.2));
        host.resolves_names();
        let clients = Clients::of(&host);
        harms.iter().for_each(|harm| drop(host.sh(&host.undo_command(harm.0))));
        host.settle();
        clients.assert_none_failed();
    }
    assert!(managers.next().is_none() && schedulers.next().is_none());
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_spec_that_was_kept_and_crashes_later_gives_way_to_the_one_before() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let clients = Clients::of(&host);
    let set = |field: &str, value: Value| json!([{"op": "add", "path": format!("/spec/template/spec/containers/0/{field}"), "value": value}]);
    let probe = json!({"tcpSocket": {"port": 1}, "initialDelaySeconds": 25, "failureThreshold": 1});
    host.patch(API_SERVER, &set("livenessProbe", probe));
    host.until_kept(API_SERVER, "tcpSocket");
    host.until_blamed(API_SERVER, "see its liveness probe");
    host.sh("! grep tcpSocket /var/lib/bootkube/specs/kube-apiserver.json");
    host.undo(API_SERVER);
    clients.assert_none_failed();

    // Its copy reads that file too, so the copy must go back.
    host.sh("cp /etc/kubernetes/files/audit-policy.yaml /var/log/kubernetes/policy");
    host.edit_well(API_SERVER, "--audit-policy-file=/var/log/kubernetes/policy");
    host.until_kept(API_SERVER, "/var/log/kubernetes/policy");
    host.sh("rm /var/log/kubernetes/policy");
    host.cut_power();
    host.resolves_names();
    host.until_blamed(API_SERVER, "/var/log/kubernetes/policy");
    assert_has(&host.undo_command(API_SERVER), &["rollout undo"]);
    host.undo(API_SERVER);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_memory_limit_that_the_cluster_outgrows_is_named_and_undone() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let limit = json!([{"op": "add", "path": "/spec/template/spec/containers/0/resources/limits", "value": {"memory": "300Mi"}}]);
    host.patch(API_SERVER, &limit);
    host.until_kept(API_SERVER, "300Mi");
    // The server is killed under some of these.
    host.sh("head -c 900000 /dev/urandom >/ballast
        for n in $(seq 120); do kubectl create secret generic b-$n --from-file /ballast || true; done");
    host.until_blamed(API_SERVER, "memory limit");
    host.cut_power();
    host.until_blamed(API_SERVER, "memory limit");
    host.undo(API_SERVER);
}

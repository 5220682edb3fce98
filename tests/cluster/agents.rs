//! The agent on every host: its record, what it puts back, and replacing it.

use serde_json::{Value, json};

use crate::support::events::{API_SERVER, UNKNOWN_FLAG};
use crate::support::{Host, Lab, Load, assert_has, eventually};

/// `status`, as a machine sees it that is no control-plane host.
const REMOTE: &str = "bootkube status --kubeconfig /assets/auth/kubeconfig";
const SECOND_BUILD: &str = "{ cat /usr/local/bin/bootkube; echo 2; } >/second; chmod +x /second";

fn agents(host: &Host) -> Vec<String> {
    let status = host.status();
    let all = ["hosts", "workers"].into_iter().flat_map(|key| status[key].as_array().unwrap());
    all.map(|host| host["agent"].as_str().unwrap_or("none").to_owned()).collect()
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn every_host_reports_and_what_is_deleted_comes_back() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    first.start_cluster("");
    first.copy_to(&worker, "/assets/auth");
    let join = "bootkube join --kubeconfig /assets/auth/kubeconfig-kubelet";
    worker
        .run(&format!("timeout 60 {join} --node-name kubernetes"))
        .fails_with(&["certificate is refused: kubernetes could pass for the API server"]);
    worker.sh(&format!("bootkube reset --yes; {join}"));
    first.kubectl("delete node kubernetes");

    let status: Value =
        serde_json::from_str(&worker.sh(&format!("{REMOTE} --output json"))).unwrap();
    for (host, role) in [(&status["hosts"][0], "control-plane"), (&status["workers"][0], "worker")]
    {
        assert_eq!(
            [&host["role"], &host["revision"], &host["reachable"]],
            [&json!(role), &json!(1), &json!(true)]
        );
        assert!(host["kubelet"].as_str().unwrap().starts_with("v1.") && host["agent"].is_string());
    }
    assert_eq!((status["workers"].as_array().unwrap().len(), &status["warnings"]), (1, &json!([])));
    assert_has(&worker.sh(REMOTE), &["node3  worker", "1 of 1 voters are up"]);

    worker.sh("systemctl stop bootkube-agent");
    assert_has(&first.sh("bootkube status 2>&1"), &["warning: node3: it does not report"]);
    worker.sh("systemctl start bootkube-agent");
    first.sh("systemctl kill --signal STOP bootkube-agent");
    worker.until(&format!("! {REMOTE} >/said && grep 'node2 does not report' /said"));
    first.until("! bootkube status >/said && grep 'node2 does not report' /said");
    for what in ["--agents", &format!("--kubernetes-version {}", crate::support::version())] {
        worker
            .run(&format!("bootkube upgrade --kubeconfig /assets/auth/kubeconfig {what}"))
            .fails_with(&["node2 does not report"]);
    }
    first.sh("systemctl kill --signal CONT bootkube-agent");
    worker.until(REMOTE);

    let load = Load::outside(&first, &[&first.url()]);
    let contents = "kubectl -n bootkube get configmaps,roles,rolebindings -o name; kubectl get hosts,revisions -o name";
    let before = first.sh(contents);
    let uid = first.kubectl("get node node2 -o jsonpath='{.metadata.uid}'");
    first.sh("kubectl delete hosts,revisions --all --wait=false; kubectl delete node node2 --wait=false; kubectl delete namespace bootkube --wait=false");
    first.until("kubectl get namespace bootkube -o jsonpath='{.status.phase}' | grep Active");
    eventually("all is back", || first.run(contents).stdout.trim_end() == before);
    first.until(&format!("kubectl get nodes -l node-role.kubernetes.io/control-plane -o jsonpath='{{..uid}}' | grep -v {uid}"));
    first.sh("kubectl wait --for=condition=Ready node/node2; bootkube token create");
    first.settle();
    load.stop().assert_none_failed();
}

#[test]
fn agents_are_replaced_with_no_failed_request_and_one_that_cannot_start_is_put_back() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    first.start_cluster("");
    first.copy_to(&worker, "/assets/auth");
    worker.sh("bootkube join --kubeconfig /assets/auth/kubeconfig-kubelet");
    let original = agents(&first).remove(0);
    let chunks = first.kubectl("get chunks -o name");
    let load = Load::outside(&first, &[&first.url()]);

    first.sh(SECOND_BUILD);
    // A build that needs a loader which only the first host has.
    first.sh("sed 's|/lib64/ld-linux-x86-64.so.2|/lib64/ld-linux-x86-64.so.9|' /second >/picky; chmod +x /picky
        ln -s ld-linux-x86-64.so.2 /lib64/ld-linux-x86-64.so.9");
    first.run("/picky upgrade --agents").fails_with(&[
        "node2 runs the agent",
        "on node3, the agent",
        "did not come up",
    ]);
    assert_eq!(agents(&first)[1], original);
    worker.sh("cmp /usr/local/bin/bootkube /opt/bin/bootkube; systemctl is-active bootkube-agent");

    first.sh("/second upgrade --agents");
    let replaced = agents(&first);
    assert!(replaced[0] == replaced[1] && replaced[0] != original, "{replaced:?}");
    assert_eq!(first.sh("/second upgrade --agents | grep -c 'has it'"), "2");
    assert_eq!(first.kubectl("get chunks -o name"), chunks, "the uploads are deleted");
    load.stop().assert_none_failed();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_connection_through_the_open_door_outlasts_the_agent() {
    let lab = Lab::new();
    let first = lab.host(2);
    first.start_cluster("");
    let load = Load::outside(&first, &[&first.url()]);
    first.until_kept(API_SERVER, "revision");
    first.edit_badly(API_SERVER, &UNKNOWN_FLAG);
    first.sh("systemd-run --unit watcher sh -c 'curl -sSN --cacert /assets/tls/ca.crt --cert /assets/tls/admin.crt --key /assets/tls/admin.key \
        https://198.18.0.2:6443/api/v1/namespaces/default/configmaps?watch=1 >/watched'");
    first.sh(&format!("{SECOND_BUILD}; /second agent --install; cmp /second /opt/bin/bootkube"));
    first.sh("kubectl create configmap after; systemctl is-active watcher");
    first.until("grep after /watched");
    first.undo(API_SERVER);
    assert_has(&first.sh("/second agent --install 2>&1"), &["already"]);
    load.stop().assert_none_failed();
}

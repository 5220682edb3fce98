//! The agent on every host: its record, what it puts back, and replacing it.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::events::{API_SERVER, UNKNOWN_FLAG};
use crate::support::{Host, Lab, Load, MIRROR, assert_has, eventually, lab_extra_args};

/// `status`, as a machine sees it that is no control-plane host.
const REMOTE: &str = "bootkube status --kubeconfig /assets/auth/kubeconfig";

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
    let load = Load::outside(&first, &[&first.url()]);

    // With the door open, and a connection through it that must outlast the agent.
    first.until_kept(API_SERVER, "revision");
    first.edit_badly(API_SERVER, &UNKNOWN_FLAG);
    first.sh("systemd-run --unit watcher sh -c 'curl -sSN --cacert /assets/tls/ca.crt --cert /assets/tls/admin.crt --key /assets/tls/admin.key \
        https://198.18.0.2:6443/api/v1/namespaces/default/configmaps?watch=1 >/watched'");
    first.sh("{ cat /usr/local/bin/bootkube; echo 2; } >/second; chmod +x /second; /second agent --install; cmp /second /opt/bin/bootkube");
    first.sh("kubectl create configmap after; systemctl is-active watcher");
    first.until("grep after /watched");
    first.undo(API_SERVER);
    assert_has(&first.sh("/second agent --install 2>&1"), &["already"]);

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
    assert_eq!(
        first.kubectl("get chunks -o name | wc -l"),
        "1",
        "only the sealed revision is left"
    );
    load.stop().assert_none_failed();
}

#[test]
#[ignore = "it needs a build of commit 83791c5: run hack/soak"]
fn a_cluster_of_format_1_moves_to_this_build_with_no_failed_request_and_no_changed_setting() {
    let old = std::env::var("BOOTKUBE_FORMAT_1").expect("hack/soak sets this");
    let lab = Lab::new();
    let hosts @ [first, worker, late, second] =
        [2, 3, 4, 5].map(|number| lab.host_with(number, "1.33.4"));
    for host in hosts {
        host.put(Path::new(&old), "/usr/local/bin/old");
        host.lab("load", &["1.34.3"]).ok();
    }
    first.sh(&format!(
        "old render --extra-arg {} --network-provider bridge --api-servers {} --kubernetes-version v1.33.4
        old start --no-taint; old backup --output /old-backup",
        lab_extra_args().join(" --extra-arg "),
        first.url()
    ));
    hosts[1..].iter().for_each(|host| first.copy_to(host, "/assets"));
    let join = "join --kubeconfig /assets/auth/kubeconfig-kubelet";
    worker.sh(&format!("old {join}"));
    first.serve("web", &worker);
    first.sh("echo '# by hand' | tee -a /etc/kubernetes/files/audit-policy.yaml; old certs renew --api-server-alt-names api.lab.test");
    worker.sh("echo 'maxPods: 77' >>/etc/kubernetes/kubelet/config.yaml");
    assert_has(&first.sh("bootkube status 2>&1; bootkube token list"), &["agent --install"]);
    late.sh(&format!("bootkube {join}; bootkube reset --yes"));
    first.kubectl("delete node node4");

    let settings = "find /etc/kubernetes /etc/systemd/system/kubelet.service -type f ! -name '.bootstrap-*' | sort | xargs sha256sum; pgrep -x 'kubelet|etcd|kube-apiserver|httpd'";
    // A worker's kubelet is led to its new door, and starts again for that.
    let on_worker =
        settings.replace("kubelet|", "").replace("f !", "f ! -name kubelet.kubeconfig !");
    let look = || [first.sh(settings), worker.sh(&on_worker)];
    let before = look();
    let load = Load::outside(&first, &[&first.url()]);
    worker.sh("bootkube agent --install");
    first.sh("bootkube agent --install");
    first.until(
        "bootkube status 2>&1 | grep -cE '^node[23] +(control-plane|worker) +1 ' | grep -x 2",
    );
    worker.until("grep https://127.0.0.1:6443 /etc/kubernetes/auth/kubelet.kubeconfig");
    assert_eq!(look(), before);
    let drift = "node3: edited by hand: /etc/kubernetes/kubelet/config.yaml; see `bootkube diff`";
    assert_eq!(first.status()["warnings"], json!([drift]));

    // What saved user data and scripts do, with the old program and with this one.
    first.sh("old status; old token create; old certs check; kubectl apply -f assets/manifests; old backup --output /again");
    first.settle();
    late.sh(&format!("old {join}"));
    second.sh("bootkube join --control-plane");
    second.sh("grep 'by hand' /etc/kubernetes/files/audit-policy.yaml; bootkube certs check | grep api.lab.test");
    second.sh("bootkube reset --yes");
    first.settle();
    first.sh("{ cat /usr/local/bin/bootkube; echo 2; } >/second; chmod +x /second");
    assert_has(
        &first.sh("/second upgrade --agents"),
        &["left alone: run `bootkube agent --install`"],
    );
    first.sh("bootkube upgrade --kubernetes-version v1.34.3; bootkube backup --output /backup");
    first.sh("bootkube render --config assets/cluster.yaml --kubernetes-version v1.34.3");
    first.run("bootkube apply --yes").fails_with(&[
        "audit-policy.yaml",
        "config.yaml on node3",
        "--force",
    ]);
    let _mirror = lab.mirror(&first);
    println!(
        "{}",
        first.sh(&format!("bootkube apply --yes --force --mirror {MIRROR} 2>&1; bootkube diff"))
    );
    first.call("web", "web");
    load.stop().assert_none_failed();

    let rotate = "bootkube rotate all --yes --now --without node4";
    first.run(rotate).fails_with(&["render again, apply"]);
    first.sh(&format!("bootkube render --config assets/cluster.yaml; bootkube apply --yes; {rotate}; bootkube diff"));
    first.call("web", "web");

    first.copy_to(&second, "/old-backup");
    [first, worker, late].iter().for_each(|host| drop(host.lab("destroy", &[]).ok()));
    second.sh("bootkube recover --from /old-backup; bootkube status");
    second.until("kubectl get revision current -o jsonpath='{..endpoint}' | grep 198.18.0.2");
}

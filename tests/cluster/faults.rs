//! Processes that are killed or hang, and an etcd that is changed or full.

use crate::rollouts::DEAD_WEBHOOK;
use crate::space::fill;
use crate::support::events::{API_SERVER, SCHEDULER, UNKNOWN_FLAG};
use crate::support::{Host, Lab, Load, Tally, assert_has, eventually};

const ETCD: &str = "/etc/kubernetes/manifests/etcd.yaml";

/// Kills the API server, and calls until a call is served. Prints when the last that failed began, and that one's wait.
const KILL: &str = r#"
import json, os, socket, ssl, subprocess, time
context = ssl._create_unverified_context()
os.kill(int(subprocess.check_output(["pgrep", "-x", "kube-apiserver"])), 9)
killed = last = time.monotonic()
for _ in range(5000):
    began = time.monotonic()
    try:
        context.wrap_socket(socket.create_connection(("127.0.0.1", 6443)))
        break
    except OSError:
        last = began
        time.sleep(0.002)
print(json.dumps([last - killed, time.monotonic() - began]))
"#;

/// What a client sees from `fault` until all is well again.
fn during(host: &Host, fault: impl FnOnce()) -> Tally {
    let load = Load::outside(host, &[&host.url()]);
    host.until_written_to();
    fault();
    host.settle();
    host.until_written_to();
    load.stop()
}

fn add_etcd_flag(host: &Host, flag: &str) {
    host.sh(&format!("sed -i 's/^\\( *- \\)--snapshot-count.*/&\\n\\1{flag}/' {ETCD}"));
    host.until(&format!("pgrep -f '^etcd .*{flag}'"));
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_killed_or_frozen_server_and_a_changed_etcd_are_soon_back() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    assert_eq!(host.sh("ss -Hltnp sport = :6443 | grep -c bootkube || true"), "0");

    let [refused, held]: [f64; 2] =
        serde_json::from_str(&host.sh(&format!("python3 -c '{KILL}'"))).unwrap();
    println!(
        "after SIGKILL, connections failed for {refused:.3} s, and then one waited {held:.1} s"
    );
    assert!(refused < 1.0 && held > 0.5, "the door held nobody");
    host.settle();

    for (program, limit) in [(API_SERVER, 20.0), ("etcd", 45.0)] {
        let gap = during(&host, || host.freeze(program)).longest_write_gap();
        println!("after SIGSTOP of {program}, writes paused for {gap:.1} s");
        assert!(gap < limit);
    }
    for flag in ["--log-level=warn", "--max-txn-ops=200"] {
        let gap = during(&host, || add_etcd_flag(&host, flag)).longest_write_gap();
        println!("after {flag}, writes paused for {gap:.1} s");
        assert!(gap < 15.0, "the kubelet has backed off, or waited for the mirror pod");
    }
    let more_memory = || {
        let before = host.sh("pgrep -x etcd");
        host.sh(&format!("sed -i 's/memory: 100Mi/memory: 120Mi/' {ETCD}"));
        host.until(&format!("pgrep -x etcd | grep -vx {before}"));
    };
    let gap = during(&host, more_memory).longest_write_gap();
    println!("after a change of etcd's resources, writes paused for {gap:.1} s");
    assert!(gap < 30.0, "the kubelet has waited for its calls about the mirror pod");
    // Each edit lands at another moment between two looks of the kubelet.
    for tenths in (6..24).step_by(3) {
        let typo_and_cure = format!(
            "sed -i s/--max-txn-ops/--typo/ {ETCD}; sleep {}; sed -i s/--typo/--max-txn-ops/ {ETCD}",
            f64::from(tenths) / 10.0
        );
        let edit = || {
            host.sh(&format!("{typo_and_cure}; sleep 3"));
        };
        let gap = during(&host, edit).longest_write_gap();
        println!("after a typo in etcd's flags and its cure, writes paused for {gap:.1} s");
        assert!(gap < 15.0, "nothing has woken the kubelet");
    }
    // Here both specs run, so only etcd's own flags show which one the kubelet has started.
    for tenths in (6..24).step_by(3) {
        let set = |ops| format!("sed -i 's/--max-txn-ops=[0-9]*/--max-txn-ops={ops}/' {ETCD}");
        let pause = f64::from(tenths) / 10.0;
        host.sh(&format!("{}; sleep {pause}; {}", set(300 + tenths), set(400 + tenths)));
        host.until(&format!("pgrep -f '^etcd .*--max-txn-ops={}'", 400 + tenths));
    }
    host.settle();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_process_that_hangs_before_it_listens_or_as_a_copy_is_ended() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let until_ended = |pid: &str| host.until(&format!("test ! -e /proc/{pid}"));

    let freeze_the_next_etcd = "renice -20 $$ >/dev/null; old=$(pgrep -x etcd); kill -KILL $old
        until new=$(pgrep -x etcd) && ((new != old)); do ((SECONDS < 60)); done
        kill -STOP $new; echo $new";
    let fault = || {
        let etcd = host.sh(freeze_the_next_etcd);
        assert_eq!(host.sh("ss -Hltnp | grep etcd || true"), "", "it was frozen too late");
        until_ended(&etcd);
    };
    let gap = during(&host, fault).longest_write_gap();
    println!("after SIGSTOP of a starting etcd, writes paused for {gap:.1} s");

    for component in [SCHEDULER, API_SERVER] {
        host.edit_badly(component, &UNKNOWN_FLAG);
        let copy = host.sh(&format!("pgrep -of ^{component}"));
        host.sh(&format!("kill -STOP {copy}"));
        until_ended(&copy);
        host.until("kubectl get --raw /readyz");
        host.runs_a_new_deployment();
        host.undo(component);
    }
    assert_eq!(host.sh("journalctl -u bootkube-agent | grep -c 'which hung'"), "3");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn status_names_a_dead_webhook_and_a_full_etcd_and_recover_gives_one_with_room() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.start_cluster("--extra-arg etcd=--quota-backend-bytes=16777216");

    host.apply(DEAD_WEBHOOK);
    host.until("! bootkube status >/said && grep 'A write fails.*dead.lab.test' /said");
    host.kubectl(
        "-n kube-system delete pod -l k8s-app=kube-scheduler --field-selector spec.nodeName=node2",
    );
    host.until("bootkube status | grep 'kube-scheduler .*its pod cannot be made.*dead.lab.test'");
    host.sh("! bootkube status | grep -e 'to undo' -e 'node selector'");
    host.kubectl("delete validatingwebhookconfiguration dead");
    host.settle();

    let remote = "bootkube status --kubeconfig assets/auth/kubeconfig";
    host.sh(&fill(300));
    host.run(remote).fails_with(&["database space exceeded", "raise --quota-backend-bytes"]);
    eventually("etcd is reported full", || host.status()["hosts"][0]["etcd"]["healthy"] == false);
    host.sh("bootkube backup --output /backup");
    host.sh(&format!("sed -i s/=16777216/=26777216/ {ETCD}"));
    host.until("kubectl create configmap cured");

    host.sh("bootkube reset --yes --delete-data");
    host.sh("bootkube recover --from /backup & until test -e /var/lib/etcd/.restore/snapshot.db; do sleep 0.01; done; kill -KILL $!");
    host.sh("bootkube reset --yes --delete-data; test -z \"$(ls -A /var/lib/etcd)\"");
    assert_has(&host.sh("bootkube recover --from /backup 2>&1"), &["is at its quota"]);
    host.sh("kubectl create configmap recovered --from-file /ballast; bootkube status");
}

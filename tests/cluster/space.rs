//! etcd's space, which the agents look after.

use crate::endpoint::{VIRTUAL, on_virtual_address};
use crate::support::{Clients, Lab, Project, assert_has};
use crate::three_hosts::join_at_once;

/// Writes ConfigMaps of 0.9 MB, and succeeds only if etcd stays full. At first much of it is
/// waste, which the agent finds within 20 s and gives back.
pub fn fill(count: u32) -> String {
    format!(
        "head -c 900000 /dev/urandom | base64 -w0 | head -c 900000 >/ballast; kubectl create namespace ballast
        for n in $(seq {count}); do
          if kubectl -n ballast create configmap b$n --from-file /ballast; then refused=0; else refused=$((refused + 1)); sleep 1; fi
          test $refused -lt 30 || exit 0
        done; exit 1"
    )
}

const EMPTY: &str = "kubectl -n ballast delete configmaps --all";

#[test]
fn a_full_etcd_takes_writes_again_once_its_objects_are_deleted() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.start_cluster("--extra-arg etcd=--quota-backend-bytes=33554432");
    host.sh(&fill(300));
    host.until("! bootkube status >/said 2>&1 && grep 'etcd.* at its quota' /said");
    assert_has(&host.read("/said"), &["70% of its quota", "delete objects"]);
    host.sh(EMPTY);
    host.until("kubectl create configmap cured --from-file /ballast");
    host.settle();
    host.until("test -z \"$(bootkube status 2>&1 | grep quota)\"");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn three_members_are_defragmented_in_turn_with_the_leader_last_and_no_failed_request() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|number| lab.host(number));
    let mut project = on_virtual_address(Project::new(&lab, 3, VIRTUAL));
    // Otherwise it is ten minutes until what is deleted counts as waste.
    project.push("extra-arg", "kube-apiserver=--etcd-compaction-interval=15s".into());
    project.boot(&first, "", &[]);
    join_at_once(&first, &[second, third], VIRTUAL);
    assert!(!first.run(&fill(150)).succeeded());

    let clients = Clients::at(&first, VIRTUAL);
    first.sh(EMPTY);
    let mut turns = hosts.map(|host| {
        let said = "journalctl -u bootkube-agent -o short-unix | grep 'defragmented etcd'";
        host.until(said);
        println!("{}", host.sh(said));
        host.sh("test $(stat -c %s /var/lib/etcd/member/snap/db) -lt 40000000");
        let at: u64 = host.sh(&format!("{said} | cut -d. -f1")).parse().unwrap();
        (at, host.run("grep -E '\"leads.?[eE]tcd\": ?true' /run/bootkube/status.json").succeeded())
    });
    clients.assert_none_failed();
    turns.sort();
    assert_eq!(turns.map(|it| it.1), [false, false, true]);
    assert!(turns.windows(2).all(|pair| pair[1].0 - pair[0].0 >= 5), "{turns:?}");
}

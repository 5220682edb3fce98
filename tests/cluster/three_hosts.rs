//! Three control-plane hosts behind HAProxy.

use std::thread;

use crate::support::events::{API_SERVER, CONTROLLER_MANAGER, UNKNOWN_FLAG};
use crate::support::{Host, Lab, Load, Server, assert_has, eventually};

pub const BALANCER: &str = "https://198.18.0.1:6443";
const JOIN: &str = "bootkube join --control-plane --no-taint --timeout 3m";

/// The first host starts while the balancer has no back end, and the others join at the same moment.
pub fn three_hosts(lab: &Lab, hosts: [Host; 3], flags: &str) -> Server {
    let balancer = balancer(lab);
    hosts[0].start_cluster(&format!("--api-servers {BALANCER} {flags}"));
    join_at_once(&hosts[0], &hosts[1..], BALANCER);
    balancer
}

pub fn balancer(lab: &Lab) -> Server {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/fixtures/haproxy.cfg");
    lab.serve(&["outside", "haproxy", "-q", "-db", "-f", config])
}

pub fn join_at_once(first: &Host, others: &[Host], endpoint: &str) {
    first.until(&format!("curl -fsS --cacert assets/tls/ca.crt '{endpoint}/readyz'"));
    others.iter().for_each(|host| first.copy_to(host, "/assets"));
    thread::scope(|scope| {
        for host in others {
            scope.spawn(move || println!("{}", host.sh(&format!("{JOIN} 2>&1"))));
        }
    });
    assert_three(first);
}

#[track_caller]
fn assert_three(host: &Host) {
    host.settle();
    assert_eq!(members(host), ["node2 false", "node3 false", "node4 false"]);
    assert_eq!(
        host.kubectl("-n kube-system get ds -l tier=control-plane -o jsonpath='{..numberReady}'"),
        "3 3 3"
    );
}

/// Each member's name, and whether it is a learner.
fn members(host: &Host) -> Vec<String> {
    let listed = host.sh("cd /etc/kubernetes/tls; etcdctl --endpoints https://127.0.0.1:2379 --cacert etcd/ca.crt \
        --cert etcd-client.crt --key etcd-client.key member list | awk -F', ' '{ print $3, $6 }' | sort");
    listed.lines().map(String::from).collect()
}

/// `None` while the API does not answer.
fn names_in_service(host: &Host, other: &Host) -> Option<bool> {
    let slices = host.run("kubectl get endpointslices -l kubernetes.io/service-name=kubernetes -o jsonpath='{..addresses}'");
    slices.succeeded().then(|| slices.stdout.contains(&other.address()))
}

pub fn controller_leader(host: &Host) -> String {
    let holder = host.run("kubectl -n kube-system get lease kube-controller-manager --request-timeout=2s -o jsonpath='{.spec.holderIdentity}'");
    holder.stdout.split('_').next().unwrap().to_owned()
}

/// The first host leads etcd. Were it to hang, writes on their way to it would be lost.
fn a_hung_member_holds_up_only_its_own_host([first, second, third]: [Host; 3]) {
    let others = Load::outside(&first, &[&first.url(), &second.url()]);
    // One that is frozen is killed. This one runs, and so is only passed over.
    let cut_off = "nft 'table inet cut { chain in { type filter hook input priority 0; tcp dport 2380 drop; tcp sport 2380 drop; }; }'";
    let faults: [&dyn Fn(); 2] = [&|| third.freeze("etcd"), &|| drop(third.sh(cut_off))];
    for (fault, cure) in faults.into_iter().zip(["true", "nft delete table inet cut"]) {
        let own = Load::outside(&first, &[&third.url()]);
        first.until_written_to();
        fault();
        third.until("kubectl create configmap a-$RANDOM --request-timeout=2s; sleep 1");
        let gap = own.stop().longest_write_gap();
        println!("that host's writes paused for {gap:.1} s");
        assert!(gap < 20.0, "its API server has waited for its keep-alives to fail");
        third.sh(cure);
        first.settle();
    }
    others.stop().assert_none_failed();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn two_hosts_join_at_once_and_carry_on_when_the_first_loses_power() {
    let lab = Lab::new();
    let hosts @ [first, second, _] = [2, 3, 4].map(|number| lab.host(number));
    let _balancer = three_hosts(&lab, hosts, "");
    let keys = hosts.map(|host| host.sh("sha256sum /etc/kubernetes/tls/apiserver.key"));
    assert!(keys[0] != keys[1] && keys[1] != keys[2]);
    assert_eq!(first.kubectl("get hosts -o jsonpath='{..revision}'"), "1 1 1");
    a_hung_member_holds_up_only_its_own_host(hosts);
    let load = Load::outside(&second, &[BALANCER]);
    second.until("test $(kubectl get leases -o name | wc -l) -gt 2");

    first.lab("halt", &[]).ok();
    eventually("the Service no longer names the dead host", || {
        names_in_service(&second, &first) == Some(false)
    });
    second
        .run("bootkube reset --yes")
        .fails_with(&["would lose its quorum", "node2 does not answer"]);
    second.run("bootkube reset --yes --node node4").fails_with(&["node4 is alive"]);
    first.lab("boot", &[]).ok();
    first.settle();
    eventually("the Service names it again", || names_in_service(&second, &first) == Some(true));

    let tally = load.stop();
    println!("writes paused for {:.1} s at most", tally.longest_write_gap());
    assert!(tally.longest_write_gap() < 15.0);
    tally.assert_no_write_lost(&first);
}

/// They keep their names and lose their program. Unlike a missing image, that fails a join only after it has begun.
fn spoil_images(host: &Host, word: &str) {
    let images = "ctr -n k8s.io images";
    host.sh(&format!(
        "{images} tag --force docker.io/lab/busybox:1 $({images} list -q | grep {word})"
    ));
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_join_takes_the_clusters_revision_and_a_failed_one_leaves_no_member() {
    let lab = Lab::new();
    let first = lab.host(2);
    let second = lab.host(3);
    first.start_cluster("");
    first.copy_to(&second, "/assets");
    first.sh("kubectl -n kube-system create secret generic plans --from-literal plan=dawn
        echo '# newer' >>/etc/kubernetes/files/audit-policy.yaml");
    second.sh("sed -i 's/secret: .*/secret: MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE=/' assets/tls/encryption.yaml
        echo 'maxPods: 7' >>assets/kubelet/config.yaml; sed -i s/--snapshot-count/--stale/ assets/static-manifests/etcd.yaml
        ctr -n k8s.io images remove $(ctr -n k8s.io images list -q | grep kube-scheduler)");

    let refused = second.run(JOIN);
    assert!(!refused.stderr.contains("learner"), "{}", refused.stderr);
    refused.fails_with(&["cannot pull registry.k8s.io/kube-scheduler"]);

    second.lab("load", &[]).ok();
    spoil_images(&second, "kube-scheduler:");
    let failed = second.run("bootkube join --control-plane --timeout 25s");
    failed.fails_with(&["container kube-scheduler has not started", "executable file not found"]);
    assert_eq!(members(&first), ["node2 false"]);
    assert_eq!(first.kubectl("get nodes,hosts -o name"), "node/node2\nhost.bootkube.io/node2");
    first.sh("bootkube status");

    second.lab("load", &[]).ok();
    println!("{}", second.sh(&format!("{JOIN} 2>&1")));
    let shared = "cd /etc/kubernetes; cat files/* tls/encryption.yaml kubelet/config.yaml";
    assert_eq!(second.sh(shared), first.sh(shared));
    assert_eq!(
        second.kubectl("-n kube-system get secret plans -o jsonpath='{.data.plan}' | base64 -d"),
        "dawn"
    );
    first.until("test \"$(kubectl get hosts -o jsonpath='{..revision}')\" = '2 2'; bootkube status | grep '2 of 2 voters'");

    first.sh("cd /etc/kubernetes/tls; until etcdctl --endpoints https://127.0.0.1:2379 --cacert etcd/ca.crt --cert etcd-client.crt \
        --key etcd-client.key member add stray --learner --peer-urls https://198.18.0.9:2380; do sleep 1; done");
    first.until("! bootkube status >/said && grep 'member 198.18.0.9 has no host' /said");
    first.sh("$(grep -o 'bootkube reset.*' /said) --yes");
    first.until("bootkube status");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn three_hosts_outlive_a_partition_a_blackout_and_a_dead_host() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|number| lab.host(number));
    let _balancer = three_hosts(&lab, hosts, "");
    let load = Load::outside(&second, &[BALANCER]);

    // The first host leads both etcd and the controllers.
    assert_eq!(controller_leader(&second), "node2");
    let leader = first.sh("pgrep -f ^kube-controller-manager");
    first.sh("nft 'table inet cut { chain in { type filter hook input priority 0; iifname eth0 drop; }; chain out { type filter hook output priority 0; oifname eth0 drop; }; }'");
    eventually("another controller manager leads", || {
        ["node3", "node4"].contains(&controller_leader(&second).as_str())
    });
    first.sh(&format!("test ! -e /proc/{leader}"));
    first.sh("nft delete table inet cut");
    first.settle();

    third.sh("mv /etc/kubernetes/manifests/etcd.yaml /");
    third.until("! pgrep -x etcd");
    third.until("kubectl create configmap without-local-etcd --request-timeout=3s --dry-run=server; kubectl get --raw /readyz");
    second.until("bootkube status | grep 'etcd on node4 is unhealthy'");
    third.sh("mv /etcd.yaml /etc/kubernetes/manifests");
    third.settle();

    let tally = load.stop();
    println!("writes paused for {:.1} s at most", tally.longest_write_gap());
    assert!(tally.longest_write_gap() < 15.0);
    let load = Load::outside(&second, &[BALANCER]);
    second.until("kubectl get --raw /readyz; sleep 1");
    hosts.iter().for_each(|host| drop(host.lab("halt", &[]).ok()));
    hosts.iter().for_each(|host| drop(host.lab("boot", &[]).ok()));
    hosts.iter().for_each(|host| host.until("bootkube status"));
    tally.assert_no_write_lost(&third);
    load.stop().assert_no_write_lost(&third);

    first.lab("destroy", &[]).ok();
    let first = lab.host(2);
    second.copy_to(&first, "/assets");
    first.run("bootkube start").fails_with(&["is running already", "join --control-plane"]);
    first.run(JOIN).fails_with(&["bootkube reset --node node2"]);
    first.sh("bootkube reset --yes");
    second.sh("bootkube reset --yes --node node2");
    spoil_images(&first, "etcd:");
    first
        .run("bootkube join --control-plane --timeout 40s")
        .fails_with(&["gave up on this host's etcd"]);
    first.lab("load", &[]).ok();
    assert_eq!(members(&second), ["node3 false", "node4 false"], "the learner is gone");
    join_at_once(&second, &[first], BALANCER);

    third.kubectl("label node node4 node-role.kubernetes.io/control-plane-");
    third.until("! pgrep 'kube-(apiserver|controller|scheduler)' && ! ls /etc/kubernetes/manifests/bootstrap*");
    assert_has(&third.sh("bootkube status"), &["retired"]);
    third.sh("bootkube reset --yes");
    assert_eq!(members(&second), ["node2 false", "node3 false"]);
    assert_eq!(second.kubectl("get nodes -o name"), "node/node2\nnode/node3");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn three_hosts_take_edits_and_an_upgrade_and_recover_from_losing_two() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|number| lab.host_with(number, "1.33.4"));
    let _balancer = three_hosts(&lab, hosts, "--kubernetes-version v1.33.4");
    hosts.iter().for_each(|host| drop(host.lab("load", &["1.34.3"]).ok()));
    let load = Load::outside(&first, &[BALANCER]);

    first.edit_well(API_SERVER, "--event-ttl=2h");
    hosts.iter().for_each(|host| host.until_kept(API_SERVER, "--event-ttl=2h"));
    first.edit_badly(API_SERVER, &UNKNOWN_FLAG);
    first.runs_a_new_deployment();
    assert_eq!(
        first.kubectl(
            "-n kube-system get ds kube-apiserver -o jsonpath='{.status.updatedNumberScheduled}'"
        ),
        "1"
    );
    assert_eq!(first.covered(API_SERVER).len(), 1, "a bad edit stops at the first host");
    first.undo(API_SERVER);
    println!("{}", second.sh("bootkube upgrade --kubernetes-version v1.34.3 2>&1"));
    assert_eq!(third.sh("bootkube status | grep -c 'self-hosted  v1.34.3'"), "9");
    hosts.iter().for_each(|host| host.until_kept(CONTROLLER_MANAGER, "v1.34.3"));
    hosts.iter().for_each(|host| drop(host.sh("bootkube certs renew; bootkube certs check")));
    let tally = load.stop();
    tally.assert_none_failed();

    third.sh("bootkube backup --output /backup");
    third
        .run("bootkube recover --from /backup --move-data-aside")
        .fails_with(&["still has a quorum"]);
    [first, second].iter().for_each(|host| drop(host.lab("destroy", &[]).ok()));
    println!(
        "{}",
        third.sh(
            "bootkube recover --from /backup --move-data-aside 2>&1; ls -d /var/lib/etcd/member.2*"
        )
    );
    tally.assert_no_write_lost(&third);
    third.runs_a_new_deployment();
    join_at_once(&third, &[lab.host(2), lab.host(3)], BALANCER);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn status_names_a_member_that_takes_itself_for_the_only_voter() {
    let lab = Lab::new();
    let [first, second] = [2, 3].map(|number| lab.host(number));
    first.start_cluster("");
    first.copy_to(&second, "/assets");
    second.sh(JOIN);
    first.sh("bootkube status");
    // As in the real fault, the other member is never told, and waits for a leader.
    second.sh("nft 'table inet cut { chain in { type filter hook input priority 0; tcp dport 2380 drop; tcp sport 2380 drop; }; }'");
    first.sh("sed -i 's/^\\( *\\)- etcd$/&\\n\\1- --force-new-cluster/' /etc/kubernetes/manifests/etcd.yaml");
    first.until("bootkube status | grep 'etcd on node2 takes itself for the only voter'");
}

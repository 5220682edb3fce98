//! What a host loses or a network drops: records, routes, packet rules, links and packets.

use std::thread::sleep;
use std::time::Duration;

use crate::endpoint::{ADDRESS, VIRTUAL, holder, three_and, without};
use crate::support::{Host, Lab, Load, Project, eventually};

/// Prints how long after `harm` the `check` passes again.
#[track_caller]
fn comes_back(host: &Host, harm: &str, check: &str) {
    let took = host.sh(&format!(
        "{check}; {harm}; began=$(date +%s%3N); timeout 20 bash -c 'until {check}; do sleep 0.05; done' >&2; echo $(($(date +%s%3N) - began))"
    ));
    println!("after `{harm}`, `{check}` passed in {} ms", took.lines().last().unwrap());
}

#[test]
fn damaged_records_and_flushed_rules_and_routes_come_back() {
    let lab = Lab::new();
    let [first, worker] = [2, 3].map(|it| lab.host(it));
    let project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "--no-taint", &[worker]);

    first.serve("web", &first);
    first.run("kubectl exec web -- wget -T 5 http://10.3.0.200").fails_with(&["unreachable"]);
    comes_back(&worker, "nft flush ruleset", "nft list table inet bootkube");
    worker.until("curl -fskm 1 https://10.3.0.1/readyz");
    comes_back(&first, "nft flush ruleset", "iptables -t nat -S | grep -q default/kubernetes");
    worker.write(
        "/etc/systemd/network/eth0.network",
        "[Match]\nName=eth0\n[Network]\nAddress=198.18.0.3/24\nGateway=198.18.0.1\n",
    );
    worker.sh("chmod a+r /etc/systemd/network/*; systemctl start systemd-networkd");
    worker.until("networkctl status eth0 | grep -q eth0.network; ip route show proto 98 | grep -q 198.18.0.2");
    let reconfigure = "networkctl reconfigure eth0; sleep 0.2";
    comes_back(&worker, reconfigure, "ip route show proto 98 | grep -q 198.18.0.2");
    comes_back(&worker, "ip route flush proto 98", "ip route show proto 98 | grep -q 198.18.0.2");

    worker.sh("truncate -s 0 /var/lib/bootkube/host.*json");
    let while_stopped = |host: Host, records: &str| {
        host.sh(&format!("systemctl stop bootkube-agent; cd /var/lib/bootkube; truncate -s 0 {records}; systemctl start bootkube-agent"));
        host.until("test -z \"$(find /var/lib/bootkube -name '*.json' -empty)\"");
    };
    while_stopped(first, "{specs,history}/*.json {host,given,membership,node}.*json revision.json");
    worker.until("test -s /var/lib/bootkube/host.json");
    while_stopped(worker, "{way,given,revision}.*json host.previous.json");
    project.run("bootkube status --wait --timeout 1m").ok();
    first.sh("bootkube backup --output /backup.tar.gz");
    first.cut_power();
    project.run("bootkube status --wait --timeout 2m").ok();
    project.assert_no_difference();
    first.sh(
        "bootkube reset --yes --force; test ! -e /etc/kubernetes; ! ip rule | grep unreachable",
    );
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn lost_packets_cut_no_watch_and_the_election_outlives_its_links() {
    let lab = Lab::new();
    let worker = lab.host(5);
    let (project, hosts) = three_and(&lab, &[worker]);
    let held_by = holder(&hosts, ADDRESS);
    let standbys = without(&hosts, held_by);
    let lose = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} device eth0 priority 0; numgen random mod 100 < 5 drop; }}"
        )
    };
    let lossy = [worker, standbys[0]];
    for host in lossy {
        host.sh(&format!("nft 'table netdev loss {{ {}; {}; }}'", lose("ingress"), lose("egress")));
    }
    let watch = "curl -sN --cacert /assets/tls/ca.crt --cert /assets/tls/admin.crt --key /assets/tls/admin.key \
        'https://127.0.0.1:6443/api/v1/namespaces/kube-public/secrets?watch=1&timeoutSeconds=900'";
    let held = || {
        hosts
            .map(|host| host.sh("journalctl -u bootkube-agent | grep -c 'this host holds' || true"))
    };
    let before = held();
    let cut =
        worker.sh(&format!("for n in $(seq 20); do (timeout 300 {watch} || echo $?) & done; wait"));
    assert_eq!(cut.lines().collect::<Vec<_>>(), ["124"; 20], "a watch ended before its time");
    assert_eq!(held(), before, "the address has moved");
    lossy.iter().for_each(|host| drop(host.sh("nft delete table netdev loss")));

    for host in &standbys {
        let make = format!(
            "ip address flush eth0; ip link add br0 up type bridge; ip link set eth0 master br0
            ip address add {}/24 dev br0; ip route add default via 198.18.0.1",
            host.address()
        );
        host.sh(&format!("{make}; sleep 3; ip link del br0"));
        host.until("bootkube status | grep 'cannot hold the virtual address'");
        host.sh(&make);
        project.run("bootkube status --wait").ok();
    }
    let held_by = holder(&hosts, ADDRESS);
    let (outside, inside) = (Load::outside(&worker, &[VIRTUAL]), Load::through_door(&worker));
    held_by.until_written_to();
    held_by.lab("halt", &[]).ok();
    eventually("the address answers again", || {
        lab.outside(&format!("curl -fskm 1 --noproxy '*' {VIRTUAL}/readyz")).succeeded()
    });
    sleep(Duration::from_secs(8));
    let gaps = (outside.stop().longest_gap(), inside.stop().longest_gap());
    println!("outside, the API paused for {:.1} s, and for the worker {:.1} s", gaps.0, gaps.1);
    assert!(gaps.0.max(gaps.1) < 5.0);
}

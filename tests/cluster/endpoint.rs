//! Highly available with no load balancer: the door of each host, and the virtual address.

use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use crate::support::events::API_SERVER;
use crate::support::{Clients, Host, Lab, Load, Project, assert_has, eventually};
use crate::three_hosts::{BALANCER, balancer, join_at_once};

pub const ADDRESS: &str = "198.18.0.100";
pub const VIRTUAL: &str = "https://198.18.0.100:6443";

const NOT_READY: &str =
    "get events --field-selector reason=NodeNotReady -o jsonpath='{..involvedObject.name}'";

/// A project whose endpoint is the virtual address.
pub fn on_virtual_address(mut project: Project) -> Project {
    project.config["api-servers"] = Value::Null;
    project.config["virtual-address"] = ADDRESS.into();
    project
}

/// Three control-plane hosts behind the virtual address, and these workers.
pub fn three_and<'a>(lab: &'a Lab, workers: &[Host]) -> (Project<'a>, [Host; 3]) {
    let hosts = [2, 3, 4].map(|it| lab.host(it));
    let project = on_virtual_address(Project::new(lab, 3, ""));
    project.boot(&hosts[0], "", workers);
    join_at_once(&hosts[0], &hosts[1..], VIRTUAL);
    (project, hosts)
}

fn holders(hosts: &[Host], address: &str) -> Vec<Host> {
    let holds = |host: &Host| host.run(&format!("ip address | grep ' {address}/'")).succeeded();
    hosts.iter().copied().filter(holds).collect()
}

/// Waits until there is exactly one.
#[track_caller]
pub fn holder(hosts: &[Host], address: &str) -> Host {
    let mut found = Vec::new();
    eventually("one host holds the address", || {
        found = holders(hosts, address);
        found.len() == 1
    });
    found[0]
}

pub fn without(hosts: &[Host], left_out: Host) -> Vec<Host> {
    hosts.iter().copied().filter(|it| it.name() != left_out.name()).collect()
}

/// Returns the holder, and for how many seconds at most a client outside and the worker were not served.
fn strike(hosts: &[Host], worker: Host, fault: impl Fn(Host)) -> (Host, f64, f64) {
    let struck = holder(hosts, ADDRESS);
    let others = without(hosts, struck);
    let outside = Load::outside(&worker, &[VIRTUAL]);
    let inside = Load::through_door(&worker);
    others[0].until_written_to();
    fault(struck);
    holder(&others, ADDRESS);
    sleep(Duration::from_secs(8));
    let outside = outside.stop();
    let inside = inside.stop();
    let gaps = (outside.longest_gap(), inside.longest_gap());
    println!("outside, the API paused for {:.1} s, and for the worker {:.1} s", gaps.0, gaps.1);
    outside.assert_no_write_lost(&others[0]);
    inside.assert_no_write_lost(&others[0]);
    (struck, gaps.0, gaps.1)
}

#[test]
fn a_default_render_grows_to_four_hosts_and_takes_a_virtual_address_that_outlives_its_holder() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|it| lab.host(it));
    let worker = lab.host(5);
    let mut project = Project::new(&lab, 3, "");
    project.config["api-servers"] = Value::Null;
    project.boot(&first, "", &[]);
    [second, third, worker].iter().for_each(|host| first.copy_to(host, "/assets"));
    let load = Load::outside(&first, &[&first.url()]);

    worker.write("/token", &first.sh("bootkube token create"));
    worker.sh("bootkube join --kubeconfig /token");
    second
        .run("bootkube join --control-plane")
        .fails_with(&["no other host can reach", "--server"]);
    for host in [second, third] {
        host.sh(&format!("bootkube join --control-plane --server {}", first.url()));
    }
    first.settle();

    let by_first = format!("--server {}", first.url());
    project.config["virtual-address"] = worker.address().into();
    project.apply(&by_first).fails_with(&["198.18.0.5 is in use"]);
    project.config["virtual-address"] = ADDRESS.into();
    let kubelet = worker.sh("pgrep -x kubelet");
    project.apply(&by_first).ok();
    project.assert_no_difference();
    load.stop().assert_none_failed();
    assert_eq!(worker.sh("pgrep -x kubelet"), kubelet);
    assert_has(&first.sh("bootkube token create"), &[&format!("server: {VIRTUAL}")]);
    let holds = format!("{} holds the virtual address", holder(&hosts, ADDRESS).name());
    first.until(&format!("bootkube status | grep '{holds}'"));

    let (dead, outside, inside) = strike(&hosts, worker, |it| drop(it.lab("halt", &[]).ok()));
    assert!(outside.max(inside) < 8.0, "a client was still not served when it stopped");
    assert!(!without(&hosts, dead)[0].kubectl(NOT_READY).contains(&worker.name()));
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn the_address_outlives_any_fault_of_its_holder_a_lost_quorum_a_blackout_and_a_reset() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|it| lab.host(it));
    let worker = lab.host(5);
    for (address, words) in [("198.18.0.1", "is in use"), ("192.0.2.7", "is on no link")] {
        first.sh(&format!("bootkube render --asset-dir {address} --virtual-address {address}"));
        first.run(&format!("bootkube start --asset-dir {address}")).fails_with(&[words]);
    }
    on_virtual_address(Project::new(&lab, 3, "")).boot(&first, "", &[worker]);
    first.sh(&format!(
        "systemctl stop bootkube-agent; sleep 5; curl -fsk {VIRTUAL}/readyz; systemctl start bootkube-agent"
    ));
    join_at_once(&first, &[second, third], VIRTUAL);

    let clients = Clients::at(&first, VIRTUAL);
    first.edit_well(API_SERVER, "--event-ttl=2h");
    clients.assert_none_failed();

    let script = |script: &'static str| move |host: Host| drop(host.sh(script));
    let power = |verb: &'static str| move |host: Host| drop(host.lab(verb, &[]).ok());
    let faults: [[&dyn Fn(Host); 2]; 3] = [
        [&power("halt"), &power("boot")],
        [&|host| host.plug(false), &|host| host.plug(true)],
        [
            &script("systemctl kill --signal STOP bootkube-agent"),
            &script("systemctl kill --signal CONT bootkube-agent"),
        ],
    ];
    let pauses = faults.map(|[fault, cure]| {
        let (struck, outside, inside) = strike(&hosts, worker, fault);
        assert_eq!(holders(&hosts, ADDRESS).len(), 1);
        cure(struck);
        struck.settle();
        (outside, inside)
    });
    assert!(!first.kubectl(NOT_READY).contains(&worker.name()));

    let last = without(&hosts, holder(&hosts, ADDRESS))[0];
    without(&hosts, last).into_iter().for_each(power("halt"));
    holder(&[last], ADDRESS);
    [last, worker].into_iter().for_each(power("halt"));
    power("boot")(worker);
    sleep(Duration::from_secs(15));
    hosts.into_iter().for_each(power("boot"));
    first.settle();
    first.serve("web", &worker);
    first.resolves_names();

    let leaving = holder(&hosts, ADDRESS);
    let load = Load::outside(&worker, &[VIRTUAL]);
    leaving.until_written_to();
    leaving.sh("bootkube reset --yes");
    holder(&hosts, ADDRESS).until_written_to();
    load.stop().assert_only_those_in_flight_failed();
    assert!(pauses.iter().all(|&(outside, inside)| outside.max(inside) < 5.0), "{pauses:?}");
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn the_endpoint_moves_to_a_virtual_address_every_host_is_replaced_and_the_worker_finds_them() {
    let lab = Lab::new();
    let old @ [first, ..] = [2, 3, 4].map(|it| lab.host(it));
    let worker = lab.host(5);
    let mut project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "", &[worker]);
    join_at_once(&first, &old[1..], &first.url());

    let clients = Clients::of(&first);
    let inside = Load::through_door(&worker);
    project = on_virtual_address(project);
    project.apply("").fails_with(&["give --server"]);
    project.apply(&format!("--server {}", first.url())).ok();
    clients.assert_none_failed();
    inside.stop().assert_none_failed();

    let new = old.map(|host| {
        host.sh("bootkube reset --yes");
        host.lab("destroy", &[]).ok();
        let new = lab.host(host.number() + 10);
        new.put(&project.desk.path("assets"), "/assets");
        new.sh("bootkube join --control-plane");
        new.settle();
        new
    });
    worker.cut_power();
    new[0].serve("web", &worker);
    new[0].resolves_names();
    worker.until("! ss -Htn state established | grep -E '198.18.0.([234]|100):6443'");
    project.assert_no_difference();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_worker_outlives_the_operators_balancer_and_a_node_with_no_agent_uses_it() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    let balancer = balancer(&lab);
    Project::new(&lab, 3, BALANCER).boot(&first, "", &[worker]);
    let theirs = lab.host(4);
    first.copy_to(&theirs, "/assets");
    theirs.sh("install -D /usr/local/bin/bootkube /opt/bin/bootkube
        sed 's|/etc/kubernetes/tls|/assets/tls|' assets/kubelet/config.yaml >/kubelet.yaml
        systemd-run kubelet --config /kubelet.yaml --bootstrap-kubeconfig /assets/auth/kubeconfig-kubelet --kubeconfig /kubeconfig");
    theirs.until("curl -fskm 2 https://10.3.0.1/readyz; ip route show proto 98 | grep 198.18.0.2");

    drop(balancer);
    worker.cut_power();
    first.serve("web", &worker);
    first.resolves_names();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_virtual_address_moves_in_an_ipv6_only_cluster() {
    let lab = Lab::new();
    let address = "fd00:18::100";
    let hosts @ [first, ..] = [2, 3, 4].map(|it| lab.host(it));
    let url = "https://[fd00:18::100]:6443";
    for host in hosts {
        host.sh("ip -4 addr flush dev eth0; echo 'nameserver fd00:18::1' >/etc/resolv.conf");
    }
    first.start_cluster(&format!(
        "--pod-cidr fd00:2::/56 --service-cidr fd00:3::/108 --virtual-address {address} --api-servers '{url}'"
    ));
    join_at_once(&first, &hosts[1..], url);
    let dead = holder(&hosts, address);
    let load = Load::outside(&first, &[url]);
    first.until_written_to();
    dead.lab("halt", &[]).ok();
    let next = holder(&without(&hosts, dead), address);
    next.until_written_to();
    let tally = load.stop();
    println!("outside, the API paused for {:.1} s", tally.longest_gap());
    assert!(tally.longest_gap() < 5.0);
    tally.assert_no_write_lost(&next);
}

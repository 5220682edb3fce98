//! Hosts that get another address.

use std::time::Instant;

use serde_json::json;

use crate::endpoint::{VIRTUAL, on_virtual_address, three_and};
use crate::support::{Host, Lab, Project, assert_has};

/// Waits for the cluster to be well, with `host` known only at the address of `number`.
#[track_caller]
fn assert_heals(project: &Project, asked: &Host, host: &Host, number: u8) {
    let began = Instant::now();
    project.run("bootkube status --wait --timeout 3m").ok();
    println!("{} healed in {:.1?}", host.name(), began.elapsed());
    let known = asked
        .kubectl(&format!("get node {} -o jsonpath='{{..addresses[0].address}}'", host.name()));
    assert_eq!(known, format!("198.18.0.{number}"));
    assert_eq!(asked.kubectl("get configmap kept -o jsonpath='{.data.a}'"), "b");
    asked.until(&format!("kubectl get --raw /api/v1/nodes/{}/proxy/healthz", host.name()));
}

fn peer_urls(host: &Host) -> String {
    host.sh("cd /etc/kubernetes/tls; etcdctl --cacert etcd/ca.crt --cert etcd-client.crt --key etcd-client.key \
        --endpoints https://127.0.0.1:2379 member list | cut -d, -f4 | sort | xargs")
}

fn change_etcd(project: &mut Project) {
    project.push("extra-arg", json!("etcd=--log-level=warn"));
    project.apply("").ok();
    project.assert_no_difference();
}

#[test]
fn a_sole_host_and_a_worker_boot_with_new_addresses_and_heal() {
    let lab = Lab::new();
    let [first, worker] = [2, 3].map(|it| lab.host(it));
    let mut project = on_virtual_address(Project::new(&lab, 3, ""));
    project.boot(&first, "--no-taint", &[worker]);
    first.kubectl("create configmap kept --from-literal a=b");

    first.boot_as(12);
    assert_heals(&project, &first, &first, 12);
    assert_eq!(peer_urls(&first), "https://198.18.0.12:2380");
    worker.boot_as(13);
    assert_heals(&project, &first, &worker, 13);
    first.until("test \"$(kubectl get endpointslices -l kubernetes.io/service-name=kubernetes -o jsonpath='{..addresses[0]}')\" = '198.18.0.12 198.18.0.12'");
    first.serve("web", &worker);
    first.resolves_names();
    change_etcd(&mut project);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn one_of_three_heals_with_or_without_a_reboot_and_all_three_with_the_cure_that_status_names() {
    let lab = Lab::new();
    let worker = lab.host(5);
    let (mut project, hosts @ [first, second, third]) = three_and(&lab, &[worker]);
    first.kubectl("create configmap kept --from-literal a=b");

    second.boot_as(13);
    assert_heals(&project, &first, &second, 13);
    third.sh("ip address del 198.18.0.4/24 dev eth0; ip address add 198.18.0.14/24 dev eth0; ip route replace default via 198.18.0.1");
    assert_heals(&project, &first, &third, 14);
    assert_eq!(
        peer_urls(&first),
        "https://198.18.0.13:2380 https://198.18.0.14:2380 https://198.18.0.2:2380"
    );
    change_etcd(&mut project);

    hosts.iter().for_each(|host| drop(host.lab("halt", &[]).ok()));
    hosts.iter().for_each(|host| host.boot_as(20 + host.number()));
    first.until("bootkube status | grep 'give one of them its old address'");
    first.sh("ip address add 198.18.0.2/24 dev eth0");
    assert_heals(&project, &first, &third, 24);
    first.sh("ip address del 198.18.0.2/24 dev eth0");
    assert_heals(&project, &first, &first, 22);
    assert_eq!(
        peer_urls(&first),
        "https://198.18.0.22:2380 https://198.18.0.23:2380 https://198.18.0.24:2380"
    );
    assert_has(&first.sh("bootkube token create"), &[VIRTUAL]);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_address_of_the_operators_is_kept_and_a_worker_that_has_lost_its_way_is_told() {
    let lab = Lab::new();
    let [first, worker] = [2, 3].map(|it| lab.host(it));
    let mut project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "--node-ip 198.18.0.2", &[worker]);
    first.kubectl("create configmap kept --from-literal a=b");

    first.boot_as(12);
    first.until(
        "bootkube status | grep 'has lost its address 198.18.0.2, which it was told to keep'",
    );
    first
        .run("bootkube renumber --node-ip 198.18.0.99")
        .fails_with(&["is not an address of this host"]);
    first.sh("bootkube renumber --node-ip 198.18.0.12");
    first
        .until("bootkube status 2>&1 | grep 'run `bootkube renumber --control-plane 198.18.0.12`'");
    worker
        .run("bootkube renumber --control-plane 198.18.0.1")
        .fails_with(&["no API server of this cluster"]);
    worker.sh("bootkube renumber --control-plane 198.18.0.12");
    assert_has(
        &first.sh("bootkube status --wait 2>&1"),
        &["bootkube apply --server https://198.18.0.12:6443"],
    );

    project.config["api-servers"] = "https://198.18.0.12:6443".into();
    project.apply("--server https://198.18.0.12:6443").ok();
    assert_heals(&project, &first, &first, 12);
    assert_eq!(first.status()["warnings"], json!([]));

    first.sh("bootkube reset --yes --force");
    first.boot_as(22);
    project.config["api-servers"] = "https://198.18.0.22:6443".into();
    project.render();
    first.put(&project.desk.path("assets"), "/assets");
    first.sh("bootkube start");
    first.until("journalctl -u bootkube-agent | grep 'member at https://198.18.0.22:2380'");
    assert_eq!(peer_urls(&first), "https://198.18.0.22:2380");
}

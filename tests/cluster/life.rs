//! Upgrades, certificates and recovery, on one host.

use std::thread::sleep;
use std::time::Duration;

use crate::support::events::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER};
use crate::support::{Host, Lab, Load, assert_has, eventually};

const IMAGES: &str =
    "-n kube-system get ds -l '!bootkube.io/proof' -o jsonpath='{..containers[*].image}'";

fn cluster_on_1_33(lab: &Lab) -> Host {
    let host = lab.host_with(2, "1.33.4");
    host.start_cluster("--kubernetes-version v1.33.4");
    host.serve("web", &host);
    host.resolves_names();
    host
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_interrupted_upgrade_resumes_and_fails_no_request() {
    let lab = Lab::new();
    let host = cluster_on_1_33(&lab);
    host.edit_well(SCHEDULER, "--log-flush-frequency=7s");
    let before = host.kubectl(IMAGES);
    let web = host.sh("pgrep httpd -o");
    let loads = [Load::outside(&host, &[&host.url()]), Load::on(&host, &["https://10.3.0.1:443"])];
    let upgrade = "bootkube upgrade --kubeconfig assets/auth/kubeconfig --kubernetes-version";

    host.run(&format!("{upgrade} v1.35.0")).fails_with(&["skip a minor version"]);
    host.run(&format!("{upgrade} v1.34.3")).fails_with(&["node2 cannot get the image"]);
    assert_has(
        &host.sh(&format!("{upgrade} v1.34.3 --dry-run")),
        &["kube-proxy:v1.33.4", "kube-proxy:v1.34.3"],
    );
    assert_eq!(host.kubectl(IMAGES), before);

    host.lab("load", &["1.34.3"]).ok();
    host.sh(&format!(
        ": >/run/steps; {upgrade} v1.34.3 2>/run/steps & timeout 120 sh -c 'until grep -q kube-controller /run/steps; do sleep 0.1; done'; kill -KILL $!"
    ));
    let unfinished =
        ["`bootkube upgrade --kubernetes-version v1.34.3` is unfinished", "to go on, run"];
    host.run(&format!("{upgrade} v1.34.2")).fails_with(&unfinished);
    host.run("bootkube status").fails_with(&unfinished);
    assert_has(
        &host.sh(&format!("{upgrade} v1.34.3 2>&1")),
        &["Resuming", "node2  v1.33.4", "bootkube render"],
    );

    loads.map(Load::stop).iter().for_each(|tally| tally.assert_none_failed());
    assert_eq!(host.kubectl(IMAGES), before.replace("v1.33.4", "v1.34.3"));
    assert_has(&host.kubectl("get --raw /version"), &["v1.34.3"]);
    host.sh("pgrep -f '^kube-scheduler .*--log-flush-frequency=7s'; bootkube status");
    assert_eq!(host.sh("pgrep httpd -o"), web, "the workload was restarted");
    host.resolves_names();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_upgrade_that_crashes_is_rolled_back_and_fails_no_request() {
    let lab = Lab::new();
    let host = cluster_on_1_33(&lab);
    // In this release the controller manager's image holds the wrong program.
    for (name, from) in [
        (API_SERVER, API_SERVER),
        (CONTROLLER_MANAGER, SCHEDULER),
        (SCHEDULER, SCHEDULER),
        ("kube-proxy", "kube-proxy"),
    ] {
        host.sh(&format!(
            "ctr -n k8s.io images tag registry.k8s.io/{from}:v1.33.4 registry.k8s.io/{name}:v1.33.9"
        ));
    }
    let before = host.kubectl(IMAGES);
    let load = Load::on(&host, &[&host.url(), "https://10.3.0.1:443"]);
    host.run("bootkube upgrade --kubernetes-version v1.33.9").fails_with(&[
        "was undone",
        "kube-controller-manager did not become healthy on node2",
        "not found",
    ]);
    load.stop().assert_none_failed();
    assert_eq!(host.kubectl(IMAGES), before);
    host.sh("bootkube status; bootkube upgrade --kubernetes-version v1.33.8 --dry-run");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn certificates_renew_themselves_even_after_expiring_while_the_host_was_off() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.start_cluster("--cert-lifetime 90s");
    host.serve("web", &host);
    let load = Load::on(&host, &[&host.url(), "https://10.3.0.1:443"]);
    let expiry =
        || host.sh("bootkube certs check --within 0s | awk '$1 == \"apiserver\" { print $2 }'");
    for _ in 0..2 {
        let before = expiry();
        eventually("the certificates are renewed", || expiry() != before);
    }
    host.runs_a_new_deployment();
    load.stop().assert_none_failed();

    host.lab("halt", &[]).ok();
    sleep(Duration::from_secs(91));
    host.lab("boot", &[]).ok();
    host.settle();
    host.runs_a_new_deployment();
    host.resolves_names();

    host.sh("bootkube certs renew --api-server-alt-names api.example.test");
    host.until("curl -fsS --cacert assets/tls/ca.crt --resolve api.example.test:6443:127.0.0.1 https://api.example.test:6443/readyz");

    // By now the assets have expired too, as if they had waited long for their first boot.
    host.run("bootkube certs check --asset-dir assets").fails_with(&["admin"]);
    assert_has(&host.sh("bootkube reset --yes --delete-data; bootkube start 2>&1"), &["renewed"]);
    host.kubectl("--kubeconfig assets/auth/kubeconfig get nodes");
}

/// Writes /backup, and returns the command's peak in kilobytes.
fn memory_of_backup(host: &Host) -> u32 {
    let peak = "import resource, subprocess as s; s.run('bootkube backup --output /backup'.split(), check=True); \
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
    host.sh(&format!("python3 -c \"{peak}\"")).parse().unwrap()
}

#[test]
fn a_backup_brings_the_cluster_back_on_a_blank_host() {
    let lab = Lab::new();
    let host = lab.host(2);
    let worker = lab.host(3);
    host.start_cluster("--extra-arg etcd=--data-dir=/mnt/ssd/etcd");
    host.copy_to(&worker, "/assets/auth");
    worker.sh("bootkube join --kubeconfig /assets/auth/kubeconfig-kubelet");
    host.serve("web", &worker);
    host.kubectl("create secret generic plans --from-literal=plan=dawn");
    let small = memory_of_backup(&host);
    host.sh("for n in $(seq 80); do head -c 1000000 /dev/urandom | etcdctl --endpoints https://127.0.0.1:2379 \
        --cacert assets/tls/etcd-client-ca.crt --cert assets/tls/etcd-client.crt --key assets/tls/etcd-client.key put /ballast/$n; done");
    let web = worker.sh("pgrep httpd -o");

    let before = Load::outside(&host, &[&host.url()]);
    let during = Load::outside(&host, &[&host.url()]);
    host.until("test $(kubectl get leases -o name | wc -l) -gt 10");
    let before = before.stop();
    let kilobytes = memory_of_backup(&host);
    during.stop().assert_none_failed();
    println!("the backup took {kilobytes} kB of memory, and {small} kB without the ballast");
    assert!(kilobytes < small + 15_000);
    assert_eq!(host.sh("test $(stat -c %s /backup) -gt 80000000; stat -c %a /backup"), "600");
    host.run("bootkube recover --from /backup")
        .fails_with(&["/mnt/ssd/etcd holds etcd data", "--move-data-aside"]);
    host.kubectl("create configmap too-late");
    host.copy_to(&worker, "/backup");

    host.lab("destroy", &[]).ok();
    let host = lab.host(2);
    worker.copy_to(&host, "/backup");
    host.run("head -c -1 /backup >/cut; bootkube recover --from /cut").fails_with(&["is damaged"]);
    host.sh("test ! -e /etc/kubernetes; test ! -e /var/lib/bootkube");
    println!("{}", host.sh("bootkube recover --from /backup 2>&1"));

    before.assert_no_write_lost(&host);
    let old_kubeconfig = "command kubectl --kubeconfig /assets/auth/kubeconfig";
    assert_eq!(
        worker.sh(&format!(
            "{old_kubeconfig} get secret plans -o jsonpath='{{.data.plan}}' | base64 -d"
        )),
        "dawn"
    );
    host.run("kubectl get configmap too-late").fails_with(&["NotFound"]);
    host.serve("new", &worker);
    host.call("new", "web");
    assert_eq!(worker.sh("pgrep httpd -o"), web, "the worker's pod was restarted");
    host.sh("test -d /mnt/ssd/etcd/member; bootkube reset --yes --delete-data; test -z \"$(ls -A /mnt/ssd/etcd)\"");
}

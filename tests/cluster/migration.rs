//! A cluster that a released build has made comes to this build, and can then use every command.

use std::path::Path;

use serde_json::json;

use crate::support::events::{API_SERVER, SCHEDULER};
use crate::support::mirror::KUBELETS;
use crate::support::{Clients, Host, Lab, MIRROR, assert_has, lab_extra_args};

const JOIN: &str = "join --kubeconfig /assets/auth/kubeconfig-kubelet";
const AS_ADMINISTRATOR: &str = "kubectl --kubeconfig assets/auth/kubeconfig";

#[test]
#[ignore = "it needs a build of commit 83791c5: run hack/soak"]
fn a_cluster_of_format_1_comes_to_this_build_with_no_failed_request() {
    let lab = Lab::new();
    let hosts @ [first, worker, spare] = old_cluster(&lab, 1, "");
    let before = settings(hosts);
    let clients = Clients::of(&first);
    assert_has(&first.run("bootkube status 2>&1").stdout, &["agent --install"]);
    spare.run(&format!("bootkube {JOIN}")).fails_with(&["agent --install"]);
    first.sh("bootkube backup --output /between; bootkube backup --verify /between");
    an_agent_that_is_put_back_finds_its_records(&first, "shared");

    worker.sh("bootkube agent --install");
    first.sh("bootkube agent --install");
    worker.until("grep https://127.0.0.1:6443 /etc/kubernetes/auth/kubelet.kubeconfig");
    nothing_has_changed(hosts, &before);
    // Scripts of that day bring back what the agents have withdrawn.
    first.kubectl("apply -f assets/manifests");
    first.until("test -z \"$(kubectl get clusterrolebinding bootkube:approve-node-client --ignore-not-found)\"");
    first.settle();

    every_command_works(&lab, hosts, clients, "");
}

#[test]
#[ignore = "it needs a build of commit a715709: run hack/soak"]
fn a_cluster_of_format_2_comes_to_this_build_with_no_failed_request() {
    let lab = Lab::new();
    let secrets = "--secrets-dir secrets";
    let hosts @ [first, _, spare] = old_cluster(&lab, 2, secrets);
    let before = settings(hosts);
    let clients = Clients::of(&first);
    first.sh("bootkube status");
    let too_old = ["node2 is older than this bootkube", "upgrade --agents"];
    first.run("bootkube upgrade --kubernetes-version v1.34.3").fails_with(&too_old);
    spare.run("bootkube join --control-plane").fails_with(&too_old);
    an_agent_that_is_put_back_finds_its_records(&first, "key");

    first.sh("bootkube upgrade --agents");
    nothing_has_changed(hosts, &before);
    every_command_works(&lab, hosts, clients, secrets);
}

fn render_flags(version: &str) -> String {
    format!(
        "--extra-arg {} --network-provider bridge --api-servers https://198.18.0.2:6443 --kubernetes-version {version}",
        lab_extra_args().join(" --extra-arg ")
    )
}

/// A control-plane host and a worker, each with a hand edit, and a blank host. All have the build `old`.
fn old_cluster(lab: &Lab, format: u32, flags: &str) -> [Host; 3] {
    let old = std::env::var(format!("BOOTKUBE_FORMAT_{format}")).expect("hack/soak sets this");
    let hosts @ [first, worker, spare] = [2, 3, 4].map(|number| lab.host_with(number, "1.33.4"));
    for host in hosts {
        host.put(Path::new(&old), "/usr/local/bin/old");
        host.lab("load", &["1.34.3"]).ok();
    }
    first.sh(&format!("old render {} {flags}; old start --no-taint", render_flags("v1.33.4")));
    first.sh(
        "kubectl create secret generic kept --from-literal a=b; old backup --output /old-backup",
    );
    for host in [worker, spare] {
        first.copy_to(&host, "/assets");
    }
    worker.sh(&format!("old {JOIN}"));
    first.serve("web", &worker);
    first.sh("echo '# by hand' >>/etc/kubernetes/files/audit-policy.yaml; old certs renew --api-server-alt-names api.lab.test");
    worker.sh("echo 'maxPods: 77' >>/etc/kubernetes/kubelet/config.yaml");
    hosts
}

/// What the upgrade of the agents must leave alone. Root gets a name of its own, each component a
/// copy of its keys, and a worker's kubelet a door.
fn settings([first, worker, _]: [Host; 3]) -> [String; 2] {
    let files = "find /etc/kubernetes /etc/systemd/system/kubelet.service -type f ! -name '.bootstrap-*' | sort |
        grep -vE '/keys/|/tls/(admin|ca-signer)|kubelet.kubeconfig' | xargs sha256sum";
    [
        first.sh(&format!("{files}; pgrep -x 'kubelet|etcd'; pgrep -o kube-apiserver")),
        worker.sh(&format!("{files}; pgrep -x httpd")),
    ]
}

fn an_agent_that_is_put_back_finds_its_records(host: &Host, only_of_old: &str) {
    let records = format!("cd /var/lib/bootkube; sha256sum {only_of_old}.json specs/*");
    host.until_kept(API_SERVER, "revision");
    let before = host.sh(&records);
    host.run(
        "(until test -e /opt/bin/.bootkube.previous && systemctl is-active bootkube-agent; do sleep 0.1; done
        sleep 1; systemctl kill --signal KILL bootkube-agent) >/dev/null &
        bootkube agent --install",
    )
    .fails_with(&["the one before is back"]);
    host.sh("cmp /usr/local/bin/old /opt/bin/bootkube");
    host.until("old status && old token create");
    assert_eq!(host.sh(&records), before);
}

fn nothing_has_changed(hosts @ [first, ..]: [Host; 3], before: &[String; 2]) {
    first.until(
        "bootkube status 2>&1 | grep -cE '^node[23] +(control-plane|worker) +1 ' | grep -x 2",
    );
    first.until(
        "! kubectl -n bootkube get configmaps,roles -o name | grep -E 'kubelet|host\\.|role'",
    );
    first.sh("cd /var/lib/bootkube; test ! -e shared.json -a ! -e key.json");
    first.settle();
    assert_eq!(settings(hosts), *before);
    let drift = "node3: edited by hand: /etc/kubernetes/kubelet/config.yaml; see `bootkube diff`";
    assert!(first.status()["warnings"].as_array().unwrap().contains(&json!(drift)));
}

fn every_command_works(
    lab: &Lab,
    [first, worker, spare]: [Host; 3],
    clients: Clients,
    secrets: &str,
) {
    first.sh("bootkube images; bootkube certs check; bootkube certs renew; bootkube support --output /support.tar.gz
        bootkube kubeconfig --user ada; bootkube token list; bootkube token create >/token; bootkube backup --verify /old-backup
        bootkube userdata --format cloud-init --role worker --bootkube-url https://example.com/bootkube --bootkube-sha256 $(sha256sum </token | cut -c-64)");
    first.copy_to(&spare, "/token");
    spare.sh("bootkube join --kubeconfig /token; bootkube reset --yes");
    first.kubectl("delete node node4");
    spare.sh("bootkube join --control-plane");
    spare.sh("grep 'by hand' /etc/kubernetes/files/audit-policy.yaml; bootkube certs check | grep api.lab.test");
    spare.sh("bootkube reset --yes");
    first.settle();
    first.sh("bootkube upgrade --kubernetes-version v1.34.3");

    // The assets bring the components' own keys, and leave etcd's resources as they are.
    let resources = "grep -A3 requests: /etc/kubernetes/manifests/etcd.yaml";
    let before = first.sh(resources);
    first.sh(&format!("bootkube render {} {secrets}", render_flags("v1.34.3")));
    first.run("bootkube apply --yes").fails_with(&[
        "audit-policy.yaml",
        "config.yaml on node3",
        "--force",
    ]);
    let _mirror = lab.mirror(&first);
    println!("{}", first.sh("bootkube apply --yes --force 2>&1"));
    first
        .sh(&format!("bootkube upgrade --kubelets --mirror {MIRROR} {}; bootkube diff", *KUBELETS));
    assert_eq!(first.sh(resources), before);
    let keys = first
        .sh("cd /proc/$(pgrep -o kube-scheduler)/root/etc/kubernetes/tls; find . -name '*.key'");
    assert_eq!(keys, "./scheduler.key");
    worker.sh("systemctl is-active kubelet");
    first.runs_a_new_deployment();
    clients.assert_none_failed();

    first.sh(&format!("cp assets/auth/kubeconfig /old-kubeconfig; {AS_ADMINISTRATOR} get nodes"));
    first.sh(&format!(
        "bootkube rotate all --yes --now {secrets}; bootkube diff; bootkube backup --output /backup"
    ));
    assert!(!first.run("kubectl --kubeconfig /old-kubeconfig get nodes").succeeded());
    let user = first
        .sh(&format!("{AS_ADMINISTRATOR} get nodes >/dev/null; {AS_ADMINISTRATOR} auth whoami"));
    assert!(user.contains("bootkube:admins") && !user.contains("system:masters"), "{user}");
    first.edit_well(SCHEDULER, "--v=1");
    first.until_kept(SCHEDULER, "--v=1");
    first.sh("bootkube revert kube-scheduler");

    first.copy_to(&spare, "/old-backup");
    for host in [first, worker] {
        host.lab("destroy", &[]).ok();
    }
    spare.sh("bootkube recover --from /old-backup; bootkube status; kubectl get secret kept");
    assert_has(&spare.kubectl("get revision current -o jsonpath='{..endpoint}'"), &["198.18.0.2"]);
    spare.until("kubectl get clusterrolebinding bootkube:admins");
}

//! Upgrades down to the kubelets and etcd, with no login.

use std::path::Path;

use serde_json::json;

use crate::endpoint::{VIRTUAL, on_virtual_address};
use crate::support::mirror::KUBELETS;
use crate::support::{Clients, Host, Lab, MIRROR, Project, assert_has, lab, lab_dir, run};
use crate::three_hosts::join_at_once;

pub const VERSIONS: &str = "get nodes -o jsonpath='{..kubeletVersion}'";
const UPGRADE: &str = "bootkube upgrade --kubeconfig assets/auth/kubeconfig --kubelets";

/// Two replicas with a budget, and a client on `host` that counts the calls that get no answer.
pub fn serve_and_call(host: &Host) {
    let container = json!({
        "name": "web", "image": "docker.io/lab/busybox:1", "command": ["sh", "-c", "cd /tmp; echo up >index.html; exec httpd -f"],
        "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1},
    });
    let metadata = json!({"name": "web"});
    let labels = json!({"app": "web"});
    let selector = json!({"matchLabels": labels});
    let spread = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector});
    // As the first process of its container it ignores SIGTERM, and so serves until it is killed.
    let pod = json!({"terminationGracePeriodSeconds": 4, "topologySpreadConstraints": [spread], "containers": [container]});
    host.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
            "spec": {"replicas": 2, "selector": selector, "template": {"metadata": {"labels": labels}, "spec": pod}}},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "10.3.0.80", "selector": labels, "ports": [{"port": 80}]}},
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": {"minAvailable": 1, "selector": selector}},
    ]}).to_string());
    host.until("kubectl rollout status deployment/web; curl -fsm 2 http://10.3.0.80");
    host.write(
        "/call",
        "for _ in $(seq 20000); do curl -sSm 5 http://10.3.0.80 >>/calls 2>&1; sleep 0.25; done",
    );
    host.sh("systemd-run --unit caller bash /call");
}

#[track_caller]
pub fn assert_all_calls_were_answered(host: &Host) {
    let calls = host.sh("systemctl stop caller; sort /calls | uniq -c");
    println!("{calls}");
    assert!(calls.lines().count() == 1 && calls.ends_with(" up"), "{calls}");
}

/// A mirror on port 8001, whose kubelet of that version names it and then does nothing but crash.
fn crashing_kubelet(lab: &Lab, project: &Project, version: &str) -> crate::support::Server {
    project.desk.sh(&format!(
        "mkdir -p www/release/{version}/bin/linux/amd64; cd www/release/{version}/bin/linux/amd64
        printf '#!/bin/sh\\ntest $1 = --version && echo Kubernetes {version} || {{ echo it crashes >&2; exit 2; }}\\n' >kubelet"
    ));
    let www = project.desk.path("www");
    lab.serve_folder(&www, 8001)
}

fn on_version<'a>(lab: &'a Lab, endpoint: &str, version: &str) -> Project<'a> {
    let mut project = Project::new(lab, 3, endpoint);
    project.config["kubernetes-version"] = version.into();
    project
}

#[test]
fn a_new_version_in_the_assets_upgrades_the_kubelets_too_and_a_service_keeps_answering() {
    let lab = Lab::new();
    let hosts @ [first, worker] = [2, 3].map(|number| lab.host_with(number, "1.33.4"));
    let mut project = on_version(&lab, &first.url(), "v1.33.4");
    project.boot(&first, "--no-taint", &[worker]);
    hosts.iter().for_each(|host| drop(host.lab("load", &["1.34.3"]).ok()));
    let _mirror = lab.mirror(&first);
    serve_and_call(&first);
    let clients = Clients::of(&first);

    project.config["kubernetes-version"] = "v1.34.3".into();
    first.kubectl(r#"patch pdb web -p '{"spec": {"minAvailable": 2}}'"#);
    project
        .apply("")
        .fails_with(&["budget web can never allow an eviction", "nothing was changed"]);
    first.kubectl(r#"patch pdb web -p '{"spec": {"minAvailable": 1}}'"#);
    project
        .apply(&format!("--kubelet-sha256 {}", "0".repeat(64)))
        .fails_with(&["wrong checksum", "nothing was changed"]);
    assert_has(&first.kubectl("get --raw /version"), &["v1.33.4"]);

    let said = project.apply("");
    assert_has(&said.stderr, &["draining node3"]);
    assert_has(&said.ok(), &["-node3: v1.33.4", "+node3: v1.34.3"]);
    clients.assert_none_failed();
    assert_all_calls_were_answered(&first);
    assert_eq!(first.kubectl(VERSIONS), "v1.34.3 v1.34.3");
    assert_eq!(first.kubectl("get nodes -o jsonpath='{..unschedulable}'"), "");
    assert_eq!(worker.sh("kubelet --version; ls -A /opt/bin"), "Kubernetes v1.34.3\nbootkube");
    project.assert_no_difference();
}

fn from_1_32_to_1_34(
    lab: &Lab,
    project: &mut Project,
    control_plane: &[Host],
    workers: &[Host],
    url: &str,
) {
    let first = control_plane[0];
    let all = [control_plane, workers].concat();
    for version in ["1.33.4", "1.34.3"] {
        all.iter().for_each(|host| drop(host.lab("load", &[version]).ok()));
    }
    let _mirrors = (lab.mirror(&first), crashing_kubelet(lab, project, "v1.33.4"));
    serve_and_call(&first);
    let clients = Clients::at(&first, url);

    let to_1_33 = format!("{UPGRADE} --kubernetes-version v1.33.4");
    project.run(&format!("{to_1_33} --mirror http://198.18.0.1:8001 --kubelet-sha256 $(cat www/release/*/bin/*/*/kubelet | sha256sum | cut -c-64)")).fails_with(&[
        "is paused",
        "keeps exiting",
        "it crashes",
    ]);
    assert_has(&first.kubectl("get --raw /version"), &["v1.33.4"]);
    assert_eq!(first.kubectl(VERSIONS), vec!["v1.32.3"; all.len()].join(" "));
    project.run(&format!("{UPGRADE} --mirror {MIRROR} {}", *KUBELETS)).ok();
    assert_eq!(first.kubectl(VERSIONS), vec!["v1.33.4"; all.len()].join(" "));
    project.apply("").fails_with(&["would be a downgrade"]);

    project.config["kubernetes-version"] = "v1.34.3".into();
    project.apply("").ok();
    clients.assert_none_failed();
    assert_all_calls_were_answered(&first);
    assert_eq!(first.kubectl(VERSIONS), vec!["v1.34.3"; all.len()].join(" "));
    assert_eq!(first.kubectl("get nodes -o jsonpath='{..unschedulable}'"), "");
    project.assert_no_difference();
}

/// Returns what `apply` said.
fn to_the_etcd_of_debian_testing(project: &mut Project, hosts: &[Host], url: &str) -> String {
    let image = run(&mut lab(&["newer-etcd"])).ok();
    let version = image.rsplit(':').next().unwrap().trim_end_matches("-0");
    for host in hosts {
        host.put(Path::new(&format!("{}/cache/newer-etcd/image.tar", lab_dir())), "/etcd.tar");
        host.sh("ctr -n k8s.io images import /etcd.tar");
    }
    let clients = Clients::at(&hosts[0], url);
    project.config["patches"] = json!([]);
    project.apply("").fails_with(&["may not go straight to"]);
    project.push("patches", etcd_image(&image));
    let applied = project.apply("");
    let said = applied.stderr.clone();
    applied.ok();
    clients.assert_none_failed();
    for host in hosts {
        assert_has(
            &host.sh("curl -s http://127.0.0.1:2381/metrics | grep ^etcd_server_version"),
            &[version],
        );
        host.sh("tar -tf /var/lib/bootkube/before-etcd-upgrade.tar.gz etcd.db");
    }
    said
}

pub fn etcd_image(image: &str) -> serde_json::Value {
    json!({"kind": "Pod", "name": "etcd", "patch": [{"op": "replace", "path": "/spec/containers/0/image", "value": image}]})
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn one_host_goes_from_1_32_to_1_34_past_a_kubelet_that_crashes_and_takes_a_newer_etcd() {
    let lab = Lab::new();
    let [first, workers @ ..] = [2, 3, 4].map(|number| lab.host_with(number, "1.32.3"));
    let mut project = on_version(&lab, &first.url(), "v1.32.3");
    project.push("patches", etcd_image("registry.k8s.io/etcd:3.5.16-0"));
    project.boot(&first, "", &workers);
    from_1_32_to_1_34(&lab, &mut project, &[first], &workers, &first.url());
    to_the_etcd_of_debian_testing(&mut project, &[first], &first.url());
}

#[test]
#[ignore = "it takes twenty minutes: run hack/soak"]
fn three_hosts_go_the_same_way_with_etcds_leader_last() {
    let lab = Lab::new();
    let [first, second, third, workers @ ..] =
        [2, 3, 4, 5, 6].map(|number| lab.host_with(number, "1.32.3"));
    let mut project = on_virtual_address(on_version(&lab, VIRTUAL, "v1.32.3"));
    project.push("patches", etcd_image("registry.k8s.io/etcd:3.5.16-0"));
    project.boot(&first, "", &workers);
    join_at_once(&first, &[second, third], VIRTUAL);
    let hosts = [first, second, third];
    let leads = |host: &&Host| {
        host.run("curl -s http://127.0.0.1:2381/metrics | grep -x 'etcd_server_is_leader 1'")
            .succeeded()
    };
    let leader = hosts.iter().find(leads).unwrap().name();
    let said = to_the_etcd_of_debian_testing(&mut project, &hosts, VIRTUAL);
    assert!(
        said.lines().rfind(|line| line.contains("changing etcd on")).unwrap().ends_with(&leader)
    );
    first.sh("kubectl taint nodes node3 node4 node-role.kubernetes.io/control-plane=:NoSchedule");
    from_1_32_to_1_34(&lab, &mut project, &hosts, &workers, VIRTUAL);
}

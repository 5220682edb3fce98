//! `bootkube reboot`, and a host that is shut down by hand.

use std::time::Instant;

use serde_json::json;

use crate::endpoint::{ADDRESS, VIRTUAL, holder, three_and, without};
use crate::support::{Clients, Host, Lab, Project, assert_has, bootkube, eventually};

/// Two pods behind a Service and a disruption budget. Each calls that Service, and tells its host how it went.
fn serve_and_call(host: &Host) {
    let script = "cd /tmp; echo well >index.html; httpd; trap 'sleep 2; exit' TERM
        until wget -qO- -T 1 http://web; do sleep 0.2; done
        while sleep 0.2; do wget -qO- -T 4 http://web >>/log/calls 2>&1 || date >>/log/calls; done";
    let container = json!({"name": "web", "image": "docker.io/lab/busybox:1", "command": ["sh", "-c", script],
        "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1},
        "volumeMounts": [{"name": "log", "mountPath": "/log"}]});
    let pod = json!({"containers": [container], "volumes": [{"name": "log", "hostPath": {"path": "/var/log"}}]});
    let (labels, metadata) = (json!({"app": "web"}), json!({"name": "web"}));
    let items = json!([
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": [{"port": 80}]}},
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata,
            "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}}},
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
            "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}},
    ]);
    host.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    host.kubectl("rollout status deployment/web");
}

/// Gives the Service one more pod on each of these hosts.
fn serve_from(desk: &Host, hosts: &[Host]) {
    for (host, replicas) in hosts.iter().zip(3..) {
        desk.sh(&format!(
            "kubectl cordon -l kubernetes.io/hostname!={}; kubectl scale deployment/web --replicas {replicas}
            kubectl wait deployment/web --for jsonpath='{{.status.readyReplicas}}'={replicas} --timeout 1m
            kubectl uncordon -l kubernetes.io/hostname",
            host.name()
        ));
    }
}

#[track_caller]
fn assert_every_call_was_answered(workers: &[Host]) {
    let calls: String = workers.iter().map(|worker| worker.read("/var/log/calls")).collect();
    let failed: Vec<_> = calls.lines().filter(|&line| line != "well").collect();
    println!("{} calls of the Service", calls.lines().count());
    assert!(failed.is_empty() && calls.lines().count() > 100, "{failed:?}");
}

/// Runs `bootkube reboot`, and kills it once it has said `words` that many times.
fn reboot_until(project: &Project, words: &str, times: u8) {
    project.run(&format!(
        ": >said; '{}' reboot --yes >said 2>&1 &
        until [[ $(grep -c '{words}' said) = {times} ]]; do kill -0 $! || {{ cat said >&2; exit 1; }}; sleep 0.1; done
        sleep 1; kill -KILL $!; cat said >&2",
        bootkube()
    )).ok();
}

#[test]
fn five_hosts_reboot_once_each_though_the_command_is_killed_and_no_request_fails() {
    let lab = Lab::new();
    let workers = [5, 6].map(|it| lab.host(it));
    let (project, hosts @ [first, ..]) = three_and(&lab, &workers);
    serve_and_call(&first);
    workers[1].sh("touch /run/reboot-required");
    let plan = project.run("bootkube reboot --if-required --dry-run").ok();
    assert_has(&plan, &["needs no reboot", "# Step: the reboot of node6;"]);

    let clients = Clients::at(&first, VIRTUAL);
    reboot_until(&project, "] rebooting", 2);
    assert_has(&project.run("bootkube reboot --yes").ok(), &["has rebooted"]);
    assert_eq!(hosts.iter().chain(&workers).map(Host::boots).collect::<Vec<_>>(), [2; 5]);
    assert_has(&project.run("bootkube history").ok(), &["reboot"]);
    assert_eq!(first.kubectl("get nodes -o jsonpath='{..unschedulable}'"), "");

    let by_hand = holder(&hosts, ADDRESS);
    serve_from(&first, &[by_hand, workers[0]]);
    workers[0].sh("systemctl reboot");
    eventually("the worker has booted again", || workers[0].boots() == 3);
    let began = Instant::now();
    by_hand.sh("systemctl poweroff");
    eventually("the host is off", || !by_hand.run("true").succeeded());
    println!("it took {:.1?} to shut down", began.elapsed());
    holder(&without(&hosts, by_hand), ADDRESS).until_written_to();
    clients.assert_none_failed();
    assert_every_call_was_answered(&workers);

    project
        .run("bootkube reboot --yes")
        .fails_with(&["cannot spare", &format!("{} is not well", by_hand.name())]);
    assert_eq!(without(&hosts, by_hand).iter().map(Host::boots).collect::<Vec<_>>(), [2; 2]);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_host_that_never_returns_stops_the_rest_until_it_does() {
    let lab = Lab::new();
    let worker = lab.host(5);
    let (project, hosts) = three_and(&lab, &[worker]);
    let stays_off = "chmod -x /usr/lib/systemd/system-shutdown/lab";
    hosts.iter().for_each(|host| drop(host.sh(stays_off)));
    let clients = Clients::at(&hosts[0], VIRTUAL);
    for _ in 0..2 {
        project.run("bootkube reboot --yes --timeout 40s").fails_with(&[
            "is paused",
            "does not report",
            "bring that host back",
        ]);
    }
    let (off, on): (Vec<Host>, Vec<Host>) = hosts.iter().partition(|host| host.boots() == 0);
    assert_eq!((off.len(), on[0].boots(), on[1].boots(), worker.boots()), (1, 1, 1, 1));
    project.run("bootkube status").fails_with(&["`bootkube reboot` is unfinished"]);

    off[0].lab("boot", &[]).ok();
    on.iter().for_each(|host| drop(host.sh(&stays_off.replace("-x", "+x"))));
    project.run("bootkube reboot --yes").ok();
    clients.assert_none_failed();
    assert_eq!(hosts.iter().chain([&worker]).map(Host::boots).collect::<Vec<_>>(), [2; 4]);

    worker.cut_power();
    project.run("bootkube status --wait").ok();
    let reported = hosts[0].kubectl("get host node5 -o jsonpath='{.status.boot}'");
    assert_eq!(reported, worker.sh("cat /proc/sys/kernel/random/boot_id"));
    worker.lab("halt", &[]).ok();
    project
        .run("bootkube status --wait --timeout 8s")
        .fails_with(&["node5 has yet to report again"]);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_sole_host_shuts_down_in_order_and_one_with_no_graceful_shutdown_is_not_held_up() {
    let lab = Lab::new();
    let host = lab.host(2);
    let mut project = Project::new(&lab, 3, &host.url());
    project.boot(&host, "--no-taint", &[]);
    host.serve("web", &host);
    // It outlives the shutdown of the pods, and notes which run, and the static pods.
    host.write("/watch", "while sleep 0.02; do
        echo $(ps -eo comm= | grep -xE 'httpd|kube-apiserver|etcd' | sort -u; ls /etc/kubernetes/manifests) >>/seen; done");
    host.sh("systemd-run sh /watch");
    let rebooted = project.run("bootkube reboot --yes");
    assert_has(&rebooted.stderr, &["the API will pause", "have no controller", "default/web"]);
    rebooted.ok();

    let seen = host.sh("uniq /seen | head -n 4");
    let order = [
        "etcd httpd kube-apiserver etcd.yaml",
        "etcd kube-apiserver etcd.yaml",
        "etcd etcd.yaml",
        "etcd.yaml",
    ];
    assert_eq!(seen.lines().collect::<Vec<_>>(), order);
    assert_eq!(host.sh("grep -cv ' *etcd.yaml$' /seen || true"), "0");

    project.config["no-graceful-shutdown"] = true.into();
    project.apply("").ok();
    let began = Instant::now();
    host.sh("systemctl reboot");
    eventually("the host has booted again", || host.boots() == 3);
    println!("with no graceful shutdown, that took {:.1?}", began.elapsed());
    assert!(!host.sh("journalctl -b -1 -o cat").contains("Stopping timed out"));
    project.run("bootkube status --wait").ok();
}

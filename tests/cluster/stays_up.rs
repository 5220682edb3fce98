//! Reboots, live edits and bad edits, on one host.

use serde_json::json;

use crate::support::events::{API_SERVER, BadEdit, CONTROLLER_MANAGER, SCHEDULER, UNKNOWN_FLAG};
use crate::support::{Lab, Load, Session, assert_has, eventually};

const SERVICE: &str = "https://10.3.0.1:443";
const LOOPBACK: &str = "https://127.0.0.1:6443";

#[test]
fn no_edit_of_the_api_server_fails_a_request() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let loads = [Load::outside(&host, &[&host.url()]), Load::on(&host, &[SERVICE])];

    let session = Session::open(&host, &host.url());
    // That returns just as the copy goes.
    host.add_flag(API_SERVER, "--event-ttl=1h");
    host.kubectl("-n kube-system rollout status ds kube-apiserver");
    host.add_flag(API_SERVER, "--event-ttl=2h");
    host.until_kept(API_SERVER, "--event-ttl=2h");
    session.close();

    host.edit_badly(API_SERVER, &UNKNOWN_FLAG);
    host.run("bootkube status").fails_with(&[
        "temporary",
        "unknown flag: --no-such-flag",
        "rollout undo daemonset/kube-apiserver",
    ]);
    host.sh("pgrep -f '^kube-apiserver .*--event-ttl=2h.*--bind-address=127.0.0.2'");
    host.sh("! grep -re no-such-flag /var/lib/bootkube");
    assert_eq!(
        host.kubectl("-n kube-system get ds kube-apiserver -o jsonpath='{.metadata.generation}'"),
        "4",
        "the agent edits nothing"
    );
    host.undo(API_SERVER);

    for tally in loads.map(Load::stop) {
        tally.assert_none_failed();
        tally.assert_no_write_lost(&host);
    }
    assert_has(
        &host.kubectl("-n kube-system get events"),
        &["Covering", "unknown flag", "HandedOver"],
    );
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_missing_image_or_daemon_set_of_the_api_server_fails_no_request() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let load = Load::outside(&host, &[&host.url()]);
    host.edit_badly(API_SERVER, &BadEdit::MissingImage);
    host.sh("! grep -re lab.invalid /var/lib/bootkube");
    host.undo(API_SERVER);

    host.delete(API_SERVER);
    eventually("status misses the DaemonSet", || {
        host.covered(API_SERVER).iter().any(|it| it["cause"] == "it has no DaemonSet")
    });
    host.undo(API_SERVER);

    load.stop().assert_none_failed();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn no_edit_of_a_controller_stops_new_pods() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let controllers = [CONTROLLER_MANAGER, SCHEDULER];
    for edit in [UNKNOWN_FLAG, BadEdit::MissingImage] {
        controllers.iter().for_each(|component| host.edit_badly(component, &edit));
        host.runs_a_new_deployment();
    }
    // Both are broken, so the first is healed without waiting for all to be well.
    host.sh(host.covered(SCHEDULER)[0]["undo"].as_str().unwrap());
    host.undo(CONTROLLER_MANAGER);

    // On standby it is healthy with this flag. It exits once it leads.
    host.edit_badly(CONTROLLER_MANAGER, &BadEdit::Flag("--root-ca-file=/missing", "/missing"));
    host.runs_a_new_deployment();
    host.sh("! grep -r /missing /var/lib/bootkube/specs");

    controllers.iter().for_each(|component| host.delete(component));
    host.runs_a_new_deployment();
    host.kubectl("apply -f assets/manifests/kube-controller-manager.yaml");
    // It comes back broken, and the revisions that an undo would need went with it.
    host.until("! kubectl -n kube-system get controllerrevisions -o name | grep kube-scheduler");
    host.sh("sed 's/--leader-elect-retry-period/--no-such-flag/' assets/manifests/kube-scheduler.yaml | kubectl create -f -");
    host.until_blamed(SCHEDULER, "unknown flag: --no-such-flag");
    host.undo(SCHEDULER);

    let may = |what: &str| {
        host.run(&format!("kubectl --kubeconfig /etc/kubernetes/auth/agent.kubeconfig -n kube-system auth can-i {what}")).succeeded()
    };
    assert_eq!(
        ["list pods", "get secrets", "create pods", "patch ds", "patch nodes"].map(may),
        [true, false, false, false, false]
    );
}

#[test]
fn a_power_cut_brings_the_cluster_back_with_its_data() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let load = Load::outside(&host, &[&host.url()]);

    host.apply(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: audit, namespace: kube-system},
        data: {policy: \"apiVersion: audit.k8s.io/v1\\nkind: Policy\\nrules: [{level: None}]\"}}",
    );
    let add = |path, value| json!({"op": "add", "path": format!("/spec/template/spec/{path}/-"), "value": value});
    host.patch(
        API_SERVER,
        &json!([
            add("volumes", json!({"name": "policy", "configMap": {"name": "audit"}})),
            add("containers/0/volumeMounts", json!({"name": "policy", "mountPath": "/etc/audit"})),
            add("containers/0/command", json!("--audit-policy-file=/etc/audit/policy")),
        ]),
    );
    host.until_kept(API_SERVER, "/etc/audit/policy");
    host.cut_power();
    host.until("pgrep -f '^kube-apiserver .*/etc/audit/policy.*--bind-address=127.0.0.2'");
    host.settle();
    host.sh("pgrep -f '^kube-apiserver .*/etc/audit/policy'");
    host.resolves_names();
    load.stop().assert_no_write_lost(&host);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_power_cut_in_a_rollout_or_after_a_bad_edit_loses_nothing() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let load = Load::outside(&host, &[&host.url()]);
    host.add_flag(API_SERVER, "--event-ttl=3h");
    host.until("test -e /etc/kubernetes/manifests/bootstrap-kube-apiserver.yaml");
    host.cut_power();
    host.settle();
    host.sh("pgrep -f '^kube-apiserver .*--event-ttl=3h'");
    host.resolves_names();

    host.edit_badly(API_SERVER, &UNKNOWN_FLAG);
    host.sh("truncate -s 100 /var/lib/bootkube/specs/kube-scheduler.json");
    host.cut_power();
    host.resolves_names();
    host.runs_a_new_deployment();
    host.undo(API_SERVER);
    load.stop().assert_no_write_lost(&host);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn on_the_default_endpoint_it_survives_an_edit_a_power_cut_and_any_kill() {
    let lab = Lab::new();
    let host = lab.host(2);
    // Without ::1 an API server dials itself at 127.0.0.1, where the door is.
    host.sh("ip addr del ::1/128 dev lo");
    host.steady_cluster(&format!("--api-servers {LOOPBACK}"));
    let load = Load::on(&host, &[LOOPBACK, SERVICE]);
    host.edit_well(API_SERVER, "--event-ttl=2h");
    let tally = load.stop();
    tally.assert_none_failed();

    host.cut_power();
    host.settle();
    host.resolves_names();
    tally.assert_no_write_lost(&host);

    for program in [API_SERVER, "/usr/local/bin/kubelet", "/opt/bin/bootkube agent"] {
        host.kill(program);
    }
    host.runs_a_new_deployment();

    host.sh("systemctl stop kubelet; pkill -KILL etcd");
    eventually("status works without the API", || {
        host.status()["hosts"][0]["etcd"]["healthy"] == false
    });
    host.run("bootkube status").fails_with(&[
        "The API does not answer",
        "etcd on node2 is unhealthy",
        "kube-scheduler",
    ]);
}

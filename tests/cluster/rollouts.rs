//! Rollouts that meet trouble: a pod that is down already, a second command, a webhook, a full disk.

use std::fs;

use serde_json::json;

use crate::support::{Host, Lab, Project, assert_has};
use crate::upgrades::etcd_image;

const COLOUR: &str = "get configmap mine -o jsonpath='{.data.colour}'";
pub const DEAD_WEBHOOK: &str = "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: dead},
    webhooks: [{name: dead.lab.test, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {url: 'https://127.0.0.1:1'},
    rules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}]}";

/// A role is applied before the workloads, and a ConfigMap after them.
fn write_own_objects(project: &Project, colour: &str) {
    let role = format!(
        "{{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {{name: mine, labels: {{colour: {colour}}}}}}}"
    );
    let map = format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: mine}}, data: {{colour: {colour}}}}}"
    );
    fs::write(project.desk.path("own.yaml"), format!("{role}\n---\n{map}\n")).unwrap();
}

fn await_background_apply(project: &Project) -> String {
    project.run("tail --pid $(cat apply.pid) -f /dev/null; cat said").ok()
}

fn what_was_unready_is_put_back_too(project: &mut Project, host: &Host) {
    write_own_objects(project, "blue");
    project.push("extra-arg", json!("kube-scheduler=--v=bad-value"));
    project.render();
    host.kubectl("-n kube-system delete pod -l k8s-app=kube-scheduler --wait=false");
    project.run("bootkube apply --yes").fails_with(&["was undone", "bad-value"]);
    assert!(!host.kubectl("-n kube-system get ds kube-scheduler -o yaml").contains("bad-value"));

    write_own_objects(project, "red");
    project.pop("extra-arg");
    project.apply("").ok();
    project.assert_no_difference();
}

fn a_suspended_apply_yields_to_a_newer_one(project: &mut Project, host: &Host) {
    write_own_objects(project, "stale");
    project.push("extra-arg", json!("kube-proxy=--v=1"));
    project.apply_until("changing kube-proxy");
    project.run("kill -STOP $(cat apply.pid)").ok();
    write_own_objects(project, "newer");
    project.apply("").ok();
    project.run("kill -CONT $(cat apply.pid)").ok();
    assert_has(&await_background_apply(project), &["has taken the lock over"]);
    assert_eq!(host.kubectl(COLOUR), "newer");
}

fn a_full_disk_and_an_interruption_show_in_status(project: &mut Project, host: &Host) {
    let attempts = "/var/lib/bootkube/attempts";
    host.sh(&format!(
        "mkdir -p {attempts}; mount -t tmpfs -o size=4k small {attempts}; head -c 4096 /dev/zero >{attempts}/ballast"
    ));
    project.push("patches", json!({"kind": "KubeletConfiguration", "patch": {"maxPods": 42}}));
    project.apply_until("node2: .*No space left");
    let running = ["No space left", "`bootkube apply` is running"];
    host.run("bootkube status").fails_with(&running);

    project.run("kill -INT $(cat apply.pid)").ok();
    let way_on = ["`bootkube apply` is unfinished", "run `bootkube apply` again"];
    assert_has(&await_background_apply(project), &way_on);
    host.run("bootkube status").fails_with(&way_on);
    host.sh(&format!("umount {attempts}"));
    project.apply("").ok();
    host.sh("bootkube status");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_apply_says_only_what_is_so_whatever_it_meets() {
    let lab = Lab::new();
    let host = lab.host(2);
    let mut project = Project::new(&lab, 3, &host.url());
    write_own_objects(&project, "red");
    project.config["manifests"] = json!(["own.yaml"]);
    project.boot(&host, "--no-taint", &[]);

    what_was_unready_is_put_back_too(&mut project, &host);
    a_suspended_apply_yields_to_a_newer_one(&mut project, &host);
    a_full_disk_and_an_interruption_show_in_status(&mut project, &host);

    host.apply(DEAD_WEBHOOK);
    host.until("! bootkube status");
    project.push("extra-arg", json!("kube-apiserver=--event-ttl=2h"));
    project.apply("").fails_with(&["nothing was changed", "dead.lab.test"]);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_failing_worker_cannot_hold_up_a_rotation_and_an_older_backup_founds_no_second_cluster() {
    let lab = Lab::new();
    let [first, worker, blank] = [2, 3, 4].map(|number| lab.host(number));
    let project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "", &[worker]);
    first.sh("bootkube backup --output /backup");
    first.copy_to(&blank, "/backup");

    worker.sh("mount --bind -o ro /etc/kubernetes /etc/kubernetes");
    project.run("bootkube rotate all --secrets-dir secrets --yes --now --without node3").ok();
    assert!(first.status()["rotation"].is_null());
    blank.run("bootkube recover --from /backup").fails_with(&["an etcd with other keys runs at"]);
}

/// Both tags are the lab's one etcd, so this shows the snapshot and not the fault that it prevents.
#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_member_writes_a_raft_snapshot_before_it_goes_to_etcd_3_6() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.sh("ctr -n k8s.io images tag registry.k8s.io/etcd:3.5.16-0 registry.k8s.io/etcd:3.5.33-0");
    let mut project = Project::new(&lab, 3, &host.url());
    project.push("patches", etcd_image("registry.k8s.io/etcd:3.5.33-0"));
    project.boot(&host, "", &[]);
    let snapshots = || host.sh("find /var/lib/etcd/member/snap -name '*.snap' | wc -l");
    assert_eq!(snapshots(), "0");

    project.pop("patches");
    project.apply("").ok();
    assert_eq!(snapshots(), "1");
}

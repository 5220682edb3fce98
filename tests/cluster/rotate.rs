//! Every key is replaced while clients and pods go on.

use serde_json::json;

use crate::endpoint::{VIRTUAL, on_virtual_address};
use crate::support::{Clients, Host, Lab, Project, assert_has, bootkube};
use crate::three_hosts::{controller_leader, join_at_once};

const ROTATE: &str = "rotate --yes --secrets-dir secrets";
const WORKLOADS: &str = "kubectl get pods -o jsonpath='{..containerID}' | grep containerd";
const OLD_DAYS: &str = "kubectl create token default >/old-token; kubectl create secret generic old --from-literal word=kept";
const ETCD: &str =
    "curl -sS --cacert /etc/kubernetes/tls/etcd/ca.crt https://127.0.0.1:2379/health";

/// Like Kubernetes' clients, it reads the CA once and its token every 50 s.
const CALLER: &str = r#"
account=/var/run/secrets/kubernetes.io/serviceaccount; cp $account/ca.crt /host/caller.crt; echo started
for round in $(seq 100); do
  token=$(cat $account/token); until=$(($(date +%s) + 50))
  while [ $(date +%s) -lt $until ]; do
    chroot /host curl -sSm 10 -o /dev/null -w '%{http_code}\n' --cacert /caller.crt -H "Authorization: Bearer $token" https://10.3.0.1/api
    nslookup -type=a kubernetes.default.svc.cluster.local | grep -o '10.3.0.1$' || echo no name
    sleep 0.5
  done >>/host/calls 2>&1
done"#;

fn start_caller(first: &Host, node: &Host) {
    let container = json!({
        "name": "main", "image": "docker.io/lab/busybox:1", "command": ["sh", "-c", CALLER.replace("$(", "$$(")],
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    });
    let volumes = json!([{"name": "host", "hostPath": {"path": "/"}}]);
    let spec = json!({"nodeName": node.name(), "terminationGracePeriodSeconds": 0, "containers": [container], "volumes": volumes});
    first.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "caller"}, "spec": spec})
            .to_string(),
    );
    first.kubectl("wait --for=condition=Ready pod/caller --timeout=2m");
    node.until("tail -n 2 /calls | sort | xargs | grep -x '10.3.0.1 200' && : >/calls");
}

#[track_caller]
fn assert_caller_was_served(node: &Host) {
    println!("{}", node.sh("sort /calls | uniq -c"));
    assert_eq!(node.sh("sort -u /calls"), "10.3.0.1\n200");
}

/// `host` has the first day's assets, and a token of that day.
#[track_caller]
fn assert_old_credentials_are_refused(host: &Host) {
    let old = |name| format!("--cert /assets/tls/{name}.crt --key /assets/tls/{name}.key");
    let status = |how: &str, port| {
        format!("curl -sko /dev/null -w '%{{http_code}}' {how} https://127.0.0.1:{port}/metrics")
    };
    // The API server, the kubelet and the controller manager.
    for port in [6443, 10250, 10257] {
        host.until(&format!("{} | grep -xE '401|403'", status(&old("admin"), port)));
    }
    assert_eq!(host.sh(&status("-H \"Authorization: Bearer $(cat /old-token)\"", 6443)), "401");
    assert!(!host.run(&format!("{ETCD} {}", old("etcd-client"))).succeeded());
    host.sh(&format!("{ETCD} {}", old("etcd-client").replace("/assets", "/etc/kubernetes")));
}

fn old_secret(host: &Host) -> String {
    host.kubectl("get secret old -o go-template='{{base64decode .data.word}}'")
}

fn rotate_all(project: &Project, hosts: &[Host], worker: &Host, url: &str) {
    let first = &hosts[0];
    start_caller(first, worker);
    first.sh(OLD_DAYS);
    let workloads = first.sh(WORKLOADS);
    project.run("bootkube rotate all --yes").fails_with(&["--secrets-dir"]);

    let clients = Clients::with(first, url, &project.desk.path("assets/tls"));
    let rotated = project.run(&format!("bootkube {ROTATE} all"));
    assert_has(&rotated.stderr, &["the old ones are refused", "default/caller", "give --now"]);
    assert!(!rotated.stderr.contains("kube-system/"), "it replaces our own add-ons' pods");
    rotated.ok();
    assert_old_credentials_are_refused(first);
    clients.assert_none_failed();
    assert_caller_was_served(worker);
    assert_eq!(first.sh(WORKLOADS), workloads);
    assert_eq!(first.sh("kubectl logs caller; kubectl exec caller -- echo in"), "started\nin");
    assert_eq!(old_secret(first), "kept");
    assert_has(&first.sh("bootkube status"), &["is under way, at phase 7 of 7"]);
    project.assert_no_difference();
}

/// As the last phase asks.
fn replace_old_pods_and_end(project: &Project, first: &Host, what: &str) {
    first.sh("kubectl delete pods -A -l '!tier' --grace-period 1");
    assert_has(&project.run(&format!("bootkube {ROTATE} {what}")).stderr, &["Take a new backup"]);
    first.sh("kubectl -n kube-system rollout status deployment/coredns");
    assert!(first.status()["rotation"].is_null());
    project.assert_no_difference();
}

#[test]
fn all_keys_are_rotated_with_no_failed_request_and_the_old_ones_are_refused() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    let project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "", &[worker]);
    first.sh(OLD_DAYS);
    let clients = Clients::with(&first, &first.url(), &project.desk.path("assets/tls"));
    project.run(&format!("bootkube {ROTATE} all --now")).ok();
    assert_old_credentials_are_refused(&first);
    clients.assert_none_failed();
    assert_eq!(old_secret(&first), "kept");
    start_caller(&first, &worker);
    project.assert_no_difference();
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn three_hosts_rotate_too_and_none_that_is_off_is_locked_out_unasked() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|number| lab.host(number));
    let worker = lab.host(5);
    let project = on_virtual_address(Project::new(&lab, 3, VIRTUAL));
    project.boot(&first, "", &[worker]);
    join_at_once(&first, &[second, third], VIRTUAL);
    rotate_all(&project, &hosts, &worker, VIRTUAL);

    // The cluster takes longest to miss the host that leads its controllers.
    let leader = controller_leader(&first);
    let (off, on): (Vec<Host>, Vec<Host>) = hosts.iter().partition(|it| it.name() == leader);
    off[0].lab("halt", &[]).ok();
    on[0].until(&format!("bootkube status | grep '{leader} does not report'"));
    let refused = project.run(&format!("bootkube {ROTATE} all"));
    refused.fails_with(&[&format!("{leader} does not report")]);
    off[0].lab("boot", &[]).ok();
    on[0].settle();
    replace_old_pods_and_end(&project, &first, "all");
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn a_rotation_finishes_after_a_kill_and_a_power_cut_and_hosts_join_and_recover_after_it() {
    let lab = Lab::new();
    let [first, worker, late] = [2, 3, 4].map(|number| lab.host(number));
    let project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "", &[worker]);
    first.sh(&format!("{OLD_DAYS}; bootkube backup --output /old-backup"));
    project.run(&format!(
        ": >said; '{}' {ROTATE} all --now >/dev/null 2>said & echo $! >rotate.pid
        timeout 400 sh -c 'until grep -qz \"phase 4.*changing\" said; do sleep 0.05; done' || {{ cat said; exit 1; }}",
        bootkube()
    )).ok();
    first.sh("timeout 60 sh -c 'until grep -rqs . /var/lib/bootkube/attempts && test -n \"$(find /etc/kubernetes/tls -newer /var/lib/bootkube/attempts/files.json)\"; do sleep 0.05; done'");
    project.run("kill -KILL $(cat rotate.pid) && cat said >&2").ok();
    first.cut_power();
    first.until("bootkube status 2>&1 | grep '`bootkube rotate.* is unfinished'");
    project.run(&format!("bootkube {ROTATE} all --now")).ok();
    first.settle();
    assert_old_credentials_are_refused(&first);
    project.assert_no_difference();

    first
        .sh("kubectl delete pods -A -l '!tier' --grace-period 1; bootkube backup --output /backup");
    late.put(&project.desk.path("assets/auth/kubeconfig-kubelet"), "/token");
    late.sh("bootkube join --kubeconfig /token");
    worker.cut_power();
    start_caller(&first, &worker);
    first.sh("kubectl logs caller");

    let recover = |backup: &str| {
        first.lab("destroy", &[]).ok();
        late.copy_to(&lab.host(2), backup);
        first.sh(&format!("bootkube recover --from {backup} 2>&1"))
    };
    ["/backup", "/old-backup"].iter().for_each(|backup| first.copy_to(&late, backup));
    assert!(!recover("/backup").contains("join again"));
    first.sh("kubectl wait --for=condition=Ready node/node3 --timeout=2m");
    assert_eq!(old_secret(&first), "kept");
    assert_has(&recover("/old-backup"), &["node3", "join again"]);
    assert_eq!(old_secret(&first), "kept");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn five_thousand_secrets_read_back_the_same_and_a_token_in_one_holds_its_key_up() {
    let lab = Lab::new();
    let first = lab.host(2);
    let project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "--no-taint", &[]);
    first.sh(r#"seq 5000 | sed 's/.*/---\n{apiVersion: v1, kind: Secret, metadata: {name: s&, labels: {many: "y"}}, stringData: {n1: "&"}}/' | kubectl create -f - >/dev/null"#);
    let read = || first.kubectl("get secrets -l many -o jsonpath='{..data}' | sha256sum");
    let before = read();
    first.write("/writer", "for n in $(seq 5000); do test -e /stop && exit; kubectl --kubeconfig /assets/auth/kubeconfig create secret generic w$n --from-literal n=$n; done >/writes 2>&1");
    first.sh("systemd-run --unit writer bash /writer");
    let clients = Clients::of(&first);
    project.run(&format!("bootkube {ROTATE} encryption")).ok();
    clients.assert_none_failed();
    first.until("touch /stop; ! systemctl is-active writer");
    let writes = first.read("/writes");
    assert!(writes.lines().all(|line| line.ends_with("created")), "{writes}");
    assert!(!first.read("/etc/kubernetes/tls/encryption.yaml").contains("key1"));
    first.cut_power();
    first.settle();
    assert_eq!(read(), before);
    assert_eq!(first.kubectl("get secrets -l '!many' -o name | wc -l"), first.sh("wc -l </writes"));

    first.apply("{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, metadata: {name: ci, annotations: {kubernetes.io/service-account.name: default}}}");
    let token = "kubectl get secret ci -o go-template='{{base64decode .data.token}}'";
    let as_ci = |token: &str| {
        format!(
            "kubectl --kubeconfig /dev/null -s {} --insecure-skip-tls-verify --token {token} auth whoami",
            first.url()
        )
    };
    first.until(token);
    let old = first.sh(token);
    project.run(&format!("bootkube {ROTATE} service-account")).fails_with(&["default/ci", "--now"]);
    project.run(&format!("bootkube {ROTATE} ca")).fails_with(&["bootkube rotate service-account"]);
    first.sh(&as_ci(&old));
    project.run(&format!("bootkube {ROTATE} service-account --now")).ok();
    first.run(&as_ci(&old)).fails_with(&["Unauthorized"]);
    first.sh(&as_ci(&format!("$({token})")));
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_ca_near_its_end_gives_way_to_one_of_your_own_and_waits_for_a_worker_that_is_off() {
    let lab = Lab::new();
    let [first, worker, off] = [2, 3, 4].map(|number| lab.host(number));
    let mut project = Project::new(&lab, 3, &first.url());
    project.desk.sh("openssl req -x509 -newkey rsa:2048 -nodes -subj /DC=corp/DC=test/CN=next -keyout next.key -out next.crt -days 3650 2>/dev/null");
    project.desk.make_ca_near_its_end("old");
    project.use_ca("old");
    project.boot(&first, "", &[worker, off]);
    first.run("bootkube certs check").fails_with(&["near their end: ca", "bootkube rotate"]);
    start_caller(&first, &worker);

    first.sh("kubectl drain node4 --ignore-daemonsets");
    off.lab("halt", &[]).ok();
    let rotate = format!(
        "bootkube {ROTATE} ca --ca-certificate-path next.crt --ca-private-key-path next.key"
    );
    project.run(&rotate).fails_with(&["would lock out node4", "--without"]);
    off.lab("boot", &[]).ok();
    first.until("test -z \"$(bootkube status 2>&1 >/dev/null)\"");
    let rotated = project.run(&rotate);
    assert_has(&rotated.stderr, &["the old ones are refused", "default/caller"]);
    rotated.ok();
    assert_caller_was_served(&worker);
    project.use_ca("next");
    replace_old_pods_and_end(&project, &first, "ca");
    [first, worker, off].iter().for_each(|host| drop(host.sh("bootkube certs check")));
    assert_eq!(off.read("/etc/kubernetes/tls/ca.crt").trim(), project.desk.sh("cat next.crt"));
    start_caller(&first, &off);
    first.sh("kubectl logs caller");
}

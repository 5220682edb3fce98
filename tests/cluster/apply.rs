//! One config for the cluster's whole life: `diff` and `apply`.

use std::path::Path;

use serde_json::{Value, json};

use crate::endpoint::{VIRTUAL, on_virtual_address};
use crate::support::{Clients, FIXTURES, Host, Lab, Load, Outcome, Project, assert_has, bootkube};
use crate::three_hosts::join_at_once;
use crate::workers::{POLICY_ADD_ON, has_queue};

const PROCESSES: &str = "pgrep -l '^(kube|etcd$|coredns)' | sort";
const CONTROLLERS: &str = "pgrep '^kube-(contr|sched|proxy)'";

/// A change that cannot work: where it goes in the config, and what `apply` says of it.
fn broken() -> [(&'static str, Value, &'static str); 3] {
    [
        (
            "patches",
            json!({"kind": "KubeletConfiguration", "patch": {"eventBurst": -1}}),
            "the kubelet keeps exiting",
        ),
        (
            "patches",
            json!({"kind": "Policy", "patch": {"rules": [{"level": "Loud"}]}}),
            "kube-apiserver exits",
        ),
        ("extra-arg", json!("etcd=--max-wals=bad-value"), "etcd exits"),
    ]
}

fn with_chart(mut project: Project) -> Project {
    let on_linux = json!({"kubernetes.io/os": "linux"});
    project.config["charts"] =
        json!([{"name": "web", "chart": "./web", "namespace": "web", "node-selector": on_linux}]);
    project
}

/// `issuer` serves the OIDC issuer.
fn change_seven_things(project: &mut Project, issuer: &Host) {
    issuer.put(Path::new(FIXTURES), "/fixtures");
    issuer.sh(&format!("bash /fixtures/issuer.sh {} 2>/dev/null", issuer.address()));
    let jwt = json!({
        "issuer": {
            "url": format!("https://{}:8443", issuer.address()),
            "audiences": ["kubernetes"],
            "certificateAuthority": issuer.read("/issuer/ca.crt"),
        },
        "claimMappings": {"username": {"claim": "sub", "prefix": "oidc:"}},
    });
    project.push("extra-arg", json!("kube-apiserver=--event-ttl=2h"));
    project.push("extra-arg", json!("etcd=--snapshot-count=4242"));
    project.push("patches", json!({"kind": "Policy", "patch": {"rules": [{"level": "Request", "users": ["oidc:ada"]}]}}));
    project
        .push("patches", json!({"kind": "AuthenticationConfiguration", "patch": {"jwt": [jwt]}}));
    project.push("patches", json!({"kind": "KubeletConfiguration", "patch": {"maxPods": 42}}));
    project.config["stub-domain"] = json!(["corp.test=198.18.0.1"]);
    project.config["charts"][0]["values"] = json!({"greeting": "changed"});
}

#[track_caller]
fn assert_seven_things(control_plane: &[Host], workers: &[Host], token: &str) {
    let first = control_plane[0];
    for host in control_plane {
        host.sh(
            "pgrep -f '^kube-apiserver .*--event-ttl=2h'; pgrep -f '^etcd .*--snapshot-count=4242'",
        );
        host.until(&format!("kubectl --kubeconfig /dev/null -s https://127.0.0.1:6443 --certificate-authority /etc/kubernetes/tls/ca.crt --token {token} auth whoami | grep oidc:ada"));
        host.until("grep '\"level\":\"Request\".*oidc:ada' /var/log/kubernetes/audit.log");
    }
    for host in control_plane.iter().chain(workers) {
        assert_eq!(
            first.kubectl(&format!(
                "get node {} -o jsonpath='{{.status.capacity.pods}}'",
                host.name()
            )),
            "42"
        );
    }
    first.until("kubectl -n kube-system logs -l k8s-app=kube-dns --tail 99 | grep -c '^corp.test.:53' | grep -x 2");
    first.until("kubectl -n web exec deploy/greeter -- env | grep GREETING=changed");
}

fn apply_seven_things(
    project: &mut Project,
    control_plane: &[Host],
    workers: &[Host],
    url: &str,
) -> String {
    let first = control_plane[0];
    let all = [control_plane, workers].concat();
    let password = || first.kubectl("-n web get secret minted -o jsonpath='{.data.password}'");
    first.kubectl("-n web rollout status deployment/greeter");
    let minted = password();
    project.assert_no_difference();
    change_seven_things(project, &workers[0]);
    project.render();
    let diff = project.run("bootkube diff");
    assert!(!diff.stdout.contains(&minted) && !diff.stdout.contains("edited"), "{}", diff.stdout);
    diff.fails_with(&[
        "+        - --event-ttl=2h",
        "+maxPods: 42",
        "+++ static-manifests/etcd.yaml",
        "+++ files/audit-policy.yaml",
        "+    corp.test:53 {",
        "value: changed",
        "# Will restart: coredns, etcd, greeter, kube-apiserver, the kubelet\n",
    ]);
    project.run("bootkube apply </dev/null").fails_with(&["give --yes"]);

    let proxies = all.iter().map(|host| host.sh("pgrep kube-proxy")).collect::<Vec<_>>();
    let clients = Clients::at(&first, url);
    project.apply_until("changing the settings on");
    project.run("bootkube apply --yes").fails_with(&["bootkube apply on", "is running"]);
    project.run("kill -KILL $(cat apply.pid)").ok();
    project.apply("").ok();
    clients.assert_none_failed();

    let token = workers[0].sh("cat /issuer/token");
    assert_seven_things(control_plane, workers, &token);
    assert_eq!(all.iter().map(|host| host.sh("pgrep kube-proxy")).collect::<Vec<_>>(), proxies);
    assert_eq!((password(), first.kubectl("-n web logs job/migrate")), (minted, "changed".into()));
    let state = || {
        (
            all.iter().map(|it| it.sh(PROCESSES)).collect::<Vec<_>>(),
            first.kubectl("get revisions,hosts -o jsonpath='{..number}'"),
        )
    };
    first.until("test $(kubectl -n kube-system get pods -l k8s-app=kube-dns -o name | wc -l) = 2");
    let before = state();
    project.assert_no_difference();
    assert_has(&project.apply("").stderr, &["nothing to change"]);
    assert_eq!(state(), before);
    assert_eq!(first.status()["warnings"], json!([]));
    token
}

fn undo_what_is_broken(project: &mut Project, hosts: &[Host], changes: usize) {
    let files = "cd /etc/kubernetes; cat files/* kubelet/config.yaml manifests/etcd.yaml 2>/dev/null || true";
    let before: Vec<_> = hosts.iter().map(|host| host.sh(files)).collect();
    for (key, change, cause) in broken().into_iter().take(changes) {
        project.push(key, change);
        project.apply("").fails_with(&["was undone", cause]);
        project.pop(key);
        hosts[0].settle();
        assert_eq!(hosts.iter().map(|host| host.sh(files)).collect::<Vec<_>>(), before);
    }
    project.assert_no_difference();
}

#[test]
fn one_apply_changes_seven_things_and_what_is_broken_is_undone_with_no_failed_request() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    let mut project = with_chart(Project::new(&lab, 4, &first.url()));
    project.boot(&first, "", &[worker]);
    let controllers = first.sh(CONTROLLERS);
    apply_seven_things(&mut project, &[first], &[worker], &first.url());
    assert_eq!(first.sh(CONTROLLERS), controllers);

    let load = Load::outside(&first, &[&first.url()]);
    undo_what_is_broken(&mut project, &[first, worker], 1);
    load.stop().assert_none_failed();
}

/// Makes these the objects of one more file in the assets, and runs bootkube.
fn run_with(project: &Project, objects: &[Value], command: &str) -> Outcome {
    let stream: String = objects.iter().map(Value::to_string).collect();
    std::fs::write(project.desk.path("assets/manifests/more.json"), stream).unwrap();
    project.run(&format!("bootkube {command}"))
}

fn object(version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
    fields["apiVersion"] = version.into();
    fields["kind"] = kind.into();
    fields["metadata"]["name"] = name.into();
    fields
}

/// A cluster-wide custom kind that is served in `version` alone.
fn definition(version: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let versions = ["v1", "v2"].map(|name| json!({"name": name, "served": name == version, "storage": name == version, "schema": schema}));
    let names = json!({"kind": "Issuer", "plural": "issuers"});
    let spec =
        json!({"group": "example.test", "scope": "Cluster", "names": names, "versions": versions});
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "issuers.example.test",
        json!({"spec": spec}),
    )
}

fn prune_takes_only_what_is_ours(host: &Host, project: &Project) {
    let marked = |version, kind, name| {
        object(version, kind, name, json!({"metadata": {"labels": {"team": "blue"}}}))
    };
    host.sh("kubectl create configmap theirs --from-literal b=precious
        kubectl create deployment adopted --image none --replicas 0");
    let stray = json!({"metadata": {"namespace": "tools"}});
    let before = [
        marked("v1", "Node", "node2"),
        marked("v1", "ConfigMap", "theirs"),
        marked("v1", "ConfigMap", "remade"),
        marked("v1", "ConfigMap", "edited"),
        marked("apps/v1", "Deployment", "adopted"),
        object("v1", "ServiceAccount", "fieldless", json!({})),
        definition("v1"),
        object("example.test/v1", "Issuer", "moved", stray),
        marked("example.test/v1", "Issuer", "dropped"),
    ];
    run_with(project, &before, "apply --yes").ok();
    host.sh("kubectl delete configmap remade; kubectl create configmap remade
        kubectl annotate configmap edited by=hand");
    let kept = "node/node2 configmap/theirs configmap/remade deployment/adopted issuer/moved";
    let uids = || host.kubectl(&format!("get {kept} -o jsonpath='{{.items[*].metadata.uid}}'"));
    let first_uids = uids();

    let after = [definition("v2"), object("example.test/v2", "Issuer", "moved", json!({}))];
    let plan = run_with(project, &after, "apply --yes --prune").ok();
    assert_has(
        &plan,
        &[
            "Node node2: no longer in the assets; it is not bootkube's",
            "-    team: blue",
            "edited: no longer in the assets; only --prune deletes",
        ],
    );
    assert!(!plan.contains("remade") && !plan.contains("moved: no longer"), "{plan}");
    host.sh("rm -rf ~/.kube/cache /.kube/cache");
    assert_eq!(uids(), first_uids);
    assert_eq!(host.kubectl("get nodes,configmaps,deployments,issuers -l team -o name"), "");
    assert_eq!(host.kubectl("get serviceaccount fieldless --ignore-not-found"), "");
    assert_eq!(host.kubectl("get configmap theirs -o jsonpath='{.data.b}'"), "precious");
    assert_eq!(run_with(project, &after, "diff").ok(), "");

    run_with(project, &[], "apply --yes --prune").ok();
    host.kubectl("get crd issuers.example.test");
}

fn a_secret_loses_its_dropped_keys_and_no_refusal_shows_one(host: &Host, project: &Project) {
    let secret = |name, keys: &Value| object("v1", "Secret", name, json!({"stringData": keys}));
    let both = |keys: Value| ["new", "older"].map(|name| secret(name, &keys));
    // As an earlier bootkube sent it.
    let [_, older] = both(json!({"ada": "one", "leaver": "two"}));
    host.sh(&format!("echo '{older}' | kubectl apply --server-side --field-manager bootkube -f -"));
    run_with(project, &both(json!({"ada": "one", "leaver": "two"})), "apply --yes").ok();
    host.sh(r#"kubectl patch secret new older -p '{"stringData": {"theirs": "x"}}'"#);
    let fewer = both(json!({"ada": "one"}));
    let plan = run_with(project, &fewer, "apply --yes").ok();
    assert_eq!(plan.matches("-  leaver: (hidden").count(), 2, "{plan}");
    let left = host.kubectl("get secret new older -o jsonpath='{.items[*].data}'");
    assert_eq!(left, [r#"{"ada":"b25l","theirs":"eA=="}"#; 2].join(" "));

    host.apply(include_str!("fixtures/talkative-policy.yaml"));
    host.until("! kubectl create secret generic probe --dry-run=server --from-literal pin=1");
    for (pin, cause) in
        [(json!(7305918264u64), "stringData.pin is not text"), (json!("7305918264"), "'talkative'")]
    {
        let refused = run_with(project, &[secret("db", &json!({"pin": pin}))], "diff");
        assert_has(&refused.stderr, &[cause]);
        assert!(!["7305", "NzMw"].iter().any(|part| refused.stderr.contains(part)));
    }
    run_with(project, &[], "apply --yes --prune").ok();
    project.desk.sh("rm assets/manifests/more.json");
}

#[test]
fn an_edit_needs_force_a_removal_needs_prune_and_no_token_comes_back() {
    let lab = Lab::new();
    let first = lab.host(2);
    let mut project = Project::new(&lab, 3, &first.url());
    let own = |objects: &[&str]| {
        objects.iter().map(|it| format!("---\n{{apiVersion: v1, {it}}}\n")).collect::<String>()
    };
    let secret =
        "kind: Secret, metadata: {name: login, namespace: team}, stringData: {word: hunter2}";
    let map = "kind: ConfigMap, metadata: {name: mine}, data: {colour: red}";
    let write = |project: &Project, text: String| {
        std::fs::write(project.desk.path("own.yaml"), text).unwrap()
    };
    write(&project, own(&[map]));
    project.config["manifests"] = json!(["own.yaml"]);
    project.boot(&first, "--no-taint", &[]);

    write(&project, own(&[map, secret, "kind: Namespace, metadata: {name: team}"]));
    assert!(!project.apply("").ok().contains("hunter2"));
    first.sh(r#"kubectl patch configmap mine -p '{"data": {"colour": "blue"}}'
        kubectl -n team patch secret login -p '{"stringData": {"word": "other"}}'
        echo 'maxPods: 99' >>/etc/kubernetes/kubelet/config.yaml"#);
    first.until("bootkube status 2>&1 | grep 'node2: edited by hand: /etc/kubernetes/kubelet/config.yaml'; kubectl get host node2 -o yaml | grep edits:");
    let edits = [
        "default/mine: edited in the cluster, by kubectl-patch",
        "team/login: edited",
        "config.yaml on node2: edited",
        "-maxPods: 99",
    ];
    project.run("bootkube diff").fails_with(&edits);
    project.apply("").fails_with(&["nothing was changed", "--force"]);
    assert_eq!(first.kubectl("get configmap mine -o jsonpath='{.data.colour}'"), "blue");
    project.apply("--force").ok();
    first.sh("! grep maxPods /etc/kubernetes/kubelet/config.yaml");
    project.assert_no_difference();

    write(&project, own(&[map]));
    first.sh(
        "bootkube token delete $(grep -Po 'token: \"?\\K\\w+' /assets/auth/kubeconfig-kubelet)",
    );
    assert_has(&project.apply("").ok(), &["team/login: no longer in the assets"]);
    first.kubectl("-n team get secret login");
    project.apply("--prune").ok();
    assert_eq!(
        first.kubectl("-n team get namespace/team secret/login --ignore-not-found -o name"),
        "namespace/team"
    );
    project.assert_no_difference();
    let tokens = "test -z \"$(bootkube token list | tail -n +2)\"";
    first.sh(&format!("{tokens}; kubectl apply -f /assets/manifests 2>&1; ! kubectl --kubeconfig /assets/auth/kubeconfig-kubelet get revision current"));
    first.until(tokens);
    prune_takes_only_what_is_ours(&first, &project);
    a_secret_loses_its_dropped_keys_and_no_refusal_shows_one(&first, &project);

    for (key, value, words) in [
        ("service-cidr", json!("10.4.0.0/24"), "ranges cannot change"),
        (
            "extra-arg",
            json!(["kube-apiserver=--etcd-prefix=/other"]),
            "would find none of its objects",
        ),
        ("kubernetes-version", json!("v1.32.3"), "would be a downgrade"),
    ] {
        let before = std::mem::replace(&mut project.config[key], value);
        project.apply("--force").fails_with(&[words]);
        assert_eq!(project.run("bootkube diff").code, Some(2));
        project.config[key] = before;
    }

    std::fs::write(project.desk.path("policies.yaml"), POLICY_ADD_ON).unwrap();
    project.push("manifests", json!("policies.yaml"));
    let added = project.apply("--force");
    let is_refused = added.stderr.contains("lacks nftables' `queue`");
    assert_eq!([added.succeeded(), !is_refused], [has_queue(&first); 2], "{}", added.stderr);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_change_reaches_a_host_that_was_off_one_that_joins_from_old_user_data_and_a_recovered_one() {
    let lab = Lab::new();
    let [first, worker, off, late] = [2, 3, 4, 5].map(|number| lab.host(number));
    let mut project = with_chart(Project::new(&lab, 3, &first.url()));
    project.boot(&first, "", &[worker, off]);
    let www = project.desk.path("www");
    project.desk.sh(&format!(
        "mkdir www; cp '{}' www/bootkube; bootkube userdata --format cloud-init --role worker --mirror http://198.18.0.1:8001 \
        --bootkube-url http://198.18.0.1:8001/bootkube --bootkube-sha256 $(sha256sum www/bootkube | cut -c-64) >first-day",
        bootkube()
    ));
    let _server = lab.serve_folder(&www, 8001);

    first.sh("kubectl drain node4 --ignore-daemonsets; bootkube backup --output /old-backup");
    off.lab("halt", &[]).ok();
    change_seven_things(&mut project, &worker);
    project.push("extra-arg", json!("kube-proxy=--v=1"));
    assert_has(&project.apply("").stderr, &["node4 is left alone", "The assets are applied"]);
    off.lab("boot", &[]).ok();
    late.lab("provision", &[project.desk.path("first-day").to_str().unwrap()]).ok();
    first.until("test \"$(kubectl get nodes -o jsonpath='{..capacity.pods}')\" = '42 42 42 42'");
    let token = worker.sh("cat /issuer/token");
    late.lab("destroy", &[]).ok();

    first.sh("kubectl delete node node5; bootkube backup --output /backup");
    first.copy_to(&worker, "/backup");
    first.copy_to(&worker, "/old-backup");
    first.lab("destroy", &[]).ok();
    let first = lab.host(2);
    worker.copy_to(&first, "/backup");
    first.sh("bootkube recover --from /backup");
    assert_seven_things(&[first], &[worker, off], &token);
    project.assert_no_difference();

    worker.copy_to(&first, "/old-backup");
    first.sh("bootkube recover --from /old-backup --move-data-aside");
    first.until("bootkube status 2>&1 | grep 'node3: it is ahead of the cluster'");
    worker.sh("grep 'maxPods: 42' /etc/kubernetes/kubelet/config.yaml");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn what_is_broken_is_undone_unattended_when_the_power_is_cut_midway() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    let mut project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "", &[worker]);
    for ((key, change, cause), word) in
        broken().into_iter().zip(["eventBurst", "Loud", "bad-value"])
    {
        let is_there = format!(
            "grep -rqs {word} /etc/kubernetes/files /etc/kubernetes/kubelet /etc/kubernetes/manifests/etcd.yaml"
        );
        project.push(key, change);
        project.apply_until("changing");
        first.sh(&format!(
            "until {is_there}; do sleep 0.02; done; systemctl kill --signal STOP bootkube-agent"
        ));
        project.run("kill -KILL $(cat apply.pid)").ok();
        first.cut_power();
        first.until(&format!(
            "! {is_there} && bootkube status 2>&1 | grep 'it has gone back from a change: {cause}'"
        ));
        first.run("bootkube status").fails_with(&["`bootkube apply` is unfinished"]);
        project.pop(key);
        project.apply("").ok();
        first.settle();
    }
    first.until("test -z \"$(bootkube status 2>&1 >/dev/null)\"");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_failing_chart_flag_or_corefile_is_put_back_and_a_static_pod_comes_and_goes() {
    let lab = Lab::new();
    let first = lab.host(2);
    let mut project = Project::new(&lab, 3, &first.url());
    project.boot(&first, "--no-taint", &[]);
    let load = Load::outside(&first, &[&first.url()]);
    project = with_chart(project);
    assert_has(&project.apply("").stderr, &["installed release web"]);
    first.kubectl("-n web rollout status deployment/greeter");

    project.config["charts"][0]["values"] = json!({"program": "missing", "claim": false});
    project.apply("").fails_with(&["release web was undone", "greeter did not become healthy"]);
    assert_has(
        &first.kubectl("-n web get deployment greeter -o yaml"),
        &["- httpd", "kubernetes.io/os: linux"],
    );
    assert!(!project.desk.helm(&lab, 3, "-n web get manifest web").contains("os: linux"));
    project.config["charts"][0]["values"] = json!({"claim": false});
    project.apply("--prune").ok();
    first.kubectl(
        "-n web get pvc data -o jsonpath='{.metadata.deletionTimestamp}' | wc -c | grep -x 0",
    );
    project.desk.helm(&lab, 3, "-n web upgrade web ./web --no-hooks --set greeting=manual");
    project.apply("").fails_with(&["release web/web: edited in the cluster, by helm"]);
    project.apply("--force").ok();

    let corefile = json!({"kind": "ConfigMap", "name": "coredns", "patch": {"data": {"Corefile": "cluster.local:53 {\n nonsense\n}"}}});
    for (key, change, words) in [
        ("extra-arg", json!("kube-scheduler=--v=bad-value"), "invalid argument"),
        ("extra-arg", json!("kube-apiserver=--runtime-config=apps/v1=false"), "failed its proof"),
        ("patches", corefile, "coredns did not become healthy"),
    ] {
        project.push(key, change);
        project.apply("").fails_with(&["was undone", words]);
        project.pop(key);
        project.assert_no_difference();
    }

    let pod = |program: &str| {
        let container = json!({"name": "main", "image": "docker.io/lab/busybox:1", "command": [program, "4242"]});
        let spec = json!({"terminationGracePeriodSeconds": 0, "containers": [container]});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "own"}, "spec": spec});
        std::fs::write(project.desk.path("assets/static-manifests/own.yaml"), pod.to_string())
            .unwrap();
    };
    pod("sleep");
    project.apply("").ok();
    pod("false");
    project.apply("").fails_with(&["was undone", "the static pod own exits"]);
    first.sh("pgrep -fx 'sleep 4242'");
    project.desk.sh("rm assets/static-manifests/own.yaml");
    project.config["api-server-alt-names"] = json!("api.corp.test");
    project.apply("--prune").ok();
    first.until("! pgrep -fx 'sleep 4242' && bootkube certs check | grep api.corp.test");
    load.stop().assert_none_failed();
}

#[test]
#[ignore = "it takes a quarter of an hour: run hack/soak"]
fn three_hosts_take_the_same_changes_and_etcd_waits_for_one_that_is_off() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|number| lab.host(number));
    let worker = lab.host(5);
    let mut project = with_chart(on_virtual_address(Project::new(&lab, 3, VIRTUAL)));
    project.boot(&first, "", &[worker]);
    join_at_once(&first, &[second, third], VIRTUAL);
    apply_seven_things(&mut project, &hosts, &[worker], VIRTUAL);

    let load = Load::outside(&first, &[VIRTUAL]);
    undo_what_is_broken(&mut project, &hosts, 3);
    // The last host alone lacks what this kubelet needs, so those before it must go back too.
    hosts
        .iter()
        .for_each(|host| drop(host.sh("cp /etc/kubernetes/tls/ca.crt /etc/kubelet-ca.crt")));
    let elsewhere = json!({"authentication": {"x509": {"clientCAFile": "/etc/kubelet-ca.crt"}}});
    project.push("patches", json!({"kind": "KubeletConfiguration", "patch": elsewhere}));
    project.apply("").fails_with(&["was undone, because on node5"]);
    hosts
        .iter()
        .for_each(|host| drop(host.sh("! grep kubelet-ca /etc/kubernetes/kubelet/config.yaml")));
    project.pop("patches");
    load.stop().assert_none_failed();

    third.lab("halt", &[]).ok();
    first.until("bootkube status | grep 'node4 does not report'");
    project.push("extra-arg", json!("etcd=--max-txn-ops=256"));
    project.push("extra-arg", json!("kube-scheduler=--v=1"));
    project.apply_until("etcd would lose its quorum");
    [first, second].iter().for_each(|it| {
        drop(it.sh("pgrep -f '^kube-scheduler .*--v=1'; ! pgrep -f '^etcd .*max-txn-ops'"))
    });
    third.lab("boot", &[]).ok();
    hosts.iter().for_each(|host| host.until("pgrep -f '^etcd .*max-txn-ops'"));
    project.run("tail --pid $(cat apply.pid) -f /dev/null; cat said >&2; grep 'assets are applied' said").ok();
    project.assert_no_difference();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn etcd_rolls_over_three_hosts_five_times_with_no_failed_request() {
    let lab = Lab::new();
    let [first, second, third] = [2, 3, 4].map(|number| lab.host(number));
    let mut project = on_virtual_address(Project::new(&lab, 3, VIRTUAL));
    project.boot(&first, "--no-taint", &[]);
    join_at_once(&first, &[second, third], VIRTUAL);
    for round in 1..=5 {
        let clients = Clients::at(&first, VIRTUAL);
        project.config["extra-arg"] = json!([format!("etcd=--snapshot-count={round}001")]);
        project.apply("").ok();
        clients.assert_none_failed();
        // A gateway that answers as another member would give two, or none.
        first.until("kubectl get hosts -o yaml | grep -c 'leads_etcd: true' | grep -x 1");
    }
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_charts_secret_loses_its_dropped_keys_and_helms_refusal_shows_none() {
    let lab = Lab::new();
    let first = lab.host(2);
    let mut project = Project::new(&lab, 4, &first.url());
    project.desk.sh("mkdir -p keys/templates; echo '{apiVersion: v2, name: keys, version: 1.0.0}' >keys/Chart.yaml
        printf 'apiVersion: v1\nkind: Secret\nmetadata: {name: logins}\nstringData: {{ toJson .Values.logins }}\n' >keys/templates/secret.yaml
        printf '{{ if .Values.map }}\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: moved}\n{{ end }}\n' >keys/templates/map.yaml");
    let set = |project: &mut Project, values: Value| {
        project.config["charts"] = json!([{"name": "keys", "chart": "./keys", "values": values}]);
    };
    set(&mut project, json!({"map": true, "logins": {"ada": "one", "leaver": "two"}}));
    project.boot(&first, "", &[]);
    let uid = || first.kubectl("get configmap moved -o jsonpath='{.metadata.uid}'");
    let first_uid = uid();

    set(&mut project, json!({"logins": {"ada": "one", "late": "three"}}));
    project.render();
    let moved = [object("v1", "ConfigMap", "moved", json!({}))];
    assert_has(&run_with(&project, &moved, "apply --yes").ok(), &["-  leaver: (hidden"]);
    assert_eq!(uid(), first_uid, "it went from the chart to the manifests");
    // Helm itself wrote this key.
    set(&mut project, json!({"logins": {"ada": "one"}}));
    assert_has(&project.apply("").ok(), &["-  late: (hidden"]);
    assert_eq!(first.kubectl("get secret logins -o jsonpath='{.data}'"), r#"{"ada":"b25l"}"#);

    first.apply(include_str!("fixtures/talkative-policy.yaml"));
    first.until("! kubectl create secret generic probe --dry-run=server --from-literal pin=1");
    for pin in [json!(730591), json!("730591")] {
        set(&mut project, json!({"logins": {"ada": "one", "pin": pin}}));
        let refused = project.apply("");
        let said = format!("{}{}", refused.stdout, refused.stderr);
        assert!(!["7305", "NzMw", "b25l"].iter().any(|part| said.contains(part)), "{said}");
        refused.fails_with(&["helm failed"]);
    }
}

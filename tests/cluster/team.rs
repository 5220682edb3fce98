//! A team that shares one config through git, and one cluster with its controllers.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Host, Lab, Outcome, Project, assert_has};

const APPLY: &str = "bootkube apply --config cluster.yaml --yes";
const DIFF: &str = "bootkube diff --config cluster.yaml";

/// Ada and Bob each have a clone of `origin` in the folder of their name, and the `secrets-dir`. The
/// kubeconfig `reader` has the reader's role.
struct Team<'a> {
    project: Project<'a>,
    host: Host,
}

impl<'a> Team<'a> {
    fn new(lab: &'a Lab, helm: u8) -> Self {
        let host = lab.host(2);
        let mut project = Project::new(lab, helm, &host.url());
        project.config["manifests"] = json!(["own"]);
        project.desk.sh(&format!("mkdir own; {}", colour("red")));
        project.boot(&host, "--no-taint", &[]);
        project.desk.sh(
            "git config --global user.name test; git config --global user.email test@example.test
            printf 'assets\nsecrets\n' >.gitignore
            git init -qb main; git add .gitignore cluster.yaml own web; git commit -qm first
            git clone -q --bare . origin; rm -rf .git
            for who in ada bob; do git clone -q origin $who; cp -r secrets $who; done",
        );
        host.kubectl("create clusterrolebinding ci --clusterrole bootkube:reader --user ci");
        project.run("bootkube kubeconfig --user ci >reader").ok();
        Self { project, host }
    }

    /// `publish` commits and pushes.
    fn as_user(&self, who: &str, script: &str) -> Outcome {
        let publish = "publish() { git add -A; git commit -qm change; git push -q; }";
        self.project
            .run(&format!("cd {who}; export USER={who} SUDO_USER={who}; {publish}\n{script}"))
    }

    fn colour(&self) -> String {
        self.host.kubectl("get configmap paint -o jsonpath='{.data.colour}'")
    }

    fn history(&self) -> Vec<Value> {
        serde_json::from_str(&self.project.run("bootkube history -o json").ok()).unwrap()
    }

    /// Changes a key of Ada's config, and applies it.
    fn apply_with(&self, key: &str, value: Value, flags: &str) -> Outcome {
        let path = self.project.desk.path("ada/cluster.yaml");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config[key] = value;
        fs::write(path, config.to_string()).unwrap();
        self.as_user("ada", &format!("{APPLY} {flags}"))
    }
}

fn colour(name: &str) -> String {
    format!(
        "echo '{{apiVersion: v1, kind: ConfigMap, metadata: {{name: paint}}, data: {{colour: {name}}}}}' >own/paint.yaml"
    )
}

#[test]
fn a_stale_clone_takes_nothing_back_and_controllers_and_charts_are_respected() {
    let lab = Lab::new();
    let team = &Team::new(&lab, 4);
    a_reader_sees_a_change_with_no_key(team);
    a_stale_clone_is_refused(team);
    what_git_has_seen_needs_no_flag(team);
    what_controllers_write_stays(team);
    a_release_is_checked_and_pruned(team);
}

fn a_reader_sees_a_change_with_no_key(team: &Team) {
    team.project.run("bootkube kubeconfig --user nobody >nobody; git clone -q origin ci").ok();
    let as_reader =
        |script: &str| team.as_user("ci", &format!("export KUBECONFIG=../reader; {script}"));
    team.project.run("bootkube status --kubeconfig nobody").fails_with(&["bootkube:reader"]);
    as_reader("bootkube status; bootkube history").ok();

    let same = as_reader(DIFF);
    assert_has(&same.stderr, &["could not compare"]);
    assert_eq!(same.ok(), "");
    as_reader(&format!("{}; {DIFF}", colour("blue")))
        .fails_with(&["-  colour: red\n+  colour: blue"]);
    assert_eq!(as_reader("git checkout -q .; git status --porcelain --ignored").ok(), "");
    as_reader(APPLY).fails_with(&["secrets has no keys"]);
}

fn a_stale_clone_is_refused(team: &Team) {
    let secret = "echo '{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {word: hunter2}}' >own/login.yaml";
    team.as_user("ada", &format!("{}; {secret}; publish; {APPLY}", colour("blue"))).ok();
    let commit = team.as_user("ada", "git rev-parse HEAD").ok();

    let names =
        ["ConfigMap default/paint", "Secret default/login", "by admin (ada@", &commit[..7], "pull"];
    team.as_user("bob", DIFF).fails_with(&names);
    assert_eq!(team.as_user("bob", "git status --porcelain --ignored").ok(), "!! secrets/");
    team.as_user("ci", &format!("{DIFF} --kubeconfig ../reader")).fails_with(&["stale", "ada@"]);
    team.as_user("bob", &format!("{APPLY} --prune 2>&1 >/dev/null")).fails_with(&names);
    assert_eq!(team.colour(), "blue");
    assert_has(
        &team.as_user("bob", &format!("git pull -q; {APPLY} --prune")).stderr,
        &["nothing to change"],
    );

    let [entry] = &team.history()[..] else { panic!("a refused or idle apply is no change") };
    assert_eq!(
        [&entry["user"], &entry["commit"], &entry["clean"], &entry["outcome"]],
        [&json!("admin"), &json!(commit), &json!(true), &json!("done")]
    );
    assert_eq!(entry["changed"], json!(["Secret default/login", "ConfigMap default/paint"]));
    team.host.sh("grep -q '\"userAgent\":\"bootkube/' /var/log/kubernetes/audit.log");
}

fn what_git_has_seen_needs_no_flag(team: &Team) {
    let revert = format!("git revert --no-edit HEAD; git push -q; {APPLY} --prune");
    team.as_user("bob", &revert).ok();
    assert_eq!(team.colour(), "red");

    let branch = format!(
        "git pull -q; git switch -qc topic; {}; git commit -qam topic; {APPLY}",
        colour("green")
    );
    team.as_user(
        "ada",
        &format!("{branch}; git switch -q main; git merge -q --squash topic; publish"),
    )
    .ok();
    let shallow =
        "rm -rf shallow; git clone -q --depth 1 file://$PWD/origin shallow; cp -r secrets shallow";
    team.project.desk.sh(shallow);
    assert_has(&team.as_user("shallow", APPLY).stderr, &["nothing to change"]);
    team.as_user("ada", "git revert --no-edit HEAD; git push -q").ok();
    team.project.desk.sh(shallow);
    team.as_user("shallow", APPLY).fails_with(&["git fetch --unshallow"]);
    team.as_user("shallow", &format!("git fetch -q --unshallow; {APPLY}")).ok();
    assert_eq!(team.colour(), "red");

    // With no git, the asset directory remembers.
    team.project.run(&format!("{}; {APPLY}", colour("green"))).fails_with(&["never seen"]);
    team.project.run(&format!("{APPLY} --force; {}; {APPLY}", colour("red"))).ok();
    assert_eq!(team.colour(), "red");
}

fn what_controllers_write_stays(team: &Team) {
    let host = team.host;
    let path = team.project.desk.path("ada/own/controlled.yaml");
    fs::write(path, include_str!("fixtures/controlled.yaml")).unwrap();
    team.as_user("ada", APPLY).ok();
    host.sh(r#"kubectl patch secret filled --field-manager issuer -p '{"stringData": {"certificate": "real"}}'
        kubectl patch configmap exported --field-manager updater -p '{"data": {"image": "newer"}}'"#);
    let replicas = || host.kubectl("get deployment scaled -o jsonpath='{.spec.replicas}'");
    host.until("kubectl get deployment scaled -o jsonpath='{.spec.replicas}' | grep -x 3; ! kubectl get job once");
    let same = team.as_user("ada", DIFF);
    assert_has(
        &same.stderr,
        &["/spec/replicas of Deployment default/scaled", "/rules of ClusterRole sum"],
    );
    assert_eq!(same.ok(), "");

    let edit = "sed -i 's/# strategy/strategy: {type: Recreate}/; s/own: one/own: two/; s/image: first/image: second/'";
    team.as_user("ada", &format!("{edit} own/controlled.yaml; {APPLY}; {DIFF}")).ok();
    let fields = "{.items[0].spec.strategy} {.items[1].data} {.items[2].data.image}";
    assert_eq!(
        host.kubectl(&format!(
            "get deployment/scaled secret/filled configmap/exported -o jsonpath='{fields}'"
        )),
        r#"{"type":"Recreate"} {"certificate":"cmVhbA==","own":"dHdv"} second"#
    );
    assert_eq!((replicas(), host.kubectl("get jobs -o name")), ("3".into(), "".into()));
    team.as_user("ada", &format!("sed -i /strategy/d own/controlled.yaml; {APPLY}")).ok();
    assert_eq!(
        host.kubectl("get deployment scaled -o jsonpath='{.spec.strategy.type}'"),
        "RollingUpdate"
    );
}

fn a_release_is_checked_and_pruned(team: &Team) {
    let host = team.host;
    let web = |values: Value| json!([{"name": "web", "chart": "./web", "namespace": "web", "node-selector": {"kubernetes.io/os": "linux"}, "values": values}]);
    let left = || host.kubectl("-n web get deployments,secrets,pvc -o name");
    team.apply_with("charts", web(json!({"image": "example.test/missing:1"})), "")
        .fails_with(&["release web was undone", "cannot get its image"]);
    assert_eq!(left(), "persistentvolumeclaim/data");
    assert_eq!(team.history().last().unwrap()["outcome"], "undone");

    team.apply_with("charts", web(json!({})), "").ok();
    host.sh(r#"kubectl -n web patch deployment greeter --subresource scale --field-manager autoscaler --type merge -p '{"spec": {"replicas": 2}}'"#);
    let plan = team.apply_with("charts", web(json!({"greeting": "changed"})), "").ok();
    assert!(plan.contains("value: changed") && !plan.contains("minted"), "{plan}");
    assert_eq!(host.kubectl("-n web get deployment greeter -o jsonpath='{.spec.replicas}'"), "2");
    team.as_user("ada", &format!("{DIFF} --kubeconfig ../reader")).ok();

    assert_has(
        &team.apply_with("charts", json!([]), "").ok(),
        &["release web/web: no longer in the assets"],
    );
    assert_has(&left(), &["greeter"]);
    team.as_user("ada", &format!("{APPLY} --prune; {DIFF}")).ok();
    assert_eq!(left(), "persistentvolumeclaim/data");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_changed_file_restarts_etcd_and_static_pods_and_the_history_survives_a_recovery() {
    let lab = Lab::new();
    let team = &Team::new(&lab, 3);
    let host = team.host;
    a_release_is_checked_and_pruned(team);

    let mount = json!([{"name": "own", "mountPath": "/own"}]);
    let volumes = json!([{"name": "own", "hostPath": {"path": "/etc/kubernetes/files"}}]);
    let container = json!({"name": "main", "image": "docker.io/lab/busybox:1", "command": ["sh", "/own/run.sh"], "volumeMounts": mount});
    let spec =
        json!({"terminationGracePeriodSeconds": 0, "containers": [container], "volumes": volumes});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "own"}, "spec": spec});
    fs::write(team.project.desk.path("ada/assets/static-manifests/own.yaml"), pod.to_string())
        .unwrap();
    let etcd = json!({"name": "etcd", "volumeMounts": mount, "env": [{"name": "ETCD_LOG_OUTPUTS", "value": "stderr"}, {"name": "OWN", "value": "/own/etcd.conf"}]});
    let patch = json!([{"kind": "Pod", "name": "etcd", "patch": {"spec": {"containers": [etcd], "volumes": volumes}}}]);
    team.as_user(
        "ada",
        "mkdir files; echo 'exec sleep 1111' >files/run.sh; echo 1 >files/etcd.conf",
    )
    .ok();
    team.apply_with("files", json!(["files"]), "").ok();
    team.apply_with("patches", patch, "").ok();

    let etcd = || host.sh("pgrep -x etcd");
    let first = etcd();
    let plan = team.as_user("ada", &format!("echo 'exec sleep 2222' >files/run.sh; {APPLY}")).ok();
    assert_has(&plan, &["# Will restart: the static pod own"]);
    host.sh("pgrep -fx 'sleep 2222'");
    team.as_user("ada", &format!("echo 'exit 3' >files/run.sh; {APPLY}"))
        .fails_with(&["was undone", "status 3"]);
    host.sh("! journalctl -u bootkube-agent | grep 'is as it was, but'");
    host.sh("pgrep -fx 'sleep 2222'");
    assert_eq!(etcd(), first);
    let plan = team
        .as_user(
            "ada",
            &format!("echo 'exec sleep 2222' >files/run.sh; echo 2 >files/etcd.conf; {APPLY}"),
        )
        .ok();
    assert_has(&plan, &["# Will restart: etcd"]);
    assert_ne!(etcd(), first);

    let history = team.history();
    host.settle();
    host.sh("bootkube backup --output /backup.tar.gz; bootkube reset --force --yes --delete-data; bootkube recover --from /backup.tar.gz");
    assert_eq!(team.history(), history);
    team.as_user("bob", &format!("{APPLY} --prune")).fails_with(&["never seen", "ada@"]);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn the_networks_chart_is_never_pruned_and_a_pending_release_is_not_applied() {
    let lab = Lab::new();
    let host = lab.host(2);
    let mut project = Project::new(&lab, 4, &host.url());
    project.config["network-provider"] = "none".into();
    let net = json!({"name": "net", "chart": "./net", "namespace": "net-system", "host-network": true, "tolerations": [{"operator": "Exists"}], "values": {"podCidr": "10.2.0.0/16"}});
    project.config["charts"] = json!([net, {"name": "web", "chart": "./web"}]);
    project.boot(&host, "--no-taint", &[]);

    project.desk.sh("sed -i '/^apiVersion: batch/,$d' web/templates/web.yaml");
    project.config["charts"][1]["values"] = json!({"greeting": "changed"});
    project
        .apply("--timeout 15s")
        .fails_with(&["release web was undone", "none of its pods is ready"]);
    project.config["charts"] = json!([]);
    project.apply("--prune").fails_with(&["nothing was changed", "release net is the pod network"]);
    host.kubectl("get deployment greeter");
}

//! What a cluster tells of itself: metrics, alerts and a bundle for support.

use serde_json::{Value, json};

use crate::endpoint::{VIRTUAL, on_virtual_address};
use crate::support::events::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER, UNKNOWN_FLAG};
use crate::support::{Host, Lab, Project, assert_has, eventually};
use crate::three_hosts::join_at_once;

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring");

struct Prometheus {
    host: Host,
    address: String,
}

impl Prometheus {
    /// Debian's program, in a pod on `node`, with the files that we ship.
    fn start(host: Host, node: Host) -> Self {
        node.lab("install", &["prometheus"]).ok();
        [host, node].iter().for_each(|it| it.put(MONITORING.as_ref(), "/monitoring"));
        let config = json!({
            "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
            "scrape_config_files": ["scrape.yaml"], "rule_files": ["alerts.yaml"],
        });
        node.write("/monitoring/prometheus.yaml", &config.to_string());
        let folders = ["usr", "lib", "lib64", "monitoring"];
        let container = json!({
            "name": "main", "image": "docker.io/lab/busybox:1",
            "command": ["/usr/bin/prometheus", "--config.file=/monitoring/prometheus.yaml", "--storage.tsdb.path=/data"],
            "volumeMounts": folders.map(|it| json!({"name": it, "mountPath": format!("/{it}")})),
        });
        let volumes = folders.map(|it| json!({"name": it, "hostPath": {"path": format!("/{it}")}}));
        let spec = json!({"nodeName": node.name(), "serviceAccountName": "prometheus", "containers": [container], "volumes": volumes});
        let metadata = json!({"name": "prometheus", "namespace": "monitoring"});
        host.kubectl("apply -f /monitoring/rbac.yaml");
        host.apply(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
                .to_string(),
        );
        host.kubectl("-n monitoring wait --for=condition=Ready pod/prometheus --timeout=1m");
        Self { host: node, address: host.pod_addresses("-n monitoring prometheus").remove(0) }
    }

    /// One label of each series that a query gives, in order.
    fn ask(&self, query: &str, label: &str) -> Vec<String> {
        let url = format!("http://{}:9090/api/v1/query", self.address);
        let answer = self.host.run(&format!("curl -fsS {url} --data-urlencode 'query={query}'"));
        let answer: Value = serde_json::from_str(&answer.stdout).unwrap_or_default();
        let series = answer["data"]["result"].as_array().into_iter().flatten();
        let mut values: Vec<String> =
            series.map(|it| it["metric"][label].as_str().unwrap().into()).collect();
        values.sort();
        values
    }

    fn ever_fired(&self) -> Vec<String> {
        self.ask(
            r#"count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))"#,
            "alertname",
        )
    }

    #[track_caller]
    fn until_fired(&self, alert: &str) {
        eventually(alert, || self.ever_fired().iter().any(|it| it == alert));
    }
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn prometheus_scrapes_every_host_and_alerts_to_each_trouble_but_not_to_a_good_rollout() {
    let lab = Lab::new();
    let [first, second, third, worker] = [2, 3, 4, 5].map(|number| lab.host(number));
    let mut project = on_virtual_address(Project::new(&lab, 3, VIRTUAL));
    project.desk.make_ca_near_its_end("old");
    project.use_ca("old");
    project.config["backup-every"] = "30s".into();
    project.boot(&first, "", &[worker]);
    join_at_once(&first, &[second, third], VIRTUAL);
    let prometheus = Prometheus::start(first, worker);
    for metric in [
        r#"bootkube_revision{job="bootkube"}"#,
        r#"etcd_server_has_leader{job="etcd"}"#,
        r#"leader_election_master_status{job="kube-controller-manager"}"#,
        r#"leader_election_master_status{job="kube-scheduler"}"#,
    ] {
        eventually(metric, || prometheus.ask(metric, "instance") == ["node2", "node3", "node4"]);
    }

    first.kubectl("delete events -A --all");
    for component in [API_SERVER, CONTROLLER_MANAGER, SCHEDULER] {
        project.push("extra-arg", format!("{component}=--v=1").into());
    }
    project.apply("").ok();
    first.settle();
    let warnings = first.kubectl(
        "get events -A --field-selector type=Warning -o custom-columns=:message --no-headers",
    );
    assert_eq!(warnings, "");
    prometheus.until_fired("BootkubeCertificateExpiring");
    assert_eq!(prometheus.ever_fired(), ["BootkubeCertificateExpiring"]);
    assert_eq!(prometheus.ask(r#"count by (name) (ALERTS{name!=""})"#, "name"), ["ca"]);

    first.edit_badly(SCHEDULER, &UNKNOWN_FLAG);
    for host in [first, second, third] {
        host.until("rm -rf /var/backups/bootkube; touch /var/backups/bootkube; test -f /var/backups/bootkube");
    }
    prometheus.until_fired("BootkubeBackupsFailing");
    let causes = prometheus.ask("bootkube_component_cause", "cause");
    assert_has(&causes.concat(), &["--no-such-flag"]);
    let covered = prometheus.ask("bootkube_component_edit_failed == 1", "instance");
    let other = [second, third].into_iter().find(|it| !covered.contains(&it.name())).unwrap();
    other.sh("systemctl stop bootkube-agent");
    prometheus.until_fired("BootkubeAgentDown");
    prometheus.until_fired("BootkubeEditFailed");
}

#[test]
fn each_alert_fires_when_it_should_and_only_then() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.lab("install", &["promtool"]).ok();
    host.put(MONITORING.as_ref(), "/monitoring");
    host.sh("promtool test rules /monitoring/alerts.test.yaml");
}

fn assert_metrics_need_a_right(host: &Host) {
    host.put(MONITORING.as_ref(), "/monitoring");
    host.kubectl("apply -f /monitoring/rbac.yaml");
    let url = format!("https://{}:10262/metrics", host.address());
    let get = |account: &str, path: &str| {
        let token = format!("-H \"Authorization: Bearer $(kubectl create token {account})\"");
        let token = if account.is_empty() { "" } else { &token };
        host.sh(&format!(
            "curl -sS -w '%{{http_code}}' --cacert /assets/tls/ca.crt {token} {url}{path}"
        ))
    };
    for (path, metric) in [
        ("", r#"bootkube_component_state{component="kube-apiserver",state="self-hosted"} 1"#),
        ("/etcd", "etcd_server_has_leader 1"),
        ("/kube-controller-manager", "leader_election_master_status"),
        ("/kube-scheduler", "scheduler_pending_pods"),
    ] {
        assert_has(&get("-n monitoring prometheus", path), &[metric]);
        assert!(get("default", path).ends_with("403"));
        assert!(get("", path).ends_with("401"));
    }
}

/// Prints what no bundle may hold, a line each.
const SECRETS: &str = r#"
    echo planted; cat /token
    cat /etc/kubernetes/tls/*.key /etc/kubernetes/tls/*/*.key | grep -v -e ----- | grep -E '.{30}'
    sed -n 's/.*secret: //p' /etc/kubernetes/tls/encryption.yaml
    sed -n 's/.*token: "\?[^.]*\.\([a-z0-9]*\).*/\1/p' /assets/auth/kubeconfig-kubelet
    sed -n 's/.*-key-data: //p' /etc/kubernetes/auth/* | cut -c60-120
    kubectl -n kube-system get secret plans -o jsonpath='{.data.plan}'; echo"#;

fn assert_bundle_is_useful_and_holds_no_secret(host: &Host, words: &[&str]) {
    host.sh("rm -rf bootkube-support; bootkube support --output /support.tar.gz; tar -xzf /support.tar.gz");
    println!("{}", host.sh("cat bootkube-support/missing.txt"));
    assert_has(&host.sh("grep -r '' bootkube-support"), words);
    assert_eq!(host.sh("grep -rFf /secrets bootkube-support | cut -c-300"), "");
}

#[test]
fn metrics_need_a_right_and_a_bundle_for_support_holds_no_secret_with_the_api_or_without() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.start_cluster("");
    assert_metrics_need_a_right(&host);

    host.sh(
        "kubectl -n kube-system create secret generic plans --from-literal 'plan=planted at dawn'
        kubectl create token default >/token; echo >>/token; sed -i /^$/d /token",
    );
    host.write("/secrets", &host.sh(SECRETS));
    let says = "echo said: $PLAN, $DB_PASSWORD, $(cat /host/token /host/etc/kubernetes/tls/ca.key); exec sleep 999";
    let sidecar = json!({
        "name": "chatty", "image": "docker.io/lab/busybox:1", "command": ["sh", "-c", says.replace("$(", "$$(")],
        "env": [{"name": "DB_PASSWORD", "value": "planted-in-a-variable"}, {"name": "PLAN", "valueFrom": {"secretKeyRef": {"name": "plans", "key": "plan"}}}],
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    });
    let pod = json!({"containers": [sidecar], "volumes": [{"name": "host", "hostPath": {"path": "/"}}], "terminationGracePeriodSeconds": 1});
    host.kubectl(&format!(
        "-n kube-system patch ds {SCHEDULER} -p '{}'",
        json!({"spec": {"template": {"spec": pod}}})
    ));
    host.until_kept(SCHEDULER, "chatty");
    host.until("grep 'said: planted at dawn' /var/log/pods/*/chatty/*.log");
    let local =
        ["said: (hidden)", "v1.34.3", "--service-cluster-ip-range", "host/logs/bootkube-agent"];
    assert_bundle_is_useful_and_holds_no_secret(
        &host,
        &[&local[..], &["cluster/logs/kube-apiserver"]].concat(),
    );

    host.sh("systemctl stop bootkube-agent bootkube-door kubelet; pkill -KILL -x kube-apiserver");
    assert_bundle_is_useful_and_holds_no_secret(
        &host,
        &[&local[..], &["the API does not answer"]].concat(),
    );
}

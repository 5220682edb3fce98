//! `start --dry-run`: reading assets back, checking them, and deriving the temporary pods.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Run, Sandbox, assert_flags, assert_has, command_line, documents};

const API_SERVER: &str = "manifests/kube-apiserver.yaml";
const MANAGER: &str = "manifests/kube-controller-manager.yaml";
const SCHEDULER: &str = "manifests/kube-scheduler.yaml";
const KUBELET: &str = "kubelet/config.yaml";

fn dry_run(sandbox: &Sandbox) -> Run {
    sandbox.run("start --dry-run")
}

fn asset(path: &str) -> String {
    format!("assets/{path}")
}

fn object(kind: &str, name: &str, rest: &str) -> String {
    format!(
        "---\napiVersion: v1\nkind: {kind}\nmetadata: {{name: {name}, namespace: kube-system}}\n{rest}\n"
    )
}

/// Changes the pod of the API server's DaemonSet.
fn edit_pod(sandbox: &Sandbox, change: impl FnOnce(&mut Value)) {
    let mut daemon_set = sandbox.documents(&asset(API_SERVER)).remove(0);
    change(&mut daemon_set["spec"]["template"]["spec"]);
    sandbox.write(&asset(API_SERVER), daemon_set.to_string());
}

/// Assets with the Secret `keys` and the ConfigMap `settings`, and this volume on the API server.
fn with_volume(volume: Value) -> Sandbox {
    let sandbox = Sandbox::rendered("");
    let secret =
        object("Secret", "keys", "stringData: {plain: hunter2}\ndata: {coded: c3dvcmRmaXNo}");
    let config = object("ConfigMap", "settings", "data: {level: $(high)}");
    sandbox.write("assets/manifests/mine.yaml", secret + &config);
    edit_pod(&sandbox, |pod| {
        pod["volumes"] = json!([volume]);
        pod["volumes"][0]["name"] = "mine".into();
    });
    sandbox
}

#[track_caller]
fn assert_no_secret(run: &Run) {
    for secret in ["hunter2", "aHVudGVyMg", "swordfish", "c3dvcmRmaXNo", "PRIVATE KEY"] {
        assert!(!run.stdout.contains(secret) && !run.stderr.contains(secret), "{secret} is shown");
    }
}

#[test]
fn it_prints_three_pods_that_make_way_for_the_self_hosted_ones_and_changes_nothing() {
    let sandbox = Sandbox::rendered("");
    let before = sandbox.files("");
    let run = dry_run(&sandbox).ok();
    assert!(sandbox.files("") == before && run.stderr.is_empty());

    let pods = documents(&run.stdout);
    let names: Vec<_> = pods.iter().map(|pod| &pod["metadata"]["name"]).collect();
    let expected = ["apiserver", "controller-manager", "scheduler"];
    assert_eq!(json!(names), json!(expected.map(|name| format!("bootstrap-kube-{name}"))));
    assert_flags(
        &command_line(&pods[0]),
        &["--bind-address=127.0.0.2", "--secure-port=6443", "--endpoint-reconciler-type=none"],
    );
    pods[1..].iter().for_each(|pod| assert_flags(&command_line(pod), &["--secure-port=0"]));
    for needs_api in ["Probe", "serviceAccountName", "nodeSelector", "ports:"] {
        assert!(!run.stdout.contains(needs_api), "{needs_api}");
    }
}

#[test]
fn the_node_address_is_filled_in_when_it_is_given() {
    let pods =
        documents(&Sandbox::rendered("").run("start --dry-run --node-ip 192.0.2.7").ok().stdout);
    let variable = &pods[0]["spec"]["containers"][0]["env"][0];
    assert_eq!(*variable, json!({"name": "HOST_IP", "value": "192.0.2.7"}));
}

#[test]
fn a_consistent_hand_edit_counts_and_the_saved_settings_do_not() {
    let sandbox = Sandbox::rendered("");
    let services = ["manifests/coredns-service.yaml", "manifests/etcd-service.yaml"];
    for file in [API_SERVER, MANAGER, KUBELET].iter().chain(&services) {
        sandbox.edit(&asset(file), "10.3.0.", "10.77.0.");
    }
    sandbox.write("assets/cluster.yaml", "service-cidr: [");
    for pod in &documents(&dry_run(&sandbox).ok().stdout)[..2] {
        assert_flags(&command_line(pod), &["--service-cluster-ip-range=10.77.0.0/24"]);
    }
}

#[test]
fn a_manifest_reads_the_same_however_it_was_saved() {
    let sandbox = Sandbox::rendered("");
    let expected = dry_run(&sandbox).ok().stdout;
    let text = sandbox.read(&asset(API_SERVER));
    let value = &documents(&text)[0];
    let tabbed = serde_json::to_string_pretty(value).unwrap().replace("  ", "\t");
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [value]});
    let empty = json!({"apiVersion": "v1", "kind": "List", "items": null});
    fs::remove_file(sandbox.path(&asset(API_SERVER))).unwrap();
    for (name, bytes) in [
        ("crlf.yaml", text.replace('\n', "\r\n").into_bytes()),
        ("marked.yaml", format!("\u{feff}{text}").into()),
        ("utf16.yaml", utf16),
        ("dashes.yaml", format!("---\n# nothing\n---\n{text}---\n").into()),
        ("unended.yaml", format!("{text}---").into()),
        ("deep/er/api.yml", text.clone().into()),
        ("API.YAML", text.clone().into()),
        ("compact.json", value.to_string().into()),
        ("tabbed.json", tabbed.into()),
        ("list.json", list.to_string().into()),
        ("stream.json", format!("{empty}\n{value:#}{empty}").into()),
    ] {
        let path = format!("assets/manifests/{name}");
        sandbox.write(&path, bytes);
        assert_eq!(dry_run(&sandbox).ok().stdout, expected, "{name}");
        fs::remove_file(sandbox.path(&path)).unwrap();
    }
}

#[test]
fn empty_files_and_editors_litter_are_skipped() {
    let sandbox = Sandbox::rendered("");
    let expected = dry_run(&sandbox).ok().stdout;
    for (name, text) in
        [("empty.yaml", ""), ("comments.yaml", "# to do\n"), ("dashes.yaml", "---\n---")]
    {
        sandbox.write(&format!("assets/manifests/{name}"), text);
    }
    for name in [
        "a.yaml~",
        ".a.yaml.swp",
        "a.swp",
        "#a.yaml#",
        "._a.yaml",
        "a.yaml.orig",
        "README.md",
        ".git/a.json",
    ] {
        sandbox.write(&format!("assets/manifests/{name}"), b"\xff{ not: [yaml");
    }
    for link in ["manifests/.#a.yaml", "manifests/README", "result"] {
        std::os::unix::fs::symlink("nowhere", sandbox.path(&asset(link))).unwrap();
    }
    assert_eq!(dry_run(&sandbox).ok().stdout, expected);
}

#[test]
fn a_manifest_that_is_a_broken_link_is_refused() {
    let sandbox = Sandbox::rendered("");
    std::os::unix::fs::symlink("nowhere", sandbox.path("assets/manifests/mine.yaml")).unwrap();
    dry_run(&sandbox).fails_with(&["manifests/mine.yaml"]);
}

#[test]
fn the_service_range_is_found_in_any_spelling() {
    let flag = "--service-cluster-ip-range";
    for args in [json!([format!("{flag}=10.4.0.0/24")]), json!([flag, "10.4.0.0/24"])] {
        let sandbox = Sandbox::rendered("");
        edit_pod(&sandbox, |pod| pod["containers"][0]["args"] = args);
        dry_run(&sandbox).fails_with(&["10.4.0.0/24 in manifests/kube-apiserver.yaml"]);
    }
}

#[test]
fn a_mode_with_a_leading_zero_is_octal() {
    let sandbox = Sandbox::rendered("");
    let volume = "      volumes:\n      - {name: mine, downwardAPI: {defaultMode: 0644}}\n";
    sandbox.edit(&asset(API_SERVER), "      volumes:\n", volume);
    let pods = documents(&dry_run(&sandbox).ok().stdout);
    assert_eq!(pods[0]["spec"]["volumes"][0]["downwardAPI"]["defaultMode"], 420);
}

#[test]
fn an_object_without_a_namespace_is_in_default() {
    let sandbox = Sandbox::rendered("");
    let config = |metadata| format!("---\napiVersion: v1\nkind: ConfigMap\nmetadata: {metadata}\n");
    sandbox.write("assets/manifests/a.yaml", config("{name: coredns}"));
    dry_run(&sandbox).ok();
    sandbox.write("assets/manifests/b.yaml", config("{name: coredns, namespace: default}"));
    dry_run(&sandbox).fails_with(&["manifests/a.yaml is defined again", "manifests/b.yaml"]);
}

#[test]
fn every_unreadable_file_is_named_with_its_fault_and_none_is_quoted() {
    let sandbox = Sandbox::rendered("");
    sandbox.write("assets/manifests/a.yaml", "kind: Secret\ndata:\n  key: hunter2\n    b: [\n");
    sandbox.write("assets/manifests/b.yaml", "replicas: 3\n");
    sandbox.write("assets/manifests/c.yaml", b"name: caf\xe9\n");
    sandbox.write("assets/manifests/d.yaml", "[".repeat(200) + &"]".repeat(200));
    let words =
        ["a.yaml", "line 4", "b.yaml: object 1", "c.yaml: it is not UTF-8", "d.yaml", "limit"];
    assert_no_secret(&dry_run(&sandbox).fails_with(&words));
}

#[test]
fn a_file_past_the_size_limit_is_refused() {
    let sandbox = Sandbox::rendered("");
    let file = fs::File::create(sandbox.path("assets/manifests/huge.yaml")).unwrap();
    file.set_len((32 << 20) + 1).unwrap();
    dry_run(&sandbox).fails_with(&["huge.yaml is larger than 32 MiB"]);
}

#[test]
fn an_edit_that_contradicts_the_rest_is_refused_with_the_files_at_odds() {
    let profiling = "--profiling=false";
    let etcd = "static-manifests/etcd.yaml";
    #[rustfmt::skip]
    let cases: &[(&str, &str, &str, &[&str])] = &[
        (MANAGER, "10.3.0.0/24", "10.4.0.0/24", &["service range", API_SERVER]),
        (MANAGER, "10.2.0.0/16", "10.0.0.0/8", &["overlaps", API_SERVER]),
        (MANAGER, "ipv4=24", "ipv4=12", &["10.2.0.0/16", "/12"]),
        ("manifests/kube-proxy.yaml", "10.2.0.0/16", "10.9.0.0/16", &["pod range", MANAGER]),
        ("manifests/flannel.yaml", "10.2.0.0/16", "10.9.0.0/16", &["pod range", MANAGER]),
        ("manifests/coredns-service.yaml", "10.3.0.10", "10.4.0.10", &["outside the service range", API_SERVER]),
        ("manifests/coredns-service.yaml", "10.3.0.10", "ten", &["give it an IP address"]),
        ("manifests/etcd-service.yaml", "10.3.0.15", "10.3.0.10", &["both take", "coredns-service.yaml"]),
        ("manifests/etcd-service.yaml", "10.3.0.15", "10.3.0.1", &["both take", API_SERVER]),
        (KUBELET, "10.3.0.10", "10.3.0.11", &["clusterDNS", "coredns-service.yaml"]),
        (KUBELET, "cluster.local", "corp.internal", &["cluster domain", "coredns-config.yaml"]),
        (SCHEDULER, "hostNetwork: true", "hostNetwork: false", &["set hostNetwork: true"]),
        (SCHEDULER, profiling, "--secure-port=10260", &["listens on port 10260", "probes port 10259"]),
        (SCHEDULER, profiling, "--secure-port=0", &["not a port"]),
        (SCHEDULER, "livenessProbe:", "startupProbe: {httpGet: {port: 1}}\n        livenessProbe:", &["probes port 1\n"]),
        (SCHEDULER, "address=127.0.0.1", "address=192.0.2.1", &["--bind-address"]),
        (API_SERVER, profiling, "--bind-address=127.0.0.1", &["--bind-address"]),
        (API_SERVER, "sharing=true", "sharing=false", &["--permit-port-sharing=true"]),
        (API_SERVER, profiling, "--anonymous-auth=false", &["files/authentication.yaml"]),
        (API_SERVER, profiling, "--oidc-issuer-url=https://id.test", &["files/authentication.yaml"]),
        (API_SERVER, "6443", "7443", &["auth/kubeconfig-kubelet", "7443"]),
        (API_SERVER, ":v1.36.", ":latest", &["no Kubernetes version"]),
        (API_SERVER, "--service-cluster-ip-range", "--services", &["no --service-cluster-ip-range"]),
        (API_SERVER, "10.3.0.0/24", "10.3.0.0/29", &["too small"]),
        (API_SERVER, "hostNetwork: true", "hostNetwork: [true]", &["wrong type at hostNetwork"]),
        (etcd, "kind: Pod", "kind: Deployment", &["is no Pod"]),
        (etcd, "\nspec:", "\nsepc:", &["has no spec"]),
    ];
    for (file, from, to, words) in cases {
        let sandbox = Sandbox::rendered("");
        sandbox.edit(&asset(file), from, to);
        let run = dry_run(&sandbox).fails_with(words);
        assert_has(&run.stderr, &[file]);
        assert_eq!(run.stdout, "");
    }
}

#[test]
fn all_contradictions_are_reported_at_once() {
    let sandbox = Sandbox::rendered("--network-provider bridge");
    sandbox.edit("assets/manifests/bridge.yaml", "10.2.0.0/16", "10.9.0.0/16");
    sandbox.edit(&asset(KUBELET), "10.3.0.10", "10.3.0.11");
    dry_run(&sandbox).fails_with(&["10.9.0.0/16 in manifests/bridge.yaml", "clusterDNS"]);
}

#[test]
fn what_only_looks_like_a_contradiction_is_accepted() {
    let sandbox = Sandbox::rendered("--pod-cidr 10.2.0.0/16,fd00:2::/56");
    let proxy = "assets/manifests/kube-proxy.yaml";
    let pods = "10.2.0.0/16,fd00:2::/56";
    sandbox.edit(proxy, pods, "fd00:2::/56,10.2.0.0/16");
    sandbox.edit(&asset(KUBELET), "10.3.0.10", "169.254.20.10");
    sandbox
        .write("assets/manifests/again.yaml", sandbox.read("assets/manifests/etcd-service.yaml"));
    let headless = ["a", "b"].map(|name| object("Service", name, "spec: {clusterIP: None}"));
    sandbox.write("assets/manifests/headless.yaml", headless.concat());
    dry_run(&sandbox).ok();
}

#[test]
fn a_missing_file_is_named() {
    for (file, words) in [
        (SCHEDULER, "no DaemonSet kube-scheduler"),
        ("static-manifests/etcd.yaml", "no Pod etcd"),
        (KUBELET, KUBELET),
        ("auth/kubeconfig-kubelet", "auth/kubeconfig-kubelet"),
        ("files/audit-policy.yaml", "files/audit-policy.yaml"),
        ("tls/encryption.yaml", "tls/encryption.yaml"),
        ("tls/apiserver.crt", "tls/apiserver.crt"),
        ("tls/ca.key", "tls/ca.key"),
        ("tls/etcd/ca.key", "tls/etcd/ca.key"),
        ("tls/service-account.key", "tls/service-account.key"),
    ] {
        let sandbox = Sandbox::rendered("");
        fs::remove_file(sandbox.path(&asset(file))).unwrap();
        dry_run(&sandbox).fails_with(&[words]);
    }
}

#[test]
fn a_ca_with_the_wrong_key_is_refused() {
    let sandbox = Sandbox::rendered("");
    sandbox.write("assets/tls/ca.key", sandbox.read("assets/tls/admin.key"));
    dry_run(&sandbox).fails_with(&["tls/ca.", "does not match"]);
}

#[test]
fn mounted_secrets_and_config_maps_become_host_folders() {
    let both = json!([{"secret": {"name": "keys"}}, {"configMap": {"name": "settings"}}]);
    for volume in [
        json!({"secret": {"secretName": "keys", "items": [{"key": "coded", "path": "a/b"}]}}),
        json!({"configMap": {"name": "settings"}}),
        json!({"configMap": {"name": "absent", "optional": true}}),
        json!({"projected": {"sources": both}}),
    ] {
        let run = dry_run(&with_volume(volume)).ok();
        assert_no_secret(&run);
        let folder =
            json!({"path": "/var/lib/bootkube/mounts/kube-apiserver/mine", "type": "Directory"});
        assert_eq!(
            documents(&run.stdout)[0]["spec"]["volumes"],
            json!([{"name": "mine", "hostPath": folder}])
        );
    }
}

#[test]
fn a_volume_that_no_temporary_copy_can_mount_is_refused() {
    let item = |key, path| json!({"secret": {"secretName": "keys", "items": [{"key": key, "path": path}]}});
    for (volume, words) in [
        (json!({"secret": {"secretName": "absent"}}), "needs the Secret absent"),
        (item("absent", "a"), "has no key absent"),
        (item("plain", "../a"), "leaves its volume"),
        (json!({"persistentVolumeClaim": {"claimName": "a"}}), "while the API is down"),
        (
            json!({"projected": {"sources": [{"serviceAccountToken": {"path": "a"}}]}}),
            "while the API is down",
        ),
    ] {
        assert_no_secret(&dry_run(&with_volume(volume)).fails_with(&[API_SERVER, words]));
    }
}

#[test]
fn variables_become_literals_and_those_from_secrets_are_hidden() {
    let sandbox = with_volume(json!({"emptyDir": {}}));
    edit_pod(&sandbox, |pod| {
        let container = &mut pod["containers"][0];
        container["envFrom"] = json!([{"prefix": "S_", "secretRef": {"name": "keys"}}]);
        container["env"] = json!([
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "plain"}}},
            {"name": "LEVEL", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "level"}}},
        ]);
    });
    let run = dry_run(&sandbox).ok();
    assert_no_secret(&run);
    let pod = &documents(&run.stdout)[0];
    let expected = [
        ("S_coded", "(hidden)"),
        ("S_plain", "(hidden)"),
        ("KEY", "(hidden)"),
        ("LEVEL", "$$(high)"),
    ];
    let expected = expected.map(|(name, value)| json!({"name": name, "value": value}));
    assert_eq!(pod["spec"]["containers"][0]["env"], json!(expected));
    assert_eq!(pod["metadata"]["namespace"], "bootkube-unmirrored");
}

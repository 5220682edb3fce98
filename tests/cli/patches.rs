//! `patches:` in the config file.

use serde_json::json;

use crate::config::{assert_refused, render};
use crate::support::{Sandbox, assert_has};

const PATCHES: &str = include_str!("../charts/patches.yaml");

#[test]
fn patches_reach_manifests_etcd_the_kubelet_and_host_files() {
    let (sandbox, run) = render(PATCHES);
    run.ok();
    let first = |path: &str| sandbox.documents(&format!("assets/{path}")).remove(0);
    assert_eq!(first("kubelet/config.yaml")["maxPods"], 42);
    assert_has(&sandbox.read("assets/static-manifests/etcd.yaml"), &["--snapshot-count=4242"]);

    let authentication = first("files/authentication.yaml");
    assert_eq!(authentication["jwt"][0]["issuer"]["audiences"], json!(["kubernetes"]));
    assert_eq!(authentication["anonymous"]["enabled"], true);

    let api = first("manifests/kube-apiserver.yaml");
    let env = &api["spec"]["template"]["spec"]["containers"][0]["env"];
    assert_eq!([&env[0]["name"], &env[1]["name"]], ["HOST_IP", "SSL_CERT_FILE"]);
}

#[test]
fn a_patch_reaches_the_temporary_plane() {
    let (sandbox, _) = render(PATCHES);
    assert_has(&sandbox.run("start --dry-run").ok().stdout, &["SSL_CERT_FILE"]);
}

#[test]
fn patches_survive_a_second_render_and_touch_no_other_file() {
    let sandbox = Sandbox::rendered("");
    let plain = sandbox.read("assets/.rendered");
    sandbox.write("cluster.yaml", PATCHES);
    sandbox.run("render --config cluster.yaml").ok();
    let patched = sandbox.read("assets/.rendered");
    let changed = patched.lines().filter(|line| !plain.contains(line));
    assert_eq!(
        changed.filter_map(|line| line.rsplit([' ', '/']).next()).collect::<Vec<_>>(),
        ["cluster.yaml", "authentication.yaml", "config.yaml", "kube-apiserver.yaml", "etcd.yaml"]
    );
    for config in ["cluster.yaml", "assets/cluster.yaml"] {
        sandbox.run(&format!("render --config {config}")).ok();
        assert_eq!(sandbox.read("assets/.rendered"), patched);
    }
}

#[test]
fn patches_apply_in_order_and_text_stays_text() {
    let (sandbox, run) = render(
        r#"patches:
- {kind: ConfigMap, name: coredns, patch: {data: {a: "no", b: "0644", c: "{{x}} $(y)\n---\n"}}}
- kind: ConfigMap
  name: coredns
  namespace: kube-system
  patch: |
    - {op: move, from: /data/a, path: /data/d}
"#,
    );
    run.ok();
    let data = &sandbox.documents("assets/manifests/coredns-config.yaml")[0]["data"];
    assert_eq!([&data["d"], &data["b"], &data["c"]], ["no", "0644", "{{x}} $(y)\n---\n"]);
}

#[test]
fn a_patch_that_matches_nothing_is_refused_with_what_would() {
    let cases: [(&str, &[&str]); 6] = [
        ("kind: DaemonSet, name: ingress", &["give `name`", "kube-proxy"]),
        ("kind: Deamonset, name: kube-proxy", &["did you mean DaemonSet?"]),
        ("kind: DaemonSet, name: kubeproxy", &["did you mean kube-proxy?"]),
        ("kind: DaemonSet", &["give `name`", "kube-scheduler"]),
        (
            "kind: DaemonSet, name: kube-proxy, namespace: default",
            &["not in the namespace default"],
        ),
        ("kind: KubeletConfiguration, name: kubelet", &["has no name"]),
    ];
    for (target, words) in cases {
        assert_refused(
            &format!("patches: [{{{target}, patch: {{}}}}]"),
            &[&["patch 1"], words].concat(),
        );
    }
}

#[test]
fn a_patch_that_does_not_fit_is_refused() {
    let cases = [
        ("[{op: remove, path: /spec/absent}]", "/spec/absent"),
        ("[{spec: {}}]", "no JSON patch"),
        ("7", "neither a mapping nor a list"),
        ("{spec: {containers: [{image: a}]}}", "has no `name`"),
        ("{spec: {containers: [{name: ectd, tty: true}]}}", "would have no image"),
        ("{spec: {$retainKeys: [a]}}", "$retainKeys"),
        ("{spec: {hostNetwork: 7}}", "spec.hostNetwork"),
    ];
    for (patch, word) in cases {
        let config = format!("patches: [{{kind: Pod, name: etcd, patch: {patch}}}]");
        let said = render(config).1.fails_with(&["cluster.yaml: line 1", "Pod", word]).stderr;
        assert!(!said.contains("static-manifests"), "{said}");
    }
}

#[test]
fn a_path_that_leads_nowhere_is_refused_at_its_line_with_what_is_there() {
    for (operation, words) in [
        ("op: replace, path: /spec/hostnetwork, value: true", "did you mean `hostNetwork`?"),
        ("op: copy, from: /spec/volume, path: /spec/initContainers", "did you mean `volumes`?"),
        ("op: add, path: /spec/containers/3/tty, value: true", "a number below 1"),
        ("op: add, path: /spec/affinity/nodeAffinity, value: {}", "add it first"),
        ("op: test, path: /kind, value: Job", "did not match"),
    ] {
        let config = format!(
            "patches:\n- kind: Pod\n  name: etcd\n  patch:\n  - {{op: test, path: /kind, value: Pod}}\n  - {{{operation}}}"
        );
        assert_refused(&config, &["cluster.yaml: line 6", words]);
    }
}

#[test]
fn a_patch_that_contradicts_another_file_is_refused() {
    let patch =
        "patches: [{kind: Service, name: kube-dns, patch: {spec: {clusterIP: 10.99.0.10}}}]";
    assert_refused(patch, &["10.99.0.10", "outside the service range", "cluster.yaml: line 1"]);
}

#[test]
fn an_error_about_a_patched_file_leads_to_the_patch() {
    for patch in [
        "{kind: KubeletConfiguration, patch: {clusterDNS: [dns.test]}}",
        "{kind: Policy, patch: {$patch: delete}}",
        "{kind: DaemonSet, name: kube-scheduler, patch: {$patch: delete}}",
    ] {
        let config =
            format!("patches:\n- {{kind: ConfigMap, name: coredns, patch: {{}}}}\n- {patch}");
        assert_refused(&config, &["hint: correct the patch at cluster.yaml: line 3\n"]);
    }
}

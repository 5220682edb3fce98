//! Unknown fields, wrong types and unknown flags, which `render` catches with no cluster.

use crate::config::{assert_refused, render};
use crate::support::{Sandbox, assert_has};

/// A version whose flags are known from upstream's programs.
const KNOWN: &str = "kubernetes-version: v1.34.3\n";
const VENDORS_API_SERVER: &str = "- {kind: DaemonSet, name: kube-apiserver, patch: \
    [{op: replace, path: /spec/template/spec/containers/0/image, value: 'vendor.test/api:v1.34.3'}]}\n";

fn kubelet_patch(line: &str) -> String {
    format!("patches:\n- kind: KubeletConfiguration\n  patch:\n    {line}\n")
}

#[track_caller]
fn assert_silent(config: &str) {
    assert_eq!(render(config).1.ok().stderr, "");
}

#[track_caller]
fn assert_warned(config: &str, words: &[&str]) {
    let said = render(config).1.ok().stderr;
    assert_has(&said, &["warning: cluster.yaml: line "]);
    assert_has(&said, words);
}

#[test]
fn a_mistake_in_the_kubelets_configuration_is_refused_with_its_line_and_cure() {
    for (line, field, cure) in [
        ("maxpods: 200", "`maxpods`", "did you mean `maxPods`?"),
        ("maxPods: \"200\"", "`maxPods`", "remove the quotes"),
        ("maxPods: 1.5", "`maxPods`", "give a whole number"),
        ("failSwapon: null", "`failSwapon`", "did you mean `failSwapOn`?"),
        ("systemReserved: {cpu: 1}", "`systemReserved.cpu`", "put it in quotes"),
        ("shutdownGracePeriod: 30", "`shutdownGracePeriod`", "like 30s"),
        ("clusterDNS: 10.3.0.10", "`clusterDNS`", "start each item"),
        ("featureGates: {A: 'true'}", "`featureGates.A`", "remove the quotes"),
        ("logging: {verbosty: 2}", "`logging.verbosty`", "did you mean `verbosity`?"),
        ("colour: red", "`colour`", "remove it"),
    ] {
        assert_refused(&kubelet_patch(line), &["cluster.yaml: line 4: ", field, cure]);
    }
}

#[test]
fn every_mistake_is_reported_at_its_line_however_the_patch_is_written_and_saved() {
    let config = "\
patches:
- kind: DaemonSet
  name: kube-apiserver
  patch:
    spec:
      template:
        spec:
          containers:
          - name: kube-apiserver
            resource: {requests: {memory: 2Gi}}
- kind: Pod
  name: etcd
  patch: |
    # A block of text.

    - op: add
      value: true
      path: /spec/hostpid
    - op: add
      path: /spec/tolerations
      value:
      - key: a
        efect: NoSchedule
- kind: Deployment
  name: coredns
  patch:
    <<: &shared
      spec: {replica: 3}
- {kind: Policy, patch: \"kind: Policy\\nrule: []\"}
- {kind: AuthenticationConfiguration, patch: {anonymous: {enabled: 1}}}
";
    let expected = [
        "line 10: DaemonSet has no field `spec.template.spec.containers[0].resource`",
        "did you mean `resources`?",
        "line 18: Pod has no field `spec.hostpid`",
        "line 23: Pod has no field `spec.tolerations[0].efect`",
        "line 28: Deployment has no field `spec.replica`",
        "line 29: Policy has no field `rule`",
        "line 30: `anonymous.enabled` of AuthenticationConfiguration must be true or false",
    ];
    let of_windows = format!("\u{feff}{}", config.replace('\n', "\r\n"));
    let utf16: Vec<u8> = of_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [config.as_bytes(), of_windows.as_bytes(), &utf16] {
        render(saved).1.fails_with(&expected);
    }
}

#[test]
fn what_only_looks_like_a_mistake_passes_without_a_word() {
    assert_silent(&kubelet_patch(
        "{maxPods: 200.0, tracing: null, logging: {flushFrequency: 5000}}",
    ));
    assert_silent(
        "\
patches:
- kind: Deployment
  name: coredns
  patch:
    metadata: {labels: {any.example.com/key: a}, creationTimestamp: null}
    spec:
      strategy: {$patch: replace, rollingUpdate: {maxSurge: 25%, maxUnavailable: 1}}
      template:
        spec:
          tolerations: {$patch: delete}
          containers:
          - name: coredns
            args: [{$patch: replace}, --not-a-flag-of-kubernetes]
            resources: {limits: {cpu: 0.5, memory: 1Gi, example.com/gpu: 1}}
",
    );
}

#[test]
fn a_field_counts_for_the_versions_that_have_it() {
    let patch = kubelet_patch("mergeDefaultEvictionSettings: true");
    assert_silent(&format!("{patch}{KNOWN}"));
    assert_refused(&format!("{patch}kubernetes-version: v1.32.3"), &["it came with 1.33"]);
    let unknown = kubelet_patch("maxpods: 1") + "kubernetes-version: v1.99.0";
    assert_warned(&unknown, &["`maxPods`", "no table for 1.99"]);
}

#[test]
fn a_mistake_in_a_file_of_ones_own_names_that_file_and_line() {
    let policy = "# Mine.\n---\napiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- level: None\n  verb: [get]\n";
    let authentication = "{\"apiVersion\": \"apiserver.config.k8s.io/v1\",\n\
        \"kind\": \"AuthenticationConfiguration\",\n\"jwt\": {}}";
    for (given, path, content, words) in [
        ("audit-policy.yaml", "audit-policy.yaml", policy, ["line 7", "`verbs`"]),
        ("mine", "mine/api/login.json", authentication, ["line 3", "must be a list"]),
        ("mine", "mine/authentication.yaml", "a: b\n  c: d\n", ["line 2", "correct line"]),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write(path, content);
        sandbox.run(&format!("render --files {given}")).fails_with(&[path]).fails_with(&words);
    }
}

#[test]
fn other_files_of_ones_own_are_not_judged() {
    let sandbox = Sandbox::new();
    sandbox.write("mine/kyverno.yaml", "{apiVersion: kyverno.io/v1, kind: Policy, spec: {}}");
    sandbox.write("mine/notes.txt", "Policy: [");
    sandbox.write("mine/blob", b"Policy\xff");
    assert_eq!(sandbox.run("render --files mine").ok().stderr, "");
}

#[test]
fn an_unknown_flag_is_refused_with_its_line_and_cure() {
    for (flag, cure) in [
        ("kube-apiserver=--audit-log-max-age=1", "did you mean `--audit-log-maxage`?"),
        ("kube-apiserver=--cloud-provider=external", "1.32 was the last to have it"),
        ("kube-controller-manager=--node-monitor-grace=1m", "`--node-monitor-grace-period`"),
        ("kube-scheduler=--max-pods=1", "remove it"),
        ("kube-proxy=--masquerade_al", "`--masquerade-all`"),
        ("kubelet=--maxpods=1", "`--max-pods`"),
        ("etcd=--snapshot-cuont=1", "`--snapshot-count`"),
    ] {
        let config = format!("{KNOWN}extra-arg:\n- kubelet=--v=2\n- {flag}\n");
        assert_refused(&config, &["cluster.yaml: line 4: ", "has no flag", cure]);
    }
    let patch = "patches:\n- kind: Pod\n  name: etcd\n  patch:\n    spec:\n      containers:\n      \
        - name: etcd\n        args:\n        - --max-wals=1\n        - --max-wal=1\n";
    assert_refused(patch, &["cluster.yaml: line 10: etcd 3.6 has no flag --max-wal\n"]);
}

#[test]
fn a_flag_from_the_command_line_is_not_blamed_on_the_file() {
    let (sandbox, _) = render("extra-arg: etcd=--max-wals=1");
    let run = sandbox.run("render --config cluster.yaml --extra-arg etcd=--max-wal=1");
    run.fails_with(&["error: --extra-arg: etcd 3.6 has no flag --max-wal"]);
}

#[test]
fn flags_that_help_hides_pass_without_a_word() {
    let flags = "[kubelet=--containerd=/run/a.sock, kubelet=--housekeeping_interval=1m, \
        kube-apiserver=--enable-logs-handler=false, etcd=--peer-election-timeout=1]";
    assert_silent(&format!("{KNOWN}extra-arg: {flags}"));
}

#[test]
fn a_build_that_the_tables_may_not_describe_gets_only_warnings() {
    let flags = "extra-arg: [kube-apiserver=--of-vendor=1, kubelet=--of-vendor=1]\n";
    for (version, why) in [
        ("v1.36.3", "only from a patched build"),
        ("v1.99.0", "no table for 1.99"),
        ("v1.34.3+vendor.1", "not an upstream release"),
    ] {
        assert_warned(&format!("{flags}kubernetes-version: {version}"), &["--of-vendor", why]);
    }
    let patches = kubelet_patch("ofVendor: 1") + VENDORS_API_SERVER;
    assert_warned(
        &format!("{KNOWN}{flags}{patches}"),
        &["`ofVendor`", "a patch changes the image"],
    );
    // The scheduler is still upstream's, and a mirror changes no image's content.
    let others = "extra-arg: kube-scheduler=--of-vendor=1\nimage-registry: mirror.test\n";
    assert_refused(&format!("{KNOWN}{others}{patches}"), &["kube-scheduler 1.34 has no flag"]);
}

#[test]
fn the_tag_of_a_patched_image_chooses_the_table() {
    assert_silent(
        "extra-arg: etcd=--enable-v2=true\npatches:\n- {kind: Pod, name: etcd, patch: \
         {spec: {containers: [{name: etcd, image: 'registry.k8s.io/etcd:3.5.16-0'}]}}}",
    );
}

#[test]
fn no_value_is_printed() {
    let in_etcd = |container: &str| {
        format!(
            "patches: [{{kind: Pod, name: etcd, patch: {{spec: {{containers: [{{name: etcd, {container}}}]}}}}}}]"
        )
    };
    for config in [
        "extra-arg: etcd=--password=hunter2".into(),
        "extra-arg: etcd=--auth-token:hunter2".into(),
        in_etcd("args: [--auth-token hunter2]"),
        in_etcd("args: [--password, -hunter2]"),
        in_etcd("env: [{name: a, value:hunter2}]"),
        in_etcd("tty: hunter2"),
    ] {
        let said = render(&config).1.fails_with(&["line 1"]).stderr;
        assert!(!said.contains("hunter2"), "{said}");
    }
}

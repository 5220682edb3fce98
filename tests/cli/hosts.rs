//! `hosts` and `pools` in the config, as far as they need no machine.

use std::net::TcpListener;

use serde_json::json;

use crate::support::{Run, Sandbox, assert_has};

const FIRST: &str = "hosts:\n- {ssh: cp1, pool: control-plane}\n";

fn render(config: &str) -> (Sandbox, Run) {
    let sandbox = Sandbox::new();
    sandbox.write("c.yaml", config);
    let run = sandbox.run("render --config c.yaml");
    (sandbox, run)
}

#[test]
fn a_mistake_is_refused_with_its_line_and_nothing_is_written() {
    for (rest, words) in [
        ("- {ssh: w1, pool: gpus}\npools: {gpu: }", ["line 3", "did you mean `gpu`"]),
        ("- {shh: w1}", ["line 3", "did you mean `ssh`"]),
        ("- {ssh: cp1}", ["line 3", "cp1 is listed twice"]),
        ("- {ssh: a, name: x}\n- {ssh: b, name: x}", ["line 4", "two hosts are named x"]),
        ("- {ssh: -oProxyCommand=id}", ["line 3", "not a host to log in to"]),
        ("- {ssh: 'w1:2222'}", ["line 3", "ssh://USER@HOST:PORT"]),
        ("- {ssh: 'ssh://ada:hunter2@w1'}", ["line 3", "has a password"]),
        ("- {ssh: w1, node-ip: 10.0.0.300}", ["line 3", "10.0.0.300"]),
        ("pools:\n  gpu:\n    kubelet: {maxPod: 60}", ["line 5", "maxPods"]),
        ("pools:\n  gpu: {taints: [gpu]}", ["line 4", "has no effect"]),
        ("pools:\n  gpu: {labels: {a b: c}}", ["line 4", "not a key and a value"]),
        (
            "pools:\n  gpu: {labels: {node-role.kubernetes.io/control-plane: }}",
            ["line 4", "set for you"],
        ),
        ("pools:\n  gpu: {kubelet: {registerWithTaints: []}}", ["line 4", "the pool's `taints`"]),
        ("pools:\n  GPU: {}", ["line 4", "not a pool's name"]),
    ] {
        let (sandbox, run) = render(&format!("{FIRST}{rest}\n"));
        assert!(!run.fails_with(&words).stderr.contains("hunter2"));
        assert!(!sandbox.path("assets").exists());
    }
    for empty in ["hosts: []", "hosts:\n# - {ssh: cp1}\n"] {
        render(empty).1.fails_with(&["the list of hosts is empty"]);
    }
    render("hosts: [{ssh: w1}]").1.fails_with(&["no host is in the pool control-plane"]);
}

#[test]
fn a_file_of_hosts_gives_what_the_same_list_in_the_config_does() {
    let (inline, run) =
        render(&format!("{FIRST}- {{ssh: 192.0.2.21, name: w1, node-ip: 10.0.0.21}}"));
    run.ok();
    let sandbox = Sandbox::new();
    sandbox.write("site/c.yaml", "hosts: hosts.json");
    let listed = json!([
        {"ssh": "cp1", "pool": "control-plane", "name": null, "node-ip": null},
        {"ssh": "192.0.2.21", "pool": null, "name": "w1", "node-ip": "10.0.0.21"},
    ]);
    sandbox.write("site/hosts.json", format!("\u{feff}{listed}\r\n"));
    sandbox.run("render --config site/c.yaml").ok();
    assert_eq!(sandbox.read("assets/hosts.yaml"), inline.read("assets/hosts.yaml"));

    for (content, words) in [
        ("", "is empty"),
        ("[]", "is empty"),
        (r#"{"hosts": {"value": []}}"#, "terraform output -json hosts"),
    ] {
        sandbox.write("site/hosts.json", content);
        sandbox.run("render --config site/c.yaml").fails_with(&["hosts.json", words]);
    }
}

#[test]
fn a_labels_value_stays_the_text_that_was_written() {
    let (sandbox, run) = render("pools:\n  a:\n    labels: {yes: true, version: 1.10, role: }");
    run.ok();
    let labels = &sandbox.documents("assets/pools.yaml")[0]["a"]["labels"];
    assert_eq!(*labels, json!({"yes": "true", "version": "1.10", "role": ""}));
}

#[test]
fn each_pool_has_a_token_of_its_own_that_a_second_render_keeps() {
    let (sandbox, run) = render(
        "api-servers: https://192.0.2.1:6443\nsecrets-dir: secrets\npools: {gpu: , worker: }",
    );
    run.ok();
    let tokens = sandbox.documents("assets/manifests/bootstrap-token.yaml");
    let groups: Vec<_> =
        tokens.iter().map(|token| &token["stringData"]["auth-extra-groups"]).collect();
    let base = "system:bootstrappers:bootkube";
    assert_eq!(groups, [base, &format!("{base},{base}:pool:gpu")]);
    sandbox.run("render --config c.yaml --asset-dir other").ok();
    assert_eq!(sandbox.documents("other/manifests/bootstrap-token.yaml"), tokens);

    let userdata = |flags| sandbox.run(&format!("userdata --format cloud-init {flags}"));
    assert_has(&userdata("--role worker --pool gpu").ok().stdout, &["--pool=gpu"]);
    userdata("--role worker --pool gpus").fails_with(&["did you mean `gpu`"]);
    userdata("--role worker --pool control-plane").fails_with(&["no token can join"]);
    userdata("--role control-plane --pool gpu").fails_with(&["--pool is for a worker"]);
}

#[test]
fn with_a_host_that_does_not_answer_no_cluster_is_founded_and_no_key_is_kept() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let sandbox = Sandbox::new();
    sandbox.write("c.yaml", format!("hosts: [{{ssh: 'ssh://{closed}', pool: control-plane}}]"));
    let run = sandbox.run("apply --yes --config c.yaml --ssh-config /dev/null");
    run.fails_with(&["cannot log in", "Connection refused"]);
    assert!(!sandbox.path("assets").exists());
}

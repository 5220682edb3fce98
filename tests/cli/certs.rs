//! `bootkube certs` on an asset directory.

use serde_json::Value;

use crate::support::{Sandbox, assert_has};

fn listed(sandbox: &Sandbox, name: &str) -> Value {
    let all: Vec<Value> = serde_json::from_str(
        &sandbox.run("certs check --asset-dir assets --output json").ok().stdout,
    )
    .unwrap();
    all.into_iter().find(|it| it["name"] == name).unwrap()
}

#[test]
fn check_lists_names_and_fails_when_one_is_near_its_end() {
    let sandbox = Sandbox::rendered("--cert-lifetime 10d");
    assert_has(
        &sandbox.run("certs check --asset-dir assets").ok().stdout,
        &["etcd/server", "kubernetes.default.svc.cluster.local", "10.3.0.15"],
    );
    assert_eq!(
        (&listed(&sandbox, "ca")["is_ca"], &listed(&sandbox, "admin")["near_end"]),
        (&true.into(), &false.into())
    );
    let near = sandbox
        .run("certs check --asset-dir assets --within 11d")
        .fails_with(&["apiserver", "bootkube certs renew"]);
    assert!(!near.stderr.contains("front-proxy-ca"));
}

#[test]
fn renew_keeps_keys_and_adds_names_that_the_next_render_keeps() {
    let sandbox = Sandbox::rendered("--api-server-alt-names old.example.test");
    let read = |files: [&str; 3]| files.map(|file| sandbox.read(&format!("assets/{file}")));
    let kept = ["tls/ca.crt", "tls/apiserver.key", "tls/admin.key"];
    let renewed = ["tls/apiserver.crt", "tls/etcd/peer.crt", "auth/kubeconfig"];
    let keys = read(kept);
    let before = read(renewed);

    sandbox
        .run("certs renew --asset-dir assets --api-server-alt-names IP=name")
        .fails_with(&["not an IP address"]);
    assert_eq!(read(renewed), before);
    sandbox
        .run("certs renew --asset-dir assets --api-server-alt-names New.Example.Test,192.0.2.7")
        .ok();
    let after = read(renewed);
    assert!(before.iter().zip(&after).all(|(before, after)| before != after));
    assert_has(
        &listed(&sandbox, "apiserver")["names"].to_string(),
        &["old.example.test", "new.example.test", "192.0.2.7"],
    );

    sandbox.run("render --config assets/cluster.yaml").ok();
    assert_eq!((read(kept), read(renewed)), (keys, after));
}

#[test]
fn assets_of_each_format_render_again_with_every_secret_kept() {
    let released = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
    released.unwrap().for_each(|format| render_again(&format.unwrap().path().join("assets")));
}

fn render_again(fixture: &std::path::Path) {
    let sandbox = Sandbox::new();
    assert!(
        std::process::Command::new("cp")
            .arg("-r")
            .arg(fixture)
            .arg(sandbox.path(""))
            .status()
            .unwrap()
            .success()
    );
    let secrets = || {
        ["tls/ca.key", "tls/encryption.yaml", "auth/kubeconfig", "auth/kubeconfig-kubelet"]
            .map(|it| sandbox.read(&format!("assets/{it}")))
    };
    let before = secrets();
    for command in
        ["start --dry-run", "certs check --asset-dir assets", "render --config assets/cluster.yaml"]
    {
        sandbox.run(command).ok();
    }
    assert_eq!(secrets(), before);
}

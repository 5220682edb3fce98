//! A config that is kept in git: the user's own files, stub domains and the `secrets-dir`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::{Sandbox, assert_has};

const RENDER: &str = "render --config cluster.yaml";
const SECRET: &str = "{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {a: b}}";
const NAMESPACE: &str = "{apiVersion: v1, kind: Namespace, metadata: {name: a}}";
const POLICY: &str = "{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: None}]}";

fn checkout() -> Sandbox {
    let sandbox = Sandbox::new();
    let config = "secrets-dir: secrets\nmanifests: k8s\nfiles: [audit-policy.yaml, pki]\n";
    sandbox.write("cluster.yaml", config);
    sandbox.write("k8s/team/secret.yaml", SECRET);
    sandbox.write("k8s/namespace.yml", NAMESPACE);
    sandbox.write("k8s/README.md", "");
    sandbox.write("audit-policy.yaml", POLICY);
    sandbox.write("pki/oidc/ca.crt", "a CA");
    sandbox
}

fn rendered() -> Sandbox {
    let sandbox = checkout();
    sandbox.run(RENDER).ok();
    sandbox
}

fn copy(from: &Sandbox, folder: &str, to: &Sandbox, place: &str) {
    from.files(folder).iter().for_each(|(path, text)| to.write(&format!("{place}/{path}"), text));
}

#[track_caller]
fn refuses(sandbox: &Sandbox, call: &str, words: &[&str]) {
    let before = sandbox.files("");
    sandbox.run(call).fails_with(words);
    assert!(sandbox.files("") == before, "{call} wrote something");
}

#[test]
fn own_files_are_copied_as_they_are_and_go_when_their_originals_do() {
    let sandbox = rendered();
    let assets = sandbox.files("assets");
    assert_eq!(assets["manifests/team/secret.yaml"], SECRET);
    assert_eq!(assets["files/audit-policy.yaml"], POLICY);
    assert_eq!(assets["files/oidc/ca.crt"], "a CA");
    assert!(!assets.contains_key("manifests/README.md"));
    let mode = |path| fs::metadata(sandbox.path("assets/manifests").join(path)).unwrap().mode();
    assert_eq!(["team/secret.yaml", "namespace.yml"].map(|it| mode(it) & 0o777), [0o600, 0o644]);

    fs::remove_dir_all(sandbox.path("k8s/team")).unwrap();
    sandbox.write("pki/oidc/ca.crt", "another");
    let said = sandbox.run(RENDER).ok().stdout;
    assert!(
        said.contains(
            "  changed        files/oidc/ca.crt\n  removed        manifests/team/secret.yaml\n"
        ),
        "{said}"
    );
    assert!(!sandbox.path("assets/manifests/team").exists());
    assert_has(&sandbox.run(RENDER).ok().stdout, &["changed        nothing"]);
}

#[test]
fn own_files_that_are_absent_skipped_or_in_each_others_way_are_refused() {
    let sandbox = rendered();
    sandbox.write("more/coredns.yaml", NAMESPACE);
    sandbox.write("again/namespace.yml", NAMESPACE);
    sandbox.write("pki/.hidden", "");
    for (flags, words) in [
        ("--manifests absent", "absent"),
        ("--manifests k8s/README.md", "would be skipped"),
        ("--files pki/.hidden", "would be skipped"),
        ("--manifests more", "would replace the rendered manifests/coredns.yaml"),
        ("--manifests k8s --manifests again", "would both give manifests/namespace.yml"),
        ("--files .", "overlaps"),
        ("--files pki/../secrets/tls/ca.key", "overlaps"),
        ("--manifests assets/manifests/namespace.yml", "overlaps"),
        ("--secrets-dir assets/secrets", "not a folder of its own"),
        ("--secrets-dir cluster.yaml", "not a folder of its own"),
    ] {
        refuses(&sandbox, &format!("{RENDER} {flags}"), &[words]);
    }
    sandbox.edit("cluster.yaml", "files:", "patches: [{kind: Policy, patch: {rules: []}}]\nfiles:");
    refuses(&sandbox, RENDER, &["patch 1", "Files of your own"]);
}

#[test]
fn the_config_and_the_secrets_give_the_same_assets_anywhere() {
    let here = rendered();
    let there = checkout();
    copy(&here, "secrets", &there, "run/decrypted");
    let said = there.run(&format!("{RENDER} --secrets-dir run/decrypted --asset-dir a/b")).ok();
    assert!(!said.stdout.contains("keys made"), "{}", said.stdout);
    assert!(there.files("a/b") == here.files("assets"));
    assert!(there.files("run/decrypted") == here.files("secrets"));
    there.run("start --dry-run --asset-dir a/b").ok();
    refuses(&there, "render --config a/b/cluster.yaml", &["lacks that machine's paths"]);
}

#[test]
fn a_new_secrets_dir_takes_over_the_keys_of_the_assets_but_none_replaces_them() {
    let sandbox = Sandbox::rendered("");
    let keys = sandbox.files("assets/tls");
    sandbox.run("render --secrets-dir secrets").ok();
    assert!(sandbox.files("secrets/tls") == keys && sandbox.files("assets/tls") == keys);

    copy(&rendered(), "secrets", &sandbox, "other");
    refuses(&sandbox, "render --secrets-dir other", &["two clusters", "--force"]);
    sandbox.run("render --secrets-dir other --force").ok();
    assert!(sandbox.files("assets/tls") == sandbox.files("other/tls"));
    assert!(sandbox.files("secrets/tls") == keys);
}

#[test]
fn a_missing_cluster_key_is_replaced_only_by_force() {
    for key in ["tls/encryption.yaml", "tls/service-account.key"] {
        let plain = Sandbox::rendered("");
        let apart = rendered();
        fs::remove_dir_all(apart.path("assets")).unwrap();
        for (sandbox, call, folder) in [(plain, "render", "assets"), (apart, RENDER, "secrets")] {
            fs::remove_file(sandbox.path(folder).join(key)).unwrap();
            refuses(&sandbox, call, &[key, "put back", "--force"]);
            let said = sandbox.run(&format!("{call} --force")).ok().stdout;
            assert_has(&said, &[&format!("keys made      {key}")]);
        }
    }
    let sandbox = Sandbox::rendered("");
    fs::remove_dir_all(sandbox.path("assets/tls")).unwrap();
    refuses(&sandbox, "render", &["tls/ca.key", "tls/etcd/ca.key"]);
}

#[test]
fn certificates_are_renewed_where_they_are_kept() {
    let sandbox = rendered();
    let before = sandbox.read("assets/tls/admin.crt");
    refuses(&sandbox, "certs renew --asset-dir assets", &["give that folder as --asset-dir"]);
    sandbox.run("certs renew --asset-dir secrets").ok();
    sandbox.run(RENDER).ok();
    assert_ne!(sandbox.read("assets/tls/admin.crt"), before);
    assert!(sandbox.files("assets/auth") == sandbox.files("secrets/auth"));
}

#[test]
fn a_stub_domain_adds_a_block_to_the_corefile() {
    let corefile = |sandbox: &Sandbox| {
        let config = &sandbox.documents("assets/manifests/coredns-config.yaml")[0];
        config["data"]["Corefile"].as_str().unwrap().to_owned()
    };
    let sandbox = Sandbox::rendered("");
    let plain = corefile(&sandbox);
    sandbox.write("c.yaml", "stub-domain: ['Corp.Example. = 10.0.0.53, fd00::53', 'b=[::1]:54']");
    sandbox.run("render --config c.yaml").ok();
    assert_has(
        corefile(&sandbox).strip_prefix(&plain).unwrap(),
        &["corp.example:53 {\n", "forward . 10.0.0.53:53 [fd00::53]:53\n", "forward . [::1]:54\n"],
    );
    for (given, words) in [
        ("a.test", "has 0 servers"),
        ("a.test=ns.example", "is not an address"),
        ("a{b}=10.0.0.1", "--stub-domain"),
        ("cluster.local=10.0.0.1", "hide every Service"),
        ("a=10.0.0.1 --stub-domain A=10.0.0.2", "given twice"),
    ] {
        refuses(&sandbox, &format!("render --stub-domain {given}"), &[words]);
    }
}

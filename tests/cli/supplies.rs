//! `registries`, `programs` and `mirror` in the config.

use crate::support::{Sandbox, assert_has};

const REGISTRIES: &str = "registries: {registry.test: {credentials: docker.json}}\n";
const RENDER: &str = "render --config cluster.yaml";
/// `ada:hunter2`
const LOGIN: &str = r#"{"auths": {"registry.test": {"auth": "YWRhOmh1bnRlcjI="}}}"#;

fn with(config: &str, docker: impl AsRef<[u8]>) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("cluster.yaml", config);
    sandbox.write("docker.json", docker);
    sandbox
}

#[test]
fn a_login_is_in_one_private_file_however_it_was_saved() {
    let clean = with(REGISTRIES, LOGIN);
    clean.run(RENDER).ok();
    let mut files = clean.files("assets");
    let rendered = files.clone();
    files.retain(|_, text| text.contains("hunter2") || text.contains("YWRhOmh1bnRlcjI"));
    assert_eq!(Vec::from_iter(files.keys()), ["auth/registry-logins.json"]);

    let utf16 = format!("\u{feff}{LOGIN}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        utf16,
        format!("\u{feff}{LOGIN}").into_bytes(),
        LOGIN.replace("registry.test", "https://registry.test/v1/").into(),
        LOGIN.replace("jI=", "jIK").into(),
        r#"{"auths": {"registry.test": {"username": "ada", "password": "hunter2"}, "other.test": {"auth": "YTpi"}}}"#.into(),
    ] {
        clean.write("docker.json", saved);
        clean.run(RENDER).ok();
        assert!(clean.files("assets") == rendered);
    }
}

#[test]
fn what_cannot_work_is_refused_and_no_password_is_repeated() {
    let over_http = "registries: {docker.io: {mirrors: ['http://registry.test']}, registry.test: {credentials: docker.json}}";
    for (config, docker, words) in [
        (
            REGISTRIES,
            r#"{"auths": {"registry.test": {}}, "credsStore": "desktop"}"#,
            "no credential helper",
        ),
        (REGISTRIES, "ada:hunter2", "is not JSON"),
        (over_http, LOGIN, "would be sent over http"),
        ("registries: {'https://registry.test': {}}", "", "not a registry's name"),
        (
            "registries: {docker.io: {mirrors: ['https://ada:hunter2@registry.test']}}",
            "",
            "user name or password",
        ),
        ("registries: {registry.test: {ca: docker.json}}", LOGIN, "docker.json"),
        ("programs: {runc: {sha256: abc}}", "", "64 hex digits"),
        ("programs: {containerd: {version: latest}}", "", "three numbers"),
        ("programs: {kubelet: {version: 1.34.3}}", "", "kubernetes-version"),
    ] {
        let sandbox = with(config, docker);
        let run = sandbox.run(RENDER).fails_with(&[words]);
        assert!(!run.stderr.contains("hunter2") && !sandbox.path("assets").exists(), "{config}");
    }
}

#[test]
fn airgap_writes_no_file_unless_it_has_everything() {
    let sandbox = with(
        "mirror: empty\nregistries: {registry.k8s.io: {mirrors: ['http://127.0.0.1:1']}}\nnetwork-provider: bridge",
        "",
    );
    sandbox.write("empty/readme", "");
    let run = sandbox
        .run("airgap --config cluster.yaml --mirror empty --output site.tar")
        .fails_with(&["error: "]);
    assert_has(&run.stderr, &["hint: "]);
    assert!(!sandbox.path("site.tar").exists() && !sandbox.path("assets").exists());
    sandbox.run("airgap --config cluster.yaml --output empty").fails_with(&["is a folder"]);
}

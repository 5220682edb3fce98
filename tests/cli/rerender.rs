//! Rendering into a directory that holds an earlier render.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::support::{Run, Sandbox, assert_has};

const SCHEDULER: &str = "assets/manifests/kube-scheduler.yaml";

/// The paths that `change` adds, removes or gives other content.
fn changed_by(sandbox: &Sandbox, change: impl FnOnce()) -> Vec<String> {
    let before = sandbox.files("assets");
    change();
    let after = sandbox.files("assets");
    let all: BTreeMap<_, _> = before.iter().chain(&after).collect();
    all.into_keys().filter(|&path| before.get(path) != after.get(path)).cloned().collect()
}

fn changed_by_render(sandbox: &Sandbox, flags: &str) -> Vec<String> {
    changed_by(sandbox, || drop(sandbox.run(&format!("render {flags}")).ok()))
}

/// Runs `render` in a shell that `limits` has set up.
fn render_after(sandbox: &Sandbox, limits: &str, flags: &str) -> Run {
    let script = format!("{limits}; exec \"$0\" render {flags}");
    let mut shell = assert_cmd::Command::new("sh");
    Run::of(shell.current_dir(sandbox.path("")).args([
        "-c",
        &script,
        env!("CARGO_BIN_EXE_bootkube"),
    ]))
}

fn mode(sandbox: &Sandbox, path: &str) -> u32 {
    fs::metadata(sandbox.path("assets").join(path)).unwrap().mode() & 0o777
}

#[test]
fn the_same_input_touches_no_file() {
    let flags = "--service-cidr 10.33.1.200/16 --api-server-alt-names a.test --cert-lifetime 36h";
    let sandbox = Sandbox::rendered(flags);
    let inodes = || -> Vec<_> {
        let inode = |path| fs::metadata(sandbox.path("assets").join(path)).unwrap().ino();
        sandbox.files("assets").into_keys().map(inode).collect()
    };
    let before = inodes();
    for again in [flags, &format!("{flags} --force"), "--config assets/cluster.yaml"] {
        assert_eq!(changed_by_render(&sandbox, again), [""; 0], "{again}");
        assert_eq!(inodes(), before);
    }
}

#[test]
fn a_new_value_reissues_only_the_certificates_that_no_longer_fit() {
    for (flags, reissued) in [
        ("--proxy-mode nftables", &[][..]),
        ("--api-server-alt-names api.test", &["tls/apiserver.crt"]),
        (
            "--service-cidr 10.4.0.0/24",
            &["tls/apiserver.crt", "tls/etcd/peer.crt", "tls/etcd/server.crt"],
        ),
    ] {
        let mut changed = changed_by_render(&Sandbox::rendered(""), flags);
        changed.retain(|path| ["tls/", "auth/", "token"].iter().any(|part| path.contains(part)));
        assert_eq!(changed, reissued, "{flags}");
    }
}

#[test]
fn another_key_algorithm_keeps_the_keys_and_says_so() {
    let sandbox = Sandbox::rendered("");
    let changed = changed_by(&sandbox, || {
        let run = sandbox.run("render --key-algorithm rsa-2048").ok();
        assert_has(&run.stderr, &["warning: ", "--key-algorithm"]);
    });
    assert_eq!(changed, [".rendered", "cluster.yaml"]);
}

#[test]
fn a_lost_leaf_is_made_again_but_a_lost_ca_key_is_not() {
    let sandbox = Sandbox::rendered("");
    fs::remove_file(sandbox.path("assets/tls/admin.key")).unwrap();
    let expected = [".rendered", "auth/kubeconfig", "tls/admin.crt", "tls/admin.key"];
    assert_eq!(changed_by_render(&sandbox, ""), expected);

    fs::remove_file(sandbox.path("assets/tls/ca.key")).unwrap();
    sandbox.run("render --force").fails_with(&["tls/ca.key", "put the key back"]);
}

#[test]
fn the_users_files_stay_and_our_obsolete_ones_go() {
    let sandbox = Sandbox::rendered("");
    let own =
        ["README.md", "manifests/mine.yaml", "manifests/team/a.yaml", "tls/oidc.pem", "files/x"];
    own.iter().for_each(|path| sandbox.write(&format!("assets/{path}"), "# mine\n"));
    for flags in ["--network-provider bridge", "--network-provider none --force"] {
        sandbox.run(&format!("render {flags}")).ok();
        let files = sandbox.files("assets");
        assert!(own.iter().all(|&path| files[path] == "# mine\n"));
        assert!(!files.contains_key("manifests/flannel.yaml"));
        assert_eq!(files.contains_key("manifests/bridge.yaml"), flags.contains("bridge"));
    }
}

#[test]
fn hand_edits_are_all_named_and_discarded_only_by_force() {
    let sandbox = Sandbox::rendered("");
    let rendered = sandbox.read(SCHEDULER);
    sandbox.edit(SCHEDULER, "--profiling=false", "--profiling=true");
    sandbox.edit("assets/manifests/flannel.yaml", "vxlan", "host-gw");
    let words = ["manifests/kube-scheduler.yaml", "manifests/flannel.yaml", "--force"];
    for render in ["render", "render --network-provider none"] {
        assert_eq!(changed_by(&sandbox, || drop(sandbox.run(render).fails_with(&words))), [""; 0]);
    }
    sandbox.run("render --force").ok();
    assert_eq!(sandbox.read(SCHEDULER), rendered);
}

#[test]
fn a_hand_edit_that_a_flag_now_makes_is_no_conflict() {
    let sandbox = Sandbox::rendered("");
    sandbox.edit("assets/kubelet/config.yaml", "cluster.local", "corp.internal");
    let changed = changed_by_render(&sandbox, "--cluster-domain corp.internal");
    assert!(!changed.contains(&"kubelet/config.yaml".into()));
}

#[test]
fn a_file_that_no_render_wrote_is_not_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.write(SCHEDULER, "# mine\n");
    sandbox.run("render").fails_with(&["manifests/kube-scheduler.yaml"]);
    assert_eq!(sandbox.files("assets").len(), 1);
}

#[test]
fn sha256sum_lists_the_hand_edits() {
    let sandbox = Sandbox::rendered("");
    sandbox.edit(SCHEDULER, "--profiling=false", "--profiling=true");
    let mut check = assert_cmd::Command::new("sha256sum");
    check.current_dir(sandbox.path("assets")).args(["--check", "--quiet", ".rendered"]);
    assert_eq!(Run::of(check.env("LC_ALL", "C")).stdout, "manifests/kube-scheduler.yaml: FAILED\n");
}

#[test]
fn a_failure_leaves_the_directory_as_it_was() {
    // Past this size a write fails, as on a full disk. Smaller files come before and after.
    let full_disk = "trap '' XFSZ; ulimit -f 4";
    for (limits, flags, words) in [
        ("true", "--pod-cidr 10.2.0.0/25", "narrower"),
        ("true", "--extra-arg kube-proxy=--cluster-cidr=10.9.0.0/16", "same range"),
        (full_disk, "--service-cidr 10.4.0.0/24", "cannot write"),
    ] {
        for sandbox in [Sandbox::new(), Sandbox::rendered("")] {
            let before = sandbox.files("");
            render_after(&sandbox, limits, flags).fails_with(&[words]);
            assert!(sandbox.files("") == before, "{flags}");
            assert_eq!(
                fs::read_dir(sandbox.path("")).unwrap().count(),
                usize::from(!before.is_empty())
            );
        }
    }
}

#[test]
fn whatever_holds_a_secret_is_private_under_any_umask() {
    let sandbox = Sandbox::new();
    for flags in ["", "--cert-lifetime 30d --token-ttl 1h"] {
        render_after(&sandbox, "umask 0", flags).ok();
        for (path, text) in sandbox.files("assets") {
            let marks = ["PRIVATE KEY", "client-key-data", " token: ", "token-secret", "secretbox"];
            let is_secret = marks.iter().any(|mark| text.contains(mark));
            let allowed = if is_secret { 0o600 } else { 0o644 };
            assert_eq!(mode(&sandbox, &path) & !allowed, 0, "{path}");
        }
        assert_eq!(
            ["", "tls", "tls/ca.crt"].map(|path| mode(&sandbox, path)),
            [0o755, 0o755, 0o644]
        );
    }
}

#[test]
fn a_key_that_a_copy_left_readable_is_made_private_again() {
    let sandbox = Sandbox::rendered("");
    fs::set_permissions(sandbox.path("assets/tls/ca.key"), fs::Permissions::from_mode(0o644))
        .unwrap();
    assert_eq!(changed_by_render(&sandbox, ""), [""; 0]);
    assert_eq!(mode(&sandbox, "tls/ca.key"), 0o600);
}

#[test]
fn the_directory_may_be_new_nested_empty_or_a_link_but_not_a_file() {
    let sandbox = Sandbox::new();
    for folder in ["empty", "target"] {
        fs::create_dir(sandbox.path(folder)).unwrap();
    }
    std::os::unix::fs::symlink("target", sandbox.path("link")).unwrap();
    for (given, real) in
        [("a/b/c/", "a/b/c"), ("empty", "empty"), ("link", "target"), ("dot/.", "dot")]
    {
        sandbox.run(&format!("render --asset-dir {given}")).ok();
        sandbox.run(&format!("start --dry-run --asset-dir {real}")).ok();
    }
    sandbox.run("render --asset-dir empty/cluster.yaml").fails_with(&["not a directory"]);
}

#[test]
fn a_directory_of_a_newer_format_is_left_alone() {
    let sandbox = Sandbox::rendered("");
    sandbox.edit("assets/cluster.yaml", "format: 2", "format: 3");
    for call in ["render --force", "start --dry-run"] {
        sandbox.run(call).fails_with(&["format 3", "newer bootkube"]);
    }
}

#[test]
fn a_render_from_flags_alone_names_the_settings_that_it_forgets() {
    let sandbox = Sandbox::rendered("--virtual-address 192.0.2.100 --proxy-mode nftables");
    let said = |flags| sandbox.run(&format!("render {flags}")).ok().stderr;
    assert!(!said("--config assets/cluster.yaml --backup-keep 2").contains("their defaults"));
    assert_has(
        &said("--backup-keep 3"),
        &["their defaults: ", "virtual-address", "proxy-mode", "--config assets/cluster.yaml"],
    );
    assert!(!said("--backup-keep 4").contains("their defaults"));
}
